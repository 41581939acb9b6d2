"""Exceptions whose message hides the cause. Each line marked `# cause` must be named."""

import inspect
import re
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.capture.helpers import Net, assert_nothing_installed

RETURN = tl.options.CaptureOptions(on_error="return")


def names_causes(log):
    """The verdict, once it is checked to name the marked lines of the calling test."""
    text = str(log.health)
    lines, first = inspect.getsourcelines(sys._getframe(1).f_code)
    for number, line in enumerate(lines, first):
        if line.rstrip().endswith("# cause"):
            assert re.search(rf"test_exceptions\.py:{number}\b", text), text
    assert log.health.ok is False
    assert_nothing_installed()
    return text


def recorded(step, *models):
    with tl.record(*models, options=RETURN) as log:
        step()
    return log


def traced(step, *models):
    return tl.trace(step, options=RETURN)


def failed(function, *args, **kwargs):
    return tl.trace(function, *args, options=RETURN, **kwargs)


both_ways = pytest.mark.parametrize("capture", [recorded, traced])


@pytest.mark.parametrize("steps_inside", [1, 2])
@pytest.mark.parametrize("holder", ["state", "states[0]"])
def test_a_tensor_that_is_carried_over_is_named_with_its_reader_and_holder(steps_inside, holder):
    def run(self, x):
        state = self.state if holder == "state" else self.states[0]
        new = (self.cell(x) + state).tanh()  # cause
        if holder == "state":
            self.state = new
        elif not state.requires_grad:
            self.states = [new]
        return new

    model = Net(run, cell=nn.Linear(3, 3), state=torch.zeros(3), states=[torch.zeros(3)])

    def steps(count):
        for _ in range(count):
            model(torch.ones(3)).sum().backward()

    steps(2 - steps_inside)
    text = names_causes(recorded(lambda: steps(steps_inside), model))
    assert f"the attribute {holder} is carried over from an earlier step" in text
    assert re.search(r"add_.*\) reads it", text), text


def test_the_state_of_a_recurrent_layer_is_another_result_of_the_op_that_raised():
    layer = nn.LSTM(2, 2)

    def steps():
        state = None
        for _ in range(2):
            output, state = layer(torch.ones(3, 2), state)  # cause
            output.sum().backward()

    assert "is carried over from an earlier step" in names_causes(recorded(steps, layer))


def test_of_two_tensors_from_outside_the_one_with_the_freed_graph_is_blamed():
    weight = torch.ones(2, requires_grad=True)
    stale = weight.exp()
    stale.sum().backward()
    fresh, later = weight.sin(), stale + 1

    def step(a, b):
        (a * b).sum().backward()  # cause

    assert "the input b is carried over" in names_causes(failed(step, fresh, later))


@both_ways
def test_two_losses_that_share_a_graph(capture):
    layer = nn.Linear(3, 3)

    def step():
        hidden = layer(torch.ones(3)).tanh()  # cause
        first, second = hidden.sum(), hidden.square().sum()
        first.backward()  # cause
        second.backward()

    assert "has freed the graph of tanh_1" in names_causes(capture(step))


@both_ways
@pytest.mark.parametrize(
    ("cut", "why"),
    [
        (lambda y: y.argmax(-1).float(), "argmax_1_3 cuts it: its result is int64"),
        (lambda y: y.detach() + torch.zeros_like(y), "detach_1_3 cuts it"),
        (lambda y: torch.tensor(y.sum().item()), "makes it from Python numbers"),
        (lambda y: torch.from_numpy(y.detach().numpy() * 2), "detach_1_3 cuts it"),
    ],
)
def test_the_op_that_cut_the_graph_of_a_loss(capture, cut, why):
    layer = nn.Linear(3, 3)
    text = str(capture(lambda: cut(layer(torch.ones(3))).sum().backward()).health)
    assert why in text
    assert f"test_exceptions.py:{cut.__code__.co_firstlineno})" in text


@both_ways
def test_the_line_that_turned_gradients_off(capture):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))

    def step():
        with torch.no_grad():  # cause
            loss = model(torch.ones(3))  # cause
        loss.sum().backward()

    text = names_causes(capture(step))
    assert text.count("cuts the graph: it runs under no_grad") == 1


def test_an_optimizer_that_runs_its_closure_without_gradients():
    class Forgetful(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure):
            closure()

    layer = nn.Linear(3, 1)
    optimizer = Forgetful(layer.parameters(), {})

    def step():
        optimizer.step(lambda: layer(torch.ones(3)).backward())  # cause

    assert "optimizer runs the closure" in names_causes(recorded(step, layer))


