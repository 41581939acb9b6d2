"""Values past the save budget, in one temporary file that lasts as long as any of them."""

import os
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from torchlens_nb.records.errors import SpillError

_ALIGNMENT = 16


class SpillFile:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._size = 0
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".spill", "torchlens-nb-", directory)
        except OSError as error:
            raise SpillError(f"cannot use spill_dir {directory}: {error.strerror}") from error
        os.close(descriptor)
        self._path = Path(name)
        weakref.finalize(self, self._path.unlink, missing_ok=True)

    def write(self, value: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Append a dense value, and return the function that maps it back."""
        flat = value.resolve_conj().resolve_neg().cpu().contiguous()
        data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        offset = self._size + -self._size % _ALIGNMENT
        try:
            with self._path.open("r+b") as file:
                file.seek(offset)
                file.write(data.data)
        except OSError as error:
            raise SpillError(
                f"cannot write values to spill_dir {self._path.parent}: {error.strerror}"
            ) from error
        self._size = offset + data.size
        return partial(self._read, offset, data.size, value.dtype, value.shape)

    def _read(self, offset: int, size: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        # Mode "c" keeps a caller's writes out of the file.
        data = np.memmap(self._path, np.uint8, "c", offset, size)
        return torch.from_numpy(data).view(dtype).view(shape)
