"""Findings wherever a trace is shown: the card, files, assertions and the command."""

import json
import re

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.rules.silent_bugs import codes, dead_layer, mlp, step
from tests.scripts import run_script
from torchlens_nb.cli.main import main
from torchlens_nb.results import base
from torchlens_nb.rules import survey
from torchlens_nb.rules.trace import broadcast, dead_units

HEADLINE = "2 findings: double_softmax, dead_units; no NaN or infinity"


def clean(scale=1.0):
    return tl.trace(torch.tanh, torch.ones(2, 2) * scale)


def test_the_card_is_never_healthy_above_a_finding():
    log = dead_layer()
    assert log.health.ok is True
    for text in (log.card().text, log.health.card().text, str(log), repr(log)):
        assert HEADLINE in text.splitlines()[0]
        assert "Healthy" not in text
    assert "30 of 32 relu units never fire over 64 rows" in log.card()
    assert "log['relu_1_2']" in log.card("log").text
    assert clean().card().text.startswith("Healthy: no NaN or infinity\n")
    assert "NOT CHECKED  gradients (no backward pass)\n" in clean().card().text


def test_a_fault_comes_before_a_finding():
    model = mlp(8, 32, 4)
    model[0].bias.data[:] = -10
    text = str(tl.trace(lambda x: model(x).mul(0).log(), torch.randn(64, 8)))
    assert text.startswith("Infinity began at log")
    assert text.index("FIRST BAD") < text.index("dead_units")


def test_rules_run_once_and_only_when_asked(monkeypatch):
    calls = []
    monkeypatch.setattr(broadcast.RULE, "check", lambda look: calls.append(1) or ())
    log = clean()
    assert not calls
    assert log.findings == log.findings == []
    log.card()
    assert calls == [1]


def test_a_rule_that_fails_is_not_taken_for_checked(monkeypatch):
    monkeypatch.setattr(broadcast.RULE, "check", lambda look: 1 / 0)
    assert "broadcast (the rule failed with ZeroDivisionError)" in clean().card().text


@pytest.mark.parametrize(("limit", "value"), [("CARD_BYTES", 100), ("CARD_OPS", 3)])
def test_a_card_says_what_its_budget_skipped(monkeypatch, limit, value):
    monkeypatch.setattr(survey, limit, value)
    log = dead_layer()
    assert "the card's budget" in log.card().text
    assert "never fire" not in log.card().text
    assert codes(log) == ["double_softmax", "dead_units"]
    assert log.card().text.startswith(HEADLINE)
    assert "budget" not in log.card().text


def test_unsaved_values_are_a_gap():
    log = tl.trace(mlp(8, 32, 4), torch.randn(64, 8), save="none")
    assert "dead_units (values were not saved)" in log.findings.not_checked


def test_silencing():
    log = dead_layer()
    with tl.silence("dead_units", module="2"):
        assert len(log.findings) == 2
    with tl.silence("dead_units", module="[01]"), tl.silence("double_softmax"):
        assert log.findings == []
        assert [finding.code for finding in log.findings.silenced] == [
            "double_softmax",
            "dead_units",
        ]
        assert "double_softmax (1), dead_units (1)" in log.card().text
        tl.testing.assert_healthy(log)
    silenced = tl.silence("dead_units")
    remaining = codes(log)
    silenced.undo()
    assert (remaining, len(log.findings)) == (["double_softmax"], 2)
    with pytest.raises(tl.UsageError, match="nearest: 'dead_units'"):
        tl.silence("dead_unit")


def test_a_saved_trace_keeps_its_findings(tmp_path, monkeypatch):
    leaky = tl.check(nn.Softmax(0), torch.randn(3, 2))
    with tl.silence("dead_units"):
        paths = [log.save(tmp_path / f"{n}.tl") for n, log in enumerate((dead_layer(), leaky))]
    expected = [log.to_dict()["findings"] for log in (dead_layer(), leaky)]
    monkeypatch.setattr(dead_units.RULE, "check", lambda look: 1 / 0)
    for path, findings in zip(paths, expected, strict=True):
        loaded = tl.load(path)
        assert [*map(str, loaded.findings)] == [
            f"{it['code']}: {it['what']}, at {it['place']}. {it['evidence']}. Try: {it['advice']}."
            for it in findings
        ]
        assert loaded.findings[0].op.label == findings[0]["op"]["label"]


def test_a_snapshot_says_that_it_cannot_tell(tmp_path):
    loaded = tl.load(tl.export.snapshot(dead_layer(), tmp_path / "a.lens.json"))
    assert loaded.findings.not_checked == ("findings (this file holds no values)",)


@pytest.mark.parametrize("share_safe", [False, True])
def test_the_report(tmp_path, share_safe):
    options = tl.options.HtmlReportOptions(share_safe=share_safe)
    page = tl.export.html(dead_layer(), tmp_path / "r.html", options=options).read_text("utf-8")
    assert f"{HEADLINE}</h1>" in page
    assert "Healthy" not in page
    assert "Most units of a layer never fire" in page
    assert ("30 of 32" in page, '"stuck"' in page) == (not share_safe, not share_safe)


def test_to_dict():
    facts = dead_layer().to_dict()
    assert json.loads(json.dumps(facts, allow_nan=False)) == facts
    assert (facts["ok"], facts["headline"], facts["first_bad"]) == (True, HEADLINE, None)
    dead = facts["findings"][1]
    assert (dead["code"], dead["module"], dead["op"]["label"]) == ("dead_units", "1", "relu_1_2")
    assert dead["numbers"] == {"stuck": 30, "units": 32, "rows": 64}
    facts = tl.trace(torch.log, torch.zeros(1)).to_dict()
    assert (facts["ok"], facts["first_bad"]["label"]) == (False, "log_1_1")


