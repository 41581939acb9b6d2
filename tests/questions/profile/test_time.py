"""Who is charged with time. The clock moves only when the model says so, so nothing is timed."""

import queue
import re
import threading
import types

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.rerun.tally import Tally
from torchlens_nb.graph.scopes import root_node, scope_of
from torchlens_nb.questions.profile.matching import _pair_up
from torchlens_nb.questions.profile.timing import Clock


class Time:
    """It has a lock, so undoing a run leaves it alone. Its lines count as a library's."""

    def __init__(self):
        self.lock, self.seconds = threading.Lock(), 0.0

    add = types.FunctionType(
        (lambda self, seconds: setattr(self, "seconds", self.seconds + seconds)).__code__,
        {"__name__": "torch"},
    )


now = Time()
spend = now.add


@pytest.fixture(autouse=True)
def _scripted_clock(monkeypatch):
    monkeypatch.setattr(Clock, "read", lambda self: now.seconds)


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
    first, _, *slowest = (" ".join(line.split()) for line in str(log).splitlines()[:5])
    assert first.startswith("127 s forward, 36 s backward")
    assert slowest[0].endswith("between ops spend(100) 100 s (61%)")
    assert slowest[1] == "1.0 Costly 48 s (29%)"


def test_the_first_run_is_a_warm_up_and_the_spread_is_of_the_rest():
    seconds, runs = [1000, 1000, 5, 5, 9, 9, 4, 4, 1000], Tally()
    log = tl.profile(lambda x: runs.append(1) or slow(x, seconds[len(runs) - 1], 0), ones())
    assert log.seconds == log["slow_1_1"].seconds == 5
    assert "median of 3 runs on cpu · forward 4 s to 9 s" in str(log)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        spend(0.04)
        return torch.ones(2)


def between(log):
    lines = log.recording.document.profile.between
    return {line.source.text: round(line.seconds, 3) for line in lines}


def test_the_time_of_a_loader_is_at_the_users_line():
    loader, model = torch.utils.data.DataLoader(Rows(), batch_size=4), Costly(forward=0.01)

    def step():
        batch = next(iter(loader))
        spend(0.03)
        return model(batch)

    log = tl.profile(step)
    assert between(log) == {"spend(0.04)": 0.16, "spend(0.03)": 0.03}
    assert re.search(r"test_time.py:\d+ between ops spend\(0.04\) +160 ms \(80%\)", str(log))


def test_a_call_that_uses_up_an_iterator_is_measured_once():
    batches = iter(torch.utils.data.DataLoader(Rows(), batch_size=4))
    model = Costly(forward=0.01)
    log = tl.profile(lambda: model(next(batches)))
    assert (between(log), log["slow_1"].seconds) == ({"spend(0.04)": 0.16}, pytest.approx(0.01))
    assert (log.peak_bytes, len(list(batches))) == (None, 1)
    assert any("Measured once" in notice for notice in log.notices)


def test_an_idle_iterator_changes_nothing():
    model = nn.Sequential(Costly(forward=1))
    model.unused = iter([1])
    log = tl.profile(model, ones())
    assert (log.notices, log.modules["0"].seconds, log.peak_bytes) == ((), 1, 16)
    assert (log.recording.document.name, log.recording.document.ops[0].name) == (
        "Sequential",
        "input",
    )


def test_one_slow_block_is_not_hidden_among_its_like():
    model = nn.Module()
    model.blocks = nn.Sequential(*(Costly(forward=10 if at == 3 else 1) for at in range(6)))
    log = tl.profile(lambda x: nn.Sequential(model.blocks)(x), ones())
    slowest = [" ".join(line.split()) for line in str(log).splitlines()[2:4]]
    assert slowest[0].endswith("0.3 Costly 10 s (67%)")
    assert slowest[1].endswith(".* Costly ×5 5 s (33%)")
    assert list(log.summary().to_pandas().seconds)[-3:] == pytest.approx([3, 10, 2])


@pytest.mark.parametrize("counts", [False, True])
def test_the_real_compiled_call_is_timed(counts):
    def backend(graph, inputs):
        spend(100)
        return lambda *args: spend(1) or graph(*args)

    def run(x):
        state.name += "a" * counts
        return x + len(state.name)

    state = types.SimpleNamespace(name="")
    log = tl.profile(torch.compile(run, backend=backend), ones())
    torch.compiler.reset()
    assert str(log).startswith(f"{101 if counts else 1} s as compiled")
    assert [finding.code for finding in log.findings] == ["recompiling"] * counts
    assert state.name == "a" * counts


def test_what_observing_adds_is_taken_out(monkeypatch):
    monkeypatch.setattr(Clock, "read", lambda self: spend(2e-6) or now.seconds)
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


@pytest.mark.needs("torch.jit.trace")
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


def test_a_call_that_fails_when_it_is_repeated_says_so():
    batches = queue.Queue()
    batches.put(ones())
    log = tl.profile(lambda: batches.get_nowait().sum())
    assert (log.seconds, log.peak_bytes) == (None, None)
    assert "raised Empty when it was repeated" in str(log)
