"""The errors and warnings that several parts of the package raise."""

import sys
import warnings


class TorchLensError(Exception):
    """The base of every error that this package raises."""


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
    inside = ("torchlens_nb.", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(inside):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
