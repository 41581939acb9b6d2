"""Keeps `Recording.notes` and the `notes` trait of every explorer of that recording the same."""

from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import msgspec

from torchlens_nb.records.errors import FileFormatError, UsageError, ValueUnavailableError
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.validate import check_notes

if TYPE_CHECKING:
    from torchlens_nb.explorer.widget import Explorer


def attach(widget: "Explorer") -> None:
    widget.notes = msgspec.json.decode(msgspec.json.encode(widget.recording.notes))
    widget.recording.memo(_explorers).add(widget)
    widget.observe(_store, "notes")


def _explorers(_: Recording) -> "WeakSet[Explorer]":
    return WeakSet()


def _store(change: dict[str, Any]) -> None:
    widget: Explorer = change["owner"]
    try:
        recording = widget.recording
    except ValueUnavailableError:
        return  # The trace is gone, and the notes stay in the trait.
    try:
        notes = msgspec.convert(change["new"], Notes)
        if notes == recording.notes:
            return
        check_notes(notes, recording.document)
    except (msgspec.ValidationError, FileFormatError) as error:
        widget.notes = change["old"]
        raise UsageError(f"the notes were left as they were: {error}") from None
    recording.notes = notes
    # Otherwise the next edit in another explorer would undo this one.
    for other in recording.memo(_explorers):
        other.notes = change["new"]
