"""Any tensor as a grid of cells that can be scanned and pooled in bounded memory.

Statistics, tiles and thumbnails are all written against two operations. `batches` hands out the
values of a box, and `pool` shrinks a box to the least and greatest value of each group of cells.
Both work a chunk at a time on the tensor's own device. A layout only has to say how to `read`.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchlens_nb.ops import masks
from torchlens_nb.records.schema import Shape

CHUNK = 1 << 18

# One range for each axis. A step above 1 makes groups of that many cells; it skips none.
Box = tuple[range, ...]
Convert = Callable[[Tensor], Tensor]


def magnitude(block: Tensor) -> Tensor:
    """The cells as float32, float64 or int64, which every kernel takes. Real ones keep a sign."""
    if block.is_complex():
        return _widen(block).abs()
    if block.dtype in (torch.float64, torch.uint64):
        return block.double()
    return block.float() if block.is_floating_point() else block.long()


def phase(block: Tensor) -> Tensor:
    size = magnitude(block)
    # An infinite cell has an angle, but should still look infinite.
    return torch.where(size.isfinite(), _widen(block).angle(), size)


def _widen(block: Tensor) -> Tensor:
    narrow = block.is_complex() and block.element_size() == 4
    return block.to(torch.complex64) if narrow else block


def whole(shape: Sequence[int]) -> Box:
    return tuple(range(size) for size in shape)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def extent(box: Box) -> Shape:
    return tuple(max(0, span.stop - span.start) for span in box)


class Cells(ABC):
    """Values by position. `note` says how they differ from what the tensor stores, if they do."""

    shape: Shape
    dtype: torch.dtype
    note = ""
    # What to write after the tensor, in Python, to get one that can be sliced like these cells.
    accessor = ""
    # By what fraction a cell that is computed, not stored, may differ from one read to the next.
    tolerance = 0.0
    # Magnitudes up to this mean nothing, as with a difference that is within its tolerance.
    negligible = 0.0

    @abstractmethod
    def read(self, box: Box) -> Tensor:
        """The cells of a small box as a plain tensor of the same rank."""

    @property
    def lowest(self) -> float | None:
        """The finite value that models use as a mask. In float8 it is a value that saturated."""
        return masks.lowest(self.dtype)

    @property
    def order(self) -> Sequence[int]:
        """The axes, starting with the one along which reading is cheapest."""
        return range(len(self.shape))[::-1]

    def batches(self, box: Box) -> Iterator[tuple[Tensor, int]]:
        """The values of a box in no set order, each batch with how many times it occurs."""
        for piece in split(box, self.order):
            yield self.read(piece), 1

    def pool(self, box: Box, convert: Convert = magnitude) -> tuple[Tensor, Tensor]:
        """The least and most of each group, on the CPU. NaN wins both. If empty, least > most."""
        low, high = self.empty_pools(box, convert)
        for piece in split(box, self.order):
            numbers = convert(block := self.read(piece))
            # A copy closes any gaps between cells, which would slow down both reductions.
            least = most = numbers.clone() if numbers is block else numbers
            # Shrinking the outer axes first keeps the inner loop long and vectorised.
            for axis in reversed(self.order):
                least = _shrink(least, axis, box[axis].step, torch.amin)
                most = _shrink(most, axis, box[axis].step, torch.amax)
            firsts = [(a.start - b.start) // b.step for a, b in zip(piece, box, strict=True)]
            at = tuple(slice(first, first + n) for first, n in zip(firsts, most.shape, strict=True))
            low[at] = torch.minimum(low[at], least.cpu())
            high[at] = torch.maximum(high[at], most.cpu())
        return low, high

    def empty_pools(self, box: Box, convert: Convert) -> tuple[Tensor, Tensor]:
        like = convert(torch.empty(0, dtype=self.dtype, device="cpu"))
        top = math.inf if like.is_floating_point() else torch.iinfo(like.dtype).max
        bottom = -top if like.is_floating_point() else -top - 1
        shape = [len(span) for span in box]
        return like.new_full(shape, top), like.new_full(shape, bottom)


def split(box: Box, order: Sequence[int], cost: int = 1) -> Iterator[Box]:
    """Cuts a box into chunks that, along each axis, hold whole groups or lie within one.

    Work that needs `cost` times the usual memory for a cell gets chunks that much smaller.
    """
    room = CHUNK // cost
    cuts: list[list[range]] = [[] for _ in box]
    for axis in order:
        start, stop, step = box[axis].start, box[axis].stop, box[axis].step
        size = max(1, min(room, stop - start))
        if step <= size < stop - start:
            size -= size % step
        room //= size
        stride = max(step, size)
        cuts[axis] = [
            range(at, min(at + size, group + stride, stop), step)
            for group in range(start, stop, stride)
            for at in range(group, min(group + stride, stop), size)
        ]
    return itertools.product(*cuts)


def _shrink(block: Tensor, axis: int, step: int, reduce: Callable[..., Tensor]) -> Tensor:
    size = block.shape[axis]
    if step == 1 or size == 1:
        return block
    if size <= step:
        return reduce(block, axis, keepdim=True)
    full, rest = block.tensor_split([size - size % step], axis)
    groups = reduce(full.unflatten(axis, (-1, step)), axis + 1)
    return torch.cat([groups, reduce(rest, axis, keepdim=True)], axis) if size % step else groups


def find_first(cells: Cells, box: Box, test: Convert) -> Shape | None:
    """The first cell in row-major order that passes, found by narrowing one axis at a time."""
    if 0 in extent(box):
        return None
    spans = [range(span.start, span.stop, span.stop - span.start) for span in box]

    def hits() -> list[int]:
        _, high = cells.pool(tuple(spans), lambda block: test(block).float())
        return (high.flatten() > 0).nonzero().flatten().tolist()

    if math.prod(extent(box)) == 1 and not hits():
        return None
    for axis in range(len(spans)):
        while (span := spans[axis]).step > 1:
            step = -(-(span.stop - span.start) // 1024)
            spans[axis] = range(span.start, span.stop, step)
            if not (found := hits()):
                return None
            start = spans[axis][found[0]]
            spans[axis] = range(start, min(start + step, span.stop), step)
    return tuple(span.start for span in spans)
