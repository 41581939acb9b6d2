"""A sequence of image patches, as a vision transformer has, put back into its square."""

import math

import torch
from torch import Tensor

from torchlens_nb.arrays.cells import Box, Cells

# A class token and four registers are the most that common models put before their patches.
MAX_LEADING = 5
SIDES = range(4, 129)


def side_of(size: int) -> int | None:
    """The side of the square that an axis of this size may hold."""
    side = math.isqrt(size)
    return side if side in SIDES and size - side**2 <= MAX_LEADING else None


class Patches(Cells):
    """`cells` with one axis split in two. What comes before the square is left out."""

    def __init__(self, cells: Cells, axis: int) -> None:
        self.cells, self.axis = cells, axis
        self.side = side = math.isqrt(cells.shape[axis])
        self.leading = cells.shape[axis] - side**2
        self.shape = (*cells.shape[:axis], side, side, *cells.shape[axis + 1 :])
        self.dtype, self.tolerance = cells.dtype, cells.tolerance
        # These two steps read the same for a tensor and for an ndarray.
        cut = f"[{':, ' * axis}{self.leading}:]" if self.leading else ""
        self.accessor = f"{cells.accessor}{cut}.reshape{self.shape}"
        note = f"axis {axis} as {side} × {side} patches"
        note += f", without its first {self.leading}" if self.leading else ""
        self.note = "; ".join(filter(None, (cells.note, note)))

    def read(self, box: Box) -> Tensor:
        before, (rows, columns, *after) = box[: self.axis], box[self.axis :]
        starts = (self.leading + row * self.side for row in range(rows.start, rows.stop))
        lines = (range(start + columns.start, start + columns.stop) for start in starts)
        return torch.stack([self.cells.read((*before, line, *after)) for line in lines], self.axis)
