"""What a file must not give away. Files are written from a recording that no longer holds it.

Removing data here, once, means that no renderer has to know which of its words could quote a value.
"""

import dataclasses
import json
import os
import re
from collections.abc import Callable
from functools import cache
from itertools import count
from pathlib import PureWindowsPath
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from torchlens_nb.export.allowed_fields import SHARE_SAFE, Fields, each_text, only_allowed
from torchlens_nb.records.history import History
from torchlens_nb.records.notes import Anchor, Notes, Writing
from torchlens_nb.records.read_numbers import NUMBER, quoting_ops
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.redaction import ENDS, sentence_without_keys, without_data_keys
from torchlens_nb.records.run import FaultRecord, RunRecord
from torchlens_nb.records.schema import Document, ModuleRecord, OpRecord, ParamRecord
from torchlens_nb.rules.survey import with_findings

T = TypeVar("T", bound=msgspec.Struct | Writing | str)

REMOVED = "…"

# These match JSON text, in which a backslash is doubled and a line break is `\n`. Other people's
# homes count too, because a trace is often recorded on one machine and reported on another.
_PATH_START = r"(?:(?<![\w.~-])|(?<=\\[nrt])|(?<=\w\.))"
_USUAL_HOMES = r"(?:/home/|/Users/|[A-Za-z]:(?:\\\\)+Users(?:\\\\)+)\w[\w.@-]*"
_PROCESS = r" at 0x[0-9a-fA-F]+|(?<=ipykernel)_\d+"
# The folders of a path that has a root. A name such as "train/loss" has none.
_FOLDERS = re.compile(
    r"""(?:(?<![\w.~/\\-])|(?<=\w\.))(?:\w+:|~\w*|\.\.?)?[/\\]+(?=\S)
    (?:(?:[^\s'"/\\]|[ ](?![/~]))+[/\\]+)*""",
    re.VERBOSE,
)


def for_sharing(recording: Recording, share_safe: bool = False) -> Recording:
    """The recording with `~` for home directories or, if `share_safe`, no value and no folder."""
    if share_safe:
        # Notes go too: they are free text, and people paste numbers into them.
        public = restricted(Recording(_without_keys(_without_literals(recording))), SHARE_SAFE)
    else:
        public = dataclasses.replace(recording, _memo={})
    public.document, public.notes = _rewritten_whole(public.document, public.notes, _homes(), "~")
    if run := recording.run:
        public.run = each_text(_run_without_values(run) if share_safe else run, without_homes)
    public.further = [for_sharing(with_findings(it), share_safe) for it in recording.further]
    return public


def text_for_sharing(text: str, share_safe: bool) -> str:
    """The same for a sentence that was not made from the shared recording and quotes no value."""
    return without_homes(_without_folders(text) if share_safe else text)


def restricted(recording: Recording, fields: Fields) -> Recording:
    """The allowed fields of the document, with file names in place of paths, and the notes."""
    document, notes = _renamed(recording.document, recording.notes, _without_folders)
    document = only_allowed(document, fields, cache(_without_folders))
    # The Windows flavour splits at both kinds of slash.
    file_name = cache(lambda source: replace(source, file=PureWindowsPath(source.file).name))
    for op in document.ops:
        op.source = op.source and file_name(op.source)

    def described_without_folders(anchor: Anchor) -> Anchor:
        original = anchor.original and each_text(anchor.original, _without_folders)
        return replace(anchor, original=original)

    return Recording(
        document, has_values=False, notes=notes.with_anchors(described_without_folders)
    )


def without_homes(record: T) -> T:
    """The record with `~` in place of a home directory in every string, wherever it is.

    Use `for_sharing` for a document, whose addresses must also stay distinct.
    """
    return _rewritten(record, _homes(), "~")


def without_process(document: Document) -> Document:
    """The document without what differs from one process to the next for the same run."""
    # The default budget follows the free memory, and a notebook cell's path has the process id.
    document = replace(document, saving=replace(document.saving, budget=None))
    return _rewritten_whole(document, Notes(), _PROCESS, "")[0]


def _homes() -> str:
    own = msgspec.json.encode(os.path.expanduser("~").rstrip("/\\")).decode()[1:-1]
    # A container may have / for a home, which is no secret.
    homes = f"{re.escape(own)}(?![\\w-]|\\.\\w)|{_USUAL_HOMES}" if own else _USUAL_HOMES
    return f"(?=[/A-Z]){_PATH_START}(?:{homes})"


def _without_folders(text: str) -> str:
    return _FOLDERS.sub("", text) if "/" in text or "\\" in text else text


