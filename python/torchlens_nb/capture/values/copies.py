"""Copies of CPU tensors, packed into large blocks of memory.

Most of the time of a plain `clone` goes to faulting in its memory, 4 KB at a time. NumPy asks Linux
for huge pages when it allocates a large array, which makes copying into one several times faster.
"""

import numpy as np
import torch

from torchlens_nb.tensors.facts import is_dense

MIN_BYTES = 1 << 17
BLOCK_BYTES = 1 << 24
_ALIGNMENT = 64


class Copier:
    def __init__(self) -> None:
        self._unused = np.empty(0, np.uint8)

    def copy(self, value: torch.Tensor) -> torch.Tensor:
        plain = is_dense(value) and value.is_cpu and value.is_contiguous()
        if not plain or (size := value.nbytes) < MIN_BYTES:
            return value.clone()
        if size > BLOCK_BYTES // 4:
            memory = _aligned_block(size)
        else:
            if size > self._unused.size:
                self._unused = _aligned_block(BLOCK_BYTES)
            memory, self._unused = self._unused[:size], self._unused[size + -size % _ALIGNMENT :]
        return torch.from_numpy(memory).view(value.dtype).view(value.shape).copy_(value)


def _aligned_block(size: int) -> np.ndarray:
    """Kernels may round differently on memory that is not aligned as torch aligns it."""
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]
