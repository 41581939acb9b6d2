"""Loops that take their gradients, or write their weights, in ways of their own."""

from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.questions.watch.loops import seed, sgd


@torch.no_grad()
def move(weights, directions, rate):
    for weight, direction in zip(weights, directions, strict=True):
        weight.add_(direction, alpha=rate)


def test_the_two_passes_of_sam_are_one_step():
    model = nn.Linear(4, 1)
    optimizer, weights, losses = sgd(model), list(model.parameters()), []
    with tl.watch() as run:
        for x in torch.randn(5, 8, 4):
            model(x).square().mean().backward()
            move(weights, uphill := [weight.grad.clone() for weight in weights], 0.05)
            optimizer.zero_grad()
            (second := model(x).square().mean()).backward()
            move(weights, uphill, -0.05)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(second.item())
    assert (run.steps, run.passed, run.state.prints["step"].tolist()) == (5, True, [*range(5)])
    np.testing.assert_allclose(run.history.loss, losses, rtol=1e-6)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_an_optimizer_that_only_zeroes_the_gradients(steps):
    model = nn.Linear(4, 1)
    optimizer, weights, losses = sgd(model), list(model.parameters()), []
    with tl.watch() as run:
        for x in torch.randn(steps, 8, 4):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            move(weights, [weight.grad for weight in weights], -0.05)
            losses.append(loss.item())
    assert (run.history.loss.tolist(), run.passed) == (losses, True)


@pytest.mark.parametrize("by_hand", [True, False])
def test_autograd_grad_stands_for_a_backward_pass(by_hand):
    seed()
    model = nn.Linear(4, 3)
    optimizer, weights, losses, norms = sgd(model), list(model.parameters()), [], []
    with tl.watch() as run:
        for x in torch.randn(6, 8, 4):
            loss = F.cross_entropy(model(x).softmax(-1), x[:, :3].argmax(1))
            grads = torch.autograd.grad(loss, weights)
            if by_hand:
                move(weights, grads, -0.1)
            else:
                model.weight.grad, model.bias.grad = grads
                optimizer.step()
            losses.append(loss.item())
            norms.append(nn.utils.get_total_norm(grads).item())
    assert ([it.code for it in run.findings], run.notices) == (["double_softmax"], ())
    assert run.history.loss.tolist() == losses
    np.testing.assert_allclose(run.history["grad_norm"][2:, 0], norms[2:], rtol=1e-5)


def roots_with_a_zero_in_step_3(model, repair):
    weights = list(model.parameters())
    for step in range(6):
        loss = model(torch.ones(8, 4) * (step != 3)).square().sqrt().mean()
        move(weights, [*map(repair, torch.autograd.grad(loss, weights))], -0.01)


def test_a_nan_from_autograd_grad_stops_the_loop_before_its_update():
    model = nn.Linear(4, 1, bias=False)
    with pytest.raises(tl.TrainingFault, match="sqrt"), tl.watch() as run:
        roots_with_a_zero_in_step_3(model, torch.clone)
    assert (run.fault.step, run.fault.kind, run.fault.reproduced) == (3, "gradient", True)
    assert model.weight.isfinite().all()


def test_a_nan_from_autograd_grad_that_the_loop_removes_is_no_fault():
    with tl.watch() as run:
        roots_with_a_zero_in_step_3(nn.Linear(4, 1, bias=False), torch.nan_to_num)
    assert (run.steps, run.fault) == (6, None)


def test_the_gradients_of_an_inner_loop_are_loss_code():
    model = nn.Linear(4, 1)
    optimizer, losses = sgd(model), []
    with tl.watch() as run:
        for x in torch.randn(4, 8, 4):
            (slope,) = torch.autograd.grad(model(x).square().mean(), model.weight)
            loss = F.linear(x, model.weight - 0.1 * slope, model.bias).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert (run.history.loss.tolist(), run.passed) == (losses, True)


def with_steps_in_hooks():
    """As in torch's tutorial on saving the memory of gradients."""
    seed()
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizers = {weight: torch.optim.SGD([weight], 0.05) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(
            lambda weight: optimizers[weight].step() or optimizers[weight].zero_grad()
        )
    return model


def test_a_backward_pass_that_updates_the_weights_is_a_step():
    def train(model):
        losses = []
        for x in torch.randn(6, 8, 4):
            (loss := model(x).square().mean()).backward()
            losses.append(loss.item())
        return losses

    plain = train(with_steps_in_hooks())
    with tl.watch() as run:
        losses = train(with_steps_in_hooks())
    assert (run.history.loss.tolist(), losses, list(run.findings)) == (plain, plain, [])
    assert "their gradients were not checked" in run.notices[0]


@pytest.mark.parametrize("in_gradient", [False, True])
def test_a_fault_of_such_a_loop_has_its_step(in_gradient):
    model = with_steps_in_hooks()
    with suppress(tl.TrainingFault), tl.watch() as run:
        for step, x in enumerate(torch.randn(6, 8, 4)):
            factor = 1 if step != 4 else 0 if in_gradient else -1
            (model(x).square().mean() * factor).sqrt().backward()
    cause = "gradient, which was not checked" if in_gradient else "NaN began at sqrt"
    assert (run.fault.step, cause in str(run.fault)) == (4, True)
    assert bool(model[0].weight.isfinite().all()) is not in_gradient


def test_a_model_whose_input_is_optimised_is_meant_to_stay():
    model, image = nn.Linear(4, 3), torch.randn(2, 4, requires_grad=True)
    optimizer = torch.optim.Adam([image])
    with tl.watch() as run:
        for _ in range(3):
            optimizer.zero_grad()
            model(image).square().mean().backward()
            optimizer.step()
    assert (run.steps, list(run.findings)) == (3, [])


@pytest.mark.needs("torch.jit.script")
def test_a_scripted_model_is_found():
    model = torch.jit.script(nn.Sequential(nn.Linear(4, 1)))
    optimizer = sgd(model)
    with suppress(tl.TrainingFault), tl.watch() as run:
        for step, x in enumerate(torch.randn(4, 8, 4)):
            optimizer.zero_grad()
            (model(x).square().mean() - 9 * (step == 2)).sqrt().backward()
            optimizer.step()
    assert str(run.fault).startswith("Step 2: NaN began at sqrt")
