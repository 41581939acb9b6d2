"""Loops that skip a bad batch themselves."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.questions.watch.loops import seed, sgd
from torchlens_nb.explorer.names import expression_for
from torchlens_nb.questions.watch.skipping import HOPELESS_SKIPS
from torchlens_nb.rules.training.skipped_batches import skipped_batches

pytestmark = pytest.mark.compat

GUARDS = {
    "isfinite": lambda value: not value.isfinite(),
    "isnan": lambda value: torch.isnan(value.detach()).any(),
    "item": lambda value: not math.isfinite(value.item()),
    "unequal": lambda value: value != value,
    "numpy": lambda value: np.isnan(value.detach().numpy()),
}


class Classifier(nn.Linear):
    def forward(self, x, labels):
        scores = super().forward(x)
        return {"loss": F.cross_entropy(scores, labels), "scores": scores}


def skip_bad_losses(model, optimizer, bad, steps=6, is_bad=GUARDS["isfinite"]):
    def one_step(step):
        optimizer.zero_grad()
        loss = model(torch.randn(5, 4), torch.full((5,), -100 if step in bad else 1))["loss"]
        if not is_bad(loss):
            loss.backward()
            optimizer.step()

    for step in range(steps):
        one_step(step)


@pytest.mark.parametrize(("guard", "bad"), [*((guard, 3) for guard in GUARDS), ("item", 5)])
def test_a_loss_without_a_backward_pass_is_a_finding(guard, bad):
    model = Classifier(4, 2)
    with tl.watch(model) as run:
        skip_bad_losses(model, sgd(model), [bad], is_bad=GUARDS[guard])
    (finding,) = run.findings
    assert (run.fault, run.steps, finding.code, finding.step) == (None, 5, "skipped_batches", bad)
    assert finding.trace.health.first_bad.func_name == "cross_entropy"
    assert run.notices == ()


def test_a_loop_that_skips_every_batch_is_stopped():
    model, calls = Classifier(4, 2), []

    def is_bad(loss):
        calls.append(None)
        return not loss.isfinite()

    with pytest.raises(tl.TrainingFault), tl.watch(model) as run:
        skip_bad_losses(model, sgd(model), range(2, 999), 999, is_bad)
    assert (run.fault.step, len(calls)) == (2, 2 + HOPELESS_SKIPS)


def test_a_loop_skips_as_it_would_alone_and_a_later_fault_is_raised():
    seed()
    plain = Classifier(4, 2)
    skip_bad_losses(plain, sgd(plain), [1, 3, 4])
    seed()
    model = Classifier(4, 2)
    with pytest.raises(tl.TrainingFault), tl.watch() as run:  # noqa: PT012
        skip_bad_losses(model, optimizer := sgd(model), [1, 3, 4])
        skip_bad_losses(model, optimizer, [0], is_bad=lambda loss: False)
    assert torch.equal(model.weight, plain.weight)
    assert (run.fault.step, run.findings[0].numbers) == (3, {"steps": [1, 2], "count": 3})
    trace = run.fault.trace
    assert expression_for({"other": 1, "run": run}, trace) == "run.fault.trace"
    assert expression_for({"fault": run.fault}, trace) == "fault.trace"
    assert expression_for({"run": run, "log": trace}, trace) == "log"
    assert expression_for({"run": run}, model) is None


def test_an_infinite_statistic_is_no_fault():
    model = nn.Linear(4, 2)
    optimizer = sgd(model)
    with tl.watch(model, optimizer) as run:
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(torch.randn(5, 4)).square().mean() + 100
            assert loss.exp().item() == math.inf
            (loss + model(torch.randn(5, 4)).mean()).backward()
            assert loss.exp().item() == math.inf
            optimizer.step()
    assert (run.fault, run.steps) == (None, 3)
    assert "not taken for a fault" in run.notices[0]
    assert (run.history.loss < 150).all()


@pytest.mark.parametrize("bad", [3, 5])
def test_a_loop_that_skips_by_a_limit_on_the_norm_goes_on(bad):
    model = nn.Linear(4, 2)
    optimizer = sgd(model)
    with tl.watch() as run:
        for step in range(6):
            optimizer.zero_grad()
            model(torch.ones(4) * (torch.nan if step == bad else 1)).sum().backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1) < 100:
                optimizer.step()
    assert [(it.code, it.step) for it in run.findings] == [("skipped_batches", bad)]


@pytest.mark.parametrize("guard", ["isfinite", "isnan", "item"])
def test_gradients_whose_update_is_skipped_are_a_finding(guard):
    model = nn.Linear(4, 2, bias=False)
    optimizer = sgd(model)

    def loop():
        for step in range(6):
            optimizer.zero_grad()
            model(torch.randn(5, 4) * (step != 3)).square().sum().sqrt().backward()
            if not GUARDS[guard](nn.utils.clip_grad_norm_(model.parameters(), 1)):
                optimizer.step()

    with tl.watch(model, optimizer) as run:
        loop()
    (finding,) = run.findings
    assert (run.fault, run.steps, finding.code, finding.step) == (None, 5, "skipped_batches", 3)
    assert finding.trace.health.first_bad.func_name == "sqrt"


def test_the_steps_of_skipped_batches_cannot_be_misread():
    evidence = skipped_batches([700, 1899, 1899], 3, None).evidence
    assert evidence == "It skipped 3 batches, before steps 700, 1899"
