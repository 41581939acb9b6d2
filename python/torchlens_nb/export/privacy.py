"""What a file must not give away. Files are written from a recording that no longer holds it.

Removing data here, once, means that no renderer has to know which of its words could quote a value.
"""

import dataclasses
import json
import os
import re
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document, Gradient, OpRecord

T = TypeVar("T", bound=msgspec.Struct)

REMOVED = "…"

# These match JSON text, in which a backslash is doubled and a line break is `\n`. Other people's
# homes count too, because a trace is often recorded on one machine and reported on another.
_PATH_START = r"(?:(?<![\w.~-])|(?<=\\[nrt]))"
_USUAL_HOMES = r"(?:/home/|/Users/|[A-Za-z]:(?:\\\\)+Users(?:\\\\)+)[\w.@-]+"


def for_sharing(recording: Recording, share_safe: bool = False) -> Recording:
    """The recording with `~` for home directories and, if `share_safe`, without any value."""
    if share_safe:
        # Notes go too: they are free text, and people paste numbers into them.
        return Recording(without_homes(_without_values(recording.document)), has_values=False)
    return dataclasses.replace(
        recording,
        document=without_homes(recording.document),
        notes=without_homes(recording.notes),
        _memo={},
    )


def without_homes(record: T) -> T:
    """The record with `~` in place of a home directory in every string, wherever it is."""
    own = msgspec.json.encode(os.path.expanduser("~").rstrip("/\\")).decode()[1:-1]
    # A container may have / for a home, which is no secret.
    homes = f"{re.escape(own)}(?![\\w-]|\\.\\w)|{_USUAL_HOMES}" if own else _USUAL_HOMES
    return _rewritten(record, f"(?=[/A-Z]){_PATH_START}(?:{homes})", "~")


def without_process(document: Document) -> Document:
    """The document without what differs from one process to the next for the same run."""
    # The default budget follows the free memory, and a notebook cell's path has the process id.
    document = replace(document, saving=replace(document.saving, budget=None))
    return _rewritten(document, r" at 0x[0-9a-fA-F]+|(?<=ipykernel)_\d+", "")


def _rewritten(record: T, pattern: str, replacement: str) -> T:
    try:
        text, mended = msgspec.json.encode(record).decode(), False
    except UnicodeEncodeError:
        # A file name that is not UTF-8 reaches a source as lone surrogates.
        loose = json.dumps(msgspec.to_builtins(record), ensure_ascii=False)
        text, mended = loose.encode(errors="replace").decode(), True
    text, count = re.subn(pattern, replacement, text)
    return msgspec.json.decode(text, type=type(record)) if count or mended else record


def _without_values(document: Document) -> Document:
    failure = document.failure
    return replace(
        document,
        ops=[_strip_op(op) for op in document.ops],
        params=[replace(param, grad=_strip_gradient(param.grad)) for param in document.params],
        failure=failure and replace(failure, message="(message removed by share_safe)"),
    )


def _strip_op(op: OpRecord) -> OpRecord:
    return replace(
        op,
        # Any Python number may have come out of a tensor, and a line of code may hold a literal.
        args=tuple(arg if arg.text is None else replace(arg, text=REMOVED) for arg in op.args),
        source=op.source and replace(op.source, text=""),
        absmax=None,
        grad=_strip_gradient(op.grad),
    )


def _strip_gradient(gradient: Gradient | None) -> Gradient | None:
    return gradient and replace(gradient, norm=None)
