"""Sparse tensors as `Cells`. The work grows with the stored values, not with the shape."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator

import torch
from torch import Tensor

from torchlens_nb.arrays.cells import Box, Cells, Convert, extent, magnitude, slices, split, whole

BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csc, *BY_ROW, *BLOCKED)


class Sparse(Cells):
    note = "sparse: cells that are not stored are 0"
    accessor = ".to_dense()"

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
        stored: Iterator[Tensor] = (values for _, values in self._entries(box))
        if extent(box) == self.shape:
            every = self.tensor.values()
            stored = (
                every[slices(at)] for at in split(whole(every.shape), range(every.dim())[::-1])
            )
        for values in stored:
            unstored -= values.numel()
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
        chunks = self._listed(box) if self.tensor.is_sparse else self._compressed(box)
        for values, coordinates in chunks:
            groups = values.new_zeros((), dtype=torch.int64)
            inside = torch.ones_like(groups, dtype=torch.bool)
            for index, span, size in zip(coordinates, box, self.shape, strict=True):
                if span.stop - span.start < size:
                    inside = inside & (index >= span.start) & (index < span.stop)
                if len(span) > 1:
                    groups = groups * len(span) + (index - span.start) // span.step
            groups = groups.expand(values.shape)
            if inside.all():
                yield groups.flatten(), values.flatten()
            else:
                inside = inside.expand(values.shape)
                yield groups[inside], values[inside]

    def _listed(self, box: Box) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """COO: chunks of values, with coordinates that broadcast to them."""
        indices, values = self.tensor.indices(), self.tensor.values()
        entries = range(len(values))
        if len(indices):
            entries = range(*(_below(indices[0], at) for at in (box[0].start, box[0].stop)))
        for piece, (entry, *dense) in _chunks(values, entries):
            listed = indices[:, slices(piece)[0]]
            yield values[slices(piece)], [*(index.view(entry.shape) for index in listed), *dense]

    def _compressed(self, box: Box) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """The same for the four compressed layouts. One of single cells has blocks of 1 × 1."""
        tensor, by_row = self.tensor, self.tensor.layout in BY_ROW
        offsets = tensor.crow_indices() if by_row else tensor.ccol_indices()
        minors = tensor.col_indices() if by_row else tensor.row_indices()
        rank, blocks = minors.dim() - 1, tensor.values()
        if tensor.layout not in BLOCKED:
            blocks = blocks.unsqueeze(rank + 1).unsqueeze(rank + 1)
        height, width = blocks.shape[rank + 1 : rank + 3]
        lines, depth = (box[rank], height) if by_row else (box[rank + 1], width)
        for batch in itertools.product(*(range(span.start, span.stop) for span in box[:rank])):
            starts, values = offsets[batch], blocks[batch]
            entries = range(starts[lines.start // depth], starts[-(-lines.stop // depth)])
            for piece, (entry, down, across, *dense) in _chunks(values, entries):
                first = _below(starts, piece[0].start + 1)
                near = starts[first : _below(starts, piece[0].stop)].long().contiguous()
                major = torch.searchsorted(near, entry, right=True) + (first - 1)
                minor = minors[batch][slices(piece)[0]].long().view(entry.shape)
                row, column = (major, minor) if by_row else (minor, major)
                place = [row * height + down, column * width + across]
                yield values[slices(piece)], [*entry.new_tensor(batch), *place, *dense]


def _chunks(values: Tensor, entries: range) -> Iterator[tuple[Box, list[Tensor]]]:
    """Pieces of these entries of `values`, each with its positions along every axis."""
    rank = values.dim()
    # Each value brings several int64 coordinates with it.
    for piece in split((entries, *whole(values.shape[1:])), range(rank)[::-1], cost=4):
        positions = (torch.arange(span.start, span.stop, device=values.device) for span in piece)
        yield piece, [at.view(-1, *[1] * (rank - 1 - axis)) for axis, at in enumerate(positions)]


def _below(ordered: Tensor, value: int) -> int:
    # torch.searchsorted would first copy indices that are not contiguous.
    return bisect_left(range(len(ordered)), value, key=lambda at: int(ordered[at]))
