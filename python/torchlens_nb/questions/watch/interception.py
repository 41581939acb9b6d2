"""Sees the calls of a training step, at almost no cost, and puts them on the tape.

Each module of the model gets a wrapper around its call, and the outermost call becomes one entry.
When it returns, a function mode is installed to see the loss code and the call of `backward`. The
mode is away while the model and the optimizer run, so they run as fast, and as compiled, as ever.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from torchlens_nb.capture.session import is_capturing
from torchlens_nb.internals.torch_private import (
    CallWrapper,
    any_autocast_enabled,
    call_wrapper_of,
    compiled_wrapper_class,
    current_transform,
    forward_hooks_of,
    function_modes,
    has_compiled_anything,
    is_compiled_in_place,
    may_be_in_custom_function,
    never_compiled,
    outside_compiler,
    own_buffers,
    set_function_modes,
    unobserved,
    unwrapped_call,
)
from torchlens_nb.ops.functions import Function, Role, describe
from torchlens_nb.questions.watch.guards import BAD_ANSWERS, is_alarming
from torchlens_nb.questions.watch.norms import cells
from torchlens_nb.questions.watch.tape import Context, Entry, Site, Tape
from torchlens_nb.rerun.invoke import RandomSource, results_of
from torchlens_nb.rerun.snapshots import ModuleState, RandomState
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.facts import bytes_of

# An operand from outside that is larger than this is not copied for the sake of a small part.
SMALL_BYTES = 1 << 16

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_TORCH = str(Path(torch.__file__).parent) + os.sep
_HERE = str(Path(__file__).parent) + os.sep
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_NOT_SITES = (_TORCH, _HERE, unobserved.__code__.co_filename)
_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__
_TAKES_PART = frozenset("getitem index_select narrow select split chunk data detach".split())
_OP, _OPEN, _BACKWARD = Role.OP, Role.OPEN, Role.BACKWARD
_READS = (Role.READ, Role.EXPOSE)


class Loop(Protocol):
    """What the interception tells of a training loop."""

    def model_starting(self) -> None: ...
    def layer_returned(self, module: nn.Module, output: Any) -> None: ...
    def model_raised(self, entry: Entry, error: Exception) -> None: ...
    def read_before_backward(self, tensor: torch.Tensor) -> None: ...
    def bad_number_read(self) -> None: ...
    def backward_starting(self) -> None: ...
    def backward_done(self, entry: Entry | None, loss: torch.Tensor | None) -> None: ...
    def own_error(self, error: Exception) -> None: ...


def innermost(module: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile` and of data parallelism."""
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel, compiled_wrapper_class())
    while isinstance(module, tuple(filter(None, wrappers))):
        module = next(module.children())
    return module


class _Wrapper(CallWrapper):
    def __init__(self, module: nn.Module, owner: "Interception") -> None:
        super().__init__(module)
        self.owner = owner
        self.target = innermost(module)

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling():
            return self.call(*args, **kwargs)
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not self.module and call_wrapper_of(caller) is self:
            # DataParallel makes its replicas by copying the attributes, this wrapper among them.
            return unwrapped_call(caller)(*args, **kwargs)
        owner = self.owner
        if threading.get_ident() != owner.thread:
            return self.call(*args, **kwargs)
        if owner.is_inside:
            output = self.call(*args, **kwargs)
            if owner.is_sampling or forward_hooks_of(self.module):
                owner.inner_returned(self.module, output)
            return output
        was_installed = owner.remove_mode()
        try:
            entry = owner.model_starting(self.target, args, kwargs, sys._getframe(1))
            try:
                output = self.call(*args, **kwargs)
            except Exception as error:
                owner.model_raised(entry, self.target, args, kwargs, error, sys._getframe(1))
                raise
            owner.model_returned(entry, self.target, output)
        finally:
            owner.is_inside = owner.is_sampling = False
            owner.hooked = None
            if was_installed or owner.awaits_backward:
                owner.install_mode()
        return output


class _Mode(TorchFunctionMode):
    def __init__(self, owner: "Interception") -> None:
        self.owner = owner

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if is_compiling():
            return func(*args, **(kwargs or {}))
        return self.owner.make_call(func, args, kwargs or {}, sys._getframe(1))