def test_frozen_weights_inference_mode_and_the_backward_of_trace():
    layer, ids = nn.Embedding(3, 1), torch.tensor(0)
    with pytest.raises(tl.UsageError) as caught:
        tl.trace(layer, ids, backward=lambda y: y.round().long().sum())
    assert "long_1_3 cuts it" in str(caught.value.partial_log.health)
    inferring = torch.inference_mode()(layer)
    assert "inference_mode" in str(recorded(lambda: inferring(ids).backward()).health)
    layer.requires_grad_(False)
    assert "is frozen" in str(recorded(lambda: layer(ids).backward()).health)


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_that_raises_is_set_against_the_first_pass(capture, reentrant):
    def attend(self, x):
        self.cache.append(self.keys(x))
        keys = torch.cat(self.cache)  # cause
        return (x @ keys.T + torch.zeros(4, 4))[:, :3].tanh()  # cause

    layers = [Net(attend, keys=nn.Linear(3, 3), cache=[]) for _ in range(2)]

    def step():
        x = torch.ones(4, 3, requires_grad=True)
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        x.sum().backward()

    text = names_causes(capture(step))
    assert re.search(r"add_2_\d+ raised while a checkpoint was recomputed", text)
    assert "operand 0 is float32[4, 8], against float32[4, 4] in the first pass" in text
    assert "It gets 2 tensors, and got 1" in text


def test_a_recomputation_that_only_differs():
    widths = [3, 2]

    def block(x):
        part = x[: widths.pop()]  # cause
        return part.sin().cos()

    x = torch.ones(4, requires_grad=True)
    log = recorded(lambda: checkpoint(block, x, use_reentrant=False).sum().backward())
    assert "gives float32[3], against float32[2]" in names_causes(log)


@pytest.mark.parametrize("by_trace", [False, True])
def test_the_op_whose_derivative_raised(by_trace):
    def loss(x):
        hidden = torch.igamma(x.exp(), torch.ones(3))  # cause
        return (hidden * x.sin()).sum()

    x = torch.ones(3, requires_grad=True)
    log = failed(loss, x, backward=True) if by_trace else recorded(lambda: loss(x).backward())
    assert "the derivative of igamma_1_3 raised" in names_causes(log)


def test_a_custom_backward_and_a_hook_are_not_laid_at_an_op():
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad.view(7)  # cause

    x = torch.ones(3, requires_grad=True)
    log = recorded(lambda: Broken.apply(x).sum().backward())
    assert "the backward of Broken raised" in names_causes(log)

    def step():
        hidden = x.sin()
        hidden.register_hook(lambda grad: 1 / 0)
        hidden.cos().sum().backward()

    text = str(recorded(step).health)
    assert "a hook at test_exceptions.py" in text
    assert "derivative" not in text


@pytest.mark.parametrize("start", [torch.autograd.grad, torch.autograd.backward])
def test_a_derivative_is_not_taken_for_a_hook_however_the_pass_began(start):
    x = torch.rand(3, requires_grad=True)

    def step():
        y = torch.igamma(x, x + 1)  # cause
        start(y.sum(), inputs=[x])

    assert "the derivative of igamma" in names_causes(recorded(step))


def test_a_tensor_that_was_not_used_in_the_graph_is_named():
    model = nn.Linear(2, 2)

    def step():
        shift = model.bias.detach()  # cause
        torch.autograd.grad((model.weight + shift).sum(), [model.weight, model.bias])

    assert "parameter bias does not lead to the outputs" in names_causes(recorded(step, model))


def test_sizes_that_a_module_refuses_are_followed_in_its_keywords_too():
    model = nn.LSTM(4, 5, batch_first=True)

    def step():
        state = torch.zeros(1, 8, 5)  # cause
        last_batch = torch.randn(6, 3, 4)  # cause
        model(last_batch, hx=(state, state))

    text = names_causes(recorded(step, model))
    assert "the size 6 comes from randn_1_2, and the size 8 comes from zeros_1_1" in text


def test_a_backward_failure_that_the_model_caught_explains_no_later_one():
    def step(x):
        with pytest.raises(RuntimeError):
            x.detach().sum().backward()
        raise KeyError("later")

    log = failed(step, torch.ones(2, requires_grad=True))
    assert log.recording.document.failure.explanation is None


