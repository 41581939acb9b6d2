"""Puts off Ctrl-C while it would leave torch or a trace half changed.

Python raises KeyboardInterrupt between any two instructions. Between those in which torch lifts a
mode and puts it back, that would break every later torch call in the process.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, Protocol

import torch

from torchlens_nb.internals.frames import is_tracer

# Someone who presses Ctrl-C again after this long is not kept waiting any more.
PATIENCE_SECONDS = 1.0

_OURS = str(Path(__file__).parents[1]) + os.sep
# A guard that is entered and never left puts back a stale grad mode whenever it is collected.
_MODE_SWITCHING = tuple(
    str(it.__file__) for it in (torch.overrides, torch.autograd.grad_mode, torch.amp.autocast_mode)
)


class Work(Protocol):
    """Something that must not be interrupted while it is `paused`."""

    paused: bool


class Interrupts:
    def __init__(self) -> None:
        # The time at which an interrupt that is still to be raised arrived, or 0.
        self.waiting_since = 0.0
        self._guarded: list[Work] = []
        self._previous: Callable[[int, FrameType | None], Any] = signal.default_int_handler

    def guard(self, work: Work) -> None:
        if not _on_main_thread():
            return
        current = signal.getsignal(signal.SIGINT)
        if callable(current) and current != self._handle and not self._guarded:
            self._previous = current
            signal.signal(signal.SIGINT, self._handle)
        self._guarded.append(work)

    def release(self, work: Work) -> None:
        self._guarded = [other for other in self._guarded if other is not work]
        if not _on_main_thread():
            return
        # The user's code may have set a handler of its own meanwhile, which then stays.
        if not self._guarded and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._previous)
        self.deliver()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """An interrupt inside the block is raised at its end."""
        work = SimpleNamespace(paused=True)
        self.guard(work)
        try:
            yield
        finally:
            self.release(work)

    def forget(self) -> None:
        """In a forked child, nothing is guarded any more."""
        self.waiting_since = 0.0
        for work in self._guarded:
            self.release(work)

    def deliver(self) -> None:
        """Raise the interrupt that is waiting, if this is a safe moment."""
        __tracebackhide__ = True
        if self.waiting_since and _on_main_thread() and not self._any_paused():
            self.waiting_since = 0.0
            self._previous(signal.SIGINT, None)

    def _any_paused(self) -> bool:
        return any(work.paused for work in self._guarded)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        now = time.monotonic()
        self.waiting_since = self.waiting_since or now
        unsafe = self._any_paused() or _is_delicate(frame)
        if not unsafe or now - self.waiting_since > PATIENCE_SECONDS:
            self.waiting_since = 0.0
            self._previous(number, frame)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _is_delicate(frame: FrameType | None) -> bool:
    """Whether the frame works for us, or for the code in which torch switches modes."""
    while frame is not None and (_is_standard_library(frame) or is_tracer(frame)):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith((_OURS, *_MODE_SWITCHING))


def _is_standard_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names


interrupts = Interrupts()
