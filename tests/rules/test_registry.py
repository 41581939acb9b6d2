"""The registry of rules, and users' own rules."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.rules.silent_bugs import codes, dead_layer
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.results.user_rules import rule
from torchlens_nb.rules import registry, survey


@pytest.fixture(autouse=True)
def forget_users_rules():
    yield
    for each in registry.rules_of():
        if not each.built_in:
            registry.remove_users(each)


def wide(**options):
    return tl.trace(nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 2)), torch.ones(3, 4), **options)


def define_too_wide(limit=8):
    @rule("too_wide")
    def too_wide(log):
        """A layer is wider than our hardware allows.

        split it in two
        """
        for op in log.ops:
            if op.func_name == "linear" and op.shape[-1] > limit:
                yield op, f"it has {op.shape[-1]} units"

    return too_wide


def test_the_manual_lists_each_rule_with_its_headline():
    manual = (Path(__file__).parents[2] / "docs/findings.md").read_text(encoding="utf-8")
    section = manual.partition("\n## The rules\n")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| `(\w+)` \| ([^|]+) \|", section, re.MULTILINE)
    assert sorted(listed) == sorted((each.code, each.text) for each in registry.rules_of())


def test_a_code_has_one_rule_of_each_kind():
    registry.rules_of()
    with pytest.raises(ValueError, match="defined twice"):
        registry.define("broadcast", "trace", "", "")
    assert all(each.check for each in registry.rules_of() if each.kind == "trace")


def test_a_users_rule_is_shown_silenced_replaced_and_removed():
    log = wide()
    assert not log.findings
    define_too_wide()
    (finding,) = log.findings
    assert (finding.code, finding.module, finding.op) == ("too_wide", "0", log["0"])
    assert str(finding).startswith("too_wide: A layer is wider than our hardware allows, at linear")
    assert str(finding).endswith("it has 16 units. Try: split it in two.")
    with tl.silence("too_wide"):
        assert not log.findings
    again = define_too_wide(limit=1)
    assert codes(log) == ["too_wide", "too_wide"]
    again.undo()
    assert not log.findings


def test_a_rule_may_name_a_module_or_a_weight_and_read_the_trace_freely():
    @rule("odd")
    def odd(log):
        assert not log.findings
        assert "Healthy" in str(log)
        yield log.modules["1"], f"{log.output.shape[1]} results"
        yield log.params["0.weight"], f"{torch.rand(1).numel()} draw"

    log, state = wide(), torch.get_rng_state()
    found = [(it.module, it.params, it.record.evidence) for it in log.findings]
    assert found == [("1", (), "2 results"), ("0", ("0.weight",), "1 draw")]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda log: 1 / 0, "ZeroDivisionError in <lambda>, line"),
        (lambda log: [log.ops[0]], "must yield pairs"),
        (lambda log: [("0", "text")], "must yield pairs"),
    ],
)
def test_a_rule_that_raises_gives_a_notice(function, reason):
    rule("broken")(function)
    (notice,) = survey.survey_of(wide().recording).notices
    assert notice.startswith("broken was not checked")
    assert reason in notice


def test_a_rule_that_lacks_a_value_was_not_checked():
    rule("reads")(lambda log: [(log["0"], log["0"].out.sum())])
    log = wide(save="none")
    assert any(re.search(r"reads.*values were not saved", it) for it in log.findings.not_checked)


@pytest.mark.parametrize("code", ["broadcast", "two words", len])
def test_a_bad_code_is_refused(code):
    with pytest.raises(tl.UsageError):
        rule(code)(lambda log: ())


def test_a_file_keeps_the_findings_of_a_rule_that_is_gone(tmp_path):
    too_wide = define_too_wide()
    path = wide().save(tmp_path / "wide.tl")
    too_wide.undo()
    assert codes(tl.load(path)) == ["too_wide"]
    define_too_wide(limit=100)
    assert codes(tl.load(path)) == []


def test_settled_results_say_what_there_was_no_room_for():
    log = dead_layer()
    assert "no room" in survey.settle(log.recording, budget=1)["dead_units"].not_checked
    assert codes(log) == ["double_softmax"]
    assert "no room" in " ".join(log.findings.not_checked)


def test_each_finding_of_a_run_has_its_own_step_and_trace():
    logs = [wide(), wide()]
    records = [FindingRecord("broadcast", "A", "b", op=1, step=step) for step in (3, 40)]
    findings = tl.Findings(map(tl.Finding, records, logs))
    assert [(it.step, it.op.trace) for it in findings] == [(3, logs[0]), (40, logs[1])]
    assert re.search(r"step +40", str(findings))
