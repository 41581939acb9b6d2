"""The one definition of a mask: cells so far below zero that a softmax gives them no weight.

Models write -inf, the lowest number of the dtype, or -1e9, and then add scores to it.
"""

import math

import torch

LARGE_MASK = -0.99e9


def lowest(dtype: torch.dtype) -> float | None:
    """The finite number that models mask with. In 8 bits it is a value that saturated."""
    return torch.finfo(dtype).min if dtype.is_floating_point and dtype.itemsize > 1 else None


def mask_level(dtype: torch.dtype, *, certain: bool = False) -> float:
    """A cell at or below this is masked. `certain` leaves out -1e9, which may be a real value."""
    level = 0.99 * (lowest(dtype) or -math.inf)
    return level if certain or level == -math.inf else max(level, LARGE_MASK)


def outside_mask(cells: torch.Tensor) -> torch.Tensor:
    """Where a cell is neither zero nor masked. A mask has no such cell."""
    if not cells.is_floating_point() or cells.dtype.itemsize == 1:
        return cells != 0
    return (cells != 0) & ~(cells <= mask_level(cells.dtype))
