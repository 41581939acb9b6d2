"""Values past the save budget, in one temporary file that lasts as long as any of them."""

import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch

from torchlens_nb.errors import SpillError
from torchlens_nb.records.file_ranges import read_range

_ALIGNMENT = 16


class SpillFile:
    """The file stays open, so its values can be read even after its folder has been deleted."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._size = 0
        self._directory = directory
        try:
            Path(directory).mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".spill", "torchlens-nb-", directory)
            os.close(descriptor)
            # Windows refuses to delete a mapped file, but with this flag it does so itself later.
            descriptor = os.open(name, os.O_RDWR | _WINDOWS_FLAGS)
        except OSError as error:
            raise SpillError(f"cannot use spill_dir {directory}: {error.strerror}") from error
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, _remove, self._file, name)

    def write(self, value: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Append a dense value, and return the function that reads it back."""
        flat = value.resolve_conj().resolve_neg().cpu().contiguous()
        data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        offset, done = self._size + -self._size % _ALIGNMENT, 0
        try:
            self._file.seek(offset)
            while done < data.size:
                done += self._file.write(data[done:].data)
        except OSError as error:
            raise SpillError(
                f"cannot write values to spill_dir {self._directory}: {error.strerror}"
            ) from error
        self._size = offset + data.size
        return partial(self._read, offset, data.size, value.dtype, value.shape)

    def _read(self, offset: int, size: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        try:
            return read_range(self._file, offset, size).view(dtype).view(shape)
        except (OSError, ValueError) as error:
            raise SpillError(
                f"cannot read a value back from spill_dir {self._directory}, where its file may "
                f"have been removed or cut short: {error}"
            ) from error


_WINDOWS_FLAGS = getattr(os, "O_TEMPORARY", 0) | getattr(os, "O_BINARY", 0)


def _remove(file: BinaryIO, name: str) -> None:
    file.close()
    with suppress(OSError):
        os.unlink(name)
