"""Code that reads a weight before the model's call, as for a soft prompt or a penalty."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.rules.training.healthy_loops import mlp, points, update


def prompt_tuning(nan_at=None, wrong_at=None, passes=1):
    torch.manual_seed(0)
    model, prompt, rule = mlp(12, 4), nn.Parameter(torch.ones(1, 4)), torch.randn(8, 4)
    optimizer = torch.optim.Adam([*model.parameters(), prompt], 2e-2)
    for batch in range(90):
        x, y = points(48, rule)
        if batch == wrong_at:
            x[24:], y[24:] = x[24:] * 9, (y[24:] + 2) % 4
        shown = F.dropout((prompt.abs() - 9 * (batch == nan_at)).sqrt(), 0.1)
        F.cross_entropy(model(torch.cat([shown.expand(48, -1), x], 1)), y).backward()
        if batch % passes == passes - 1:
            optimizer.step()
            optimizer.zero_grad()
    return prompt


@pytest.mark.parametrize(("batch", "passes"), [(1, 1), (40, 1), (40, 2), (41, 2)])
def test_a_nan_in_a_soft_prompt_has_its_op(batch, passes):
    with contextlib.suppress(tl.TrainingFault), tl.watch() as run:
        prompt_tuning(nan_at=batch, passes=passes)
    origin = run.fault.trace.health.first_bad
    assert (run.fault.step, origin.func_name) == (batch // passes, "sqrt")
    assert "prompt.abs()" in str(run.fault)


def test_following_that_code_changes_nothing_and_keeps_the_rows_of_a_spike():
    with tl.watch() as run:
        watched = prompt_tuning(wrong_at=80)
    assert watched.equal(prompt_tuning(wrong_at=80))
    [spike] = run.findings
    assert (spike.code, spike.step, min(spike.numbers["rows"]) >= 24) == ("loss_spike", 80, True)


def test_a_nan_in_a_penalty_that_comes_first_has_its_op():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with contextlib.suppress(tl.TrainingFault), tl.watch() as run:
        for step, x in enumerate(torch.randn(20, 8, 4)):
            sizes = torch.stack([weight.abs().sum() for weight in model.parameters()])
            penalty = (sizes.sum() * (step != 12)).log()
            update(optimizer, model(x).square().mean() + penalty)
    assert (run.fault.step, run.fault.trace.health.first_bad.func_name) == (12, "log")
