"""The snapshot: one JSON file with a model's architecture, its drawn scopes and people's notes.

A file is checked whole before any of it is used, on the way out as well as in, so that we never
write what we would refuse. The viewer checks only what a page needs to be safe.
"""

# Generates TypeScript types.

import dataclasses
import json
from pathlib import Path
from typing import NoReturn

import msgspec

from torchlens_nb.analysis.matching.notes_carry import carry_notes
from torchlens_nb.errors import FileFormatError, UsageError
from torchlens_nb.export.files import FileAccessError, PathLike, output_path, write_text
from torchlens_nb.export.noted_files import begin_save
from torchlens_nb.export.snapshot_privacy import architecture_of
from torchlens_nb.graph.embed import embed
from torchlens_nb.graph.schema import OUTSIDE, Overview, Scope
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import SCHEMA_ID, Document
from torchlens_nb.records.validate import (
    check_document,
    check_limit,
    check_notes,
    check_refs,
    check_unique,
    require,
)

FORMAT = "torchlens_nb.snapshot/1"
MAX_BYTES = 96 << 20
MAX_OPS = 200_000
MAX_LEVELS = 64
# Harmless in Python, but in JavaScript they reach an object's prototype.
UNSAFE_KEYS = frozenset({"__proto__", "constructor", "prototype"})


class Snapshot(msgspec.Struct):
    format: str
    notes: Notes
    document: Document
    # What the viewer draws, since it has no Python to work it out.
    overview: Overview
    scopes: list[Scope]


def write_snapshot(
    recording: Recording, path: PathLike, *, notes_from: Recording | None = None
) -> Path:
    """Write the architecture with its notes, or with those of an older one."""
    try:
        check_limit(len(recording.document.ops), MAX_OPS, "ops")
        check_document(recording.document, MAX_LEVELS)
    except FileFormatError as error:
        raise FileFormatError(f"cannot write {path}: {error}") from None
    target = output_path(path, recording.document.conditions.rank)
    removed = begin_save(recording, target)
    notes = recording.notes
    if notes_from and notes_from.notes:
        if notes:
            raise UsageError(
                "both this trace and notes_from have notes, and they are not merged; "
                "leave out notes_from, or carry its notes to a fresh trace"
            )
        notes = carry_notes(notes_from, recording)
    bare = architecture_of(dataclasses.replace(recording, notes=notes))
    drawn = embed(bare, max_ops=None)
    data = msgspec.json.encode(
        Snapshot(
            FORMAT,
            bare.notes,
            bare.document,
            drawn.overview,
            drawn.scopes,
        )
    )
    try:
        _check_size(len(data))
        check_notes(bare.notes, bare.document)
    except FileFormatError as error:
        raise FileFormatError(f"cannot write {path}: {error}") from None
    return write_text(target, data.decode(), removed=removed)


def read_snapshot(path: PathLike) -> Recording:
    source = output_path(path)
    try:
        _check_size(source.stat().st_size)
        snapshot = _decode(source.read_bytes())
    except OSError as error:
        raise FileAccessError(f"cannot read {source}: {error.strerror}") from error
    except (FileFormatError, msgspec.ValidationError) as error:
        raise FileFormatError(f"cannot open {source}: {error}") from None
    return Recording(snapshot.document, has_values=False, notes=snapshot.notes)


def _check_size(size: int) -> None:
    require(size <= MAX_BYTES, f"{size:,} bytes, past the limit of {MAX_BYTES >> 20} MiB")


def _decode(data: bytes) -> Snapshot:
    try:
        # Unlike msgspec, the standard library reads every encoding that an editor may save.
        plain = json.loads(data, parse_constant=_refuse_constant)
    except RecursionError:
        raise FileFormatError(f"the JSON nests past the limit of {MAX_LEVELS} levels") from None
    except ValueError as error:
        raise FileFormatError(f"it is not valid JSON, or it is cut short ({error})") from None
    found = plain.get("format") if isinstance(plain, dict) else None
    if not str(found).startswith(FORMAT.partition("/")[0]):
        other = f", but a file of the format {found[:60]!r}" if isinstance(found, str) else ""
        raise FileFormatError(f"it is not a snapshot{other}; tl.export.snapshot writes one")
    require(found == FORMAT, f"unsupported version {found}; this release reads {FORMAT}")
    _check_keys(plain)
    # A newer document may not fit our fields, and its version is the better explanation.
    if isinstance(document := plain.get("document"), dict):
        schema = str(document.get("schema", SCHEMA_ID))[:60]
        require(
            schema == SCHEMA_ID, f"unsupported version {schema}; this release reads {SCHEMA_ID}"
        )
    snapshot = msgspec.convert(plain, Snapshot)
    check_limit(len(snapshot.document.ops), MAX_OPS, "ops")
    check_document(snapshot.document, MAX_LEVELS)
    _check_scopes(snapshot)
    check_notes(snapshot.notes, snapshot.document)
    return snapshot


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _check_keys(plain: object) -> None:
    level = [plain]
    for _ in range(MAX_LEVELS):
        inner: list[object] = []
        for item in level:
            if isinstance(item, dict):
                if not UNSAFE_KEYS.isdisjoint(item):
                    raise FileFormatError(f"unsafe key {min(UNSAFE_KEYS.intersection(item))}")
                inner += item.values()
            elif isinstance(item, list):
                inner += item
        level = [item for item in inner if type(item) in (dict, list)]
    require(not level, f"the JSON nests past the limit of {MAX_LEVELS} levels")


def _check_scopes(snapshot: Snapshot) -> None:
    """The scopes must form one tree, and every edge in them must be one that the ops have."""
    overview, ops = snapshot.overview, snapshot.document.ops
    scopes = overview.scopes + snapshot.scopes
    check_unique("scope", (scope.id for scope in scopes))
    waiting = {scope.id: scope for scope in scopes}
    require(overview.root.scope, "the graph has no root scope")
    nodes = [overview.root]
    for node in nodes:
        where = f"the node {node.key}"
        require(0 <= node.start <= node.stop <= len(ops), f"{where} spans ops that do not exist")
        check_refs(where, "call", [node.call], len(snapshot.document.calls))
        if not node.scope:
            continue
        require(node.scope in waiting, f"scope {node.scope} is missing, or is in a cycle")
        scope = waiting.pop(node.scope)
        nodes += scope.nodes
        for edge in scope.edges:
            where = f"an edge of scope {scope.id}"
            ends = [end for end in (edge.source, edge.target) if end != OUTSIDE]
            check_refs(where, "node", ends, len(scope.nodes))
            check_refs(where, "op", [*edge.ops, edge.consumer], len(ops))
            real = edge.ops and edge.ops[0] in ops[edge.consumer].parents
            require(real, f"{where} joins ops that are not connected")
    require(not waiting, f"scope {next(iter(waiting), '')} has no parent")