class Interception:
    def __init__(self, models: Sequence[nn.Module], loop: Loop) -> None:
        self.tape = Tape()
        self.thread = threading.get_ident()
        self.scaler: torch.amp.GradScaler | None = None
        # True in a call of the model, in a backward pass and in a replay.
        self.is_inside = False
        # Whether the outputs of the layers are wanted: in this step, and in the running call.
        self.wants_samples = self.is_sampling = False
        # True from a call of the model until a backward pass.
        self.awaits_backward = False
        # The outputs of the submodules that have hooks, through which loss code may get them.
        self.hooked: list[torch.Tensor] | None = None
        # The latest entry, and the exception that its call raised.
        self.latest: Entry | None = None
        self.raised: BaseException | None = None
        self.has_compiled_parts = False
        self._models, self._loop = models, loop
        self._roots = [innermost(model) for model in models]
        self._mode = _Mode(self)
        self._wrappers: list[_Wrapper] = []
        self._compiled_outside: list[nn.Module] = []
        self._trees: dict[nn.Module, tuple[list[nn.Module], list[Any], list[RandomSource]]] = {}
        self._devices: set[torch.device] = set()
        self._custom_frame: FrameType | None = None
        # The latest result of the scaler, and the loss that it was made from.
        self._scaled: tuple[torch.Tensor, torch.Tensor] | None = None
        # What the loop's latest test for finite numbers answers when they are not.
        self._bad_answer: bool | None = None

    @property
    def outermost_wrappers(self) -> list[nn.Module]:
        return [*self._compiled_outside, *self._models]

    def use_devices(self, devices: set[torch.device]) -> None:
        self._devices = {device for device in devices if device.type not in ("cpu", "meta")}

    def wrap_modules(self, search: bool) -> None:
        """`search` also looks for what `torch.compile(model)` has returned somewhere."""
        self.unwrap_modules()
        if search and has_compiled_anything():
            compiled = compiled_wrapper_class()
            inside = {module for model in self._models for module in model.modules()}
            self._compiled_outside = [
                found
                for found in gc.get_objects()
                if type(found) is compiled and found not in inside and innermost(found) in inside
            ]
        # The compiler would notice a wrapper inside the code that it compiles.
        seen = {module for outer in self._compiled_outside for module in outer.modules()}
        self.has_compiled_parts = bool(seen)
        modules = [*self._compiled_outside, *self._outermost(self._models, seen)]
        self._wrappers = [_Wrapper(module, self) for module in modules]

    def _outermost(self, modules: Any, seen: set[nn.Module]) -> Iterator[nn.Module]:
        for module in modules:
            if module in seen:
                continue
            seen.add(module)
            if isinstance(module, compiled_wrapper_class() or ()) or is_compiled_in_place(module):
                self.has_compiled_parts = True
                yield module
                continue
            # DDP moves the inputs to its device, and a replay has to do without DDP.
            if not isinstance(module, nn.parallel.DistributedDataParallel):
                yield module
            yield from self._outermost(module.children(), seen)

    def unwrap_modules(self) -> None:
        for wrapper in self._wrappers:
            wrapper.remove()
        self._wrappers, self._trees = [], {}

    @outside_compiler
    def install_mode(self) -> None:
        """It goes below the modes of `with` blocks, since each removes the top one at its end."""
        modes = function_modes()
        if self._mode not in modes:
            # torch requires the mode of the default device to stay at the very bottom. That of
            # `with torch.device(...)` is of the same class, but has no `old_device`.
            bottom = sum(hasattr(mode, "old_device") for mode in modes[:1])
            set_function_modes([*modes[:bottom], self._mode, *modes[bottom:]])

    @outside_compiler
    def remove_mode(self) -> bool:
        modes = function_modes()
        if was_installed := self._mode in modes:
            set_function_modes([mode for mode in modes if mode is not self._mode])
        return was_installed

    def end_pass(self) -> None:
        self.awaits_backward = False
        self.latest = self.raised = self._scaled = self._custom_frame = None
        self.tape.end_pass()

    @outside_compiler
    def model_starting(
        self, module: nn.Module, args: Args, kwargs: Kwargs, frame: FrameType
    ) -> Entry | None:
        __tracebackhide__ = True
        entry = None
        learning = torch.is_grad_enabled()
        if current_transform() or torch.is_inference_mode_enabled():
            pass
        elif is_capturing():
            self.awaits_backward |= learning
        elif self._is_in_custom_function(frame):
            self.awaits_backward = True
        elif learning or self.awaits_backward or self._is_frozen_part(module):
            self._loop.model_starting()
            self.awaits_backward = True
            entry = self._add_model_call(module, args, kwargs, self._context(_site_of(frame)))
            self.is_sampling = self.wants_samples and learning
            self.hooked = []
        self.is_inside = True
        return entry

    def _is_frozen_part(self, module: nn.Module) -> bool:
        """As an encoder that a training step calls under `no_grad`, unlike an evaluation."""
        return module not in self._roots and all(root.training for root in self._roots)

    @unobserved
    def _add_model_call(
        self, module: nn.Module, args: Args, kwargs: Kwargs, context: Context
    ) -> Entry | None:
        try:
            if module not in self._trees:
                modules = list(module.modules())
                self._trees[module] = (
                    modules,
                    [*map(own_buffers, modules)],
                    [*_generators_of(modules)],
                )
            modules, buffers, generators = self._trees[module]
            entry = self.latest = self.tape.add_model_call(module, args, kwargs, context)
            given = [item for item in (*args, *kwargs.values()) if type(item) is torch.Generator]
            entry.random = RandomState([*self._random_sources(), *generators, *given], others=True)
            entry.modules = ModuleState(modules, buffers)
        except Exception as error:
            self._loop.own_error(error)
            return None
        return entry

    @unobserved
    def inner_returned(self, module: nn.Module, output: Any) -> None:
        if self.hooked is not None and forward_hooks_of(module):
            self.hooked += [tensor for _, tensor in find_tensors(output) if tensor.grad_fn]
        if self.is_sampling:
            self._loop.layer_returned(module, output)

    @outside_compiler
    def model_returned(self, entry: Entry | None, module: nn.Module, output: Any) -> None:
        if entry is not None:
            self.tape.note_results(entry, ((~at, t) for at, t in enumerate(self.hooked or ())))
            self.tape.note_results(entry, enumerate(tensor for _, tensor in find_tensors(output)))
            if self.is_sampling:
                self.hooked = None
                self.inner_returned(module, output)

    @outside_compiler
    def model_raised(
        self,
        entry: Entry | None,
        module: nn.Module,
        args: Args,
        kwargs: Kwargs,
        error: Exception,
        frame: FrameType,
    ) -> None:
        if is_capturing() or current_transform():
            return
        self.is_sampling = False
        entry = entry or self._add_model_call(module, args, kwargs, self._context(_site_of(frame)))
        if entry is not None:
            self._loop.model_raised(entry, error)

    @outside_compiler
    def make_call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs, frame: Any) -> Any:
        """Make a torch call of the loss code, or of whatever else runs beside it."""
        __tracebackhide__ = True
        function = describe(func)
        role = function.role
        if self.is_inside or not (role is _OP or role is _OPEN or role is _BACKWARD):
            if role is Role.REQUIRE_GRAD or role is Role.SET_DATA:
                self.tape.forget(args[:1])
            elif role in _READS and not self.is_inside:
                return self._read(func, args, kwargs)
            return func(*args, **kwargs)
        if role is _BACKWARD and function.name == "backward":
            return self._backward(func, args, kwargs, frame)
        if not (self.awaits_backward or _continues_graph(args)) or current_transform():
            self._bad_answer = BAD_ANSWERS.get(function.name, self._bad_answer)
            return func(*args, **kwargs)
        if frame.f_code.co_name == "zero_grad":
            return func(*args, **kwargs)
        site = _site_of(frame)
        scaler = _scaler_in(frame) if function.name == "mul" else None
        entry = None
        if not (site.f_code.co_filename.startswith(_PACKAGE) or self._is_in_custom_function(frame)):
            entry = self._add_call(func, function, args, kwargs, self._context(site))
        # `autograd.grad` may run checkpointed modules again.
        self.is_inside = True
        try:
            returned = func(*args, **kwargs)
        except Exception as error:
            self.raised = error
            raise
        finally:
            self.is_inside = False
        if entry is not None:
            self.tape.note_results(entry, enumerate(results_of(returned, ())))
        if scaler is not None:
            self.scaler, self._scaled = scaler, (returned, args[0])
        return returned

    def _read(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """The loop hands a value to Python, and may skip the rest of its step because of it."""
        __tracebackhide__ = True
        read = func(*args, **kwargs)
        bad_answer, self._bad_answer = self._bad_answer, None
        if not args or is_capturing() or current_transform():
            return read
        if self.awaits_backward:
            self._loop.read_before_backward(args[0])
        elif is_alarming(read, bad_answer):
            self._loop.bad_number_read()
        return read

    @unobserved
    def _add_call(
        self, func: Any, function: Function, args: Args, kwargs: Kwargs, context: Context
    ) -> Entry | None:
        written = []
        if function.needs_preparing or kwargs:
            written = function.written(args, kwargs) + function.side_written(args, kwargs)
        # A replay must not wait for other ranks, so it starts from what they have sent.
        if function.collective or self._is_on_large_outsider(function, args, written):
            self.tape.forget(written)
            return None
        try:
            entry = self.latest = self.tape.add(func, args, kwargs, context, written)
            if function.random:
                given = kwargs.get("generator")
                entry.random = RandomState([given] if given else self._random_sources(), False)
        except Exception as error:
            self._loop.own_error(error)
            return None
        self.tape.note_results(entry, ((~at, tensor) for at, tensor in enumerate(written)))
        return entry

    def _is_on_large_outsider(
        self, function: Function, args: Args, written: list[torch.Tensor]
    ) -> bool:
        """As `labels[rows]` and `grad.zero_()` are. A result is copied if a loss uses it."""
        if not (written or function.name in _TAKES_PART):
            return False
        whole = written or results_of(args[:1], ())
        return (
            sum(map(bytes_of, whole)) > SMALL_BYTES
            and not any(map(self.tape.knows, whole))
            and not any(tensor.requires_grad for tensor in results_of(args, ()))
        )

    def _backward(self, func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        __tracebackhide__ = True
        site = _site_of(frame)
        is_ours = site.f_code.co_filename.startswith(_PACKAGE)
        if is_ours and not is_capturing():
            # `tl.trace` has a backward pass of its own, which is no part of the training.
            return func(*args, **kwargs)
        entry = None
        if not is_ours:
            entry = self._add_call(func, describe(func), args, kwargs, self._context(site))
        loss = self._loss_of(args[0])
        self._loop.backward_starting()
        self.is_inside = True
        try:
            returned = func(*args, **kwargs)
        except Exception as error:
            self.raised = error
            raise
        finally:
            self.is_inside = False
        self._loop.backward_done(entry, loss)
        return returned

    @unobserved
    def _loss_of(self, roots: Any) -> torch.Tensor | None:
        """The sum of the scalars that a backward pass starts from, without the scaler's factor."""
        scaled, loss = self._scaled or (None, None)
        found = [loss if root is scaled else root for root in results_of(roots, ())]
        values = [cells(root) for root in found if root is not None and root.numel() == 1]
        scalars = [value.sum() for value in values if value is not None]
        return sum(scalars[1:], scalars[0]) if scalars else None

    def _is_in_custom_function(self, frame: FrameType) -> bool:
        """If so, the function's call is on the tape as a whole, since it has its own derivative."""
        if not may_be_in_custom_function() or (outer := _custom_function_around(frame)) is None:
            return False
        if outer is not self._custom_frame:
            self._custom_frame = outer
            context = Context(self._context(_site_of(outer)).site, True, _autocast(self._devices))
            self._add_custom(outer.f_locals["cls"], outer.f_locals["args"], context)
        return True

    @unobserved
    def _add_custom(self, kind: Any, args: Args, context: Context) -> None:
        if kind.__module__ == nn.parallel.DistributedDataParallel.__module__:
            # DDP passes the outputs through a function of its own, after a reference to itself.
            kind, args = _stand_in_for(kind), args[1:]
        try:
            self.tape.add_custom(kind, args, context)
        except Exception as error:
            self._loop.own_error(error)

    def _context(self, frame: FrameType) -> Context:
        site = Site(frame.f_code, frame.f_lasti, frame.f_lineno)
        return Context(site, torch.is_grad_enabled(), _autocast(self._devices))

    def _random_sources(self) -> list[RandomSource]:
        return [torch.default_generator, *self._devices]


def _autocast(devices: set[torch.device]) -> tuple[tuple[str, torch.dtype], ...]:
    if not any_autocast_enabled():
        return ()
    kinds = filter(torch.amp.is_autocast_available, {"cpu", *(each.type for each in devices)})
    enabled = [kind for kind in kinds if torch.is_autocast_enabled(kind)]
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)


def _site_of(frame: FrameType) -> FrameType:
    """The innermost frame outside torch and the watcher."""
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_SITES):
        frame = frame.f_back
    return frame


