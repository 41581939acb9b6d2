"""Parts that run where the tracer cannot look."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.capture.helpers import Net, ancestors, codes, labels

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def mix(a: torch.Tensor, b: torch.Tensor, unused: torch.Tensor):
    first = a.exp()
    return first, first * b


def bump(a: torch.Tensor):
    a[0].add_(1)


@pytest.mark.needs("torch.jit.script")
@pytest.mark.parametrize(
    "freeze", [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, torch.ones(3))]
)
def test_a_scripted_module_is_one_opaque_op(freeze):
    model = nn.Sequential(nn.ReLU(), freeze(nn.Sequential(nn.Linear(3, 3), nn.Tanh())), nn.ReLU())
    x = torch.randn(3)
    log = tl.trace(model, x)
    assert labels(log) == ["input_1", "relu_1_1", "opaque_1_2", "relu_2_3", "output_1"]
    assert list(log["1"].parents) == ["relu_1_1"]
    assert len(log["1"].params) == 2
    assert log.outcome == "partial"
    assert "TorchScript" in log.notices[0]
    assert torch.equal(log.output, model(x))


@pytest.mark.needs("torch.jit.script")
def test_a_scripted_function_has_the_edges_that_it_really_has():
    scripted = torch.jit.script(mix)
    log = tl.trace(lambda a, b, c: sum(scripted(a, b, c)), *torch.randn(3, 2))
    assert ancestors(log, "output_1") >= {"input_1", "input_2", "opaque_1_1"}
    assert not log["input_3"].children
    assert log.outcome == "partial"
    assert log.verify().ok


@pytest.mark.needs("torch.jit.script")
def test_a_scripted_write_is_seen():
    scripted = torch.jit.script(bump)

    def run(x):
        h = x * 2
        scripted(h)
        return h * 1

    log = tl.trace(run, torch.ones(2))
    assert log["mul_1"].out.tolist() == [2, 2]
    assert log[log["mul_2"].parents[0]].out.tolist() == [3, 2]
    assert log.verify().ok


@pytest.mark.needs("torch.jit.script")
def test_nan_is_followed_through_an_opaque_op():
    scripted = torch.jit.script(mix)
    log = tl.trace(lambda x: scripted(x.log(), x, x)[1], -torch.ones(2))
    assert log.health.first_bad.label == "log_1_1"


@pytest.mark.parametrize(
    "run",
    [
        torch.vmap(lambda row: row.sin().sum()),
        torch.func.grad(lambda x: x.sin().sum()),
        lambda x: torch.from_numpy(np.sin(x.numpy())),
        lambda x: torch.tensor(np.sin(x.numpy())),
        lambda x: torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0],
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
    ids=["vmap", "func.grad", "from_numpy", "tensor", "autograd.grad", "cond"],
)
def test_no_gap_is_silent(run):
    x = torch.rand(2, 3)
    log = tl.trace(lambda x: run(x + 1) * 2, x)
    assert torch.equal(log.output, run(x + 1) * 2)
    assert "add_1_1" in ancestors(log, "output_1")
    assert (log.outcome, codes(log)[0]) == ("partial", "opaque")


def test_a_compiled_module_is_seen_into_and_is_compiled_again_afterwards():
    graphs = []
    inner = torch.compile(nn.Linear(2, 2), backend=lambda graph, _: graphs.append(graph) or graph)
    model = Net(lambda self, x: self.inner(x).relu(), inner=inner)
    log = tl.trace(model, torch.ones(2))
    assert labels(log) == ["input_1", "linear_1_1", "relu_1_2", "output_1"]
    assert (codes(log), graphs) == (["compiled"], [])
    model(torch.ones(2))
    assert len(graphs) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_recorded_once_and_still_differentiates(reentrant):
    model = Net(lambda s, x: checkpoint(s.fc, x, use_reentrant=reentrant).sum(), fc=nn.Linear(2, 2))
    with tl.record(model) as log:
        model(torch.ones(2).requires_grad_()).backward()
    assert len(log.find(tl.func("linear"))) == 1
    assert (log.outcome, codes(log)) == ("complete", [])
    assert model.fc.bias.grad.tolist() == [1, 1]


def test_a_custom_function_that_returns_its_input_keeps_the_edge():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, grad: -grad)

    log = tl.trace(lambda x: Reverse.apply(x * 2) + 1, torch.ones(2, requires_grad=True))
    assert "mul_1_1" in ancestors(log, "output_1")
    assert log.outcome == "complete"


def test_a_model_may_set_dispatch_modes_aside():
    def run(x):
        with torch.utils._python_dispatch._disable_current_modes():
            return x + 1

    assert tl.trace(run, torch.ones(1)).output.item() == 2