def test_two_sizes_are_followed_back_to_where_they_began():
    def loss(x, times):
        first, _ = layer(x).chunk(2)  # cause
        return first.tanh().T.mean(0) * torch.arange(9.0)[times].clamp(max=5)

    layer = nn.Linear(6, 3)
    text = names_causes(failed(loss, torch.ones(6, 6), torch.zeros(6).long()))
    assert "the size 3 comes from chunk_1_2, and the size 6 comes from the input times" in text


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(5, 2)),
            "size 4 comes from parameter 0.weight, and the size 5 comes from parameter 2.weight",
        ),
        (
            nn.Sequential(nn.Conv1d(4, 3, 1), nn.BatchNorm1d(5)),
            "size 3 comes from parameter 0.weight, and the size 5 comes from buffer 1.running_mean",
        ),
        (
            nn.Sequential(nn.Conv1d(4, 3, 1), nn.Flatten(), nn.Linear(9, 1)),
            "size 12 comes from flatten_1_2, and the size 9 comes from parameter 2.weight",
        ),
        (
            lambda x: torch.cat([x[:1].transpose(1, 2), x[..., :3].transpose(1, 2)]),
            "size 4 comes from the input x, and the size 3 comes from getitem_2_3",
        ),
        (
            lambda x: F.cross_entropy(x.view(8, 4), torch.zeros(2).long()),
            "size 8 comes from view_1_1, and the size 2 comes from zeros_1_2",
        ),
        (
            lambda x: torch.einsum("bij,jk->bik", x, torch.ones(3, 4)),
            "size 4 comes from the input x, and the size 3 comes from ones_1_1",
        ),
        (lambda x: x[:, :3].reshape(2, 4, 4), "size 3 comes from getitem_1_1"),
        (
            lambda x: (x * torch.from_numpy(np.ones(4))).relu() @ x,
            "dtype float64 comes from constant, and the dtype float32 comes from the input x",
        ),
        (
            lambda x: x.half().relu() @ torch.ones(4, 4),
            "dtype float16 comes from half_1_1, and the dtype float32 comes from ones_1_3",
        ),
        (
            lambda x: x.to("meta").relu() + torch.ones(4).exp(),
            "device meta comes from to_1_1, and the device cpu comes from ones_1_3",
        ),
    ],
)
def test_what_does_not_match_is_followed_back(function, expected):
    assert expected in str(failed(function, torch.ones(2, 4, 4)).health).splitlines()[0]


def test_an_explanation_is_kept_in_a_file(tmp_path):
    log = failed(nn.Linear(3, 3), torch.ones(2))
    log.save(tmp_path / "failed.tl")
    assert str(tl.load(tmp_path / "failed.tl").health) == str(log.health)
    assert "The input input brings the size 2" in str(log.health)


@dataclass
class Scores:
    best: float


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * torch.inf).clone(), "Infinity began at mul_1_1"),
        (lambda x: -x.masked_fill(x < 0, -torch.inf), "Infinity began at neg_1_3"),
        (lambda x: np.log(x.numpy()), "NaN began outside torch: the result[0] is nan"),
        (lambda x: x.numpy() / 0, "Infinity began outside torch: the result[1] is inf"),
        (lambda x: {"a": [x, x.sum().item() * np.nan]}, "the result['a'][1] is nan"),
        (lambda x: Scores(np.float16(x[1].item() * 1e9)), "the result.best is inf"),
    ],
)
def test_a_result_that_is_not_finite_is_not_healthy(function, expected):
    health = tl.trace(function, torch.tensor([-1.0, 2.0])).health
    assert health.ok is False
    assert expected in str(health)


def test_masks_stay_healthy():
    for function in (
        lambda x: x.masked_fill(x < 0, -torch.inf),
        lambda x: x.masked_fill(x < 0, -torch.inf).numpy(),
        lambda x: x.masked_fill(x < 0, torch.inf).min(),
    ):
        assert tl.trace(function, torch.tensor([-1.0, 2.0])).health.ok


def test_a_view_whose_node_autograd_refuses_to_give_costs_no_explanation():
    layer = nn.Linear(2, 2)
    with torch.no_grad():
        layer.row = layer.weight[0]
        layer.weight += 1
    log = recorded(lambda: layer(torch.ones(2)).detach().sum().backward(), layer)
    assert "detach_1_3 cuts it" in str(log.health)
