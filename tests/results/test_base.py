"""What a new question gets from the base of results, and files that hold several traces."""

import json
import math

import msgspec
import numpy as np
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from torchlens_nb.cards.blocks import Rows, Sheet
from torchlens_nb.cards.notices import notice_rows
from torchlens_nb.export.privacy import for_sharing
from torchlens_nb.export.saved import read_record, save, save_record, without_values
from torchlens_nb.records.wording import counted, listed
from torchlens_nb.results.base import Result


class Point(msgspec.Struct):
    where: str
    size: float = 0.0


class Answer(Result):
    notices = ("Only <one> batch was tried.",)
    ok = None

    def _facts(self):
        return {"point": Point("a", math.inf), "row": np.array([1.0, math.nan])}

    def to_pandas(self):
        raise NotImplementedError

    def _sheet(self, root):
        return Sheet("An answer", [Rows(notice_rows(self.notices))])


def test_a_new_result_is_strict_json_and_a_page(tmp_path):
    assert json.loads(json.dumps(Answer().to_dict(), allow_nan=False)) == {
        "schema": "torchlens_nb.facts/1",
        "kind": "answer",
        "ok": None,
        "passed": False,
        "notices": ["Only <one> batch was tried."],
        "point": {"where": "a", "size": "inf"},
        "row": [1.0, "nan"],
    }
    page = tl.export.html(Answer(), tmp_path / "answer.html").read_text("utf-8")
    assert "Only &lt;one&gt; batch" in page


def test_a_result_that_cannot_drop_its_values_refuses_share_safe(tmp_path):
    options = tl.options.HtmlReportOptions(share_safe=True)
    with pytest.raises(tl.UsageError, match="share_safe"):
        tl.export.html(Answer(), tmp_path / "answer.html", options=options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["later", "load", "explain"])
def test_a_record_is_stored_without_homes_and_an_unknown_kind_is_named(tmp_path, kind):
    path = save_record(kind, Point("/home/ada/x.py", 2.0), tmp_path / "point.tl")
    assert read_record(path, Point) == Point("~/x.py", 2.0)
    with pytest.raises(tl.FileFormatError, match=f"is a saved {kind}; upgrade"):
        tl.load(path)


def test_a_file_holds_further_traces_with_or_without_values(tmp_path):
    first, second = tl.trace(nn.Tanh(), torch.ones(2)), tl.trace(torch.exp, torch.full([2], 1.2345))
    twice = tl.trace(
        lambda x: nn.functional.cross_entropy(x.softmax(-1), torch.arange(4)), torch.randn(4, 5)
    )
    first.recording.further = [second.recording, without_values(twice.recording)]
    loaded = tl.load(save(first.recording, tmp_path / "all.tl"))
    full, bare = map(tl.Trace, loaded.recording.further)
    assert loaded["tanh_1_1"].out.equal(first.output)
    assert full["exp_1_1"].out.equal(second.output)
    assert [finding.code for finding in bare.findings] == ["double_softmax"]
    with pytest.raises(tl.ValueUnavailableError):
        _ = bare["softmax_1_1"].out
    assert [it.values for it in for_sharing(loaded.recording, True).further] == [{}, {}]


def test_a_shared_run_keeps_its_findings_and_ending_and_no_values(tmp_path):
    model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        for x in torch.randn(4, 16, 4):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
            optimizer.step()
        raise LookupError("patient " + "7319")

    with pytest.raises(LookupError), tl.watch() as run:
        train()
    (finding,) = run.findings
    assert run.to_dict()["ending"]["message"] == "patient 7319"

    safe = run.for_sharing(True)
    facts = safe.to_dict()
    assert (facts["ok"], facts["passed"], facts["ending"]["name"]) == (False, False, "LookupError")
    assert [(it["code"], it["step"], it["evidence"]) for it in facts["findings"]] == [
        ("double_softmax", finding.step, "")
    ]
    assert safe.recording.run.prints != run.recording.run.prints
    options = tl.options.HtmlReportOptions(share_safe=True)
    page = tl.export.html(run, tmp_path / "run.html", options=options).read_text("utf-8")
    assert ("double_softmax" in page, "LookupError" in page) == (True, True)
    for text in (page, json.dumps(facts), safe.as_text()):
        assert "patient" not in text
        assert "lies between" not in text


def test_wording():
    assert [counted(count, "try", "tries") for count in (0, 1, 1200)] == [
        *("0 tries", "1 try", "1,200 tries")
    ]
    assert (listed("ab", 2), listed("abcde", 2)) == ("a, b", "a, b and 3 more")
