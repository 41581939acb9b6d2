"""The bits of a tensor's cells, for checksums. Unlike a floating sum, theirs loses no change."""

import torch

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGERS[tensor.itemsize])


def sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Of each row. Adding in the same width needs no wider copy, and wraps around."""
    bits = bits_of(tensor)
    return bits.sum(-1, True, dtype=bits.dtype)
