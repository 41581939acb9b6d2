"""Compares what two runs returned beside tensors: numbers, text and NumPy arrays."""

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping
from numbers import Number
from types import SimpleNamespace

import numpy as np

from torchlens_nb.questions.compare.outcome import Diff
from torchlens_nb.questions.compare.values import Tolerance
from torchlens_nb.records.wording import listed

# Python's own arithmetic rounds too.
_LEAST_RTOL = 1e-12


def compare_returned(found: Diff, old: object, new: object, tolerance: Tolerance) -> None:
    """A file keeps no such results, so a saved trace has returned None."""
    was, now = dict(_leaves(old)), dict(_leaves(new))
    if was.keys() != now.keys() and len(was) == len(now) and found.match == "values":
        was = dict(zip(now, was.values(), strict=True))
    shared = [path for path in now if path in was]
    if lone := [path or "the result" for path in {**was, **now} if path not in shared]:
        text = f"Not compared, since only one run returns it in Python: {listed(lone, 3)}."
        # A port may return less than the original, and a file has kept none.
        is_more = len(shared) == min(len(was), len(now))
        may_lack = found.match == "values" or old is None or new is None
        (found.notices.append if is_more and may_lack else found.doubt)(text)
    for name, side in found.sides():
        document = side.document
        has_result = document.open_ended or any(op.kind == "output" for op in document.ops)
        if not (has_result or shared) and document.outcome != "failed" and side.has_values:
            found.doubt(f"No tensor came out of {name}, and nothing else that could be compared.")
    if old is None or new is None:
        found.notices += ["A file keeps no results other than tensors."] * any(
            side.has_values and not side.invocations for _, side in found.sides()
        )
    # Numbers that come from identical tensors have no rounding to differ by.
    rtol = max((e.rtol for e in found.errors.values() if e.max_abs), default=_LEAST_RTOL)
    differing = [path for path in shared if _differ(was[path], now[path], *tolerance.given(rtol))]
    if differing:
        path, more = differing[0], len(differing) - 1
        old_text, new_text = (_text(side[path]) for side in (was, now))
        text = f"{path or 'the result'} is {old_text} in before and {new_text} in after"
        found.findings["returned"] = text + f"; {more:,} more differ" * bool(more)
        if found.first_divergence is None:
            found.status, found.headline = "different", f"Results in Python differ: {text}"


def _leaves(value: object, path: str = "", depth: int = 16) -> Iterator[tuple[str, object]]:
    members: list[tuple[str, object]] = []
    if isinstance(value, list | tuple) and value and all(isinstance(v, Number) for v in value):
        yield path, np.array(value) if len(value) > 1 else value[0]
    elif isinstance(value, Number | str | bytes | np.ndarray | np.generic):
        yield path, value
    elif isinstance(value, Mapping):
        members = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        members = [(f"[{at}]", item) for at, item in enumerate(value)]
    elif dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        members = [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]
    for step, item in members if depth else ():
        yield from _leaves(item, path + step, depth - 1)


def _differ(old: object, new: object, rtol: float, atol: float | None) -> bool:
    was, now = np.asarray(old), np.asarray(new)
    kinds = {was.dtype.kind, now.dtype.kind}
    if was.shape != now.shape or not (kinds & {*"fc"} and kinds <= {*"biufc"}):
        return not np.array_equal(was, now)
    if atol is None:
        sizes = np.abs(was[np.isfinite(was)]).astype(float)
        atol = rtol * float(np.sqrt(np.square(sizes).mean())) if sizes.size else 0.0
    return not np.allclose(now, was, rtol, atol, equal_nan=True)


def _text(value: object) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return np.array2string(np.asarray(value), threshold=6, edgeitems=2).replace("\n", "")
    return f"{value:.7g}" if isinstance(value, float) else reprlib.repr(value)
