"""Runs a script or a module in this process as `python` would. It imports no torch.

A script may set variables such as OMP_NUM_THREADS before it imports torch, and they count only if
nobody has imported torch earlier. So whatever needs torch waits until the script has imported it.
"""

import builtins
import inspect
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType, TracebackType
from typing import Any


def run_as_main(target: str, arguments: Sequence[str], *, is_module: bool) -> None:
    """`python TARGET ARGUMENTS`, or with `-m`. The process is the script's from then on."""
    sys.argv = ["-m" if is_module else target, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else Path(target).resolve().parent)
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    # `runpy.run_path` gives `__file__` and `sys.argv[0]` one value, but Python makes only the first
    # absolute, which matters to a script that changes its folder.
    path = os.path.abspath(target)
    main = sys.modules["__main__"] = ModuleType("__main__")
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


@contextmanager
def once_torch_is_imported(start: Callable[[], None]) -> Iterator[None]:
    """Calls `start` after the main thread's first `import` that ends with torch fully there."""
    plain, is_waiting = builtins.__import__, True

    def stop_waiting() -> None:
        nonlocal is_waiting
        is_waiting = False
        # Someone who has wrapped our function keeps theirs, and ours then does nothing.
        if builtins.__import__ is importing:
            builtins.__import__ = plain

    def importing(*args: Any, **kwargs: Any) -> Any:
        module = plain(*args, **kwargs)
        # torch is in `sys.modules` even before its code begins, while its loader imports things.
        has_begun = hasattr(sys.modules.get("torch"), "Tensor")
        if is_waiting and has_begun and _can_start(sys._getframe()):
            stop_waiting()
            start()
        return module

    builtins.__import__ = importing
    try:
        yield
    finally:
        stop_waiting()


def _can_start(frame: FrameType) -> bool:
    """Not while a module of torch or of ours is half imported, since starting imports both."""
    # Only the code of a function is optimized, so the other frames are those of imports.
    return threading.current_thread() is threading.main_thread() and not any(
        not caller.f_code.co_flags & inspect.CO_OPTIMIZED
        and caller.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torchlens_nb")
        for caller, _ in traceback.walk_stack(frame)
    )


def script_frames(error: BaseException) -> TracebackType | None:
    """The traceback as `python` would show it, without the frames that launched the script."""
    launchers = (runpy.__name__, f"{__package__}.")
    frames: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        name = entry.tb_frame.f_globals.get("__name__", "")
        if name != __name__ and (frames or not name.startswith(launchers)):
            frames.append(entry)
        entry = entry.tb_next
    for kept in reversed(frames):
        entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    return entry
