"""Sparse tensors as `Cells`. The work grows with the stored values, not with the shape."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchlens_nb.arrays import cells
from torchlens_nb.arrays.cells import Box, Cells, Convert, extent, magnitude

BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csc, *BY_ROW, *BLOCKED)


class Sparse(Cells):
    note = "sparse: cells that are not stored are 0"

    def __init__(self, tensor: Tensor) -> None:
        # Entries with one index add up, which only sorting them reveals. Free when already done.
        self.tensor = tensor.coalesce() if tensor.is_sparse else tensor
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype

    def read(self, box: Box) -> Tensor:
        block = torch.zeros(math.prod(extent(box)), dtype=self.dtype, device=self.tensor.device)
        for places, values in self._entries(tuple(range(span.start, span.stop) for span in box)):
            block[places] = values
        return block.view(extent(box))

    def batches(self, box: Box) -> Iterator[tuple[Tensor, int]]:
        unstored = math.prod(extent(box))
        for _, values in self._entries(box):
            unstored -= len(values)
            yield values, 1
        if unstored:
            yield torch.zeros(1, dtype=self.dtype), unstored

    def pool(self, box: Box, convert: Convert = magnitude) -> tuple[Tensor, Tensor]:
        low, high = (pools.to(self.tensor.device) for pools in self.empty_pools(box, convert))
        stored = torch.zeros_like(low, dtype=torch.int64)
        for groups, values in self._entries(box):
            numbers = convert(values)
            low.view(-1).scatter_reduce_(0, groups, numbers, "amin")
            high.view(-1).scatter_reduce_(0, groups, numbers, "amax")
            stored.view(-1).index_add_(0, groups, torch.ones_like(groups))
        sizes = torch.ones((), dtype=torch.float64)
        for span in box:
            starts = torch.tensor(span, dtype=torch.int64)
            sizes = sizes[..., None] * (span.stop - starts).clamp(max=span.step)
        low, high, gaps = low.cpu(), high.cpu(), stored.cpu() < sizes
        zero = convert(torch.zeros((), dtype=self.dtype))
        return low.minimum(zero).where(gaps, low), high.maximum(zero).where(gaps, high)

    def _entries(self, box: Box) -> Iterator[tuple[Tensor, Tensor]]:
        """The stored values within a box, each with the row-major number of its group."""
        values = self.tensor.values()
        # Each value needs several int64 coordinates, so take fewer at a time.
        size = max(1, cells.CHUNK // 4)
        for start in range(0, values.numel(), size):
            flat = torch.arange(start, min(start + size, values.numel()), device=values.device)
            at = _unravel(flat, values.shape)
            inside, groups = torch.ones_like(flat, dtype=torch.bool), torch.zeros_like(flat)
            for index, span in zip(self._coordinates(at), box, strict=True):
                inside &= (index >= span.start) & (index < span.stop)
                groups = groups * len(span) + (index - span.start) // span.step
            yield groups[inside], values[tuple(index[inside] for index in at)]

    def _coordinates(self, at: list[Tensor]) -> list[Tensor]:
        """From positions in `values()` to positions in the tensor."""
        tensor = self.tensor
        if tensor.is_sparse:
            return [*tensor.indices()[:, at[0]], *at[1:]]
        by_row = tensor.layout in BY_ROW
        starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
        plain = tensor.col_indices() if by_row else tensor.row_indices()
        batch, (entry, *rest) = at[: plain.dim() - 1], at[plain.dim() - 1 :]
        # Every matrix of a batch stores equally many entries, so each ends where they start over.
        breaks = ((entry == 0).nonzero().flatten()).tolist()
        major = torch.empty_like(entry)
        for first, stop in zip([0, *breaks], [*breaks, len(entry)], strict=True):
            own = starts[tuple(int(index[first]) for index in batch)].contiguous()
            wanted = entry[first:stop].to(own.dtype)
            major[first:stop] = torch.searchsorted(own, wanted, right=True) - 1
        minor = plain[(*batch, entry)].long()
        row, column = (major, minor) if by_row else (minor, major)
        if tensor.layout in BLOCKED:
            height, width = tensor.values().shape[plain.dim() :][:2]
            row, column, rest = row * height + rest[0], column * width + rest[1], rest[2:]
        return [*batch, row, column, *rest]


def _unravel(flat: Tensor, shape: torch.Size) -> list[Tensor]:
    # torch.unravel_index imports sympy on first use, which takes a second and 30 MB.
    inner = []
    for size in reversed(shape[1:]):
        inner.append(flat % size)
        flat = flat // size
    return [flat, *reversed(inner)]
