"""Reads a stretch of an open file as a tensor of bytes."""

import weakref
from typing import Any, BinaryIO

import numpy as np
import torch

# A long stretch is mapped, so that only the cells in use are read. Each live mapping holds a file
# descriptor, of which a process has few, so short stretches and those past the limit are copied.
MAP_FROM_BYTES = 1 << 22
MAX_MAPPINGS = 64

_mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def read_range(file: BinaryIO, offset: int, length: int) -> torch.Tensor:
    # Mode "c" keeps a caller's writes out of the file.
    mapped = np.memmap(file, np.uint8, "c", offset, length)
    if length < MAP_FROM_BYTES or len(_mappings) >= MAX_MAPPINGS:
        return torch.from_numpy(mapped).clone()
    _mappings[id(mapped)] = mapped
    return torch.from_numpy(mapped)
