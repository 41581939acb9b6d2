"""`torchlens-nb run` beside `python` itself, on the same scripts."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import torchlens_nb as tl
from tests.torchrun import ROOT
from torchlens_nb.cli.main import main

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "python")}
COMMAND = ("-m", "torchlens_nb", "run")
WHO_AM_I = """
    import __main__, os, sys
    os.chdir("..")
    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
    print(vars(__main__) is globals(), "torch" in sys.modules, "numpy" in sys.modules)
"""
TRAINING = """
    import os, subprocess, sys
    import torch
    from torch import nn

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 80
        def __getitem__(self, index):
            x = torch.randn(4, generator=torch.Generator().manual_seed(index))
            return x, x[:3].argmax()

    if __name__ == "__main__":
        os.chdir("..")
        model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1))
        spawned = dict(num_workers=1, multiprocessing_context="spawn")
        workers = spawned if "spawn" in sys.argv else {}
        for x, y in torch.utils.data.DataLoader(Rows(), 16, **workers):
            loss = nn.functional.cross_entropy(model(x), y)
            model.zero_grad(); loss.backward()
            # An optimizer would take seconds to import the compiler.
            for weight in model.parameters():
                weight.data.sub_(weight.grad, alpha=0.1)
        print("done", flush=True)
        subprocess.run([sys.executable, "-S", "-c", "print('from a child')"])
        if "crash" in sys.argv:
            raise OSError("the disk is full")
        sys.exit(0)
"""
OWN_RULE = """
    import torchlens_nb as tl

    @tl.rule("mine")
    def mine(log):
        "Every trace has this"
        yield log.ops[-1], "it is there"
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "work/tools").mkdir(parents=True)

    def run(*words, script=None):
        if script is not None:
            (tmp_path / "work/tools/train.py").write_text(textwrap.dedent(script))
        options = {"cwd": tmp_path / "work", "env": ENVIRONMENT, "text": True, "timeout": 200}
        return subprocess.run([sys.executable, *words], capture_output=True, **options)

    return run


@pytest.mark.parametrize("target", [["tools/train.py"], ["-m", "tools.train"]])
@pytest.mark.parametrize(
    "script",
    [
        WHO_AM_I,
        "import sys; sys.exit(7)",
        "raise SystemExit('no data')",
        "def f():\n    import not_installed\nf()",
        "def broken(:",
        "import sys; sys.excepthook = lambda *_: print('my hook'); 1 / 0",
        "import atexit; atexit.register(print, 'bye'); raise KeyboardInterrupt",
    ],
)
def test_the_script_cannot_tell_the_command_from_python(python, target, script):
    words = [*target, "--s", "-o", "x", "--check", "--", "-h"]
    plain, ours = python(*words, script=script), python(*COMMAND, *words)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    theirs = [line for line in plain.stderr.splitlines() if "<frozen " not in line]
    lines = [line for line in ours.stderr.splitlines() if not line.startswith("torchlens-nb:")]
    if target[0] == "-m" and "broken" in script:
        theirs, lines = theirs[-4:], lines[-4:]
    assert lines == theirs
    if "KeyboardInterrupt" in script and os.name == "posix":
        assert ours.returncode == -signal.SIGINT


def test_a_finding_fails_check_and_json_is_alone_on_stdout(python, tmp_path):
    flags = ("--check", "--json", "--save", "run.tl", "-o", "out/run.html")
    done = python(*COMMAND, *flags, "tools/train.py", "spawn", script=TRAINING)
    facts = json.loads(done.stdout)
    assert (done.returncode, facts["steps"], facts["passed"]) == (1, 5, False)
    assert [(it["code"], type(it["step"])) for it in facts["findings"]] == [("double_softmax", int)]
    assert "done\nfrom a child\n" in done.stderr
    assert tl.load(tmp_path / "work/run.tl").steps == 5
    assert "double_softmax" in (tmp_path / "work/out/run.html").read_text("utf-8")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The command in this process, which has imported torch already."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(*words, script=TRAINING):
        (tmp_path / "work/train.py").write_text(textwrap.dedent(script))
        try:
            return main(["run", *words])
        finally:
            if rule := getattr(sys.modules["__main__"], "mine", None):
                rule.undo()

    return run


@pytest.mark.parametrize(("code", "status"), [("mine", 0), ("dead_units", 1), ("mien", 2)])
def test_silenced_findings_pass_also_of_the_scripts_own_rule(here, capfd, code, status):
    flags = ("--check", "--silence", "double_softmax", "--silence", code)
    assert here(*flags, "train.py", script=OWN_RULE + TRAINING) == status
    printed = capfd.readouterr()
    assert (printed.out, "double_softmax" in printed.err) == ("done\nfrom a child\n", False)
    assert ("nearest: 'mine'" in printed.err) == (status == 2)


def test_a_report_silences_a_saved_finding_whose_rule_is_not_defined(here, tmp_path):
    here("--save", "run.tl", "train.py", script=OWN_RULE + TRAINING)
    words = ["report", str(tmp_path / "work/run.tl"), "--check", "--silence", "double_softmax"]
    assert [main([*words, "--silence", code]) for code in ("mine", "mien")] == [0, 2]


def test_a_crash_keeps_its_traceback_and_is_in_the_file(here, tmp_path, capfd):
    assert here("--save", "run.tl", "train.py", "crash") == 1
    traceback = capfd.readouterr().err.partition("Traceback (most recent call last):\n")[2]
    assert (traceback.count("  File "), "train.py" in traceback) == (1, True)
    with pytest.raises(AssertionError, match="OSError"):
        tl.testing.assert_healthy(tmp_path / "work/run.tl")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "needs a script"),
        (["missing.py"], "there is no file missing.py"),
        (["-o", "train.py", "train.py"], "named twice"),
        (["--save", ".", "train.py"], "it is a directory"),
        (["-o", "train.py/run.html", "train.py"], "no folder that can be written"),
    ],
)
def test_a_mistake_is_refused_before_the_script_runs(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print('ran')")
    assert main(["run", *words]) == 2
    printed = capsys.readouterr()
    assert (printed.out, cause in printed.err) == ("", True)


def test_a_module_that_does_not_exist(python):
    done = python(*COMMAND, "-m", "tools.absent")
    assert (done.returncode, done.stderr) == (
        2,
        "torchlens-nb: error: No module named tools.absent\n",
    )


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_script_that_closes_its_log_keeps_its_files_and_its_status(python, tmp_path, stream):
    script = f"""
        import sys, torch
        with open("log.txt", "w") as sys.{stream}:
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for x in torch.randn(3, 4, 2):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    """
    flags = ["--check", "--save", "run.tl", "-o", "run.html"]
    assert python(*COMMAND, *flags, "tools/train.py", script=script).returncode == 0
    run = tl.load(tmp_path / "work/run.tl")
    assert (run.steps, run.passed) == (3, True)
    assert (tmp_path / "work/run.html").exists()
