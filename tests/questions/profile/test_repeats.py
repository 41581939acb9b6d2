"""However often a profile runs the model, things end as one call would leave them."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.rerun.tally import Tally


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Dropout())
        self.register_buffer("total", torch.zeros(()))
        self.calls = 0
        self.noise = torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.total = self.total + x.mul_(2).sum() + random.random() + np.random.rand()
        return (self.layers(x) + torch.rand(4, generator=self.noise)).square().sum()


def after(call):
    """All that `call(model, x)` may have changed, from the same start."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model, x = Stateful(), torch.randn(5, 3)
    result = call(model, x)
    draws = [torch.rand(1), torch.rand(1, generator=model.noise), random.random(), np.random.rand()]
    gradients = [parameter.grad for parameter in model.parameters()]
    return result, x, model.calls, dict(model.state_dict()), gradients, draws


@pytest.mark.parametrize("backward", [None, True])
def test_a_forward_pass_counts_once(backward):
    profiled = after(lambda model, x: tl.profile(model, x, backward=backward).output)
    torch.testing.assert_close(profiled, after(lambda model, x: model(x)), rtol=0, atol=0)


def test_a_training_step_counts_once():
    def train(run):
        def call(model, x):
            model(x).backward()
            optimizer = torch.optim.Adam(model.parameters())
            run(lambda: (model(x).backward(), optimizer.step()))
            return optimizer.state_dict()["state"]

        return call

    profiled = after(train(tl.profile))
    torch.testing.assert_close(profiled, after(train(lambda step: step())), rtol=0, atol=0)


def test_gradients_and_the_history_of_an_input_stay_as_they_are():
    model, leaf = nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    model.weight.grad = before = torch.full((1, 2), 7.0)
    log = tl.profile(model, leaf.exp(), backward=True)
    assert (log.notices, log.backward_seconds > 0) == ((), True)
    assert model.weight.grad is before
    assert (before.tolist(), model.bias.grad, leaf.grad) == ([[7, 7]], None, None)


def test_weights_outside_any_module_get_no_gradient():
    given, hidden = nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)
    view = hidden.view(1, 2)
    log = tl.profile(lambda weight: (view @ weight).sum(), given, backward=True)
    assert (log.notices, given.grad, hidden.grad) == ((), None, None)


def test_a_cache_among_the_arguments_grows_once():
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=9)).eval()
    ids, cache = torch.arange(3)[None], DynamicCache()
    for length in (3, 6):
        expected = model(ids, past_key_values=copy.deepcopy(cache)).logits
        with torch.no_grad():
            log = tl.profile(model, ids, past_key_values=cache)
        assert (cache.get_seq_length(), log.notices) == (length, ())
        torch.testing.assert_close(log.output.logits, expected)
        assert all(op.seconds > 0 for op in log.find(tl.func("addmm")))


def test_an_interrupt_in_a_repeat_leaves_one_call():
    model, runs = nn.BatchNorm1d(2), Tally()

    def run(x):
        runs.append(model(x))
        if len(runs) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tl.profile(run, torch.randn(3, 2))
    assert model.num_batches_tracked == 1


def test_bad_arguments_and_the_models_errors():
    with pytest.raises(tl.UsageError, match=r"tl\.profile takes a model, not its class"):
        tl.profile(nn.ReLU, torch.ones(1))
    with pytest.raises(tl.UsageError, match="needs a scalar"):
        tl.profile(nn.Linear(2, 2), torch.ones(2), backward=True)
    with pytest.raises(RuntimeError, match="shapes") as raised:
        tl.profile(nn.Linear(2, 2), torch.ones(1, 3))
    assert raised.value.partial_log.peak_bytes is None
    assert (
        tl.profile(lambda save, options: save + options, save=torch.ones(()), options=1).output == 2
    )


class CountingOptimizer(torch.optim.Optimizer):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["step"] = state.get("step", 0) + 1
            weight.data = weight.data - state["step"]


def test_an_optimizer_that_assigns_to_data_and_counts_in_python_steps_once():
    weight = nn.Parameter(torch.zeros(250))
    optimizer = CountingOptimizer([weight], {})
    log = tl.profile(optimizer.step)
    assert (log.notices, log.peak_bytes) == ((), 1000)
    assert (weight[0].item(), optimizer.state[weight]["step"]) == (-1, 1)


def test_a_module_that_is_used_through_a_method_changes_once():
    model, x = Stateful(), torch.ones(2, 3)
    tl.profile(lambda: model.forward(x))
    tl.profile(Stateful.forward, model, x)
    assert model.calls == 2
