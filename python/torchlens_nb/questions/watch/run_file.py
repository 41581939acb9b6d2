"""The file of a run, which outlasts a job that is killed and is never lost to a restart."""

import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from torchlens_nb.export.files import FileAccessError, PathLike, output_path
from torchlens_nb.questions.watch.result import Run


class RunFile:
    def __init__(self, run: Run, path: PathLike) -> None:
        # The loop may change the working directory.
        self._run, self._path = run, os.path.abspath(os.path.expanduser(path))
        self._ours: set[Path] = set()

    def save(self) -> Path:
        """The rank in the path may be known only after the block has begun."""
        target = output_path(self._path)
        if target not in self._ours:
            _set_aside(target)
            self._ours.add(target)
        return self._run.save(target)


def _set_aside(path: Path) -> None:
    """An earlier `run.tl` becomes `run.1.tl`, or the next name that is free."""
    path = Path(os.path.realpath(path))
    if not path.is_file() or not path.stat().st_size:
        return
    for number in itertools.count(1):
        aside = path.with_name(f"{path.stem}.{number}{path.suffix}")
        try:
            # Another process may be choosing a name too.
            aside.touch(exist_ok=False)
            path.replace(aside)
        except FileExistsError:
            continue
        except FileNotFoundError:
            aside.unlink(missing_ok=True)
        except OSError as error:
            raise FileAccessError(f"cannot keep the earlier {path}: {error.strerror}") from error
        return


@contextmanager
def before_termination(save: Callable[[], None]) -> Iterator[None]:
    """On SIGTERM, `save` is called, and then the signal does what it would have done."""
    previous, process = signal.getsignal(signal.SIGTERM), os.getpid()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not (callable(previous) or previous == signal.SIG_DFL):
        yield
        return
    is_active = True

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            if is_active and os.getpid() == process:
                save()
        finally:
            if callable(previous):
                previous(number, frame)
            # Lightning's handler calls the one that it has replaced, and then ends the job itself.
            elif signal.getsignal(number) is handle:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

    signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        is_active = False
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, previous)
