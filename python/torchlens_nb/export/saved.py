"""The saved trace: one safetensors file that opens without the model's code.

It holds two arrays of bytes: `values`, and `index`, which is JSON. Opening reads only the index.
"""

import dataclasses
import os
import re
import weakref
import zlib
from bisect import bisect, bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

import msgspec
import torch
from msgspec import Struct
from safetensors import SafetensorError, safe_open

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.replay import has_changed
from torchlens_nb.errors import FileFormatError, warn
from torchlens_nb.export.allowed_fields import each_text
from torchlens_nb.export.files import PathLike, atomic, output_path, progress
from torchlens_nb.export.noted_files import begin_save
from torchlens_nb.export.packing import Checksum, Packed, Packer, check_packed, unpack
from torchlens_nb.export.privacy import for_sharing, without_homes
from torchlens_nb.records.file_ranges import read_range
from torchlens_nb.records.findings import RuleResult
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import RunRecord
from torchlens_nb.records.schema import Document
from torchlens_nb.records.validate import (
    check_document,
    check_findings,
    check_notes,
    check_refs,
    require,
)
from torchlens_nb.records.values import Missing, Slot, ValueKind
from torchlens_nb.rules.survey import remember, with_findings, without_rules

# The header names the format as this and a kind: "trace", or the question that wrote the file.
FORMAT = "torchlens_nb."
VERSION = 1
# The header is written last, into this much room, so that values can stream out one at a time.
HEADER_BYTES = 512

T = TypeVar("T", bound=Struct)
Table = ValueKind | Literal["initial_param"]


class SlotEntry(Struct, omit_defaults=True, gc=False):
    """One slot: its value, or why it has none. `changed` marks a parameter written since."""

    value: Packed | None = None
    reason: Missing = "unsaved"
    changed: bool = False


class Index(Struct, omit_defaults=True):
    """`tables` maps the position of an op or parameter to its place in `entries`."""

    document: Document
    notes: Notes
    entries: list[SlotEntry]
    tables: dict[Table, dict[int, int]]
    has_values: bool
    # What each rule found, so that the card of a loaded trace reads no value.
    findings: dict[str, RuleResult] = {}
    run: RunRecord | None = None
    further: "list[Index]" = []
    # In the order of the file, for the values of `further` too. Older files have none.
    checksums: list[Checksum] = []


def save(recording: Recording, path: PathLike, *, parameters: bool = True) -> Path:
    """Write the records and the kept values, also those of `further`, and return where to."""
    target = output_path(path, recording.document.conditions.rank)
    with atomic(target, begin_save(recording, target)) as draft, draft.open("wb") as file:
        file.seek(HEADER_BYTES)
        packer = Packer(file)
        index = _index(recording, packer, parameters)
        index.checksums = packer.checksums
        _finish(file, "trace", index)
    return target


def without_values(recording: Recording) -> Recording:
    """What the rules found and the graph, at a small part of the memory or the file's size."""
    document, found = without_rules(with_findings(recording).document)
    bare = Recording(document, has_values=False, notes=recording.notes)
    remember(bare, found)
    return bare


def save_record(kind: str, record: Struct, path: PathLike) -> Path:
    """Write a result that is no trace. `tl.load` gives it to `questions/<kind>/result.py`."""
    target = output_path(path)
    with atomic(target) as draft, draft.open("wb") as file:
        file.seek(HEADER_BYTES)
        _finish(file, kind, each_text(record, without_homes))
    return target


def saved_kind(head: bytes) -> str | None:
    """What a file that starts with these bytes is, or was once. None if it is not one of ours."""
    found = head[8:9] == b"{" and re.search(re.escape(FORMAT.encode()) + rb"(\w+)", head)
    return found[1].decode() if found else None


def read_record(path: Path, record_type: type[T]) -> T:
    with _reading(path, "result"):
        return _open(path, record_type)[0]


def read_saved(path: Path) -> Recording:
    """The recording in a saved trace. Its slots read the file when asked."""
    with _reading(path, "trace"):
        index, size = _open(path, Index)
        return _recording(index, _Values(path, size, index.checksums))


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, msgspec.DecodeError, FileFormatError) as error:
        cut = "it is truncated or damaged: " if isinstance(error, SafetensorError) else ""
        raise FileFormatError(f"cannot open the saved {what} {path}: {cut}{error}") from error


def _index(recording: Recording, packer: Packer, parameters: bool) -> Index:
    """Packs the values, and says where they are."""
    # Asking marks a weight that was written through `.data`, so that the file says so too.
    changed = [p for at, p in enumerate(recording.document.params) if has_changed(recording, at)]
    lost = [param.address for param in changed if param.kind == "parameter"]
    if lost and parameters and recording.document.saving.policy != "none":
        first = lost[0]
        warn(
            "weights_changed",
            f"{first} is saved as it is now, not as the run read it ({len(lost):,} in all)",
        )
    tables: dict[Table, dict[int, Slot]] = {"initial_param": recording.initial_params}
    # Parameters come first so that views of them, which are ops, find their memory written.
    for kind in ("param", "op", "op_grad", "param_grad"):
        tables[kind] = dict(sorted(recording.values.get(kind, {}).items()))
    if not parameters:
        _leave_out_parameters(recording, tables)
    places: dict[Slot, int] = {}
    refs = {
        name: {index: places.setdefault(slot, len(places)) for index, slot in table.items()}
        for name, table in tables.items()
    }
    entries = [_entry(slot, packer) for slot in progress(places, "Saving", "value")]
    further = [_index(other, packer, parameters) for other in recording.further]
    public = for_sharing(dataclasses.replace(with_findings(recording), further=[]))
    document, found = without_rules(public.document)
    return Index(
        document, public.notes, entries, refs, recording.has_values, found, public.run, further
    )


