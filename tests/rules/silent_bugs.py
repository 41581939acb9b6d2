"""Small models and runs for the tests of findings."""

import torch
from torch import nn

import torchlens_nb as tl


class Net(nn.Module):
    """A module from a function of itself and its inputs, and the parts that it owns."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def mlp(*widths, activation=nn.ReLU):
    layers = []
    for before, after in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(before, after), activation()]
    return nn.Sequential(*layers[:-1])


def codes(log):
    assert not any("failed with" in line for line in log.findings.not_checked)
    return [finding.code for finding in log.findings]


def only(log, code):
    assert codes(log) == [code], str(log.findings)
    return log.findings[0]


def step(model, optimizer, x, **options):
    with tl.record(model, **options) as log:
        model(x).float().square().mean().backward()
        optimizer.step()
    return log


def dead_layer():
    """Two findings: most units of layer 1 never fire, and probabilities go into the loss."""
    torch.manual_seed(0)
    model = mlp(8, 32, 4)
    model[0].bias.data[:30] = -10.25
    targets = torch.arange(64) % 4

    def loss(logits):
        return nn.functional.cross_entropy(logits.softmax(-1), targets)

    return tl.trace(model, torch.randn(64, 8), backward=loss)
