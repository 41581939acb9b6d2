"""The size of a value without its mask cells, which hold the dtype's lowest number."""

import torch

# By dtype. Float8 has none, because a value that is too small saturates at the lowest number.
MASK_MAGNITUDES = {
    name: torch.finfo(getattr(torch, name)).max
    for name in ("float32", "float16", "bfloat16", "float64")
}


def magnitude_without_masks(value: torch.Tensor) -> float:
    """The largest magnitude among the other cells of a finite, dense value; 0 if there are none.

    It takes a second look at the value, so call it only when the largest magnitude of all cells is
    the one in `MASK_MAGNITUDES`.
    """
    # An axis that only repeats its cells, as in a mask that is shared by all heads, is read once.
    cells = value[tuple(slice(None if stride else 1) for stride in value.stride())]
    least, greatest = torch.threshold(cells, torch.finfo(value.dtype).min, 0).aminmax()
    return float(torch.maximum(least.abs(), greatest.abs()))
