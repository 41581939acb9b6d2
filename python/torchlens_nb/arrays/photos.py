"""Tells a colour image from any other tensor that has three planes."""

import torch

from torchlens_nb.arrays.cells import Cells
from torchlens_nb.arrays.layouts import Ragged

_LEAST_SIDE = 16
_ROWS_READ, _COLUMNS_READ = 5, 256


def colour_axis(cells: Cells) -> int | None:
    """The axis of red, green and blue, if the last three long axes look like a photograph."""
    shape = cells.shape
    last = [axis for axis, size in enumerate(shape) if size > 1][-3:]
    plane = [axis for axis in last if shape[axis] >= _LEAST_SIDE]
    channels = [axis for axis in last[::2] if shape[axis] == 3]
    if len(plane) != 2 or not channels or 0 in shape:
        return None
    if cells.dtype.is_complex or isinstance(cells, Ragged):
        return None
    height, width = (shape[axis] for axis in plane)
    # A batch of three sequences has three planes too, but they are far from square.
    if height >= 2 * width or width >= 2 * height:
        return None
    return channels[0] if cells.dtype == torch.uint8 or _is_smooth(cells, *plane) else None


def _is_smooth(cells: Cells, rows: int, columns: int) -> bool:
    """In a photograph, neighbours are much more alike than cells that lie far apart."""
    height, width = cells.shape[rows], cells.shape[columns]
    box = [range(1)] * len(cells.shape)
    start = max(0, width - _COLUMNS_READ) // 2
    box[columns] = range(start, min(width, start + _COLUMNS_READ))
    lines = []
    for nth in range(1, _ROWS_READ + 1):
        row = nth * height // (_ROWS_READ + 1)
        box[rows] = range(row, row + 1)
        lines.append(cells.read(tuple(box)).flatten().float())
    read = torch.stack(lines)
    return bool(read.diff().abs().nanmean() <= 0.7 * (read - read.nanmean()).abs().nanmean())
