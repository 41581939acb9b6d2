import weakref

import msgspec
import pytest
import torch
from msgspec.structs import replace

import torchlens_nb as tl
from tests.export.snapshot_models import NOTES, annotated, thread_on, trace_net
from torchlens_nb.explorer.widget import Explorer
from torchlens_nb.records.notes import Message, Notes


def plain(notes):
    return msgspec.json.decode(msgspec.json.encode(notes))


def test_an_edit_reaches_the_trace_its_other_explorers_and_its_files(tmp_path):
    log = trace_net()
    first, second = tl.explore(log), tl.explore(log)
    first.set_state({"notes": plain(NOTES)})
    assert log.notes == NOTES
    assert second.notes == tl.explore(log).notes == plain(NOTES)
    assert tl.load(tl.export.snapshot(log, tmp_path / "a.json")).notes == NOTES
    assert tl.load(log.save(tmp_path / "a.trace")).notes == NOTES


@pytest.mark.parametrize(
    "bad", [{"views": 3}, plain(Notes(threads=(thread_on("op", "gone_1_1"),)))]
)
def test_bad_notes_are_refused_and_the_old_ones_stay(bad):
    log = annotated()
    widget = tl.explore(log)
    with pytest.raises(tl.TorchLensError, match="left as they were"):
        widget.notes = bad
    assert log.notes == NOTES
    assert widget.notes == plain(NOTES)


def edit(widget, base, edited):
    request = {"type": "notes_edit", "base": plain(base), "edited": plain(edited)}
    assert widget.answer(request)[0] == {"result": None}


def test_edits_made_in_two_explorers_while_the_kernel_was_busy_are_all_kept():
    log = annotated()
    first, second = tl.explore(log), tl.explore(log)
    thread, *others = NOTES.threads

    def replied(text):
        return replace(thread, messages=(*thread.messages, Message("", text, "")))

    new = thread_on("op", "add_1_4")
    edit(first, NOTES, replace(NOTES, threads=(replied("one"), *others, new)))
    edit(second, NOTES, replace(NOTES, threads=(replied("two"), *others[1:])))
    edit(second, NOTES, replace(NOTES, threads=tuple(others), views=(), opening=None))
    threads = {it.id: it for it in log.notes.threads}
    assert [message.text for message in threads.pop(thread.id).messages[1:]] == ["one", "two"]
    assert [*threads.values()] == [*others[1:], new]
    assert (log.notes.views, log.notes.steps) == ((), NOTES.steps)
    assert first.notes == second.notes == plain(log.notes)


def test_notes_outlive_their_trace_and_are_offered_to_the_next():
    log = trace_net()
    gone = weakref.ref(log.recording)
    widget = Explorer(log.recording, weak=True)
    del log
    assert gone() is None
    edit(widget, Notes(), NOTES)
    widget.close()
    log, other = trace_net(norm=True), tl.trace(torch.relu, torch.ones(1))
    widget = tl.explore(log)
    assert (widget.notes_offered, tl.explore(other).notes_offered) == (NOTES.count, 0)
    widget.answer({"type": "notes_offer", "accept": True})
    assert log.notes.threads[0].anchor.key == "tanh_1_6"
    assert (widget.notes, widget.notes_offered) == (plain(log.notes), 0)
