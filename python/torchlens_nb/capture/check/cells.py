"""Finding one cell of a tensor, and saying what is wrong with it."""

import math
from collections.abc import Callable

import torch

from torchlens_nb.records.schema import BadValue, Shape

# A search stops at the first block with a hit, and never needs a map of a whole large tensor.
_BLOCK_CELLS = 1 << 20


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
    return find_cell(cells, lambda block: (block != 0) & (block != -math.inf)) is None
