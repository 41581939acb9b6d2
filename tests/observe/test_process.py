"""The process comes out of any capture as it went in, and our own faults never end the run."""

import gc
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.capture.helpers import Net, assert_nothing_installed, codes, labels
from tests.scripts import run_script
from torchlens_nb.capture.nonfinite import finite
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.values.keeping import ValueKeeper
from torchlens_nb.observe import interrupts
from torchlens_nb.observe.observer import Listener, Observer
from torchlens_nb.options import CaptureOptions


def process_state():
    hooks = {k: len(v) for k, v in vars(nn.modules.module).items() if isinstance(v, dict)}
    return (
        hooks,
        gc.get_threshold(),
        list(warnings.filters),
        list(sys.meta_path),
        signal.getsignal(signal.SIGINT),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        _python_dispatch.is_in_torch_dispatch_mode(),
        torch.is_grad_enabled(),
    )


def interrupt_at(moment, run):
    """Send SIGINT at that event of the profiler, and return how many events there were."""
    events = 0

    def count(frame, event, arg):
        nonlocal events
        events += 1
        if events == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        run()
    finally:
        sys.setprofile(None)
    return events


@pytest.mark.parametrize("way", ["trace", "backward", "record"])
def test_an_interrupt_at_any_moment_is_raised_and_breaks_nothing(way, ctrl_c):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(inplace=True))
    x, options = torch.randn(3, 2), CaptureOptions(on_error="return")

    def run():
        if way == "record":
            with tl.record(model, options=options):
                model(x).view(torch.tensor(6)).sum().backward()
        else:
            tl.trace(model, x, backward=torch.sum if way == "backward" else None, options=options)

    run()
    before = process_state()
    # The last events are those of the measuring itself, and their number varies a little.
    moments = range(1, interrupt_at(0, run) - 60)
    for moment in random.Random(0).sample(moments, 250):
        with pytest.raises(KeyboardInterrupt):
            interrupt_at(moment, run)
        gc.collect(1)
        assert process_state() == before, moment
        assert not any(weight._backward_hooks for weight in model.parameters()), moment
    assert tl.trace(model, x).verify().ok


def test_an_interrupt_in_the_models_own_code_is_raised_at_once(ctrl_c):
    def run(x):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return x + 1

    assert tl.trace(run, torch.ones(1)).output == 2


