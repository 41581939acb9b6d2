"""Who is charged with time. The clock moves only when the model says so, so nothing is timed."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from torchlens_nb.graph.scopes import root_node, scope_of
from torchlens_nb.questions.profile.matching import _pair_up
from torchlens_nb.questions.profile.timing import Clock

now = [0.0]


@pytest.fixture(autouse=True)
def _scripted_clock(monkeypatch):
    monkeypatch.setattr(Clock, "read", lambda self: now[0])


def spend(seconds):
    now[0] += seconds


@torch.library.custom_op("torchlens_nb_tests::slow", mutates_args=())
def slow(x: torch.Tensor, forward: float, backward: float) -> torch.Tensor:
    spend(forward)
    return x.clone()


slow.register_autograd(
    lambda ctx, grad: (spend(ctx.seconds) or grad, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "seconds", inputs[2]),
)


class Costly(nn.Module):
    def __init__(self, python=0.0, forward=0.0, backward=0.0):
        super().__init__()
        self.python, self.costs = python, (forward, backward)

    def forward(self, x):
        spend(self.python)
        return slow(x, *self.costs).relu()


class Idle(nn.Module):
    def forward(self, x):
        spend(100)
        return x


def ones():
    return torch.ones(2, requires_grad=True)


def times(record):
    return round(record.seconds, 6), round(record.backward_seconds, 6)


def test_each_op_and_module_has_its_own_time():
    model = nn.Sequential(Costly(1, 2, 4), nn.Sequential(Costly(8, 16, 32), Idle()))
    log = tl.profile(model, ones(), backward=torch.sum)
    assert [times(op) for op in log.find(tl.func("slow"))] == [(2, 4), (16, 32)]
    assert [times(op) for op in log.find(tl.func("relu"))] == [(0, 0), (0, 0)]
    assert {address: times(module) for address, module in log.modules.items()} == {
        "": (127, 36),
        "0": (3, 4),
        "1": (124, 32),
        "1.0": (24, 32),
        "1.1": (100, 0),
    }
    assert times(root_node(log.recording)) == times(log) == (127, 36)
    boxes = [node for node in scope_of(log.recording, "0").nodes if node.kind == "module"]
    assert [times(box) for box in boxes] == [(3, 4), (124, 32)]
    assert list(log.summary().to_pandas().seconds) == pytest.approx([127, 3, 124, 24, 100])
    first, slowest = str(log).splitlines()[:2]
    assert first.startswith("127 s forward, 36 s backward")
    assert "100 s (61%) · 1.1 · Idle · mostly Python" in slowest


def test_the_first_run_is_a_warm_up_and_the_spread_is_of_the_rest():
    seconds = iter([1000, 1000, 5, 5, 9, 9, 4, 4])
    log = tl.profile(lambda x: slow(x, next(seconds), 0), ones())
    assert log.seconds == log["slow_1_1"].seconds == 5
    assert "median of 3 runs on cpu · forward 4 s to 9 s" in str(log)


def test_what_observing_adds_is_taken_out(monkeypatch):
    monkeypatch.setattr(Clock, "read", lambda self: spend(2e-6) or now[0])
    model = nn.Sequential(*(Costly(python=20e-6, forward=20e-6) for _ in range(20)))
    assert tl.profile(model, ones()).seconds == pytest.approx(20 * 40e-6, rel=0.01)


def test_ops_that_only_the_first_run_made_do_not_shift_the_rest():
    table = {}

    def run(x):
        if not table:
            table["scale"] = torch.ones(2).cumsum(0)
        x.sum().item()
        return slow(x * table["scale"], 3, 0)

    log = tl.profile(run, ones())
    assert {op.func_name: op.seconds for op in log.ops if op.seconds} == {"slow": 3}
    assert any("did not make the same calls" in notice for notice in log.notices)


def test_a_long_run_is_matched_past_each_difference():
    ours = ["linear", "relu", "add"] * 2000 + ["extra"] + ["linear", "relu", "add"] * 2000
    theirs = ["ones"] + ["linear", "relu", "add"] * 4000
    assert _pair_up(ours, theirs) == [(at + (at >= 6000), at + 1) for at in range(12_000)]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_code_outside_python_has_its_modules_time_or_none():
    scripted = torch.jit.trace(Costly(forward=5), ones())
    log = tl.profile(lambda x: torch.vmap(torch.sin)(scripted(x)) + 1, ones())
    assert [op.seconds for op in log.find(tl.func("opaque"))] == [5, None]
    assert log.seconds == 5


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.neg()

    @staticmethod
    def backward(ctx, grad):
        spend(7)
        return -grad


def test_the_backward_of_a_custom_function_goes_to_its_op():
    log = tl.profile(lambda x: Custom.apply(x.sin()).sum(), ones(), backward=True)
    assert {op.func_name: op.backward_seconds for op in log if op.backward_seconds} == {"neg": 7}


@pytest.mark.parametrize("reentrant", [False, True])
def test_running_a_checkpoint_again_is_backward_time_of_its_block(reentrant):
    blocks = nn.ModuleList([Costly(0, 1, 10), Costly(0, 2, 20)])

    def run(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x.sum()

    log = tl.profile(run, ones(), backward=True)
    assert [times(log.modules[name]) for name in ("Costly", "Costly_2")] == [(1, 11), (2, 22)]


def test_a_backward_pass_inside_the_call_is_split_off_too():
    log = tl.profile(lambda x: slow(x, 1, 2).sum().backward(), ones())
    assert times(log) == times(log["slow_1_1"]) == (1, 2)


def test_a_call_that_cannot_be_repeated_says_so():
    batches = iter([ones()])
    log = tl.profile(lambda: next(batches).sum())
    assert (log.seconds, log.peak_bytes) == (None, None)
    assert "raised StopIteration when it was repeated" in str(log)
