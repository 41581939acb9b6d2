"""The verdict on the backward pass, and whom it blames."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl


class Spoil(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin().cos()

    @staticmethod
    def backward(ctx, grad):
        return grad / 0


def inner(x):
    return (x.sin() + x.sqrt()).tanh()


FAULTS = {
    "sqrt at zero": (lambda x: x.sin().sqrt().tanh(), "sqrt_1"),
    "unused branch": (lambda x: torch.where(x > 0, x.log(), x * 2), "log_1"),
    "one of many uses": (lambda x: x.exp() + x.sqrt() + x.cos(), "sqrt_1"),
    "after a quiet one": (lambda x: x.sqrt() + (x - 1).relu().sqrt(), "sqrt_1"),
    "checkpoint": (lambda x: checkpoint(inner, x, use_reentrant=True), "sqrt_1"),
    "custom function": (lambda x: Spoil.apply(x) + x, "cos_1"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_names_the_op_whose_derivative_made_it(name):
    f, culprit = FAULTS[name]
    log = tl.trace(f, torch.tensor([0.0, 1.0]), backward=torch.sum)
    assert log.output.isfinite().all()
    assert log.health.ok is False
    assert log.health.first_bad.label == log[culprit].label
    assert f"gradient began at {log[culprit].label}" in str(log.health).splitlines()[0]
    assert "also began" not in str(log.health)


@pytest.mark.parametrize("name", ["sqrt at zero", "unused branch"])
def test_needs_no_saved_values(name):
    f, culprit = FAULTS[name]
    log = tl.trace(f, torch.tensor([0.0, 1.0]), backward=torch.sum, save="none")
    assert log.health.first_bad.label == log[culprit].label


def test_without_values_it_admits_to_several_suspects():
    x = torch.tensor([0.0, 1.0])
    log = tl.trace(lambda x: x.sqrt() + x.exp(), x, backward=torch.sum, save="none")
    assert any("one of sqrt_1_1, exp_1_2" in notice for notice in log.notices)


def test_a_dropped_infinity_is_only_mentioned():
    log = tl.trace(lambda x: x.relu().sqrt(), torch.tensor([-1.0, 1.0]), backward=torch.sum)
    assert log.health.ok
    assert "dropped before any parameter or input: relu_1_1" in str(log.health)


def test_gradients_without_values_are_not_called_finite():
    log = tl.trace(torch.sum, torch.empty(2, device="meta"), backward=True)
    assert "Gradients were not checked" in str(log.health)


def test_lists_parameters_without_gradient():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.cut, self.idle, self.frozen = (nn.Linear(2, 2, False) for _ in range(4))
            self.frozen.requires_grad_(False)

        def forward(self, x):
            return (self.used(x) + self.cut(x).detach() + self.frozen(x)).sum()

    log = tl.trace(Model(), torch.ones(2), backward=True)
    assert log.health.ok
    assert "No gradient reached: cut.weight, idle.weight" in str(log.health).splitlines()


def test_the_card_the_report_and_a_saved_trace_carry_it(tmp_path):
    log = tl.trace(torch.sqrt, torch.zeros(2), backward=torch.sum)
    verdict = "gradient began at sqrt_1_1"
    assert verdict in log._repr_html_()
    assert verdict in tl.export.html(log, tmp_path / "report.html").read_text()
    loaded = tl.load(log.save(tmp_path / "trace"))
    assert verdict in str(loaded.health)
    assert loaded["input_1"].grad.isinf().all()


def test_a_nan_from_the_forward_pass_is_not_put_down_to_a_derivative():
    log = tl.trace(lambda x: x.log() * x, torch.tensor(-1.0), backward=True)
    assert "log_1_1 was already not finite in the forward pass" in str(log.health)
    assert "spoiled" not in str(log.health)


def test_a_backward_pass_that_failed_is_not_called_finite():
    options = tl.options.CaptureOptions(on_error="return")
    log = tl.trace(lambda x: x.exp().add_(1), torch.tensor(1.0), backward=True, options=options)
    assert "Gradients may be incomplete" in str(log.health)
