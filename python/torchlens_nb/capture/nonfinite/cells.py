"""Finding one cell of a tensor, and saying what is wrong with it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torchlens_nb.ops.masks import outside_mask
from torchlens_nb.records.schema import BadValue, Shape
from torchlens_nb.tensors.facts import stored_numbers

# A search stops at the first block with a hit, and never needs a map of a whole large tensor.
_BLOCK_CELLS = 1 << 20


class BadCell(NamedTuple):
    cell: Shape
    value: BadValue
    # Whether every bad cell is -inf, and whether all the others are zero as well.
    only_negative: bool = False
    plain_mask: bool = False


def first_cell(chosen: torch.Tensor) -> Shape:
    """The index of the first True."""
    flat = int(chosen.flatten().view(torch.uint8).argmax())
    index = []
    for size in reversed(chosen.shape):
        flat, place = divmod(flat, size)
        index.append(place)
    return tuple(index[::-1])


def find_cell(cells: torch.Tensor, test: Callable[[torch.Tensor], torch.Tensor]) -> Shape | None:
    """The index of the first cell that passes the test, if any does."""
    if cells.numel() <= _BLOCK_CELLS:
        return first_cell(chosen) if bool((chosen := test(cells)).any()) else None
    rows = max(1, _BLOCK_CELLS * len(cells) // cells.numel())
    for top in range(0, len(cells), rows):
        if bool((chosen := test(cells[top : top + rows])).any()):
            row, *rest = first_cell(chosen)
            return (top + row, *rest)
    return None


def dense_index(value: torch.Tensor, stored: Shape) -> Shape:
    """The index in the tensor of one of its stored numbers. They differ if it is sparse."""
    if value.layout is torch.sparse_coo or value.layout is torch.sparse_csr:
        indices = value.to_sparse_coo().coalesce().indices()
        if len(stored) == 1 + value.dense_dim():
            return (*indices[:, stored[0]].tolist(), *stored[1:])
    return stored


def name_of_bad_value(cell: torch.Tensor) -> BadValue:
    number = complex(cell.item())
    if math.isnan(number.real) or math.isnan(number.imag):
        return "nan"
    return "-inf" if number.real == -math.inf else "inf"


def looks_like_mask(cells: torch.Tensor) -> bool:
    return find_cell(cells, outside_mask) is None


def first_bad_cell(value: torch.Tensor) -> BadCell | None:
    """The first NaN, or else the first infinity."""
    cells = stored_numbers(value)
    if not cells.numel() or cells.is_meta:
        return None
    corner = (0,) * cells.dim()
    only_negative = False
    if cells.is_complex():
        cell = find_cell(cells, lambda block: ~block.isfinite())
    elif math.isnan(cells[corner].item()):
        cell = corner
    else:
        ends = cells.aminmax() if cells.is_contiguous() else (cells.amin(), cells.amax())
        least, greatest = (end.item() for end in ends)
        if math.isfinite(least) and math.isfinite(greatest):
            return None
        cell = find_cell(cells, torch.isnan if math.isnan(least) else torch.isinf)
        only_negative = least == -math.inf and greatest < math.inf
    if cell is None:
        return None
    name, plain_mask = name_of_bad_value(cells[cell]), only_negative and looks_like_mask(cells)
    return BadCell(dense_index(value, cell), name, only_negative, plain_mask)