def test_assertions(tmp_path):
    tl.testing.assert_healthy(clean())
    with pytest.raises(AssertionError, match=r"(?s)^2 findings.*30 of 32 relu units"):
        tl.testing.assert_healthy(dead_layer().save(tmp_path / "dead.tl"))
    with pytest.raises(AssertionError, match=r"^Infinity began at log_1_1"):
        tl.testing.assert_healthy(tl.trace(torch.log, torch.zeros(1)))
    with pytest.raises(AssertionError, match=r"^Not checked"):
        tl.testing.assert_healthy(tl.trace(torch.log, torch.zeros(1, device="meta")))
    with pytest.raises(tl.UsageError, match="not a Linear"):
        tl.testing.assert_healthy(nn.Linear(1, 1))

    path = clean().save(tmp_path / "clean.tl")
    tl.testing.assert_close(path, clean())
    tl.testing.assert_close(clean(1.01), str(path), rtol=0.1)
    with pytest.raises(AssertionError) as caught:
        tl.testing.assert_close(path, clean(1.01))
    assert str(caught.value) == str(tl.compare(path, clean(1.01)))
    with pytest.raises(AssertionError):
        tl.testing.assert_close(path, tl.trace(torch.tanh, torch.ones(2, 2), save="none"))


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    logs = {"dead": dead_layer(), "clean": clean(), "other": clean(2.0)}
    logs["nan"] = tl.trace(torch.log, torch.zeros(1))
    for name, log in logs.items():
        log.save(name)
    for name, status in {"dead": 1, "nan": 1, "clean": 0}.items():
        assert (main(["report", name]), main(["report", name, "--check"])) == (0, status)
    assert capsys.readouterr().out.startswith(f"{HEADLINE}\n")
    silence = ["--silence", "dead_units", "--silence", "double_softmax"]
    assert main(["report", "dead", "--check", *silence]) == 0
    assert main(["report", "dead", "--silence", "nothing"]) == 2
    assert (
        main(["compare", "clean", "other"]) == main(["compare", "clean", "clean", "--check"]) == 0
    )
    capsys.readouterr()
    assert main(["report", "dead", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == tl.load("dead").to_dict()
    assert main(["compare", "clean", "other", "--check", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == tl.compare("clean", "other").to_dict()


def test_a_script_gets_no_lookup_keys(monkeypatch):
    monkeypatch.setattr(base, "root_resolver", None)
    log = clean()
    assert "Lookup keys" not in str(log)
    assert "load_ext" not in str(log)
    monkeypatch.setattr(base, "root_resolver", lambda trace: "log")
    assert "Lookup keys" in str(log)


def test_a_finding_is_silenced_by_itself_or_by_the_place_on_its_card():
    log = dead_layer()
    finding = log.findings[1]
    label, place = finding.op.label, finding.record.place
    printed = re.search(r"where +(.*)", finding.card(root="log").text)[1]
    assert printed.startswith(f"log['{label}']")
    with tl.silence(finding):
        assert codes(log) == codes(dead_layer()) == ["double_softmax"]
    for where in (printed, place, label, finding.op.source.brief, finding.module):
        for keyword in ("place", "module"):
            with tl.silence("dead_units", **{keyword: where}):
                assert codes(log) == ["double_softmax"]
    with tl.silence("dead_units", place="linear_1_1"):
        assert len(log.findings) == 2


def test_the_line_that_a_card_offers_silences_its_finding_until_cleared():
    model = mlp(4, 4, 1, activation=torch.nn.Tanh)
    log = step(model, torch.optim.SGD(model[2].parameters(), 0.1), torch.ones(2, 4))
    with tl.silence("not_updated", place=log.findings[0].record.place):
        assert codes(log) == []
    eval(re.search(r"tl\.silence\(.*\)", str(log))[0])
    assert codes(log) == []
    tl.silence.clear()
    assert codes(log) == ["not_updated"]


@pytest.mark.parametrize(
    ("what", "options"),
    [
        ((), {}),
        ((), {"module": "0"}),
        (("relu_1_2",), {}),
        (([],), {}),
        (("broadcast",), {"place": " "}),
    ],
)
def test_a_silence_that_could_match_nothing_is_refused(what, options):
    with pytest.raises(tl.UsageError):
        tl.silence(*what, **options)


@pytest.mark.parametrize(
    "where", ["blocks.77.mlp", "no.*.such", "relu_77_77", "nowhere.py:3", "test_showing.py:99999"]
)
def test_a_module_or_a_place_that_is_nowhere_is_refused(where):
    log = dead_layer()
    for keyword in ("module", "place"):
        with pytest.raises(tl.UsageError, match=f"no {keyword} is named"):
            tl.silence("dead_units", **{keyword: where})
    assert len(log.findings) == 2


def test_what_may_yet_be_traced_can_be_silenced(tmp_path):
    log, untraced = dead_layer(), nn.ModuleDict({"not_yet_run": nn.ReLU()})
    for where in (*untraced, "test_showing.py:1"):
        with tl.silence("dead_units", module=where):
            assert len(log.findings) == 2
    script = tmp_path / "early.py"
    script.write_text("import torchlens_nb as tl\nprint(tl.silence('dead_units', module='later'))")
    assert "<silenced: dead_units at later>" in run_script(script, tmp_path)


def test_rules_about_sizes_do_not_vouch_for_values_that_were_never_measured():
    log = tl.trace(mlp(4, 4, 1).to("meta"), torch.ones(2, 4, device="meta"))
    assert not {"exploding", "near_overflow", "dead_units"} & set(log.to_dict()["not_found"])
