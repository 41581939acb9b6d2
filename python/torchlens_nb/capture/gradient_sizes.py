"""The norm of a gradient's finite cells, and the number of the others.

A plain norm that is neither tiny nor infinite settles both. Only the other gradients need a closer
look, which goes piece by piece so that it takes little memory.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.linalg import vector_norm

from torchlens_nb.internals.torch_private import without_autocast
from torchlens_nb.records.schema import Gradient
from torchlens_nb.tensors.facts import is_dense

# Gradients that nothing else keeps may wait up to this size, or that of the largest among them.
WAITING_BYTES = 16 << 20

# Below this norm, the squares of cells may have been lost.
_TINY = 1e-15
_FEW_CELLS = 1 << 15
_DOT_CELLS = 1 << 18
_PIECE_CELLS = 1 << 17
_MAX_PIECES = 16


def size_of(grad: torch.Tensor) -> Gradient:
    """This waits for the device."""
    if grad.is_meta:
        return Gradient()
    if grad.layout != torch.strided or grad.is_nested:
        grad = (grad.coalesce() if grad.is_sparse else grad).values()
    if grad.is_complex():
        grad = grad.abs()
    is_common = grad.is_cpu and grad.dtype in (torch.float32, torch.float64)
    if is_common and _TINY < (norm := _norm_on_cpu(grad)) < math.inf:
        return Gradient(norm)
    return _closer_look(grad)


def _norm_on_cpu(grad: torch.Tensor) -> float:
    """In pieces, because one running sum over millions of cells loses digits."""
    if grad.numel() <= _FEW_CELLS:
        return float(vector_norm(grad))
    cells = grad
    if not grad.is_contiguous():
        cells = grad.permute(sorted(range(grad.dim()), key=grad.stride, reverse=True))
        if not cells.is_contiguous():
            return float(vector_norm(vector_norm(grad, dim=-1)))
    cells = cells.view(-1)
    pieces = (cells,) if grad.numel() <= _DOT_CELLS else cells.split(_DOT_CELLS)
    with without_autocast():
        return math.sqrt(sum(float(it.dot(it)) for it in pieces))


def _closer_look(grad: torch.Tensor) -> Gradient:
    if not grad.numel():
        return Gradient(0.0)
    grad = torch.atleast_1d(grad)
    wide = torch.float64 if grad.is_cpu or grad.dtype == torch.float64 else torch.float32
    count = min(1 + grad.numel() // _PIECE_CELLS, _MAX_PIECES)
    norms, finite_counts = [], []
    for piece in grad.chunk(count, grad.shape.index(max(grad.shape))):
        finite = piece.isfinite()
        cells = piece.where(finite, 0).to(wide)
        # Unscaled, the squares of very small or very large cells would leave the dtype's range.
        scale = vector_norm(cells, math.inf).clamp(min=torch.finfo(wide).tiny)
        norms.append(vector_norm(cells.div_(scale)) * scale)
        finite_counts.append(finite.count_nonzero())
    norm = math.hypot(*torch.stack(norms).tolist())
    others = grad.numel() - int(torch.stack(finite_counts).sum())
    return Gradient(norm if math.isfinite(norm) else None, others)


class _Waiting(NamedTuple):
    size: Gradient
    norm: torch.Tensor
    grad: torch.Tensor


class GradientSizes:
    """On an accelerator each gradient costs one kernel, and many norms are read together."""

    def __init__(self) -> None:
        # By stream, since autograd has a thread for each device and keeps each op on its stream.
        self._waiting: dict[torch.Stream, list[_Waiting]] = defaultdict(list)
        self._held: dict[torch.Stream, int] = defaultdict(int)
        self._limit = WAITING_BYTES

    def measure(self, grad: torch.Tensor, is_kept: bool) -> Gradient:
        """The answer is filled in by `read` at the latest. Holding a kept gradient is free."""
        if grad.is_cpu or grad.is_meta or not (is_dense(grad) and grad.is_floating_point()):
            return size_of(grad)
        stream, size = torch.accelerator.current_stream(grad.device), Gradient()
        norm = vector_norm(grad, dtype=torch.promote_types(grad.dtype, torch.float32))
        self._waiting[stream].append(_Waiting(size, norm, grad))
        if not is_kept:
            self._held[stream] += grad.nbytes
            self._limit = max(self._limit, grad.nbytes)
            if self._held[stream] >= self._limit:
                self._read(stream)
        return size

    def read(self) -> None:
        """Call it after a backward pass, which has then waited for each stream that it used."""
        for stream in list(self._waiting):
            self._read(stream)

    def _read(self, stream: torch.Stream) -> None:
        waiting, self._held[stream] = self._waiting.pop(stream), 0
        norms = torch.stack([each.norm for each in waiting]).tolist()
        zero = [it.grad for it, norm in zip(waiting, norms, strict=True) if not norm]
        # Gradients of all zeros are common enough to be told from tiny ones in one read.
        all_zero = not zero or not torch.stack([grad.any() for grad in zero]).any()
        for (size, _, grad), norm in zip(waiting, norms, strict=True):
            if _TINY < norm < math.inf or (all_zero and not norm):
                size.norm = norm
            else:
                found = _closer_look(grad)
                # A hook may have repaired the cells since.
                size.norm, size.nonfinite = found.norm, max(found.nonfinite, int(math.isnan(norm)))
