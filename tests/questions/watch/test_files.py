"""Runs in files, in reports and on the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.questions.watch.loops import Log, fault_of, sgd, train
from torchlens_nb.cli.main import main


def model_and_loss():
    model = nn.Sequential(Log(), nn.Linear(4, 1))
    return model, lambda step: model(torch.full((2, 4), -1.2345 if step == 5 else 2.0)).sum()


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "run-{rank}.tl"
    return fault_of(*model_and_loss(), path=path), path.with_name("run-0.tl")


def test_the_file_of_a_fault_has_the_history_the_verdict_and_the_batch(failed):
    run, path = failed
    loaded = tl.load(path)
    assert isinstance(loaded, tl.Run)
    assert (loaded.steps, loaded.fault.step, str(loaded.fault)) == (6, 5, str(run.fault))
    assert loaded.to_pandas().equals(run.to_pandas())
    assert loaded.fault.trace["input_1"].out.equal(torch.full((2, 4), -1.2345))
    assert isinstance(tl.load(loaded.fault.trace.save(path.with_name("trace.tl"))), tl.Trace)


def test_a_job_that_is_killed_leaves_its_history(tmp_path):
    model, loss_at = model_and_loss()
    with tl.watch(model, path=tmp_path / "run.tl") as run:
        train(sgd(model), loss_at, 5)
        shutil.copy(tmp_path / "run.tl", tmp_path / "killed.tl")
    killed = tl.load(tmp_path / "killed.tl")
    assert np.array_equal(killed.history.loss, run.history.loss[:4])
    assert str(killed).startswith("No NaN or infinity in 4 steps so far")
    assert tl.load(tmp_path / "run.tl").steps == 5


def test_a_bad_path_fails_at_once_but_never_in_the_middle(tmp_path):
    model, loss_at = model_and_loss()
    with pytest.raises(tl.TorchLensError, match="directory"), tl.watch(model, path=tmp_path):
        pass
    path = tmp_path / "run.tl"

    def loop():
        with tl.watch(model, path=path) as run:
            path.unlink()
            path.mkdir()
            train(sgd(model), loss_at, 4)
        return run

    with pytest.warns(tl.TorchLensWarning, match="run_not_saved") as seen:
        assert loop().steps == 4
    assert len(seen) == 1


def test_a_script_gets_one_line_for_each_event(capsys, tmp_path):
    fault_of(*model_and_loss(), path=tmp_path / "run.tl")
    fault, written = capsys.readouterr().err.splitlines()
    assert fault.startswith("tl.watch: Step 5: NaN began at log_1_1 in 0")
    assert written == f"tl.watch: wrote {tmp_path / 'run.tl'}"


def test_the_command_reports_a_run(failed, tmp_path, capsys):
    assert main(["report", str(failed[1]), "-o", str(tmp_path / "report.html")]) == 0
    assert capsys.readouterr().out.startswith("Step 5: NaN began at log_1_1")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Step 5: NaN began at log_1_1" in page.partition("<h1>")[2].partition("</h1>")[0]
    assert 'id="tl-chart"' in page


def test_check_fails_on_a_fault_and_json_gives_its_step(failed, tmp_path, capsys):
    output = str(tmp_path / "report.html")
    assert main(["report", str(failed[1]), "--check", "--json", "-o", output]) == 1
    fault = json.loads(capsys.readouterr().out)["fault"]
    assert (fault["step"], fault["trace"]["first_bad"]["func"]) == (5, "log")
    with pytest.raises(AssertionError, match="Step 5"):
        tl.testing.assert_healthy(failed[1])


def test_a_share_safe_report_has_no_history_and_no_value(failed, tmp_path):
    options = tl.options.HtmlReportOptions(share_safe=True)
    page = tl.export.html(failed[0], tmp_path / "safe.html", options=options).read_text("utf-8")
    assert "Step 5: NaN began at log_1_1" in page
    assert [
        text for text in ('id="tl-chart"', "image/svg+xml;base64", "1.23") if text in page
    ] == []


def test_names_stay_text_in_the_card_and_the_page_of_a_healthy_run(tmp_path):
    name = "<img src=x onerror=alert(1)>"
    model = nn.ModuleDict({name: nn.Linear(2, 1)})
    with tl.watch(model) as run:
        train(sgd(model), lambda _: model[name](torch.ones(2)).sum(), 3)
    page = tl.export.html(run, tmp_path / "run.html").read_text("utf-8")
    assert "No NaN or infinity in 3 steps" in page
    assert "data:image/svg+xml" in run.card()
    assert name not in page + run.card()


def test_a_run_of_the_first_release_opens_whole(tmp_path):
    """Its loss is the number of the step, until the fault."""
    run = tl.load(Path(__file__).parents[2] / "export/samples/run-1.tl")
    for each in (run, tl.load(run.save(tmp_path / "again.tl"))):
        assert (each.steps, each.fault.step) == (1091, 1090)
        assert each.fault.trace.health.first_bad.func_name == "sqrt"
        history = each.history
        assert history.loss[:-1].tolist() == history.last_steps[:-1].tolist()
        assert np.isnan(history.mean("loss")[0])
        assert history.mean("loss")[-2] == 1089
