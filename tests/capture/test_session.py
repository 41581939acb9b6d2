"""Tracing changes nothing, leaves nothing, and explains a failure."""

import copy
import gc
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net, assert_nothing_installed, codes, labels
from torchlens_nb.options import CaptureOptions


def noisy():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.RReLU())


@pytest.mark.parametrize("fill", [1.0, float("nan")])
def test_output_random_state_and_buffers_end_as_after_a_plain_call(fill):
    plain, x = noisy(), torch.randn(4, 3) * fill
    traced = copy.deepcopy(plain)
    torch.manual_seed(1)
    expected, state = plain(x), torch.get_rng_state()
    torch.manual_seed(1)
    log = tl.trace(traced, x)
    assert log.verify().ok
    torch.testing.assert_close(
        (log.output, torch.get_rng_state(), traced.state_dict()),
        (expected, state, plain.state_dict()),
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    assert log.output.requires_grad
    assert_nothing_installed()


@pytest.mark.parametrize("as_function", [False, True])
def test_restore_state(as_function):
    def run(self, x):
        self.steps = self.steps + random.random()
        return self.inner(x)

    model, x = Net(run, inner=noisy(), steps=nn.Buffer(torch.zeros(()))), torch.randn(4, 3)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    python_state = random.getstate()
    target = (lambda x: model(x)) if as_function else model
    log = tl.trace(target, x, options=CaptureOptions(restore_state=True))
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before)
    assert random.getstate() == python_state
    assert log.verify().ok
    log.output.sum().backward()


def broken():
    return nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.ReLU(), nn.Linear(5, 2)))


def test_the_failing_call_is_a_node():
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        tl.trace(broken(), torch.ones(2, 3))
    log = caught.value.partial_log
    failed = log.failed_op
    assert (log.outcome, log.health.ok) == ("failed", False)
    assert (failed.label, failed.module, list(failed.parents)) == (
        "linear_2_3",
        "1.1",
        ["relu_1_2"],
    )
    for fact in ("1.1.weight", "float32", "cpu", "test_session.py"):
        assert fact in str(failed)
    assert log["relu_1"].out.shape == (2, 4)
    assert_nothing_installed()


def test_on_error_return():
    options = CaptureOptions(on_error="return")
    assert tl.trace(broken(), torch.ones(2, 3), options=options).failed_op.func_name == "linear"
    with tl.record(options=options) as log:
        broken()(torch.ones(2, 3))
    assert log.failed_op.module == "Sequential.1.1"


def test_a_python_error_is_blamed_on_its_module_and_line_and_not_on_a_caught_one():
    def run(self, x):
        try:
            x.view(7)
        except RuntimeError:
            x = x + 1
        raise ValueError("too short")

    with pytest.raises(ValueError, match="too short") as caught:
        tl.trace(nn.Sequential(nn.ReLU(), Net(run)), torch.ones(2))
    log = caught.value.partial_log
    assert labels(log) == ["input_1", "relu_1_1", "add_1_2", "forward_1_3"]
    assert (log.failed_op.module, list(log.failed_op.parents)) == ("1", ["relu_1_1"])
    assert "too short" in log.recording.document.ops[-1].source.text


def test_an_interrupt_is_never_swallowed():
    def run(self, x):
        x + 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        tl.trace(nn.Sequential(Net(run)), torch.ones(1), options=CaptureOptions(on_error="return"))
    assert caught.value.partial_log.failed_op.module == "0"
    assert_nothing_installed()


def test_captures_do_not_nest():
    with pytest.raises(tl.UsageError, match="already running"), tl.record():
        tl.trace(torch.sin, torch.ones(1))
    assert_nothing_installed()


def test_other_threads_are_not_recorded():
    other = nn.Linear(2, 2)

    def run(x):
        thread = threading.Thread(target=lambda: other(torch.ones(2)).exp())
        thread.start()
        thread.join()
        return x + 1

    log = tl.trace(run, torch.ones(2))
    assert labels(log) == ["input_1", "add_1_1", "output_1"]
    assert (log.outcome, log.num_params) == ("complete", 0)


