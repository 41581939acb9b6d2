"""Keeps a save from destroying notes that the file at its path already has."""

import json
import re
from collections.abc import Set
from contextlib import suppress
from itertools import count
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from torchlens_nb.errors import warn
from torchlens_nb.explorer.notes_sync import SharedNotes
from torchlens_nb.export.privacy import without_homes
from torchlens_nb.records.notes import Notes, Writing
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import counted

# No file of ours that is text is this large, so there is no need to read one that is.
MAX_TEXT_BYTES = 1 << 29


class _Noted(msgspec.Struct):
    notes: Notes = Notes()


def begin_save(recording: Recording, target: Path) -> Set[Writing]:
    """Tells the explorers of a save, and returns what the user has removed on purpose."""
    shared = recording.memo(SharedNotes)
    shared.announce_save(target)
    return shared.removed


def set_notes_aside(target: Path, draft: Path, removed: Set[Writing]) -> None:
    """Renames `target`, with a warning, if `draft` lacks any of its notes."""
    if not (lost := notes_in(target).writings() - {*map(without_homes, removed)}):
        return
    if not (lost := lost - notes_in(draft).writings()):
        return
    stem, dot, endings = target.name.partition(".")
    names = (target.with_name(f"{stem}-notes-{number}{dot}{endings}") for number in count(1))
    kept = next(name for name in names if not name.exists())
    notes = len({writing.note for writing in lost})
    # It comes first so that, where warnings are errors, the file stays as it is.
    warn(
        "notes_set_aside",
        f"{target.name} has {counted(notes, 'note')} that the new file lacks, so "
        f"the old file is kept as {kept.name}. To bring its notes to a trace, run "
        f"log.carry_notes({str(kept)!r})",
    )
    target.rename(kept)


def notes_in(path: Path) -> Notes:
    """The notes of a snapshot, a report or a saved trace, however sound the rest of it is."""
    foreign = (msgspec.DecodeError, UnicodeError, RecursionError, SafetensorError)
    with suppress(FileNotFoundError, *foreign):
        with path.open("rb") as file:
            head = file.read(9)
        if head[4:] == b"\0\0\0\0{":
            with safe_open(path, framework="numpy") as saved:
                return msgspec.json.decode(saved.get_tensor("index").data, type=_Noted).notes
        if head and path.stat().st_size <= MAX_TEXT_BYTES:
            text = path.read_text(json.detect_encoding(head))
            if text.startswith("<"):
                return msgspec.json.decode(page_data(text, "tl-notes") or "{}", type=Notes)
            return msgspec.json.decode(text, type=_Noted).notes
    return Notes()


def page_data(page: str, element_id: str) -> str | None:
    """What `json_script` put in a page. Data never holds `<`, and other text never holds a tag."""
    found = re.search(f'<script type="application/json" id="{element_id}"[^>]*>([^<]*)<', page)
    return found and found[1]
