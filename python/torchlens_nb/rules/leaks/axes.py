"""Finds where the rows or positions of the input lie in a later value, whatever its layout.

Nothing is known of what each op does to axes. A value is searched for any way to lay the input's
axes along its own, whole or merged with others, under which no protected cell has changed.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from torchlens_nb.records.schema import Shape


class Placement(NamedTuple):
    """One axis of the input along an axis of a value.

    In a merged axis each row or position covers `inner` slots in a run. In a longer one, the first
    `offset` slots come before the first position, as a class token or left padding does.
    """

    axis: int
    inner: int = 1
    offset: int | None = None

    def labels(self, length: int, size: int) -> torch.Tensor:
        """The row or position of each slot; `size` for a slot past the last position."""
        slots = torch.arange(length, device="cpu")
        if self.offset is None:
            return slots // self.inner % size
        return (slots - self.offset).clamp(0, size)


Layout = tuple[Placement, ...]


def whole(shape: Shape, size: int, offsets: Mapping[int, int] | None = None) -> list[Placement]:
    """The axes that could be this one alone. `offsets` has those of known longer lengths."""
    longer = offsets or {}
    return [
        Placement(axis, 1, None if length == size else longer[length])
        for axis, length in enumerate(shape)
        if length == size or length in longer
    ]


def merged(shape: Shape, size: int, others: Iterable[int]) -> list[Placement]:
    """The axes that could hold this one as a factor: outermost, innermost or next to `others`."""
    return [
        Placement(axis, inner)
        for axis, length in enumerate(shape)
        if length > size and length % size == 0
        for rest in [length // size]
        for inner in dict.fromkeys(
            (rest, 1, *(n for other in others if rest % other == 0 for n in (other, rest // other)))
        )
    ]


def layouts(
    shape: Shape, sizes: Sequence[int], choices: Sequence[Sequence[Placement]]
) -> Iterator[Layout]:
    """The ways to pick one placement for each size, such that no two claim the same slots."""
    for layout in itertools.product(*choices):
        if len(layout) == 2 and layout[0].axis == layout[1].axis:
            (low, size), (high, _) = sorted(zip((it.inner for it in layout), sizes, strict=True))
            if high % (low * size) or shape[layout[0].axis] % math.prod(sizes):
                continue
        yield layout


def least_change(
    change: torch.Tensor, protected: torch.Tensor, candidates: Iterable[Layout], enough: float
) -> tuple[float, Layout | None]:
    """The largest change to a protected cell, under the layout that makes it smallest.

    The search ends at a layout with at most `enough`. Without any layout every cell is protected.
    """
    # One more entry along each axis stands for the slots past the last position.
    table = torch.nn.functional.pad(protected, (0, 1) * protected.dim())
    profiles: dict[tuple[int, ...], torch.Tensor] = {}
    best: tuple[float, Layout | None] = (math.inf, None)
    for layout in candidates:
        axes = tuple(sorted({placement.axis for placement in layout}))
        if axes not in profiles:
            rest = [axis for axis in range(change.dim()) if axis not in axes]
            profiles[axes] = (change.amax(rest) if rest else change).cpu()
        index = tuple(
            placement.labels(change.shape[placement.axis], size).view(
                [-1 if axis == placement.axis else 1 for axis in axes]
            )
            for placement, size in zip(layout, protected.shape, strict=True)
        )
        worst = float(profiles[axes].where(table[index], 0).max())
        if best[1] is None or worst < best[0]:
            best = (worst, layout)
        if worst <= enough:
            break
    return best if best[1] is not None else (float(change.max()), None)
