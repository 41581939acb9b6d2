"""Whatever fails inside the watcher becomes a notice, and training goes on."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from torchlens_nb.errors import TorchVersionError, warn
from torchlens_nb.internals.reliances import Reliance
from torchlens_nb.internals.torch_private import outside_compiler
from torchlens_nb.questions.watch.result import TrainingFault
from torchlens_nb.records.run import RunState
from torchlens_nb.tensors.devices import is_dead_device
from torchlens_nb.tensors.facts import is_out_of_memory

P = ParamSpec("P")
T = TypeVar("T")


class OwnErrors:
    def __init__(self, state: RunState) -> None:
        self._state = state
        # The first error which says that a kernel has killed the device. That is none of ours.
        self.dead_device: Exception | None = None

    def note(self, error: Exception, lost: str = "") -> None:
        if is_dead_device(error):
            self.dead_device = self.dead_device or error
            return
        self._state.has_gaps |= not lost
        lost = lost or "Part of the run was not watched"
        why = f"the watcher met {type(error).__name__}"
        if isinstance(error, TorchVersionError):
            why = str(error)
        elif is_out_of_memory(error):
            why = "there was no memory for it"
        self.say("watch_incomplete", f"{lost}, because {why}.", str(error))

    def left_out(self, needed: Reliance, consequence: str) -> None:
        if text := needed.left_out(consequence):
            self._state.notice(text)

    def say(self, code: str, notice: str, detail: str) -> None:
        if notice not in self._state.notices:
            self._state.notice(notice)
            # A filter that makes warnings errors, or a closed stderr, must not end the training.
            with suppress(Warning, ValueError):
                warn(code, f"{notice} {detail}")


class _HasErrors(Protocol):
    errors: OwnErrors


S = TypeVar("S", bound=_HasErrors)


def guarded(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T | None]:
    """For a method that the loop calls, and that runs none of the loop's own code."""

    @wraps(method)
    def safe(self: S, /, *args: Any, **kwargs: Any) -> T | None:
        __tracebackhide__ = True
        try:
            return method(self, *args, **kwargs)
        except TrainingFault:
            raise
        except Exception as error:
            if getattr(error, "code", None) == "training_fault":
                raise
            self.errors.note(error)
            return None

    return outside_compiler(safe)
