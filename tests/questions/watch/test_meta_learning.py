"""Loops that make a new model for each task, or put computed tensors in the place of weights."""

import copy
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl

STEPS = 30


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))


def shallow_copy(module):
    twin = module.__new__(type(module))
    vars(twin).update(vars(module))
    twin._parameters = {name: it.clone() for name, it in module._parameters.items()}
    twin._modules = {name: shallow_copy(it) for name, it in module._modules.items()}
    return twin


def adapted_weights(model, x, y):
    weights = dict(model.named_parameters())
    grads = torch.autograd.grad(F.mse_loss(model(x), y), [*weights.values()], create_graph=True)
    return {name: it - 0.01 * grad for (name, it), grad in zip(weights.items(), grads, strict=True)}


def by_functional_call(model, x, y):
    weights = adapted_weights(model, x, y)
    return lambda x: torch.func.functional_call(model, weights, x)


def by_shallow_copy(model, x, y):
    twin = shallow_copy(model)
    for address, weight in adapted_weights(twin, x, y).items():
        owner, _, name = address.rpartition(".")
        twin.get_submodule(owner)._parameters[name] = weight
    return twin


def meta_train(adapt, block, bad_step=None):
    model, losses = network(), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with block as run:
        for step, (support, *queries) in enumerate(torch.randn(STEPS, 3, 16, 1)):
            optimizer.zero_grad()
            adapted, total = adapt(model, support, support.sin()), 0.0
            for x in queries:
                loss = F.mse_loss(adapted(x), x.sin() * (torch.nan if step == bad_step else 1))
                # The second pass needs the graph behind the adapted weights, as the first left it.
                loss.backward(retain_graph=x is queries[0])
                total += loss.item()
            optimizer.step()
            losses.append(total)
    return run, losses


@pytest.mark.parametrize("adapt", [by_functional_call, by_shallow_copy])
def test_each_outer_step_is_seen_with_its_loss(adapt):
    _, plain = meta_train(adapt, nullcontext())
    with warnings.catch_warnings(action="error"):
        run, losses = meta_train(adapt, tl.watch())
    assert losses == plain
    assert (run.steps, list(run.findings), run.notices) == (STEPS, [], ())
    assert run.history.loss.tolist() == pytest.approx(plain)


@pytest.mark.parametrize("adapt", [by_functional_call, by_shallow_copy])
def test_a_fault_has_its_step(adapt):
    with pytest.raises(tl.TrainingFault) as raised:
        meta_train(adapt, tl.watch(), bad_step=7)
    assert raised.value.run.fault.step == 7


def test_a_checkup_that_is_due_at_the_first_call_of_a_model_has_that_call():
    model = network()
    with tl.watch() as run:
        for x in torch.randn(4, 16, 1):
            learner = nn.Sequential(copy.deepcopy(model), nn.Linear(1, 3), nn.Softmax(-1))
            optimizer = torch.optim.SGD(learner.parameters(), 0.1)
            F.cross_entropy(learner(x), torch.arange(16) % 3).backward()
            optimizer.step()
            del learner, optimizer
    traces = [finding.trace for finding in run.findings if finding.code == "double_softmax"]
    assert (len(traces), run.notices) == (1, ())
    assert traces[0]["softmax_1"].module.endswith("2")


def test_a_loss_that_goes_out_of_sight_is_said():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tl.watch() as run:
        for step, x in enumerate(torch.randn(20, 16, 1)):
            optimizer.zero_grad()
            if step < 5:
                model(x).square().mean().backward()
            else:
                model(x).backward(torch.ones(16, 1))
            optimizer.step()
    assert run.notices == ("The loss was not seen after step 4.",)
