"""Turns a running model into events, and owns everything that is installed in the process for that.

    with Observer([listener]):
        model(x)

Only what the listeners need is installed: module hooks for the module events, a function mode for
the call events, and a dispatch mode for the kernel events. Nothing in torch is patched. Events come
from the thread that started the observer. While a listener runs, and inside an observed call, the
observer is paused: it gives no events, and Ctrl-C waits.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any, NoReturn, Self

from msgspec import Struct
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from torchlens_nb.internals.constructors import CONSTRUCTOR_KERNELS, as_constructed
from torchlens_nb.internals.torch_private import (
    DispatchMode,
    count_dispatch_modes,
    current_transform,
    dispatch_mode_installed,
    forward_hook_installed,
    function_mode_installed,
    function_modes,
    is_in_backward_pass,
    pop_dispatch_mode,
    push_dispatch_mode,
    set_function_modes,
    without_override_check,
)
from torchlens_nb.observe import process
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.observe.shared_hooks import SharedHooks
from torchlens_nb.ops.functions import Function, Role, describe

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Looking up a member of an enum is slow enough to show in the cost of an op.
_OPEN, _QUERY = Role.OPEN, Role.QUERY


class Call(Struct, gc=False):
    """One call of a torch function or of a kernel. A listener may replace any of it."""

    func: Callable[..., Any]
    function: Function
    args: Args
    kwargs: Kwargs
    # The tensor classes among the arguments that define `__torch_function__`.
    types: tuple[type, ...]
    # The Python frame that made the call.
    frame: FrameType


class Listener:
    """Override the events that you need. Each goes to the listeners in the order given."""

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> Args | None:
        """Return other positional arguments to replace the module's own."""

    def module_returned(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        """Return anything but None to replace the output."""

    def module_raised(self, module: nn.Module, args: Args, error: BaseException | None) -> None:
        """torch gives no such event for a KeyboardInterrupt."""

    def module_ran_elsewhere(self, module: nn.Module, args: Args) -> None:
        """A module was entered on another thread, from which this event is called."""

    def call_starting(self, call: Call) -> None:
        """A torch function is about to run. Those that read no values, as `size`, give no event."""

    def call_returned(self, call: Call, returned: Any) -> Any:
        """Return what the model is to go on with."""
        return returned

    def call_raised(self, call: Call, error: Exception) -> Callable[[], Any] | None:
        """Return another way to make the call, to have that tried once in its place."""

    def grad_mode_setting(self, enabled: bool, frame: FrameType) -> None:
        """Gradients are about to be turned on or off, as by `no_grad`."""

    def kernel_starting(self, call: Call) -> None:
        """A kernel that no observed call accounts for is about to run, as from TorchScript."""

    def kernel_returned(self, call: Call, returned: Any) -> None:
        """That kernel has run."""


def _raise(error: Exception) -> NoReturn:
    __tracebackhide__ = True
    raise error


class Observer:
    """eager: run compiled code as plain Python, so that its modules and calls give events.
    many_objects: put off full garbage collections, for listeners that pile up objects.
    on_error: gets the exceptions of listeners. Unless it raises, the run goes on.
    stands_aside: while this is true there are no events.
    """

    def __init__(
        self,
        listeners: Sequence[Listener],
        *,
        eager: bool = False,
        many_objects: bool = False,
        on_error: Callable[[Exception], None] = _raise,
        stands_aside: Callable[[], bool] | None = None,
    ) -> None:
        self.paused = True
        self.stands_aside = stands_aside
        # Whether calls have no values to look at now.
        self.is_blind: Callable[[], object] = current_transform
        if stands_aside:
            self.is_blind = lambda: current_transform() or stands_aside()
        self._listeners = listeners
        self._settings: list[AbstractContextManager[None]] = []
        self._settings += [process.eager_compiler] if eager else []
        self._settings += [process.no_full_collections] if many_objects else []
        self._on_error = on_error
        self._installed = ExitStack()
        self._modes: tuple[_KernelMode, _CallMode] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        interrupts.guard(self)
        try:
            self._install(self._installed)
        except BaseException:
            self.stop()
            raise
        self.paused = False

    def stop(self) -> None:
        """Put the process back as it was. A second call does nothing."""
        __tracebackhide__ = True
        self.paused = True
        try:
            self._installed.close()
        finally:
            interrupts.release(self)

    @contextmanager
    def pause(self) -> Iterator[None]:
        """For our own work between events."""
        was_paused, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = was_paused

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Pauses and takes the modes away, since torch avoids its fused paths under any mode."""
        kernels, calls = self._modes or (None, None)
        modes = function_modes()
        with self.pause(), ExitStack() as undo:
            if calls in modes:
                set_function_modes([mode for mode in modes if mode is not calls])
                undo.callback(self._put_back, calls, modes.index(calls))
            top = pop_dispatch_mode(None) if count_dispatch_modes() else None
            if top is not None and top is kernels:
                undo.callback(lambda: push_dispatch_mode(top) if self in _running else None)
            elif top is not None:
                push_dispatch_mode(top)
            yield

    def _put_back(self, mode: Any, position: int) -> None:
        if self in _running:
            modes = function_modes()
            set_function_modes([*modes[:position], mode, *modes[position:]])

    def also_install(self, setting: AbstractContextManager[None]) -> None:
        """Enter this too when observing starts, and leave it when observing stops."""
        self._settings.append(setting)

    def _install(self, undo: ExitStack) -> None:
        _running.add(self)
        undo.callback(_running.discard, self)
        for setting in self._settings:
            undo.enter_context(setting)
        modules, kernels = _ModuleHooks(self), _KernelMode(self)
        calls = _CallMode(self, kernels)
        self._modes = kernels, calls
        for part in (modules, kernels, calls):
            undo.callback(part.disconnect)
        if modules.is_needed():
            undo.enter_context(_module_hooks.joined(modules))
        if kernels.is_needed():
            undo.enter_context(dispatch_mode_installed(kernels))
        if calls.is_needed() or kernels.is_needed():
            undo.enter_context(function_mode_installed(calls))


_running: set[Observer] = set()


def _pause_in_child() -> None:
    """A forked worker, as of a DataLoader, inherits the observers and would observe for nobody."""
    for observer in _running:
        observer.paused = True
    interrupts.forget()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pause_in_child)


class _Source:
    """Holds, for each of its events, the methods of the listeners that override it."""

    events: tuple[str, ...]

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.on_error = observer._on_error
        self.handlers: dict[str, list[Callable[..., Any]]] = {
            event: [
                getattr(listener, event)
                for listener in observer._listeners
                if getattr(type(listener), event) is not getattr(Listener, event)
            ]
            for event in self.events
        }

    def is_needed(self) -> bool:
        return any(self.handlers.values())

    def disconnect(self) -> None:
        """Let go of the listeners. Another thread, or a traceback, may still hold this source."""
        self.observer, self.on_error = Observer(()), _raise
        self.handlers = {event: [] for event in self.events}

    def tell(self, event: str, *arguments: Any) -> Any:
        """Give the event to each listener, and return the last answer that is not None."""
        __tracebackhide__ = True
        answer = None
        for handler in self.handlers[event]:
            try:
                if (given := handler(*arguments)) is not None:
                    answer = given
            except Exception as error:
                self.on_error(error)
        return answer


class _ModuleHooks(_Source):
    """torch's global hooks leave the model untouched, and also see modules made on the fly."""

    events = ("module_entered", "module_returned", "module_raised", "module_ran_elsewhere")

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._thread = threading.get_ident()

    def before(self, module: nn.Module, args: Args, frame: FrameType) -> Args | None:
        __tracebackhide__ = True
        if threading.get_ident() != self._thread:
            # On an accelerator, autograd's own threads run checkpointed modules a second time.
            if not is_in_backward_pass():
                self.tell("module_ran_elsewhere", module, args)
            return None
        observer = self.observer
        if observer.paused or observer.is_blind():
            return None
        observer.paused = True
        replaced = None
        try:
            for handler in self.handlers["module_entered"]:
                if (given := handler(module, args, frame)) is not None:
                    args = replaced = given
        except Exception as error:
            self.on_error(error)
        finally:
            observer.paused = False
        if interrupts.waiting_since:
            interrupts.deliver()
        return replaced

    def after(self, module: nn.Module, args: Args, rest: Args) -> Any:
        __tracebackhide__ = True
        observer = self.observer
        if observer.paused or threading.get_ident() != self._thread or observer.is_blind():
            return None
        observer.paused = True
        replaced = None
        try:
            # torch passes the keyword arguments only when the call has succeeded.
            if len(rest) == 1:
                self.tell("module_raised", module, args, sys.exception())
                return None
            kwargs, output = rest
            for handler in self.handlers["module_returned"]:
                if (given := handler(module, args, kwargs, output)) is not None:
                    output = replaced = given
        except Exception as error:
            self.on_error(error)
        finally:
            observer.paused = False
        if interrupts.waiting_since:
            interrupts.deliver()
        return replaced


@SharedHooks[_ModuleHooks]
@contextmanager
def _module_hooks() -> Iterator[None]:
    with (
        process.no_warning_of_global_hooks,
        register_module_forward_pre_hook(_before_module),
        forward_hook_installed(_after_module),
    ):
        yield


def _before_module(module: nn.Module, args: Args) -> Any:
    __tracebackhide__ = True
    for hooks in _module_hooks.members:
        args = hooks.before(module, args, sys._getframe(1)) or args
    return args


def _after_module(module: nn.Module, args: Args, *rest: Any) -> Any:
    __tracebackhide__ = True
    replaced = None
    for hooks in _module_hooks.members:
        if (given := hooks.after(module, args, rest)) is not None:
            replaced, rest = given, (rest[0], given)
    return replaced


class _KernelMode(_Source, DispatchMode):
    """The call mode lifts this one for each call, so what arrives here was out of its sight."""

    events = ("kernel_starting", "kernel_returned")

    def __init__(self, observer: Observer) -> None:
        _Source.__init__(self, observer)
        DispatchMode.__init__(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        observer = self.observer
        if observer.paused or (observer.stands_aside and observer.stands_aside()):
            return func(*args, **kwargs)
        observer.paused = True
        try:
            call = Call(func, describe(func), args, kwargs, types, sys._getframe(1))
            self.tell("kernel_starting", call)
            returned = func(*args, **kwargs)
            if call.function.name in CONSTRUCTOR_KERNELS:
                returned = as_constructed(returned, call.frame)
            self.tell("kernel_returned", call, returned)
            return returned
        finally:
            observer.paused = False


class _CallMode(_Source, TorchFunctionMode):
    """Sees each torch call as the model's author wrote it."""

    events = ("call_starting", "call_returned", "call_raised", "grad_mode_setting")

    def __init__(self, observer: Observer, kernels: _KernelMode) -> None:
        super().__init__(observer)
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        observer = self.observer
        if observer.paused:
            return func(*args, **kwargs)
        function = describe(func)
        role = function.role
        # Inside a function transform tensors have no values; the kernels below it are seen instead.
        if role is _QUERY or observer.is_blind():
            if function.name == "set_grad_enabled" and args:
                with observer.pause():
                    self.tell("grad_mode_setting", args[0], sys._getframe(1))
            return func(*args, **kwargs)
        if role is _OPEN:
            with self:
                return without_override_check(func)(*args, **kwargs)
        observer.paused = True
        top = pop_dispatch_mode(None) if count_dispatch_modes() else None
        if top is not self._kernels and top is not None:
            push_dispatch_mode(top)
        try:
            call = Call(func, function, args, kwargs, types, sys._getframe(1))
            handlers = self.handlers
            for handler in handlers["call_starting"]:
                try:
                    handler(call)
                except Exception as error:
                    self.on_error(error)
            try:
                returned = call.func(*call.args, **call.kwargs)
            except Exception as error:
                if (other_way := self.tell("call_raised", call, error)) is None:
                    raise
                returned = self._try_again(call, other_way)
            for handler in handlers["call_returned"]:
                try:
                    returned = handler(call, returned)
                except Exception as error:
                    self.on_error(error)
        finally:
            if top is self._kernels:
                push_dispatch_mode(top)
            observer.paused = False
        # torch calls `__index__` while it parses arguments, and discards whatever that raises.
        if interrupts.waiting_since and function.name != "index":
            interrupts.deliver()
        return returned

    def _try_again(self, call: Call, other_way: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        try:
            return other_way()
        except Exception as error:
            self.tell("call_raised", call, error)
            raise error from None
