import msgspec
import pytest

import torchlens_nb as tl
from tests.export.snapshot_models import NOTES, annotated, thread_on, trace_net
from torchlens_nb.records.notes import Notes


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