def _recording(index: Index, values: "_Values") -> Recording:
    _check(index, values.size)
    slots = [
        (_ChangedSlot if entry.changed else Slot)(
            loader=partial(values.load, entry.value) if entry.value else None, reason=entry.reason
        )
        for entry in index.entries
    ]
    recording = Recording(index.document, has_values=index.has_values, notes=index.notes)
    remember(recording, index.findings)
    recording.run = index.run
    recording.further = [_recording(other, values) for other in index.further]
    for name, refs in index.tables.items():
        table = {position: slots[place] for position, place in refs.items()}
        if name == "initial_param":
            recording.initial_params = table
        else:
            recording.values[name] = table
    return recording


class _ChangedSlot(Slot):
    """A parameter that had been written between the capture and the save."""

    @property
    def changed(self) -> bool:
        return True


class _Values:
    """The values of an open file, which stay readable when it is moved, deleted or saved over.

    Each is mapped on its own and privately. Mapping the whole file, as safetensors does for torch,
    fails once the file is larger than the machine's memory.
    """

    def __init__(self, path: Path, size: int, checksums: list[Checksum]) -> None:
        self.path, self.size = path, size
        self._checksums = checksums
        self._sound: set[Checksum] = set()
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._opened_as = self._state()

    def load(self, packed: Packed) -> torch.Tensor:
        require(self._state() == self._opened_as, f"{self.path} has changed; load it again")
        try:
            return unpack(packed, self._read)
        except (RuntimeError, ValueError) as error:
            raise FileFormatError(f"a value in {self.path} is damaged: {error}") from error

    def _read(self, offset: int, length: int) -> torch.Tensor:
        first = bisect(self._checksums, offset, key=lambda it: it.offset + it.length)
        stop = bisect_left(self._checksums, offset + length, key=lambda it: it.offset)
        for stretch in set(self._checksums[first:stop]) - self._sound:
            data = read_range(self._file, HEADER_BYTES + stretch.offset, stretch.length)
            require(zlib.crc32(data.numpy().data) == stretch.crc, "its checksum is wrong")
            self._sound.add(stretch)
        return read_range(self._file, HEADER_BYTES + offset, length)

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def _leave_out_parameters(recording: Recording, tables: dict[Table, dict[int, Slot]]) -> None:
    """The one that the verdict blames stays, since it is what the reader will ask for."""
    cause, params = verdict_of(recording).cause, recording.document.params
    for name in ("initial_param", "param", "param_grad"):
        tables[name] = {
            index: slot
            if params[index].kind != "parameter" or (cause and cause.param == index)
            else (_ChangedSlot if slot.changed else Slot)(reason="not_in_file")
            for index, slot in tables[name].items()
        }


def _entry(slot: Slot, packer: Packer) -> SlotEntry:
    if missing := slot.missing:
        return SlotEntry(reason=missing, changed=slot.changed)
    tensor = slot.get()
    if packed := packer.pack(tensor, stays_alive=not slot.on_disk):
        return SlotEntry(packed, changed=slot.changed)
    warn("value_not_saved", f"a {type(tensor).__name__} hides its memory, so it is left out")
    return SlotEntry(reason="not_in_file")


def _finish(file: BinaryIO, kind: str, record: Struct) -> None:
    """Writes the index after the values, and then the header."""
    size, index = file.tell() - HEADER_BYTES, msgspec.json.encode(record)
    metadata = {"format": FORMAT + kind, "version": f"{VERSION}", "crc": f"{zlib.crc32(index)}"}
    header = {
        "__metadata__": metadata,
        "values": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]},
        "index": {"dtype": "U8", "shape": [len(index)], "data_offsets": [size, size + len(index)]},
    }
    file.write(index)
    file.seek(0)
    room = HEADER_BYTES - 8
    file.write(room.to_bytes(8, "little") + msgspec.json.encode(header).ljust(room))


def _open(path: Path, record_type: type[T]) -> tuple[T, int]:
    with safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        require(
            metadata.get("version") == f"{VERSION}",
            f"it has format version {metadata.get('version')} and this release reads {VERSION}; "
            "upgrade torchlens-nb to open a newer file",
        )
        index = file.get_tensor("index").tobytes()
        size = path.stat().st_size - HEADER_BYTES - len(index)
        shape = file.get_slice("values").get_shape()
    with path.open("rb") as raw:
        raw.seek(-len(index), os.SEEK_END)
        require(shape == [size] and raw.read() == index, "another program has rearranged it")
    require(metadata.get("crc") == f"{zlib.crc32(index)}", "it is damaged: its checksum is wrong")
    return msgspec.json.decode(index, type=record_type), size


def _check(index: Index, size: int) -> None:
    document = index.document
    check_document(document)
    check_findings(index.findings, document)
    check_notes(index.notes, document)
    for entry in index.entries:
        if entry.value:
            check_packed(entry.value, size)
    for name, refs in index.tables.items():
        records = document.ops if name.startswith("op") else document.params
        check_refs(f"the table {name}", "record", refs, len(records))
        check_refs(f"the table {name}", "value", refs.values(), len(index.entries))
    for position, place in index.tables.get("op", {}).items():
        op, value = document.ops[position], index.entries[place].value
        require(
            value is None or (value.dtype, value.shape) == (op.dtype, op.shape),
            f"the value of {op.label} does not have its shape and dtype",
        )
