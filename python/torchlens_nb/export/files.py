"""Where output goes. A reader sees the old file or the whole new one, never a part of it."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from torch import distributed
from tqdm import tqdm

from torchlens_nb.records.errors import TorchLensError, UsageError

T = TypeVar("T")
PathLike = str | os.PathLike[str]


class FileAccessError(TorchLensError, OSError):
    """A file could not be read or written."""


def output_path(path: PathLike, rank: int | None = None) -> Path:
    """The path with `~` and `{rank}` filled in. Without `rank`, it is that of this process."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a file, not a {type(path).__name__}")
    number = _own_rank() if rank is None else str(rank)
    return Path(os.path.expanduser(os.fspath(path).replace("{rank}", number)))


def _own_rank() -> str:
    if distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    # Processes under torchrun that never form a group must not write over each other either.
    return os.environ.get("RANK", "0")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block succeeds."""
    # Following links keeps a link such as latest.html a link.
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{secrets.token_hex(8)}.part"
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is a directory" if target.is_dir() else "it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        draft.replace(target)
    except OSError as error:
        raise FileAccessError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: PathLike, text: str, rank: int | None = None) -> Path:
    """Write UTF-8 text atomically, and return where it went."""
    target = output_path(path, rank)
    with atomic(target) as draft:
        draft.write_bytes(text.encode("utf-8", "backslashreplace"))
    return target


def progress(items: Collection[T], doing: str, unit: str) -> Iterable[T]:
    """The items, with a bar on standard error once they have taken two seconds."""
    return tqdm(items, doing, unit=unit, delay=2, leave=False)
