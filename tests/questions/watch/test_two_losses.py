"""A second backward pass that follows an update, with no call of a model between them."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.questions.watch.loops import sgd
from tests.rules.training.healthy_loops import update


def actor_and_critic(bad_step=None, is_loss_late=False, critic_from=0, zeroes_critic=True):
    """The critic's loss in each step."""
    torch.manual_seed(0)
    actor, critic, losses = nn.Linear(4, 2), nn.Linear(4, 1), []
    of_actor, of_critic = sgd(actor), sgd(critic)
    for step, x in enumerate(torch.randn(30, 16, 4)):
        value, reward = critic(x), x[:, :1]
        gain = (actor(x).log_softmax(1)[:, :1] * (reward - value.detach())).mean()
        error = None if is_loss_late else F.mse_loss(value, reward) / (step != bad_step)
        of_actor.zero_grad()
        (-gain).backward()
        of_actor.step()
        if step < critic_from:
            continue
        if is_loss_late:
            error = F.mse_loss(value, reward) / (step != bad_step)
        if zeroes_critic:
            of_critic.zero_grad()
        error.backward()
        of_critic.step()
        losses.append(error.item())
    return losses


@pytest.mark.parametrize("is_loss_late", [False, True])
def test_both_losses_are_seen(is_loss_late):
    with tl.watch() as run:
        losses = actor_and_critic(is_loss_late=is_loss_late)
    assert (run.steps, list(run.findings)) == (30, [])
    assert run.history["loss_2"].tolist() == losses == actor_and_critic()


@pytest.mark.parametrize("step", [0, 5])
@pytest.mark.parametrize("is_loss_late", [False, True])
def test_a_fault_in_the_second_loss_has_its_op(step, is_loss_late):
    with contextlib.suppress(tl.TrainingFault), tl.watch() as run:
        actor_and_critic(step, is_loss_late)
    assert (run.fault.step, run.fault.trace.health.first_bad.func_name) == (step, "div")


def test_a_third_loss_that_calls_no_model_has_its_op():
    actor, critic = nn.Linear(4, 1), nn.Linear(4, 1)
    temperature = torch.ones(1, requires_grad=True)
    of_actor, of_critic, of_temperature = sgd(actor), sgd(critic), torch.optim.SGD([temperature])
    with contextlib.suppress(tl.TrainingFault), tl.watch() as run:
        for step, x in enumerate(torch.randn(8, 16, 4)):
            update(of_critic, critic(x).square().mean())
            update(of_actor, spread := actor(x).square().mean())
            update(of_temperature, (temperature * spread.detach()).sum() / (step != 5))
    assert (run.fault.step, run.fault.trace.health.first_bad.func_name) == (5, "div")


def test_a_second_loss_that_begins_out_of_sight_is_not_taken_for_a_stale_gradient():
    with tl.watch() as run:
        losses = actor_and_critic(critic_from=2)
    assert not run.findings
    assert run.history["loss_2"][-1] == losses[-1]


def test_a_second_gradient_that_is_never_zeroed_is_found():
    with tl.watch() as run:
        actor_and_critic(zeroes_critic=False)
    assert [finding.code for finding in run.findings] == ["never_zeroed"]


def test_so_is_one_of_two_optimizers_that_share_a_backward_pass():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    first, second = sgd(model[0]), sgd(model[1])
    with tl.watch() as run:
        for x in torch.randn(8, 16, 4):
            first.zero_grad()
            model(x).square().mean().backward()
            first.step()
            second.step()
    assert [finding.code for finding in run.findings] == ["never_zeroed"]
