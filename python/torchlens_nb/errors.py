"""The errors and warnings that several parts of the package raise."""

import sys
import warnings
from types import TracebackType

_INSIDE = ("torchlens_nb.", "contextlib")


class TorchLensError(Exception):
    """The base of every error that this package raises."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows. The frames of this package say nothing that the message does not."""
        shown = type(type(self).__name__, (Exception,), {})(str(self))
        shown.__notes__ = getattr(self, "__notes__", [])
        if self.__cause__ and _users_frames(self.__cause__.__traceback__):
            shown.__cause__ = self.__cause__
        formatter = sys.modules["IPython"].get_ipython().InteractiveTB
        frames = _users_frames(self.__traceback__)
        return list(formatter.structured_traceback(type(shown), shown, frames))


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry is not None:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith(_INSIDE):
            entries.append(entry)
        entry = entry.tb_next
    for kept in reversed(entries):
        entry = TracebackType(entry, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    return entry


class UsageError(TorchLensError, ValueError):
    """An argument or option is not valid."""


class NotScalarError(UsageError):
    """A backward pass was asked for from an output that is no scalar, but `got`."""

    got = ""


class KeyLookupError(TorchLensError, KeyError):
    """A key names no record, or several."""

    def __str__(self) -> str:
        # KeyError would show the message as a quoted literal.
        return str(self.args[0])


class ValueUnavailableError(TorchLensError):
    """A value or gradient was not captured, or is no longer what was captured."""


class FileFormatError(TorchLensError, ValueError):
    """A file is damaged, foreign, too new or past a limit."""


class SpillError(TorchLensError, OSError):
    """Values could not be written to the spill directory."""


class TorchVersionError(TorchLensError, ImportError):
    """The installed torch is too old, or has changed too much, to work with."""


class TorchLensWarning(UserWarning):
    """A warning with a stable `code`, which its message starts with."""

    code = ""


def warn(code: str, message: str) -> None:
    warning = TorchLensWarning(f"{code}: {message}")
    warning.code = code
    # The warning points at the user's line, however deep inside this package it is raised.
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INSIDE):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
