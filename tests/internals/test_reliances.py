import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.scripts import run_script
from torchlens_nb import internals
from torchlens_nb.errors import TorchVersionError
from torchlens_nb.internals import reliances
from torchlens_nb.internals.reliances import Reliance, private, probed, probed_now

for _module in pkgutil.iter_modules(internals.__path__):
    importlib.import_module(f"{internals.__name__}.{_module.name}")
ALL = reliances.RELIANCES
NAMES_THE_VERSION = f"torch {torch.__version__} has changed".replace("+", r"\+")


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(reliances, "RELIANCES", [])


def test_a_probe_runs_once_and_only_when_needed():
    runs = []
    double = probed("doubling", lambda func: runs.append(1) or func(2) == 4)(lambda x: 2 * x)
    assert runs == []
    assert (double(3), double(4), runs) == (6, 8, [1])


@pytest.mark.parametrize("decorator", [probed, probed_now])
@pytest.mark.parametrize("probe", [lambda func: False, lambda func: func.missing])
def test_a_broken_function_names_the_version_when_called(decorator, probe):
    double = decorator("doubling", probe)(lambda x: 2 * x)
    with pytest.raises(TorchVersionError, match=f"{NAMES_THE_VERSION} doubling"):
        double(3)


def test_a_sound_hot_function_has_nothing_around_it():
    assert probed_now("lengths", lambda func: func("ab") == 2)(len) is len


def test_a_notice_says_what_is_left_out():
    text = Reliance("doubling", lambda: False).left_out("Nothing is doubled")
    assert text == f"Nothing is doubled, because torch {torch.__version__} has changed doubling."


@pytest.mark.parametrize("name", ["torch:_C._gone", "torch._gone:thing"])
@pytest.mark.parametrize(
    "use", [lambda it: it(1), lambda it: isinstance(1, it), lambda it: type("Sub", (it,), {})()]
)
def test_a_missing_name_raises_only_when_used(name, use):
    missing = private(name)
    with pytest.raises(TorchVersionError, match=f"{NAMES_THE_VERSION} or removed `torch.*_gone"):
        use(missing)


def test_a_probe_is_out_of_reach_of_the_callers_modes():
    def probe():
        plain = torch.ones(1).is_cpu and torch.is_grad_enabled()
        return plain and not torch.is_autocast_enabled("cpu")

    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert Reliance("modes", probe).holds()


def test_probes_leave_the_process_as_it_was_and_too_old_a_torch_is_named():
    script = """
import sys, threading, torch, torchlens_nb as tl
version, torch.__version__ = torch.__version__, type(torch.__version__)("2.5.1")
try:
    tl.trace
except tl.TorchVersionError as error:
    print(error)
torch.__version__, state = version, torch.get_rng_state()
tl.trace(torch.nn.ReLU(), torch.ones(1))
print(torch.equal(state, torch.get_rng_state()), threading.active_count())
print("torch._dynamo" in sys.modules)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout.endswith("this is torch 2.5.1\nTrue 1\nFalse\n"), ran.stderr


def test_every_reliance_holds_on_this_torch():
    importlib.import_module("torch._dynamo")
    assert len(ALL) > 40
    assert [each.what for each in ALL if not each.holds()] == []


def test_every_probe_can_fail():
    duds = (lambda *args, **kwargs: 0, lambda *args, **kwargs: True)
    tried = [each for each in ALL if each.subject]
    passing = [it.what for it in tried if all(Reliance("", it._probe, dud).holds() for dud in duds)]
    assert passing == []


@pytest.mark.skipif("COMPAT_ENVIRONMENT" in os.environ, reason="`make test` runs it")
@pytest.mark.skipif(torch.accelerator.is_available(), reason="forks after a backward pass")
def test_every_call_takes_each_broken_reliance_well(tmp_path):
    printed = run_script(Path(__file__).with_name("broken_torch.py"), tmp_path)
    assert "PROBLEM" not in printed, printed
    assert int(printed.split()[-2]) > 60
