"""Searches a trace, and finds what lies upstream or downstream of a place.

A query is words that must all match. A plain word is looked for in names, functions and module
types; `func:`, `module:`, `dtype:`, `shape:` and `is:` test one field of an op.
js/src/sources/search.ts does the same for files, and a browser test holds the two together.
"""

import re
from collections.abc import Callable

from torchlens_nb.graph.places import call_place, op_place
from torchlens_nb.graph.schema import Matches
from torchlens_nb.records.errors import UsageError
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord

FIELDS = ("func", "module", "dtype", "shape", "is")
STATES: dict[str, Callable[[OpRecord], bool]] = {
    "nonfinite": lambda op: op.nonfinite is not None,
    "nan": lambda op: bool(op.nonfinite and op.nonfinite.nan),
    "inf": lambda op: bool(op.nonfinite and op.nonfinite.posinf + op.nonfinite.neginf),
    "inplace": lambda op: op.mutates is not None,
}


def search(recording: Recording, query: str, position: int) -> Matches:
    """The match at `position`, which wraps around. Exact names come first, then execution order."""
    document = recording.document
    words = re.sub(r",\s+", ",", query.lower()).split()
    tests = [_test(recording, word) for word in words]
    ops = [op for op in document.ops if words and all(test(op) for test in tests)]
    places = [op_place(recording, op.index) for op in ops]
    for module, calls in zip(document.modules[1:], recording.calls_of[1:], strict=True):
        text = f"{module.address} {module.type}".lower()
        if words and all(word in text for word in words):
            places += [call_place(recording, call) for call in calls]
    # A module that ran one op is drawn as that op, so the two are one match.
    wrapped = {at.start for at in places if at.kind == "call" and at.stop - at.start == 1}
    places = [at for at in places if at.kind == "call" or at.start not in wrapped]
    places.sort(key=lambda at: (at.key.lower() not in words, at.start, -at.stop))
    return Matches(len(places), places[position % len(places)] if places else None)


def _test(recording: Recording, word: str) -> Callable[[OpRecord], bool]:
    field, colon, value = word.partition(":")
    if not colon or field not in FIELDS:
        return lambda op: word in f"{op.label} {op.name}".lower()
    if field == "func":
        return lambda op: op.func.lower() == value
    if field == "dtype":
        return lambda op: op.dtype.startswith(value.removeprefix("torch."))
    if field == "shape":
        sizes = re.findall(r"\d+|\*", value)
        return lambda op: (
            op.shape is not None
            and len(op.shape) == len(sizes)
            and all(size in ("*", str(real)) for size, real in zip(sizes, op.shape, strict=True))
        )
    if field == "module":
        inside: list[bool] = []
        for call in recording.document.calls:
            module = recording.document.modules[call.module]
            named = f".{value}." in f".{module.address.lower()}." or value == module.type.lower()
            inside.append(named or (call.parent is not None and inside[call.parent]))
        return lambda op: inside[op.call]
    if state := STATES.get(value.replace("-", "")):
        return state
    raise UsageError(f"is: takes one of {', '.join(STATES)}")


def cone(recording: Recording, start: int, stop: int, upstream: bool) -> list[bool]:
    """For each op, whether it is one of `ops[start:stop]` or feeds them (or is fed by them)."""
    ops = recording.document.ops
    inside = [start <= op.index < stop for op in ops]
    if upstream:
        for op in reversed(ops[:stop]):
            for parent in op.parents if inside[op.index] else ():
                inside[parent] = True
    else:
        for op in ops[stop:]:
            inside[op.index] = any(inside[parent] for parent in op.parents)
    return inside