def _rewritten_whole(
    document: Document, notes: Notes, pattern: str, replacement: str
) -> tuple[Document, Notes]:
    document, notes = _renamed(document, notes, lambda name: _rewritten(name, pattern, replacement))
    return _rewritten(document, pattern, replacement), _rewritten(notes, pattern, replacement)


def _rewritten(record: T, pattern: str, replacement: str) -> T:
    try:
        text, mended = msgspec.json.encode(record).decode(), False
    except UnicodeEncodeError:
        # A file name that is not UTF-8 reaches a source as lone surrogates.
        loose = json.dumps(msgspec.to_builtins(record), ensure_ascii=False)
        text, mended = loose.encode(errors="replace").decode(), True
    text, changes = re.subn(pattern, replacement, text)
    return msgspec.json.decode(text, type=type(record)) if changes or mended else record


def _renamed(
    document: Document, notes: Notes, rewrite: Callable[[str], str]
) -> tuple[Document, Notes]:
    """Rewrites each part of every address, and numbers the parts that would become the same.

    Addresses identify records, so a file in which two of them are equal cannot be opened.
    """
    records: tuple[ModuleRecord | ParamRecord, ...] = (*document.modules, *document.params)
    addresses = (address for record in records for address in (record.address, *record.aliases))
    parts = dict.fromkeys(part for address in addresses for part in address.split("."))
    changed = {part: new for part in parts if (new := rewrite(part)) != part}
    if not changed:
        return document, notes
    taken = {"", *parts}
    for part, new in changed.items():
        numbered = (new if number == 1 else f"{new} ({number})" for number in count(1))
        changed[part] = next(name for name in numbered if name not in taken)
        taken.add(changed[part])

    def rename(address: str) -> str:
        return ".".join(changed.get(part, part) for part in address.split("."))

    def follow(anchor: Anchor) -> Anchor:
        if anchor.kind not in ("call", "param"):
            return anchor
        # The key of a call ends with its number when the module ran several times.
        address, _, number = anchor.key.rpartition(":")
        if number.isdigit() and anchor.key.rpartition(".")[2] not in parts:
            return replace(anchor, key=f"{rename(address)}:{number}")
        return replace(anchor, key=rename(anchor.key))

    modules, params = (
        [
            replace(it, address=rename(it.address), aliases=tuple(map(rename, it.aliases)))
            for it in table
        ]
        for table in (document.modules, document.params)
    )
    return replace(document, modules=modules, params=params), notes.with_anchors(follow)


def _run_without_values(run: RunRecord) -> RunRecord:
    bare = replace(
        run,
        history=History().pack(),
        fault=run.fault and _fault_without_values(run.fault),
        later_faults=[*map(_fault_without_values, run.later_faults)],
        notices=[*run.notices, "The history is left out, as share_safe asks."],
    )
    return only_allowed(
        bare, SHARE_SAFE, lambda text: _without_folders(sentence_without_keys(text))
    )


def _fault_without_values(fault: FaultRecord) -> FaultRecord:
    """Its sentences quote values, and whether each is empty is part of the verdict."""
    ruined = "the optimizer's state" if fault.is_in_state else "a weight"
    seen = {
        "exception": "the step raised an exception",
        "optimizer": f"the update made {ruined} not finite",
    }.get(fault.kind, f"a {fault.kind} is not finite")
    return replace(
        fault,
        seen=fault.seen and seen,
        unexplained=fault.unexplained and "No replay shows where it began",
        cause=fault.cause and "the cause is left out",
        verdict_there=fault.verdict_there and seen,
    )


def _without_keys(document: Document) -> Document:
    """Takes the keys of dicts out of the names of tensors, and of the sentences that quote them."""
    paths = {arg.name for op in document.ops for arg in op.args}
    paths |= {op.name for op in document.ops if op.kind in ENDS}
    if not (safe := {path: new for path in paths if (new := without_data_keys(path)) != path}):
        return document
    quoted = re.compile("|".join(map(re.escape, sorted(safe, key=len, reverse=True))))
    return each_text(document, cache(lambda text: quoted.sub(lambda found: safe[found[0]], text)))


def _without_literals(recording: Recording) -> Document:
    document, quoting = recording.document, quoting_ops(recording)

    def stripped(op: OpRecord) -> OpRecord:
        # Any Python number may have come out of a tensor.
        args = tuple(arg if arg.text is None else replace(arg, text=REMOVED) for arg in op.args)
        name = NUMBER.sub(REMOVED, op.name) if op.index in quoting else op.name
        return replace(op, args=args, name=name)

    failure = document.failure
    return replace(
        document,
        ops=[*map(stripped, document.ops)],
        failure=failure and replace(failure, message="(message removed by share_safe)"),
    )
