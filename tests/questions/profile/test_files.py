"""Saved traces and reports keep all of a profile."""

import msgspec
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from torchlens_nb.records.schema import MemoryLevel
from torchlens_nb.records.validate import check_document


@pytest.fixture
def log():
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    return tl.profile(model, torch.ones(16, 8), backward=torch.sum)


def test_a_saved_profile_reads_the_same(log, tmp_path):
    loaded = tl.load(log.save(tmp_path / "profile.tl"))
    assert loaded.to_pandas().drop(columns="source").equals(log.to_pandas().drop(columns="source"))
    assert (loaded.seconds, loaded.peak_bytes) == (log.seconds, log.peak_bytes)
    assert str(loaded.peak) == str(log.peak)


def test_a_report_has_the_costs_and_the_same_bytes_each_time(log, tmp_path):
    options = tl.options.HtmlReportOptions(deterministic=True)
    first, second = (
        tl.export.html(log, tmp_path / n, options=options) for n in ("a.html", "b.html")
    )
    assert first.read_bytes() == second.read_bytes()
    page = first.read_text(encoding="utf-8")
    assert str(log).splitlines()[0] in page
    assert page.count("<th>saved for backward") == 2


def test_a_snapshot_keeps_the_costs(log, tmp_path):
    loaded = tl.load(tl.export.snapshot(log, tmp_path / "model.lens.json"))
    assert (loaded.seconds, loaded.peak_bytes) == (log.seconds, log.peak_bytes)


def test_the_cards_of_an_op_and_a_module_have_their_costs(log):
    for record in (log["tanh_1_2"], log.modules["1"]):
        assert "saved for backward 2.05 kB" in str(record)


def test_a_profile_that_names_a_missing_op_is_refused(log):
    document = log.recording.document
    memory = document.profile.memory
    document.profile.memory = msgspec.structs.replace(memory, peak=MemoryLevel(99, 1))
    with pytest.raises(tl.FileFormatError, match="the profile refers to op 99"):
        check_document(document)