def test_a_second_interrupt_does_not_wait(ctrl_c, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE_SECONDS", 0)
    passed = []

    def stuck(tensor):
        for press in range(2):
            signal.raise_signal(signal.SIGINT)
            passed.append(press)
            time.sleep(0.02)

    with pytest.raises(KeyboardInterrupt):
        tl.trace(torch.sin, torch.ones(1), intervene=tl.when(tl.func("sin"), stuck))
    assert passed == [0]
    assert_nothing_installed()


def test_captures_that_overlap_on_threads_leave_the_process_as_it_was():
    graphs = []
    compiled = torch.compile(lambda x: x * 3, backend=lambda g, _: graphs.append(g) or g.forward)
    before = process_state()
    first_in, second_in = threading.Event(), threading.Event()

    def first(x):
        first_in.set()
        second_in.wait(60)
        return x + 1

    def second(x):
        second_in.set()
        started.result(60)
        return compiled(x)

    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(tl.trace, first, torch.ones(1))
        first_in.wait(60)
        assert labels(tl.trace(second, torch.ones(1)))[1] == "mul_1_1"
    assert (process_state(), graphs) == (before, [])
    compiled(torch.ones(1))
    assert len(graphs) == 1


def test_a_mode_that_the_block_enters_stays_and_ours_goes():
    with tl.record():
        mode = torch.device("meta").__enter__()
    assert torch.ones(1).is_meta
    mode.__exit__(None, None, None)
    assert_nothing_installed()


def test_the_compiler_may_be_imported_in_the_middle_of_a_run():
    script = """if True:
        import sys, torch, torchlens_nb as tl
        def run(x):
            assert "torch._dynamo" not in sys.modules
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        print(*(op.func_name for op in tl.trace(run, torch.ones(2)).ops))
        graphs = []
        torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
        print(len(graphs))
    """
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["input sum gt cond output", "1"]


def test_another_thread_may_be_in_the_middle_of_importing_the_compiler(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""if True:
        import sys, threading, torch, torchlens_nb as tl
        halfway, go_on = threading.Event(), threading.Event()
        def hold(event, arguments):
            if event == "import" and arguments[0].startswith("torch._dynamo."):
                halfway.set()
                go_on.wait()
        sys.addaudithook(hold)
        threading.Thread(target=__import__, args=["torch._dynamo"], daemon=True).start()
        halfway.wait()
        print(tl.trace(torch.nn.ReLU(), torch.ones(1)).health.ok)
    """)
    assert run_script(script, tmp_path).split() == ["True"]


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_a_capture_inside_a_transform_is_refused(transform):
    with pytest.raises(tl.UsageError, match="function transform"):
        transform(lambda x: tl.trace(torch.sum, x).output)(torch.ones(2))


def test_an_observer_installs_only_what_its_listeners_need():
    entered = []

    class Modules(Listener):
        def module_entered(self, module, args, frame):
            entered.append(type(module))
            return (-args[0],)

    with Observer([Modules()]):
        assert torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack() == 0
        assert nn.ReLU()(torch.tensor(-2.0)) == 2
    assert entered == [nn.ReLU]
    assert_nothing_installed()


@pytest.mark.parametrize("size", [4, 3000])
def test_the_check_is_not_disturbed_by_autocast(size):
    def run(x):
        for _ in range(finite.WINDOW_OPS):
            x = x * 1
        return x.log()

    with torch.autocast("cpu", torch.bfloat16):
        log = tl.trace(run, -torch.ones(size).half())
    assert (log.health.first_bad.func_name, codes(log)) == ("log", [])


def fail(*args, **kwargs):
    raise ZeroDivisionError


@pytest.mark.parametrize("size", [4, 3000, 30_000])
def test_a_check_that_fails_is_told_and_is_not_called_healthy(size, monkeypatch):
    monkeypatch.setattr(finite.FiniteCheck, "_settle", fail)
    log = tl.trace(torch.log, -torch.ones(size))
    assert (log.outcome, codes(log), log.health.ok) == ("complete", ["check_failed"], None)


@pytest.mark.parametrize("method", [(Recorder, "add_plain_result"), (ValueKeeper, "op_recorded")])
def test_a_fault_in_recording_does_not_end_the_run(method, monkeypatch):
    sound = getattr(*method)

    def fail_at_exp(self, first, *rest):
        return fail() if getattr(first, "op", first).func == "exp" else sound(self, first, *rest)

    monkeypatch.setattr(*method, fail_at_exp)
    log = tl.trace(lambda x: x.exp() + 1, torch.zeros(1))
    assert (log.output, log.outcome, codes(log)) == (2, "partial", ["recording_failed"])
    assert not str(log.health).startswith("Healthy")


def test_an_error_in_the_users_own_selector_is_raised():
    with pytest.raises(ZeroDivisionError):
        tl.trace(lambda: torch.ones(1), save=tl.where(fail))


def test_recomputation_on_another_thread_is_no_gap():
    """An accelerator's backward pass runs on autograd's own threads."""
    model = Net(lambda s, x: checkpoint(s.fc, x, use_reentrant=False).sum(), fc=nn.Linear(2, 2))
    with tl.record(model) as log, ThreadPoolExecutor(1) as pool:
        pool.submit(model(torch.ones(2)).backward).result()
    assert (log.outcome, codes(log)) == ("complete", ["gradients_elsewhere"])


def test_an_old_trace_can_be_used_inside_a_block(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    old = tl.trace(model, torch.ones(2), backward=torch.sum)
    with tl.record(model) as log:
        str(old), old.verify(), old["tanh_1"].contributions, old["tanh_1"].card()
        tl.compare(old, tl.load(old.save(tmp_path / "old.tl") or tmp_path / "old.tl"))
        model(old["tanh_1"].out)
    assert labels(log) == ["input_1", "linear_1_1", "tanh_1_2", "output_1"]
    assert (codes(log), log.recording.document.backward) == ([], None)


def test_results_from_another_stream_are_waited_for(monkeypatch):
    class Stream:
        device, waits = "cuda:0", 0

        def synchronize(self):
            self.waits += 1

    main, side = Stream(), Stream()
    current = [main]
    monkeypatch.setattr(finite, "FREE_TO_READ", frozenset())
    monkeypatch.setattr(finite, "_stream_of", lambda value: current[0])
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: current[0])

    def run(x):
        current[0] = side
        x = x + 1
        current[0] = main
        return x + 1

    assert tl.trace(run, torch.ones(1), save="none").health.ok
    assert (main.waits, side.waits) == (0, 1)
