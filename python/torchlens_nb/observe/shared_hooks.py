"""One pair of torch's global hooks for all who listen to modules, and one for optimizers.

torch keeps its hooks in an `OrderedDict` and calls them while it iterates over that. A thread that
adds or removes a hook of its own would so kill any other that is between two hooks.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchlens_nb.internals.torch_private import outside_compiler
from torchlens_nb.observe.process import SharedSetting

T = TypeVar("T")
StepHook = Callable[[Optimizer, Any, Any], Any]


class SharedHooks(Generic[T]):
    """The hooks are installed while there are members, and are to call those."""

    def __init__(self, install: Callable[[], AbstractContextManager[None]]) -> None:
        # It is replaced and never changed, so any thread may loop over it.
        self.members: tuple[T, ...] = ()
        self._installed = SharedSetting(install)
        self._lock = threading.Lock()

    @contextmanager
    def joined(self, member: T) -> Iterator[None]:
        with self._installed:
            with self._lock:
                self.members += (member,)
            try:
                yield
            finally:
                with self._lock:
                    self.members = tuple(other for other in self.members if other is not member)


@SharedHooks[tuple[int, StepHook, StepHook]]
@contextmanager
def _steps() -> Iterator[None]:
    with register_optimizer_step_pre_hook(_before), register_optimizer_step_post_hook(_after):
        yield


def optimizer_hooks(before: StepHook, after: StepHook) -> AbstractContextManager[None]:
    """Hear each optimizer step of this thread. `before` may return other `(args, kwargs)`."""
    return _steps.joined((threading.get_ident(), before, after))


def _listeners() -> Iterator[tuple[StepHook, StepHook]]:
    """Those of this thread, without one that leaves while an earlier one is called."""
    for member in _steps.members:
        if member[0] == threading.get_ident() and member in _steps.members:
            yield member[1:]


@outside_compiler
def _before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    __tracebackhide__ = True
    for before, _ in _listeners():
        args, kwargs = before(optimizer, args, kwargs) or (args, kwargs)
    return args, kwargs


@outside_compiler
def _after(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    __tracebackhide__ = True
    for _, after in _listeners():
        after(optimizer, args, kwargs)