def test_work_handed_to_another_thread_is_told():
    with ThreadPoolExecutor(1) as pool:
        model = Net(lambda self, x: pool.submit(self.fc, x).result() + 1, fc=nn.Linear(2, 2))
        log = tl.trace(model, torch.ones(2))
    assert (log.outcome, codes(log)) == ("partial", ["other_thread"])


@pytest.mark.parametrize("backward", [None, torch.sum])
def test_dropping_a_trace_frees_its_tensors_without_a_collection(backward):
    gc.disable()
    try:
        log = tl.trace(noisy(), torch.randn(4, 3), backward=backward)
        str(log.health), log.verify()
        held = [weakref.ref(op.out) for op in log.ops] + [weakref.ref(log.output)]
        del log
        assert [reference() for reference in held] == [None] * len(held)
    finally:
        gc.enable()


def test_tracing_does_not_load_the_compiler():
    script = (
        "import sys, torch, torchlens_nb as tl\n"
        "tl.trace(lambda x: torch.nn.Parameter(x) + 1, torch.ones(1))\n"
        "print('torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_a_module_that_only_another_thread_calls_is_told():
    with ThreadPoolExecutor(1) as pool:
        log = tl.trace(lambda x: pool.submit(nn.Tanh(), x * 2).result() + 1, torch.ones(2))
    assert (log.outcome, codes(log)) == ("partial", ["other_thread"])


def test_batches_from_workers_are_inputs():
    model, data = nn.Linear(3, 2), torch.randn(4, 3)
    with tl.record(model) as log:
        for batch in torch.utils.data.DataLoader(data, batch_size=2, num_workers=1):
            model(batch)
    assert log.outcome == "complete"
    assert torch.equal(torch.cat([op.out for op in log.ops if op.is_input]), data)
    assert log.verify().ok


def test_the_traceback_has_none_of_the_observers_frames():
    with pytest.raises(RuntimeError) as caught:
        tl.trace(broken(), torch.ones(2, 3))
    names = [entry.name for entry in caught.traceback]
    assert names[-1] == "forward"
    assert not {"run", "_record", "__torch_function__"} & set(names)


def test_a_failure_inside_torchs_own_modules_has_the_callers_line():
    with pytest.raises(AssertionError) as caught:
        tl.trace(nn.TransformerEncoderLayer(8, 2, 16), torch.randn(3, 7))
    assert "TransformerEncoderLayer" in caught.value.partial_log.failed_op.source.text


def test_a_message_that_is_not_valid_text_can_be_saved(tmp_path):
    def run():
        raise OSError("no file \udcff")

    log = tl.trace(run, options=CaptureOptions(on_error="return"))
    assert log.recording.document.failure.message == r"no file \udcff"


def test_slips_in_the_call_are_named():
    with pytest.raises(tl.UsageError, match="not its class"):
        tl.trace(nn.ReLU, torch.ones(1))
    with pytest.raises(TypeError) as caught:
        tl.trace(nn.ReLU(), torch.ones(1), on_error="return")
    assert "CaptureOptions" in caught.value.__notes__[0]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("scale", "skipped"), [(2.0, False), (2.0**20, True)])
def test_a_mixed_precision_training_step(fused, scale, skipped):
    torch.manual_seed(0)
    model, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu", init_scale=scale)
    optimiser = torch.optim.Adam(model.parameters(), fused=fused)
    with tl.record(model) as log:
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(4, 3)).float().square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    assert log.verify().ok
    assert log.health.ok
    assert ("skipped" in str(log.health)) is skipped


def test_an_optimiser_step_needs_no_notice():
    model = nn.Linear(3, 3)
    with tl.record(model) as log:
        model(torch.ones(3)).sum().backward()
        torch.optim.Adam(model.parameters()).step()
    assert codes(log) == []
