"""Where output goes. A reader sees the old file or the whole new one, never a part of it."""

import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil
from torch import distributed
from tqdm import tqdm

from torchlens_nb.errors import TorchLensError, UsageError
from torchlens_nb.export.noted_files import set_notes_aside
from torchlens_nb.records.notes import Writing

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_DRAFT = re.compile(r"\.torchlens-nb-(?P<host>\w{8})-(?P<process>\d{1,9})-\w{8}\.part")
_ABANDONED_AFTER_SECONDS = 24 * 3600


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
def atomic(path: Path, removed: Set[Writing] = frozenset()) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block succeeds.

    An old file is kept if it has notes that the new one lacks, other than the `removed` ones.
    """
    # Following links keeps a link such as latest.html a link.
    target = Path(os.path.realpath(path))
    draft = target.parent / f".torchlens-nb-{_HOST}-{os.getpid()}-{secrets.token_hex(4)}.part"
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is a directory" if target.is_dir() else "it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(target.parent)
        draft.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        try:
            set_notes_aside(target, draft, removed)
            draft.replace(target)
        except PermissionError as error:
            raise OSError(
                "it cannot be replaced and is unchanged. Windows refuses that while the file is "
                "open, as it is for a trace that was loaded from it; save under another name"
            ) from error
    except OSError as error:
        raise FileAccessError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _remove_abandoned_drafts(folder: Path) -> None:
    """A process that is killed while it saves leaves its draft behind."""
    for draft in folder.glob(".*.part"):
        with suppress(OSError):
            if found := _DRAFT.fullmatch(draft.name):
                ended = found["host"] == _HOST and not psutil.pid_exists(int(found["process"]))
                # Of a process on another machine, we know only when it last wrote.
                if ended or time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    draft.unlink()


def write_text(
    path: PathLike, text: str, rank: int | None = None, removed: Set[Writing] = frozenset()
) -> Path:
    """Write UTF-8 text atomically, and return where it went."""
    target = output_path(path, rank)
    with atomic(target, removed) as draft:
        draft.write_bytes(text.encode("utf-8", "backslashreplace"))
    return target


def progress(items: Iterable[T], doing: str, unit: str) -> Iterable[T]:
    """The items, with a bar on standard error once they have taken two seconds."""
    # A job may have closed the log that stood for either stream, and tqdm flushes both.
    if any(getattr(stream, "closed", False) for stream in (sys.stdout, sys.stderr)):
        return items
    # A notebook cannot take the line back, and would be left with an empty red band.
    return tqdm(items, doing, unit=unit, delay=2, leave="ipykernel" in sys.modules)
