import dataclasses
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.export.runs import Report, build, run
from torchlens_nb.cards.summary import row_cells

MAGENTA = (230, 0, 160)


def has_nan_cell(image):
    return bool((image == MAGENTA).all(-1).any())


@pytest.mark.parametrize("fault", [None, "nan", "shape"])
def test_every_outcome_gets_every_section_and_row(fault, tmp_path):
    log = run(fault)
    report = Report(log, tmp_path)
    assert re.findall(r'<(?:header|section) id="(\w+)"', report.html) == [
        "banner", "honesty", "graph", "summary", "modules", "ops", "arrays", "manifest",
    ]  # fmt: skip
    assert str(log.health).splitlines()[0] in report.text("banner")
    assert ("Net failed" in report.text("banner")) == (fault == "shape")
    assert report.rows == [op.label for op in log.ops]
    for row in log.summary():
        assert " ".join(" ".join(row_cells(row)).split()) in report.text("summary")
    assert set(re.findall(r'href="#(.*?)"', report.html)) <= set(
        re.findall(r' id="(.*?)"', report.html)
    )
    assert report.manifest["counts"]["parameters"] == log.num_params
    assert report.manifest["versions"]["torch"] == torch.__version__


def test_a_healthy_report_has_statistics_and_no_values(tmp_path):
    log = run()
    report = Report(log, tmp_path)
    assert "no array values embedded" in report.text("banner")
    assert report.images == []
    assert f"mean {log.output.mean():.4g}" in report.text("arrays")


def test_a_nan_report_shows_the_frontier_and_the_blamed_weight(tmp_path):
    report = Report(run("nan"), tmp_path)
    assert "array values EMBEDDED" in report.text("banner")
    shown = ["linear_5_9", "blocks.2.mlp.0.weight", "add_2_8", "tanh_3_10"]
    assert report.manifest["arrays"]["shown"] == shown
    assert list(map(has_nan_cell, report.images)) == [True, True, False, True]
    assert re.search(
        r"linear_5_9 blocks.2.mlp.0 float32\[2, 8\] runs.py:\d+ 2 NaN", report.text("ops")
    )


def test_a_failure_names_its_message_and_operands(tmp_path):
    verdict = Report(run("shape"), tmp_path).text("verdict")
    assert "mat1 and mat2 shapes cannot be multiplied (2x8 and 5x8)" in verdict
    assert "blocks.2.mlp.2.weight float32[8, 5]" in verdict


def test_an_intervention_shows_its_neighbours(tmp_path):
    report = Report(run(intervene=tl.when(tl.label("tanh_2"), tl.scale(3))), tmp_path)
    assert report.manifest["arrays"]["shown"] == ["tanh_2_6", "linear_3_5", "linear_4_7"]
    assert "intervened" in report.text("banner")
    assert "Intervened tanh_2_6" in report.text("honesty")


def test_a_bad_gradient_is_the_verdict_and_is_shown(tmp_path):
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    report = Report(tl.trace(lambda x: (x.sqrt() * 0).sum(), x, backward=True), tmp_path)
    assert "gradient began at sqrt_1_1" in report.text("banner")
    images = dict(zip(report.manifest["arrays"]["shown"], report.images, strict=True))
    assert not has_nan_cell(images["gradient of sqrt_1_1"])
    assert has_nan_cell(images["gradient of input_1"])
    assert "its derivative is not finite" in report.text("ops")


def test_a_sound_backward_pass_is_reported_with_what_it_did_not_reach(tmp_path):
    model, (x,) = build()
    model.spare = nn.Parameter(torch.ones(1))
    report = Report(tl.trace(model, x, backward=torch.sum), tmp_path)
    assert "Gradients are finite No gradient reached: spare" in report.text("honesty")
    assert report.manifest["honesty"]["gradients"] == "Gradients are finite"
    assert report.images == []


def test_flagged_puts_the_frontier_before_an_earlier_mask(tmp_path):
    def model(x):
        weights = x.masked_fill(x > 1, -torch.inf).softmax(-1)
        return (weights - 2).log().exp().neg()

    report = Report(tl.trace(model, torch.arange(4.0)), tmp_path, "flagged", max_array_sites=2)
    assert "5 flagged, 2 shown" in report.text("arrays")
    assert report.manifest["arrays"]["shown"] == ["log_1_5", "exp_1_6"]
    assert report.manifest["arrays"]["omitted"] == {"past max_array_sites=2": 3}


def test_selector_none_and_unsaved_sites(tmp_path):
    log = run("nan", save=tl.label("tanh_1"))
    arrays = Report(log, tmp_path, tl.label("tanh_1") | tl.label("linear_1")).manifest["arrays"]
    assert arrays["shown"] == ["tanh_1_2"]
    assert [(reason[:16], count) for reason, count in arrays["omitted"].items()] == [
        ("it was not saved", 1)
    ]
    assert Report(log, tmp_path, "none").images == []


