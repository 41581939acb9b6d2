"""Reads which positions are padded from the mask that a model is given."""

import re
from collections.abc import Sequence

import torch

Named = tuple[str, torch.Tensor]
FOR_DECODER = re.compile(r"(?<![a-z])(?:decoder|dec|tgt|trg)(?![a-z])")
_MASK = re.compile(r"(attention_mask|key_padding_mask)\W*$")


def padding_masks(inputs: Sequence[Named], of_decoder: bool = False) -> list[Named]:
    found = (it for it in inputs if _MASK.search(it[0]))
    return [it for it in found if bool(FOR_DECODER.search(it[0])) == of_decoder]


def padded_by(name: str, mask: torch.Tensor) -> torch.Tensor | None:
    """True where padded, or None for a mask that holds something else.

    A `key_padding_mask` is true or -inf at padding, and an `attention_mask` is 0 there.
    """
    if "key_padding_mask" in name and mask.is_floating_point():
        return mask.isneginf() if (mask.isneginf() | (mask == 0)).all() else None
    # A mask of packed sequences numbers them from 1.
    if (mask < 0).any():
        return None
    return mask != 0 if "key_padding_mask" in name else mask == 0


def padding_in(inputs: Sequence[Named]) -> torch.Tensor | None:
    """By row and position. A mask that leaves a row empty is likely meant the other way round."""
    for name, mask in padding_masks(inputs):
        padded = padded_by(name, mask) if mask.dim() in (1, 2) else None
        if padded is not None and padded.any() and not padded.all(-1).any():
            return padded
    return None
