"""Follows which line of the user's is running, so that the time between ops can be given to it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torchlens_nb.rerun.reach import is_users

Line = tuple[CodeType, int]


class LineFollower:
    """What a library does counts for the user's line that called it."""

    def __init__(self, line_changed: Callable[[], None]) -> None:
        self._line_changed = line_changed
        self._running: list[Line] = []

    @property
    def line(self) -> Line | None:
        return self._running[-1] if self._running else None

    @contextmanager
    def installed(self) -> Iterator[None]:
        previous = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(previous)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        # Code that a library has generated, as for a dataclass, has no line to show.
        is_generated = frame.f_code.co_filename == "<string>"
        if is_generated or not is_users(frame.f_globals.get("__name__")):
            return None
        self._running.append((frame.f_code, frame.f_lineno))
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        self._running[-1:] = [] if event == "return" else [(frame.f_code, frame.f_lineno)]
        self._line_changed()
        return self._on_event