def _scaler_in(frame: FrameType | None) -> torch.amp.GradScaler | None:
    """The scaler that makes this call. A capture may stand between it and the mode."""
    while frame is not None and frame.f_code.co_filename.startswith((_TORCH, _PACKAGE)):
        if frame.f_code.co_name in ("scale", "apply_scale"):
            scaler = frame.f_locals.get("self")
            return scaler if isinstance(scaler, torch.amp.GradScaler) else None
        frame = frame.f_back
    return None


def _custom_function_around(frame: FrameType | None) -> FrameType | None:
    outermost = None
    while frame is not None:
        outermost = frame if frame.f_code is _APPLY else outermost
        frame = frame.f_back
    return outermost


def _stand_in_for(kind: type) -> type:
    """A class of the same name whose `apply` hands on its arguments."""
    return type(kind.__name__, (), {"apply": staticmethod(lambda *outputs: outputs)})


def _continues_graph(args: Args) -> bool:
    """Whether a call after a backward pass may lead to a second loss from the same outputs."""
    return torch.is_grad_enabled() and any(getattr(arg, "grad_fn", None) for arg in args)


def _generators_of(modules: list[nn.Module]) -> Iterator[torch.Generator]:
    for module in modules:
        yield from (value for value in vars(module).values() if type(value) is torch.Generator)
