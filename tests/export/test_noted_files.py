"""Saving over a file that has notes."""

import warnings

import pytest
from msgspec.structs import replace

import torchlens_nb as tl
from tests.export.snapshot_cases import INDENTED
from tests.export.snapshot_models import NOTES, annotated, trace_net
from torchlens_nb.records.notes import Message

WRITERS = {"snapshot": tl.export.snapshot, "report": tl.export.html, "trace": tl.Trace.save}
writers = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.lens.json"


@writers
def test_the_old_file_is_kept_and_its_notes_can_be_carried(write, path):
    for number in (1, 2):
        write(annotated(), path)
        log = trace_net(norm=True)
        with pytest.warns(tl.TorchLensWarning, match=f"7 notes .* net-notes-{number}.lens.json"):
            write(log, path)
    assert tl.load(path.with_name("net-notes-1.lens.json")).notes == NOTES
    assert sum(log.carry_notes(path.with_name("net-notes-2.lens.json")).values()) == 7


@writers
def test_nothing_is_set_aside_for_notes_that_were_kept_or_deleted_on_purpose(write, path):
    view = replace(NOTES.views[0], note="See /home/ada/net.py")
    log, later = annotated(replace(NOTES, views=(view,))), trace_net(norm=True)
    write(log, path)
    later.carry_notes(log)
    write(later, path)
    later.notes = replace(later.notes, views=(), opening=None)
    write(later, path)
    assert [*path.parent.iterdir()] == [path]


def test_a_reply_that_only_the_file_has_is_noticed(path):
    thread = NOTES.threads[0]
    answered = replace(thread, messages=(*thread.messages, Message("Bo", "No", "")))
    tl.export.snapshot(annotated(replace(NOTES, threads=(answered,))), path)
    with pytest.warns(tl.TorchLensWarning, match="has 1 note that") as caught:
        tl.export.snapshot(annotated(), path)
    assert caught[0].filename == __file__


def test_any_kind_of_file_that_leaves_notes_out_keeps_the_old_one(path):
    log, safe = annotated(), tl.options.HtmlReportOptions(share_safe=True)
    for write in (tl.export.svg, lambda log, path: tl.export.html(log, path, options=safe)):
        path.write_bytes(INDENTED.encode("utf-16"))
        with pytest.warns(tl.TorchLensWarning, match="notes_set_aside"):
            write(log, path)


def test_where_warnings_are_errors_the_file_stays(path):
    before = tl.export.snapshot(annotated(), path).read_bytes()
    with warnings.catch_warnings(action="error"), pytest.raises(tl.TorchLensWarning):
        tl.export.snapshot(trace_net(), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


def test_a_damaged_report_is_refused_with_the_cause(path):
    page = tl.export.html(annotated(), path).read_text("utf-8")
    path.write_text(page.replace('"key":"head.weight"', '"key":"gone"'), "utf-8")
    with pytest.raises(tl.FileFormatError, match=r"notes of the report .* gone, which does not"):
        tl.load(path)
