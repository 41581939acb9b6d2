"""The run is as it would have been, none passes wrongly, and no file is lost."""

import signal
import subprocess
import sys
import threading
import tracemalloc
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.questions.watch.loops import Log, fault_of, mlp, seed, sgd, train
from torchlens_nb.questions.watch.check import Checker


def fit(model, optimizer, steps, scale=lambda step: 1):
    train(optimizer, lambda i: model(torch.randn(8, 4)).mul(scale(i)).square().mean(), steps)


@pytest.mark.compat
@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_teacher_keeps_its_fused_path(is_listed, whole):
    def losses(is_watched):
        seed()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        teacher = (nn.TransformerEncoder(layer, 2) if whole else layer).eval()
        model, padding, found = nn.Linear(8, 8), torch.arange(5) >= torch.tensor([[5], [2]]), []

        def loss_at(step):
            y = model(x := torch.randn(2, 5, 8))
            with torch.no_grad():
                target = teacher(x, src_key_padding_mask=padding)
            found.append((loss := (y - target).square().mean()).item())
            return loss

        with tl.watch(model if is_listed else None) if is_watched else nullcontext():
            train(sgd(model), loss_at, 3)
        return found

    assert losses(True) == losses(False)


def test_threads_with_a_watch_each():
    runs = []

    def work(steps):
        model = nn.Linear(4, 1)
        with tl.watch() as run:
            fit(model, sgd(model), steps)
        runs.append((run.steps, run.notices, run.history.layers))

    for _ in range(4):
        threads = [threading.Thread(target=work, args=(steps,)) for steps in (3, 20)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert sorted(runs) == [(3, (), [""])] * 4 + [(20, (), [""])] * 4


def test_kept_predictions_hold_little_of_ours():
    model = nn.Linear(4, 3)
    with tl.watch(model):
        fit(model, sgd(model), 3)
        tracemalloc.start()
        kept = [model(torch.ones(2, 4)).argmax(1) for _ in range(200)]
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert size / len(kept) < 4000


def test_what_is_odd_but_harmless_stops_nothing():
    class FullDisk:
        def add_scalar(self, *arguments):
            raise OSError(28, "No space left on device")

    model = nn.Linear(4, 1).double()
    model.register_buffer("placeholder", torch.tensor(torch.nan))
    with warnings.catch_warnings(action="error"), tl.watch(writer=FullDisk()) as run:
        train(sgd(model), lambda _: model(torch.ones(4).double()).sum() + 1e40, 3)
    assert (run.fault, run.history.loss.tolist()) == (None, [1e40] * 3)
    assert [notice.split()[1] for notice in run.notices] == ["buffer", "writer"]


def test_a_failure_of_ours_is_a_notice(monkeypatch, own_errors):
    model = mlp()
    monkeypatch.setattr(Checker, "check", None)
    with pytest.warns(tl.TorchLensWarning, match="watch_incomplete"), tl.watch(model) as run:
        fit(model, sgd(model), 3)
    assert "TypeError" in run.notices[0]
    assert not run.passed
    own_errors.clear()


def test_later_faults_are_listed_when_the_loop_goes_on(tmp_path):
    model = nn.Linear(4, 1)

    def loss_at(step):
        return model(torch.ones(4)).sum() + Log()(torch.tensor(-1.0 if step in (2, 3, 6) else 1.0))

    with pytest.warns(match="Step 2"), tl.watch(on_fault="continue") as run:
        train(sgd(model), loss_at, 9)
    for each in (run, tl.load(run.save(tmp_path / "run.tl"))):
        assert [(fault.step, fault.reproduced) for fault in each.faults] == [(2, True), (6, True)]


def test_a_state_that_becomes_infinite_is_a_fault():
    model = nn.Linear(4, 1)
    with pytest.raises(tl.TrainingFault, match="state exp_avg_sq"), tl.watch() as run:
        fit(model, torch.optim.Adam(model.parameters()), 6, lambda i: 1e12 if i == 3 else 1)
    assert (run.fault.step, run.fault.kind) == (3, "optimizer")
    assert model.weight.isfinite().all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_a_validation_that_gives_nan_is_a_finding(mode):
    model = nn.Sequential(Log(), nn.Linear(4, 1))
    with tl.watch() as run:
        train(sgd(model), lambda _: model(torch.rand(2, 4) + 1).sum(), 3)
        with mode():
            for row in range(9):
                model.eval()(torch.full((2, 4), 6.5 - row))
    (finding,) = run.findings
    assert (finding.code, finding.step, finding.op.func_name) == ("validation_nan", 2, "log")
    assert finding.numbers == {"bad_calls": 2, "calls": 9}
    assert not str(run).startswith("No NaN")


def test_a_weight_outside_the_model_is_checked():
    model, temperature = nn.Linear(4, 1), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], 0.01)
    run = fault_of(model, lambda _: model(torch.ones(4)).sum() + temperature.sqrt(), 2, optimizer)
    assert (run.fault.step, run.fault.trace.health.first_bad.func_name) == (0, "sqrt")
    assert temperature == 0


