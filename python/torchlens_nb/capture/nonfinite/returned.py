"""Finds what is not finite in the result of a run although no check of an op objects to it."""

import cmath
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from torchlens_nb.capture.nonfinite.cells import first_bad_cell
from torchlens_nb.records.schema import BadNumber, OpRecord, Reason, Source


def blame_returned_infinities(ops: list[OpRecord], outputs: list[OpRecord]) -> None:
    """An infinity that the code wrote is a mask only while it is used up, or is negative."""
    for op in outputs:
        chain = []
        step: OpRecord | None = op
        while step and step.nonfinite and step.nonfinite.posinf and not step.nonfinite.origins:
            chain.append((step, step.nonfinite))
            parents = (ops[index] for index in step.parents)
            step = next((it for it in parents if it.nonfinite and it.nonfinite.posinf), None)
        if not chain:
            continue
        first = chain[-1][0]
        # Two outputs may share the start of their way.
        origins = step.nonfinite.origins if step and step.nonfinite else (first.index,)
        if step is None:
            first.reason = Reason("it gives +inf, which is no mask once it is in the result")
        for _, found in chain:
            found.origins = origins


def bad_number_in(output: object, read_at: Source | None) -> BadNumber | None:
    """The worst of the Python numbers and NumPy arrays in the result: -inf may be a mask."""
    found = None
    for path, numbers in _numbers(output, "", set()):
        array = np.asarray(numbers)
        if np.isfinite(array).all():
            continue
        wide = np.array(array, complex if array.dtype.kind == "c" else float, order="C")
        if bad := first_bad_cell(torch.from_numpy(wide)):
            if not bad.only_negative:
                value = "nan" if bad.value == "nan" else "inf"
                cell = bad.cell if value == bad.value else np.argwhere(wide == np.inf)[0].tolist()
                return BadNumber("nan" if value == "nan" else "inf", tuple(cell), path, read_at)
            found = found or BadNumber("-inf", bad.cell, path, read_at)
    return found


def _numbers(value: object, path: str, seen: set[int]) -> Iterator[tuple[str, object]]:
    """Other objects are not opened, since a cache may lead to settings that are infinite."""
    if isinstance(value, float | complex):
        if not cmath.isfinite(value):
            yield path, value
    elif isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "fc":
            yield path, value.filled(0) if isinstance(value, np.ma.MaskedArray) else value
    elif id(value) not in seen:
        for step, item in _members(value):
            seen.add(id(value))
            yield from _numbers(item, path + step, seen)


def _members(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{at}]", item) for at, item in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield f".{field.name}", getattr(value, field.name, None)
