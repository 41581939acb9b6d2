"""Finds out whether the installed torch still does what we rely on, before we rely on it.

    @reliance("where a loss scaler keeps its state")
    def SCALER_STATE() -> bool: ...

    SCALER_STATE.require()                       # raises TorchVersionError
    SCALER_STATE.left_out("Skipped steps are not counted")    # the text of a notice, or None

A probe runs once, and fails by raising or by returning something false. It runs on a thread of its
own, which none of the caller's modes, autocast or grad mode reach. It must leave the process as it
was: no random numbers, no accelerator, and no backward pass, after which a process cannot fork.
"""

import threading
from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any, NoReturn, TypeVar, cast

import torch

from torchlens_nb.errors import TorchVersionError

F = TypeVar("F", bound=Callable[..., Any])

NOTICE_CODE = "torch_changed"
RELIANCES: list["Reliance"] = []


class Reliance:
    """`what` completes the sentence "torch 2.x has changed ...". `probe` is given `subject`."""

    def __init__(self, what: str, probe: Callable[..., object], *subject: object) -> None:
        self.what, self.subject, self._probe = what, subject, probe
        self._holds: bool | None = None
        self._error: Exception | None = None
        RELIANCES.append(self)

    def holds(self) -> bool:
        if self._holds is None:
            thread = threading.Thread(
                target=self._run_probe, name="torchlens-nb probe", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:
                # No thread starts while Python exits, or past a container's limit.
                self._run_probe()
            else:
                thread.join()
        return bool(self._holds)

    def require(self) -> None:
        if not (self._holds or self.holds()):
            raise _changed(self.what) from self._error

    def left_out(self, consequence: str) -> str | None:
        """The text of a notice if the reliance is broken. `consequence` has no full stop."""
        if self.holds():
            return None
        return f"{consequence}, because torch {torch.__version__} has changed {self.what}."

    def _run_probe(self) -> None:
        try:
            self._holds = bool(self._probe(*self.subject))
        except Exception as error:
            self._error, self._holds = error.with_traceback(None), False


def reliance(what: str) -> Callable[[Callable[[], object]], Reliance]:
    return lambda probe: Reliance(what, probe)


def probed(what: str, probe: Callable[[Any], object]) -> Callable[[F], F]:
    """The function's first call tries it with `probe(function)`."""

    def decorate(func: F) -> F:
        needed = Reliance(what, probe, func)

        @wraps(func)
        def checked(*args: Any, **kwargs: Any) -> Any:
            needed.require()
            return func(*args, **kwargs)

        return cast(F, checked)

    return decorate


def probed_now(what: str, probe: Callable[[Any], object]) -> Callable[[F], F]:
    """For what runs for every op: the function itself, or else one that raises when called."""

    def decorate(func: F) -> F:
        needed = Reliance(what, probe, func)
        return func if needed.holds() else cast(F, _refusing(needed.require))

    return decorate


def private(name: str) -> Any:
    """What "module:dotted.name" names. If torch lacks it, something that raises when called."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):

        def refuse() -> NoReturn:
            raise _changed(f"or removed `{name.replace(':', '.')}`")

        return _refusing(refuse)


def _changed(what: str) -> TorchVersionError:
    return TorchVersionError(
        f"torch {torch.__version__} has changed {what}, which torchlens-nb needs here; "
        "upgrade torchlens-nb, or use an earlier torch"
    )


def _refusing(refuse: Callable[[], None]) -> type:
    """A class, so that it can also stand for a base class, or in `isinstance`."""
    uses = ("__call__", "__instancecheck__", "__subclasscheck__")
    refusing = type("Refusing", (type,), dict.fromkeys(uses, lambda *args, **kwargs: refuse()))
    unavailable: type = refusing("Unavailable", (), {})
    return unavailable
