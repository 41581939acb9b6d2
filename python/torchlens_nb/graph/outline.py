"""Arranges the children of a module call so that no scope is too wide to lay out or to read.

Repeated blocks become a fold, a crowd of inputs or outputs becomes a group for each argument, and
whatever is still too wide is cut into groups of neighbours.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord

MAX_WIDTH = 60
# A scope that is too wide becomes at most this many groups.
FAN_OUT = 12
GROUP_SIZE = 30
# A run of this many loose ops is cut into groups by position alone, without reading each op.
LONG_RUN = 2000
# Modules of one op need more, or a small MLP would be folded out of sight.
MIN_REPEATS = {"module": 3, "op": 8}
MAX_PERIOD = 8
# This many inputs or outputs of one name, or loose ops beside a fold, become a group.
CROWD, BETWEEN_BLOCKS = 4, 3


class OutlinePart(Struct, gc=False):
    """A child in a scope. Folds and groups hold their `parts`; a module's are worked out later."""

    kind: Literal["op", "module", "fold", "group"]
    start: int
    stop: int
    call: int | None = None
    parts: Sequence["OutlinePart"] = ()
    repeats: int = 0
    name: str = ""


class _OpRun(Sequence[OutlinePart]):
    """The parts of a group of loose ops: the ops, or else smaller groups. Made when read."""

    def __init__(self, start: int, stop: int) -> None:
        size = 1 if stop - start <= MAX_WIDTH else GROUP_SIZE
        while size > 1 and stop - start > size * FAN_OUT:
            size *= FAN_OUT
        self.starts = range(start, stop, size)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, position: Any) -> Any:
        start = self.starts[position]
        stop = min(start + self.starts.step, self.starts.stop)
        if stop - start == 1:
            return OutlinePart("op", start, stop)
        return OutlinePart("group", start, stop, None, _OpRun(start, stop))


def outline(recording: Recording, call: int) -> list[OutlinePart]:
    parts, folded = list(_children(recording, call)), False
    if len(recording.memo(_inner_calls)[call]) >= MIN_REPEATS["module"]:
        parts = _fold(recording, parts)
        if len(parts) > MAX_WIDTH and any(part.kind == "module" for part in parts):
            # In a loop such as `generate`, steps only repeat once the ops between them are one.
            parts = _fold(recording, _gather(recording, parts, loose_ops=True))
        folded = any(part.kind == "fold" for part in parts)
    return _narrow(_gather(recording, parts, loose_ops=folded))


def field_of(op: OpRecord) -> str:
    """The argument or the field of the result that an input or an output is part of."""
    field = re.search(r"[^\W\d]\w*", op.name)
    return field[0] if field else f"{op.kind}s"


def _inner_calls(recording: Recording) -> dict[int, list[int]]:
    inner: dict[int, list[int]] = defaultdict(list)
    for index, call in enumerate(recording.document.calls):
        if call.parent is not None and call.stop > call.start:
            inner[call.parent].append(index)
    return inner


def _children(recording: Recording, call: int) -> Iterator[OutlinePart]:
    ops, calls = recording.document.ops, recording.document.calls
    position = calls[call].start
    for index in recording.memo(_inner_calls)[call]:
        start, stop = calls[index].start, calls[index].stop
        yield from _loose(ops, position, start)
        yield OutlinePart("module" if stop - start > 1 else "op", start, stop, index)
        position = stop
    yield from _loose(ops, position, calls[call].stop)


def _loose(ops: list[OpRecord], start: int, stop: int) -> list[OutlinePart]:
    """The parts for a run of ops that lie in no inner module."""
    first, last = start, stop
    while first < last and ops[first].kind == "input":
        first += 1
    while first < last and ops[last - 1].kind == "output":
        last -= 1
    if last - first < LONG_RUN:
        return [OutlinePart("op", op, op + 1) for op in range(start, stop)]
    return [*_loose(ops, start, first), *_OpRun(first, last), *_loose(ops, last, stop)]


def _fold(recording: Recording, parts: list[OutlinePart]) -> list[OutlinePart]:
    """Folds each run in which a module, with any ops that follow it, comes again and again."""
    signatures = [_signature(recording, part) for part in parts]
    folded: list[OutlinePart] = []
    at = 0
    while at < len(parts):
        period, repeats = (1, 1) if parts[at].call is None else _repetition(parts, signatures, at)
        run = parts[at : at + period * repeats]
        fold = OutlinePart("fold", run[0].start, run[-1].stop, None, _narrow(run), repeats)
        if repeats > 1:
            first, last = (recording.call_key(run[i].call or 0) for i in (0, -period))
            fold.name = _name_of_run(first, last)
        folded.append(fold if repeats > 1 else run[0])
        at += len(run)
    return folded


def _signature(recording: Recording, part: OutlinePart) -> Hashable:
    document = recording.document
    funcs = tuple([op.func for op in document.ops[part.start : part.stop]])
    if part.call is None:
        return funcs
    module = document.modules[document.calls[part.call].module]
    return module.type, re.sub(r"\d+", "", module.address), funcs


def _repetition(parts: list[OutlinePart], signatures: list[Hashable], at: int) -> tuple[int, int]:
    for period in range(1, MAX_PERIOD + 1):
        end = at + period
        while end < len(signatures) and signatures[end] == signatures[end - period]:
            end += 1
        if (repeats := (end - at) // period) >= MIN_REPEATS[parts[at].kind]:
            return period, repeats
    return 1, 1


def _name_of_run(first: str, last: str) -> str:
    """`h.0` and `h.11` give `h.0-11`."""
    pairs = zip(re.split(r"(\d+)", first), re.split(r"(\d+)", last), strict=False)
    return "".join(one if one == other else f"{one}-{other}" for one, other in pairs)


def _gather(recording: Recording, parts: list[OutlinePart], loose_ops: bool) -> list[OutlinePart]:
    """Groups the tensors of one argument or result, such as a cache, and runs of `loose_ops`."""
    ops = recording.document.ops

    def crowd_of(part: OutlinePart) -> tuple[str, str] | None:
        op = ops[part.start]
        if part.kind != "op" or part.call is not None:
            return None
        if op.kind in ("input", "output"):
            return op.kind, field_of(op)
        return ("op", "") if loose_ops else None

    gathered: list[OutlinePart] = []
    for crowd, members in groupby(parts, crowd_of):
        run = list(members)
        if crowd and len(run) >= (BETWEEN_BLOCKS if crowd[0] == "op" else CROWD):
            gathered.append(replace(_group(run), name=crowd[1]))
        else:
            gathered += run
    return gathered


def _narrow(parts: list[OutlinePart]) -> list[OutlinePart]:
    if len(parts) <= MAX_WIDTH:
        return parts
    # The ends stay in sight, since they are usually the input and the output.
    first, *middle, last = parts
    size = GROUP_SIZE
    while len(middle) > FAN_OUT:
        middle = [_group(middle[at : at + size]) for at in range(0, len(middle), size)]
        size = FAN_OUT
    return [first, *middle, last]


def _group(parts: list[OutlinePart]) -> OutlinePart:
    if len(parts) == 1:
        return parts[0]
    return OutlinePart("group", parts[0].start, parts[-1].stop, None, _narrow(parts))