def test_a_graph_that_is_carried_over_is_explained():
    model, hidden = nn.RNNCell(4, 4), torch.zeros(1, 4)

    def loss_at(step):
        nonlocal hidden
        hidden = model(torch.ones(1, 4), hidden)
        return hidden.sum()

    with pytest.raises(RuntimeError, match="second time"), tl.watch() as run:
        train(sgd(model), loss_at, 3)
    assert (run.fault.step, run.fault.reproduced) == (1, True)
    assert "earlier step" in str(run.fault)


def test_a_closure_that_runs_without_gradients_is_explained():
    class Blind(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            closure()

    model = nn.Linear(4, 1)
    with pytest.raises(RuntimeError, match="does not require grad"), tl.watch() as run:
        Blind(model.parameters()).step(lambda: model(torch.ones(4)).sum().backward())
    assert "no_grad" in str(run.fault)


def test_the_file_says_how_the_run_ended_and_an_earlier_one_is_kept(tmp_path):
    model, path = nn.Linear(4, 1), tmp_path / "run.tl"
    with pytest.raises(RuntimeError), tl.watch(path=path):  # noqa: PT012
        fit(model, sgd(model), 3)
        raise RuntimeError("a worker died")
    for steps in (2, 1):
        with tl.watch(path=path):
            fit(model, sgd(model), steps)
    runs = [tl.load(tmp_path / name) for name in ("run.1.tl", "run.2.tl", "run.tl")]
    assert [(run.steps, run.passed) for run in runs] == [(3, False), (2, True), (1, True)]
    assert "a worker died" in str(runs[0])


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGTERM to catch")
def test_a_terminated_job_saves_and_then_dies(tmp_path):
    job = """
import signal, torch, torchlens_nb as tl
weight = torch.ones(1, requires_grad=True)
with tl.watch(path="run.tl"):
    for step in range(9):
        step == 7 and signal.raise_signal(signal.SIGTERM)
        weight.square().sum().backward()
        weight.data -= 0.1 * weight.grad
        weight.grad = None
"""
    assert subprocess.run([sys.executable, "-c", job], cwd=tmp_path).returncode == -signal.SIGTERM
    run = tl.load(tmp_path / "run.tl")
    assert (run.verdict.headline, run.passed) == ("Terminated by SIGTERM after 6 steps", False)


@pytest.mark.usefixtures("stand_in")
class TestOnADevice:
    def test_an_ordinary_step_reads_the_device_once(self, device, stand_in):
        model = mlp().to(device)
        optimizer, x = sgd(model), torch.randn(30, 8, 4).to(device)
        with tl.watch() as run:
            train(optimizer, lambda i: model(x[i]).softmax(-1).square().mean(), 4)
            stand_in.reset()
            train(optimizer, lambda i: model(x[i + 4]).softmax(-1).square().mean(), 16)
            assert stand_in.host_reads == 16
        assert (run.state.checkups, len(run.state.prints), run.notices) == ([1], 20, ())

    @pytest.mark.parametrize(("bad", "named"), [("id", "embedding"), ("label", "cross_entropy")])
    def test_what_kills_the_device_is_named(self, device, bad, named):
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)).to(device)

        def loss_at(step):
            ids, labels = (
                torch.tensor([1, 7 if (step, it) == (3, bad) else 2]) for it in ("id", "label")
            )
            return nn.functional.cross_entropy(model(ids.to(device)), labels.to(device))

        with pytest.raises(RuntimeError, match="device-side"), tl.watch() as run:
            train(sgd(model), loss_at, 6)
        assert str(run).startswith(f"Step 3: {named}")
        assert "index 7 is out of range" in str(run)

    def test_a_cuda_graph_is_left_alone(self, device, stand_in):
        model, x = nn.Linear(4, 1).to(device), torch.ones(2, 4).to(device)
        optimizer = sgd(model)
        with pytest.warns(match="CUDA graph"), tl.watch() as run:  # noqa: PT031
            train(optimizer, lambda _: model(x).sum(), 3)
            stand_in.is_capturing = True
            train(optimizer, lambda _: model(x).sum(), 1)
            stand_in.is_capturing = False
        assert (run.steps, run.fault) == (3, None)

    def test_labels_that_the_loss_code_moves_to_the_device(self, device):
        model = nn.Linear(4, 3).to(device)

        def loss_at(step):
            x, labels = torch.randn(16, 4), torch.randint(3, (16,))
            return nn.functional.cross_entropy(model(x.to(device)), labels.to(device))

        with tl.watch() as run:
            train(sgd(model, 0.1), loss_at, 200)
        assert ([it.code for it in run.findings], run.notices) == (["not_learning"], ())
