"""Keeps a replay of the user's code from printing, logging or warning a second time."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

# The streams belong to the process, and must be put back in the order in which they were taken.
_one_at_a_time = threading.RLock()


class _OtherThreadsOnly:
    """A stream that drops what the thread that made it writes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> Any:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def muted() -> Iterator[None]:
    thread = threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    streams: list[Any] = [_OtherThreadsOnly(sys.stdout), _OtherThreadsOnly(sys.stderr)]
    with _one_at_a_time, ExitStack() as undo:
        for handler in {handler for it in loggers for handler in getattr(it, "handlers", ())}:
            handler.addFilter(is_of_another_thread)
            undo.callback(handler.removeFilter, is_of_another_thread)
        undo.enter_context(redirect_stdout(streams[0]))
        undo.enter_context(redirect_stderr(streams[1]))
        # A filter may turn a warning into an error, which the step itself did not meet.
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        yield
