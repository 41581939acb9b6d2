"""`part=`: `after` ran on a stretch of `before`'s first input, so it has a part of each value.

No record says which axis of a value is the input's. So every axis that could be is tried, and the
values decide.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from math import prod

from torchlens_nb.errors import UsageError
from torchlens_nb.questions.compare.arrangement import Window
from torchlens_nb.records.schema import Document, Shape

Stretch = tuple[int, slice | int]
PartOption = Stretch | Sequence[Stretch]

_MAX_WINDOWS = 32


class Past(Window):
    """The positions before the stretch. Only a cache that `after` was given may hold them."""


class InputPart:
    def __init__(self, option: PartOption, before: Document, after: Document) -> None:
        first = next((op for op in before.ops if op.kind == "input"), None)
        if first is None or not first.shape:
            raise UsageError("part= names a stretch of before's first input, and it has no axes")
        shape = list(first.shape)
        # Each stretch with the length of its axis.
        self.stretches: list[tuple[int, range]] = []
        written, cuts = [":"] * len(shape), [slice(None)] * len(shape)
        for axis, chosen in _stretches(option):
            if not -len(shape) <= axis < len(shape) or written[axis] != ":":
                raise UsageError(
                    f"part= cannot take axis {axis} of before's first input, "
                    f"which has shape {list(first.shape)}; each axis may be named once"
                )
            span = _positions(chosen, shape[axis])
            self.stretches.append((shape[axis], span))
            shape[axis], cuts[axis] = len(span), slice(span.start, span.stop, span.step)
            written[axis] = f"{span.start}:{span.stop}" + f":{span.step}" * (span.step > 1)
        self.input, self.window = first.index, Window(first.shape, tuple(cuts))
        self.text = f"{first.name or first.label}[{', '.join(written)}]"
        given = [list(op.shape or ()) for op in after.ops if op.kind == "input"]
        if prod(shape) not in map(prod, given):
            ran_on = f"after's first input has shape {given[0]}" if given else "after has no input"
            raise UsageError(f"part= names {self.text}, of shape {shape}, but {ran_on}")
        self.sizes = {prod(op.shape) for op in after.ops if op.shape is not None}

    def windows(self, shape: Shape) -> Iterator[Window]:
        """The parts of a value of this shape, and the whole, that have a size found in `after`."""
        axes = [
            [*self._cuts(size, axis < min(2, len(shape) - 1) or len(shape) == 1)]
            for axis, size in enumerate(shape)
        ]
        windows = map(_joined, product(*axes))
        return islice((w for w in windows if _size(w) in self.sizes), _MAX_WINDOWS)

    def _cuts(self, size: int, may_be_merged: bool) -> Iterator[Window]:
        everything = slice(None)
        for length, span in self.stretches:
            chosen = slice(span.start, span.stop, span.step)
            if size == length:
                yield Window((size,), (chosen,))
                # Keys and values in a cache run from the start: up to the step, or through it.
                if span.start:
                    yield Past((size,), (slice(span.start),))
                if span.start and span.stop < length:
                    yield Window((size,), (slice(span.stop),))
            elif may_be_merged and size % length == 0:
                yield Window((size // length, length), (everything, chosen))
                yield Window((length, size // length), (chosen, everything))
        if len(self.stretches) == 2 and may_be_merged:
            for both in (self.stretches, self.stretches[::-1]):
                if prod(lengths := tuple(length for length, _ in both)) == size:
                    yield Window(lengths, tuple(slice(s.start, s.stop, s.step) for _, s in both))
        yield Window((size,), (everything,))


def _joined(cuts: Sequence[Window]) -> Window:
    kind = Past if any(isinstance(cut, Past) for cut in cuts) else Window
    return kind(sum((cut.shape for cut in cuts), ()), sum((cut.slices for cut in cuts), ()))


def _stretches(option: object) -> list[Stretch]:
    match option:
        case [int(axis), slice() | int() as chosen]:
            return [(axis, chosen)]
        case [[_, _], *_] as several:
            return [stretch for one in several for stretch in _stretches(one)]
    raise UsageError(f"part must be (axis, slice), such as (1, slice(7, 8)), not {option!r}")


def _positions(chosen: slice | int, length: int) -> range:
    try:
        span = range(length)[chosen]
    except (IndexError, TypeError, ValueError):
        span = range(0)
    span = range(span, span + 1) if isinstance(span, int) else span
    if not span or span.step < 0:
        raise UsageError(f"part= selects no stretch with {chosen!r} of an axis of length {length}")
    return span


def _size(window: Window) -> int:
    return prod(len(range(size)[cut]) for size, cut in zip(*window, strict=True))
