"""Streams the batches of `tl.collect` to one safetensors file.

The format keeps each tensor in one piece. So each batch first gets a file of its own, which also
outlives a job that is killed, and those are joined at the end.
"""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from itertools import chain, count
from math import prod
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from torchlens_nb.export.files import FileAccessError, PathLike, atomic, output_path


class _Extent(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    size: int


class BatchFiles:
    """Every batch has the same keys, with the same dtypes and the same shapes after the first."""

    def __init__(self, path: PathLike) -> None:
        self.path = output_path(path)
        self._parts: list[Path] = []
        self._empty: dict[str, torch.Tensor] = {}
        self._rows: dict[str, int] = {}
        try:
            if self.path.is_dir():
                raise OSError("it is a directory")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(
                tempfile.mkdtemp(".batches", f"{self.path.name}.", self.path.parent)
            )
        except OSError as error:
            raise FileAccessError(f"cannot write {path}: {error.strerror or error}") from error

    def append(self, batch: dict[str, torch.Tensor]) -> None:
        part = self._folder / f"{len(self._parts):08}.safetensors"
        with atomic(part) as draft:
            try:
                save_file(batch, draft)
            except SafetensorError as error:
                raise OSError(error) from error
        self._parts.append(part)
        for key, value in batch.items():
            self._empty[key] = value[:0].clone()
            self._rows[key] = self._rows.get(key, 0) + len(value)

    def join(self, is_partial: bool = False) -> Mapping[str, torch.Tensor]:
        """Partial rows go to a file of their own, so that a finished one at the path stays."""
        if not self._parts:
            shutil.rmtree(self._folder)
            return {}
        if is_partial:
            self.path = _unused(self.path)
        header, extents = self._lay_out(is_partial)
        ends = {key: len(header) + extent.start for key, extent in extents.items()}
        try:
            with atomic(self.path) as draft, draft.open("wb") as file:
                file.write(header)
                for part in self._parts:
                    for key, value in load_file(part).items():
                        file.seek(ends[key])
                        ends[key] += file.write(value.flatten().view(torch.uint8).numpy().data)
        except BaseException as error:
            error.add_note(f"The finished batches are in {self._folder}, one file each.")
            raise
        shutil.rmtree(self._folder, ignore_errors=True)
        return _Mapped(self.path, len(header), {key: extents[key] for key in self._empty})

    def _lay_out(self, is_partial: bool) -> tuple[bytes, dict[str, _Extent]]:
        extents, end = {}, 0
        entries: dict[str, object] = {"__metadata__": {"partial": "true"}} if is_partial else {}
        with safe_open(self._parts[0], framework="pt") as first:
            # The widest dtypes go first, so that every tensor is aligned.
            for key, empty in sorted(self._empty.items(), key=lambda item: -item[1].itemsize):
                shape = (self._rows[key], *empty.shape[1:])
                size = prod(shape) * empty.itemsize
                extents[key] = _Extent(empty.dtype, shape, end, size)
                dtype = first.get_slice(key).get_dtype()
                entries[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
                end += size
        text = msgspec.json.encode(entries)
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text, extents


def _unused(path: Path) -> Path:
    """An earlier job may have got further than this one before it failed."""
    marks = chain(["partial"], (f"partial.{number}" for number in count(2)))
    names = (path.with_name(f"{path.stem}.{mark}{path.suffix}") for mark in marks)
    return next(name for name in names if not name.exists())


class _Mapped(Mapping[str, torch.Tensor]):
    """Maps each tensor when it is asked for, since the whole file may be larger than memory."""

    def __init__(self, path: Path, header_bytes: int, extents: dict[str, _Extent]) -> None:
        self._path, self._header_bytes, self._extents = path, header_bytes, extents
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)

    def __getitem__(self, key: str) -> torch.Tensor:
        dtype, shape, start, size = self._extents[key]
        if not size:
            return torch.empty(shape, dtype=dtype)
        cells = np.memmap(self._file, np.uint8, "c", self._header_bytes + start, size)
        return torch.from_numpy(cells).view(dtype).view(shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._extents)

    def __len__(self) -> int:
        return len(self._extents)

    def __repr__(self) -> str:
        shapes = {key: list(extent.shape) for key, extent in self._extents.items()}
        return f"<tensors in {self._path}: {shapes}>"