def test_the_byte_budget_counts_what_is_embedded(tmp_path):
    log = run("nan")
    whole = Report(log, tmp_path).manifest["arrays"]["bytes"]
    report = Report(log, tmp_path, max_array_bytes=whole - 1)
    embedded = sum(map(len, re.findall(r'base64,(.*?)" width', report.html)))
    assert (len(report.images), report.manifest["arrays"]["bytes"]) == (3, embedded)
    assert "no array values embedded" in Report(log, tmp_path, max_array_bytes=0).text("banner")


def test_one_bad_cell_survives_the_smallest_thumbnail(tmp_path):
    x = torch.rand(7, 300, 300)
    x[5, 123, 77] = -1
    report = Report(tl.trace(torch.log, x), tmp_path, thumbnail_cells=4)
    assert has_nan_cell(report.images[0])
    assert "pooled" in report.text("arrays")


def test_past_the_budgets_rows_are_counted_and_the_fault_stays(tmp_path):
    log = run("nan")
    report = Report(log, tmp_path, max_op_rows=4, max_module_rows=4, max_explorer_ops=5)
    assert report.rows == ["input_1", "add_2_8", "linear_5_9", "tanh_3_10"]
    assert report.manifest["op_rows"] == {"shown": 4, "omitted": len(log.ops) - 4}
    assert f"shown 4 of {len(log.ops)}" in report.text("ops")
    assert "shown 4 of 22" in report.text("modules")
    assert "blocks.2.mlp.0 Linear" in report.text("modules")
    assert report.json("tl-data")["embedded"]["document"] is None
    assert "the explorer has no records" in report.text("graph")


@pytest.mark.parametrize("share_safe", [False, True])
def test_honesty_has_what_happened_after_the_capture(share_safe, tmp_path):
    model, (x,) = build()
    log = tl.trace(lambda x: model(x) * x.sum().item(), x)
    badge = log.verify().proof.badge
    with torch.no_grad():
        model.head.weight.zero_()
    honesty = Report(log, tmp_path, share_safe=share_safe).text("honesty")
    assert log.notices
    for fact in (*log.notices, badge, "changed since capture, first Net.head.weight"):
        assert fact in honesty


def test_a_report_does_not_say_that_it_holds_values_which_it_lacks(tmp_path):
    log = tl.trace(torch.log, -torch.ones(2))
    assert "kept (24 B) in the trace" in Report(log, tmp_path).text("honesty")
    safe = Report(log, tmp_path, share_safe=True)
    assert "this file holds no values" in safe.text("honesty")
    assert "values kept" not in safe.html


def test_without_a_graph_there_is_no_script_to_run(tmp_path):
    report = Report(run(), tmp_path, graph="none")
    assert 'Graph omitted, as graph="none" asks' in report.text("graph")
    assert re.findall("<svg|<script>|script-src", report.html) == []


def test_a_foreign_repr_is_never_embedded(tmp_path):
    class Loud(nn.Linear):
        def _repr_html_(self):
            return "<b>foreign markup</b>"

        __html__ = _repr_html_

    report = Report(tl.trace(nn.Sequential(Loud(2, 2)), torch.ones(2)), tmp_path)
    assert "Loud" in report.text("summary")
    assert "foreign markup" not in report.html


DETERMINISTIC = """
import sys, torch, torchlens_nb as tl
from tests.export.runs import build
model, args = build("nan")
noisy = lambda x: model(x + torch.rand(8, generator=torch.Generator().manual_seed(1)))
options = tl.options.HtmlReportOptions(deterministic=True)
tl.export.html(tl.trace(noisy, *args, backward=torch.sum), sys.argv[1], options=options)
"""


def test_separate_processes_write_identical_bytes(tmp_path, pytestconfig):
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", DETERMINISTIC, tmp_path / seed],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=pytestconfig.rootpath,
        )
        for seed in "12"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
    assert re.match(r"\d{4}-\d\d-\d\dT", Report(run(), tmp_path).manifest["created"])


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"arrays": "all"}, 'arrays takes "frontier", "flagged", "none" or a selector'),
        ({"graph": True}, 'graph takes "collapsed"'),
        ({"options": {"depth": 1}}, "takes an HtmlReportOptions, not a dict"),
        ({"log": torch.ones(1)}, "expected a trace"),
    ],
)
def test_bad_arguments_write_nothing(keywords, cause, tmp_path):
    with pytest.raises(tl.UsageError, match=cause):
        tl.export.html(**{"log": run(), "path": tmp_path / "report.html"} | keywords)
    assert not list(tmp_path.iterdir())


def test_options_are_frozen_and_checked():
    with pytest.raises(dataclasses.FrozenInstanceError):
        tl.options.HtmlReportOptions().depth = 1
    for bad in ({"depth": -1}, {"share_safe": "no"}, {"thumbnail_cells": 0}, {"max_op_rows": None}):
        with pytest.raises(tl.UsageError, match=next(iter(bad))):
            tl.options.HtmlReportOptions(**bad)
