"""Reduces a recording to its architecture: no values, no source text, no paths, no credentials."""

import re
from functools import cache
from math import prod
from pathlib import PureWindowsPath

from msgspec.structs import replace

from torchlens_nb.export.privacy import without_homes
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.redaction import REDACTED, looks_private
from torchlens_nb.records.schema import Arg, Notice, OpRecord, Saving, Source

ONE_PATH = Notice(
    "snapshot", "A snapshot covers one execution path. It holds no values, so none were checked."
)
# These are about values, which are gone.
_DROPPED_NOTICES = ("save_budget", "gradient_origin", ONE_PATH.code)
# Their argument is the very data of a tensor, such as token ids.
_FROM_DATA = frozenset({"as_tensor", "asarray", "new_tensor", "tensor"})
_FOLDERS = re.compile(r"(?:[A-Za-z]:|~)?(?:[\w.@-]*[/\\])+")


def architecture_of(recording: Recording) -> Recording:
    document = recording.document
    read_out = _numbers_read_out(recording)

    # Large models repeat the same few arguments and lines.
    @cache
    def hide(text: str, name: str = "") -> str:
        return REDACTED if text.removeprefix("-") in read_out or looks_private(text, name) else text

    @cache
    def place(source: Source) -> Source:
        # The Windows flavour splits at both kinds of slash.
        return Source(PureWindowsPath(source.file).name, source.line, source.function)

    def argument(op: OpRecord, arg: Arg) -> Arg:
        text = arg.text and hide(arg.text, arg.name)
        if text and op.func in _FROM_DATA and text[0] in "[(":
            text = REDACTED
        return replace(arg, name=hide(arg.name), text=text)

    ops = [
        replace(
            op,
            args=tuple(argument(op, arg) for arg in op.args),
            source=op.source and place(op.source),
            name=hide(op.name),
            intervention=hide(op.intervention),
            check="not_float" if op.check == "not_float" else "unchecked",
            absmax=None,
            nonfinite=None,
            harmed_by=(),
            grad=None,
        )
        for op in document.ops
    ]
    notices = [
        Notice(notice.code, _FOLDERS.sub("", notice.text))
        for notice in document.notices
        if notice.code not in _DROPPED_NOTICES
    ]
    bare = replace(
        document,
        name=hide(document.name),
        ops=ops,
        params=[replace(param, grad=None) for param in document.params],
        notices=[ONE_PATH, *notices],
        saving=Saving("none"),
        # The message may quote data, and paths too.
        failure=document.failure and replace(document.failure, message=REDACTED),
        backward=None,
    )
    return Recording(without_homes(bare), has_values=False, notes=without_homes(recording.notes))


def _numbers_read_out(recording: Recording) -> set[str]:
    """Scalars that no op read, so Python did: they come back as arguments, as in `x / m.item()`."""
    found = set()
    for op in recording.document.ops:
        is_scalar = op.shape is not None and prod(op.shape) == 1
        if is_scalar and op.absmax and op.kind != "output" and not recording.children[op.index]:
            found.add(repr(op.absmax))
    # A round number such as 1.0 is more likely a setting than a coincidence.
    return {text for text in found if len(text) > len("0.25")}
