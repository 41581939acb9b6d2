"""Checksums of tensors. Their bytes come to the host with the step's one read of its device."""

import ctypes
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from torchlens_nb.internals.torch_private import local_part
from torchlens_nb.questions.watch.norms import (
    Reading,
    Readings,
    as_bytes,
    cells,
)
from torchlens_nb.rules.training.observed import Scale
from torchlens_nb.tensors.bits import INTEGERS, sum_of_bits
from torchlens_nb.tensors.facts import ORDINARY, is_dense, sampling_stride

# Of a larger tensor, so many cells are read, and the sum of the bits of all.
READ_CELLS = 2048
SCALE_CELLS = 1 << 15


class DeferredChecksum:
    """first: so many cells at the start stand for each tensor."""

    def __init__(
        self, readings: Readings, tensors: Iterable[torch.Tensor], text: str = "", first: int = 0
    ) -> None:
        self._start = zlib.crc32(text.encode())
        self._parts: list[Reading | bytes] = []
        for tensor in tensors:
            tensor = tensor if type(tensor) in ORDINARY else local_part(tensor)
            if not is_dense(tensor) or tensor.is_meta or tensor.itemsize not in INTEGERS:
                continue
            count = min(first, tensor.numel()) if first else tensor.numel()
            if count <= READ_CELLS and (data := _host_bytes(tensor, count)) is not None:
                self._parts.append(data)
                continue
            flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)[:count]
            if count > READ_CELLS:
                self._parts.append(readings.add(sum_of_bits(flat)))
                flat = flat[:: count // READ_CELLS | 1]
            self._parts.append(readings.add(as_bytes(flat)))

    def value(self) -> int:
        """After the fetch, and before the tensors are written again. It is never 0."""
        found = self._start
        for part in self._parts:
            found = zlib.crc32(part if isinstance(part, bytes) else part.data, found)  # type: ignore[arg-type]
        return found or 1


def _host_bytes(tensor: torch.Tensor, count: int) -> bytes | None:
    """`numpy()` would take several calls, and leave the storage unable to be resized."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        return None
    # Offloading leaves a tensor its shape and takes its memory.
    address, size = tensor.data_ptr(), tensor.itemsize
    return ctypes.string_at(
        address, count * size if address > tensor.storage_offset() * size else 0
    )


def checksum_of(*parts: Any) -> int:
    return zlib.crc32(b"".join(parts)) or 1


def state_checksum(readings: Readings, optimizer: Optimizer) -> DeferredChecksum:
    """Of the settings and of the state for one weight, as a state is lost or kept as a whole."""
    groups = optimizer.param_groups
    settings = [
        (name, value)
        for group in groups
        for name, value in sorted(group.items())
        if name != "lr" and name != "initial_lr" and isinstance(value, float | tuple)
    ]
    weights = (weight for group in reversed(groups) for weight in reversed(group["params"]))
    state: dict[str, Any] = next(filter(None, map(optimizer.state.get, weights)), {})
    tensors = [local_part(it) for it in state.values() if isinstance(it, torch.Tensor)]
    whole = [it for it in tensors if is_dense(it) and it.is_contiguous()]
    return DeferredChecksum(readings, whole, repr(settings), first=256)


class ScaleReading:
    """Of the first tensor of floats, if that has enough cells to tell."""

    def __init__(self, readings: Readings, tensors: Iterable[torch.Tensor]) -> None:
        self._reading = None
        value = next((found for it in tensors if (found := cells(it)) is not None), None)
        if value is not None and value.numel() >= 64:
            stride = sampling_stride(value.numel(), SCALE_CELLS)
            rows = value.detach().reshape(-1)[::stride].float()
            mean = rows.mean()
            self._reading = readings.add(torch.stack([mean, (rows - mean).abs().mean()]))

    def value(self) -> Scale | None:
        return Scale(*self._reading.values.tolist()) if self._reading else None
