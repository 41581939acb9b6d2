"""Keeps a trace's notes and the explorers that show them the same, also once the trace is gone.

The browser sends each edit as a request. A synced trait would not do, because Jupyter holds back
all but the first change of a trait while a cell runs, and a save could overtake the rest.
"""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import traitlets

from torchlens_nb.analysis.matching.notes_carry import carry_notes, remains_of
from torchlens_nb.errors import FileFormatError, UsageError
from torchlens_nb.records.notes import Notes, Writing, merged
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.validate import check_notes

# Notes that have not been carried to another trace yet, oldest first. They outlive their traces.
_uncarried: dict["SharedNotes", None] = {}
# Each holds a document, so a script that annotates traces in a loop must not keep them all.
_MAX_UNCARRIED = 64


class _Edit(msgspec.Struct, tag="notes_edit"):
    """`base` is what the browser showed before the edit, which may be out of date by now."""

    base: Notes
    edited: Notes


class _Answer(msgspec.Struct, tag="notes_offer"):
    accept: bool


def shared_notes(recording: Recording) -> "SharedNotes":
    shared = recording.memo(SharedNotes)
    shared.publish()
    return shared


class SharedNotes:
    """The notes of one recording, which it holds weakly."""

    def __init__(self, recording: Recording) -> None:
        self._live = weakref.ref(recording)
        # All that is needed to edit the notes and to carry them over, without the large tensors.
        self._remains = Recording(recording.document, has_values=recording.has_values)
        self._widgets: weakref.WeakSet[Any] = weakref.WeakSet()
        self._published: Notes | None = None
        self._saves = 0
        self._declined = False
        # What the user has deleted or reworded, which a save may therefore drop from a file.
        self.removed: set[Writing] = set()
        # The notes of the trace that the same variable held before, where that is known.
        self.replaced: SharedNotes | None = None

    @property
    def recording(self) -> Recording:
        return self._live() or self._remains

    @property
    def is_uncarried(self) -> bool:
        return self in _uncarried

    def earlier(self) -> "SharedNotes | None":
        """The uncarried notes of the replaced trace, or else of the newest of the same model."""
        if self.replaced and self.replaced.is_uncarried:
            return self.replaced
        name = self.recording.document.name
        others = (it for it in reversed(_uncarried) if it is not self)
        return next((it for it in others if it.recording.document.name == name), None)

    def attach(self, widget: traitlets.HasTraits) -> None:
        """The widget needs the traits `notes`, `notes_offered` and `notes_saved`."""
        self._widgets.add(widget)
        self.publish()
        widget.observe(self._trait_changed, "notes")

    def assign(self, notes: Notes) -> None:
        recording = self.recording
        try:
            check_notes(notes, recording.document)
        except FileFormatError as error:
            raise UsageError(f"the notes were left as they were: {error}") from None
        self.removed = (self.removed | recording.notes.writings()) - notes.writings()
        recording.notes = notes
        self.publish()

    def carry_from(self, source: Recording) -> None:
        if self.recording.notes and source.notes:
            raise UsageError(
                "this trace has notes of its own, and notes are not merged; "
                "to discard them first, set its notes to None"
            )
        if source.notes:
            self.assign(carry_notes(source, self.recording))
        for shared in [it for it in _uncarried if it.recording is source and it is not self]:
            del _uncarried[shared]
        self.replaced = None

    def publish(self) -> None:
        """Brings the widgets, and what will remain of the recording, up to date."""
        recording = self.recording
        notes = recording.notes
        if notes is not self._published:
            self._published = notes
            _uncarried.pop(self, None)
            if notes:
                _uncarried[self] = None
                if len(_uncarried) > _MAX_UNCARRIED:
                    del _uncarried[next(iter(_uncarried))]
                if recording is not self._remains and not self._remains.notes:
                    self._remains = remains_of(recording)
            self._remains.notes = notes
        offer = self._offer()
        for widget in list(self._widgets):
            widget.notes = msgspec.json.decode(msgspec.json.encode(notes))
            widget.notes_offered = offer.recording.notes.count if offer else 0

    def announce_save(self, path: Path) -> None:
        """Only the browser knows whether an edit is still on its way, so it is the one to warn."""
        self._saves += 1
        for widget in list(self._widgets):
            widget.notes_saved = {"file": path.name, "number": self._saves}

    def handle(self, _: Recording, request: dict[str, Any]) -> tuple[None, Sequence[bytes]]:
        asked = msgspec.convert(request, _Edit | _Answer)
        if isinstance(asked, _Edit):
            self.assign(merged(self.recording.notes, asked.base, asked.edited))
        elif asked.accept and (offer := self._offer()):
            self.carry_from(offer.recording)
        else:
            self._declined = True
            self.publish()
        return None, []

    def _offer(self) -> "SharedNotes | None":
        return None if self._declined or self.removed or self.recording.notes else self.earlier()

    def _trait_changed(self, change: dict[str, Any]) -> None:
        try:
            notes = msgspec.convert(change["new"], Notes)
            if notes != self.recording.notes:
                self.assign(notes)
        except msgspec.ValidationError as error:
            raise UsageError(f"the notes were left as they were: {error}") from None
        finally:
            self.publish()
