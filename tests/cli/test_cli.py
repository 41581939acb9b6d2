import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import torchlens_nb as tl
from tests.export.runs import run
from torchlens_nb.cli.main import main

MODELS = """
    import torch
    from neighbour import WIDTH

    def build():
        return torch.nn.Linear(WIDTH, 2), (torch.ones(WIDTH),)

    def keywords():
        return (lambda x, save: x * save), [torch.ones(2)], {"save": 3}

    def mapping():
        return (lambda x: x.exp()), {"x": torch.ones(2)}

    def bare_tensor():
        return torch.nn.Linear(3, 2), torch.ones(4, 3)

    def fails():
        layers = torch.nn.Sequential()
        layers.add_module("t\\u00eate", torch.nn.Linear(3, 2))
        return layers, (torch.ones(5),)

    def loss():
        return (lambda x: x.sqrt().sum()), (torch.zeros(2, requires_grad=True),)

    def exits():
        raise SystemExit(1)

    def no_inputs():
        return torch.nn.Sequential(torch.nn.ReLU(), torch.nn.ReLU())

    def raises():
        raise OSError("no checkpoint")

    if __name__ == "__main__":
        raise SystemExit("the training script ran")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(textwrap.dedent(MODELS))
    (tmp_path / "neighbour.py").write_text("WIDTH = 3")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    for name in ("my_nets", "my_nets_", "neighbour"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("target", "label"),
    [
        ("my_nets.py:build", "linear_1_1"),
        ("my_nets.py", "linear_1_1"),
        ("my_nets:keywords", "mul_1_1"),
        ("my_nets:mapping", "exp_1_1"),
        ("my_nets:bare_tensor", "linear_1_1"),
        ("tests.export.runs:build", "tanh_4_14"),
    ],
)
def test_targets_that_build_a_model(target, label, capsys):
    assert main(["report", target, "-o", "out/r.html"]) == 0
    assert f'id="op-{label}"' in Path("out/r.html").read_text("utf-8")
    printed = capsys.readouterr()
    assert printed.out == "Healthy: no NaN or infinity\nWrote out/r.html\n"
    assert "Tracing" in printed.err


def test_a_profile_is_printed_and_reported(capsys, monkeypatch):
    monkeypatch.setattr("torchlens_nb.questions.profile.measure.PATIENCE_SECONDS", 0)
    flags = ["--profile", "--share-safe", "--save-trace", "run.tl"]
    assert main(["report", "my_nets:bare_tensor", *flags]) == 0
    assert "s forward, 32 B at the peak" in capsys.readouterr().out
    assert "48 B for backward" in Path("report.html").read_text("utf-8")
    assert main(["report", "my_nets:fails", "--profile"]) == 1
    assert main(["report", "run.tl", "--profile"]) == 2
    assert "--profile needs a model" in capsys.readouterr().err


def test_a_failing_model_gets_its_report_and_status_1():
    command = [sys.executable, "-m", "torchlens_nb", "report", "my_nets.py:fails"]
    command += ["--save-trace", "run.tl"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=ascii_only)
    assert done.returncode == 1
    assert r"in t\xeate" in done.stdout
    assert "shapes cannot be multiplied" in done.stdout
    assert "Failed: RuntimeError" in Path("report.html").read_text("utf-8")
    assert main(["report", "run.tl"]) == 1


def test_share_safe_covers_what_is_printed(capsys):
    assert main(["report", "my_nets.py:fails", "--share-safe"]) == 1
    printed = capsys.readouterr().out
    assert "Failed: RuntimeError" in printed
    assert "shapes cannot be multiplied" not in printed


def test_flags_are_the_options():
    log = run("nan")
    log.save("a:b")
    flags = "--arrays flagged --graph flat --deterministic --max-array-sites 2 --thumbnail-cells 9"
    assert main(["report", "a:b", *flags.split()]) == 0
    options = tl.options.HtmlReportOptions(deterministic=True, max_array_sites=2, thumbnail_cells=9)
    expected = tl.export.html(log, "expected.html", "flagged", "flat", options)
    assert Path("report.html").read_bytes() == expected.read_bytes()


def test_backward(capsys):
    assert main(["report", "my_nets.py:loss", "--backward"]) == 0
    assert "gradient began at sqrt_1_1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent.tl", "cannot read absent.tl"),
        ("absent.py:build", "there is no file absent.py"),
        ("absent.nets:build", "No module named 'absent'"),
        ("my_nets:absent", "has no function absent"),
        ("my_nets:no_inputs", "must return (model, args)"),
        ("my_nets:raises", "OSError: no checkpoint"),
        ("my_nets:exits", "SystemExit: 1"),
        (
            "my_nets.py --backward",
            "needs a scalar output or one with .loss, and got shape [2]; have",
        ),
        ("my_nets.py --depth -1", "depth must be an integer from 0 up"),
        ("my_nets.py:build -o my_nets.py", "would be overwritten"),
        ("my_nets.py my_nets.py", "has no rank"),
        ("run{rank}.tl", "no file matches"),
    ],
)
def test_mistakes_are_named_with_status_2(arguments, cause, capsys):
    assert main(["report", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("report.html").exists()


def test_compare_and_viewer(capsys):
    run().save("before.tl")
    run("nan").save("after.tl")
    assert main(["compare", "before.tl", "after.tl", "--rtol", "1e-3"]) == 0
    assert "linear_5_9" in capsys.readouterr().out
    assert 'data-app="diff"' in Path("comparison.html").read_text("utf-8")
    assert main(["viewer", "-o", "v.html"]) == 0
    assert 'data-app="viewer"' in Path("v.html").read_text("utf-8")


def test_the_installed_command_tells_its_version_without_loading_torch():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("torchlens-nb")]
    done = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"torchlens-nb {tl.__version__}\n"
    assert "torchlens_nb.cli.main" in done.stderr
    assert " torch\n" not in done.stderr
