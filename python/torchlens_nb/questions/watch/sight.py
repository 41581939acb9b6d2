"""What sees the loop's own code between the calls of its models.

A function mode sees the loss code, and a global hook sees the first call of a module that is not
known yet. Both are away while a model, a loader or an optimizer runs, so those run as fast, as
fused and as compiled as ever.
"""

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from torchlens_nb.internals.torch_private import (
    function_modes,
    never_compiled,
    outside_compiler,
    set_function_modes,
)
from torchlens_nb.internals.training import GLOBAL_HOOKS, GlobalPreHook, caller
from torchlens_nb.questions.watch.phases import Cycle, Phase

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _LossMode(TorchFunctionMode):
    def __init__(self, make_call: Callable[[Any, Args, Kwargs, FrameType], Any]) -> None:
        self.make_call = make_call

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if is_compiling():
            return func(*args, **(kwargs or {}))
        return self.make_call(func, args, kwargs or {}, caller())


class Sight:
    def __init__(self, cycle: Cycle) -> None:
        # None once the watch is over, and in a forked process.
        self.thread: int | None = threading.get_ident()
        # Whether the mode also stays from an update to the next call of a model.
        self.follows_data = False
        # How many modes of ours, of a checkup, lie below this one.
        self.modes_below = 0
        self._cycle = cycle
        self._mode = _LossMode(_just_call)
        self._module_called: Callable[[nn.Module, Args, FrameType], None] | None = None
        GLOBAL_HOOKS.require()
        self._hook = GlobalPreHook(self._on_module)

    def connect(
        self,
        make_call: Callable[[Any, Args, Kwargs, FrameType], Any],
        module_called: Callable[[nn.Module, Args, FrameType], None],
    ) -> None:
        self._mode.make_call, self._module_called = make_call, module_called
        self.thread = threading.get_ident()

    def disconnect(self) -> None:
        """An interrupt inside torch can put the mode back later, and then it must do nothing."""
        self.lift()
        self._mode.make_call, self._module_called, self.thread = _just_call, None, None

    @property
    def is_open(self) -> bool:
        """Whether what runs now is the loop's own code."""
        is_outside = not self._cycle.is_inside and threading.get_ident() == self.thread
        return is_outside and not self._cycle.is_capturing_graph()

    @outside_compiler
    def lift(self) -> None:
        self._hook.lift()
        if self._mode in (modes := function_modes()):
            set_function_modes([mode for mode in modes if mode is not self._mode])

    @outside_compiler
    def restore(self) -> None:
        """Install what the phase calls for. Not from inside the mode, which torch has lifted."""
        phase = self._cycle.phase
        if self.thread is None or phase is Phase.UPDATE:
            return
        follows_calls = phase is not Phase.DATA or self.follows_data
        self._hook.install()
        if follows_calls and self._mode not in (modes := function_modes()):
            # It goes below the modes of `with` blocks, since each removes the top one at its end.
            at = len(default_device_modes()) + self.modes_below
            set_function_modes([*modes[:at], self._mode, *modes[at:]])

    @never_compiled
    def _on_module(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        if self._module_called is not None:
            self._module_called(module, args, frame)


def default_device_modes() -> list[Any]:
    """torch requires the mode of the default device to stay at the very bottom.

    That of `with torch.device(...)` is of the same class, but has no `old_device`.
    """
    return [mode for mode in function_modes()[:1] if hasattr(mode, "old_device")]


@never_compiled
def _just_call(func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
    return func(*args, **kwargs)
