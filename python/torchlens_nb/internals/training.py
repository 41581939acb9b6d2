"""What the watcher needs to know of a training loop, and torch has no hook for."""

import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.autograd import Function
from torch.overrides import TorchFunctionMode
from torch.utils.data import dataloader

from torchlens_nb.internals.interpreter import with_subclasses
from torchlens_nb.internals.reliances import reliance
from torchlens_nb.internals.torch_private import (
    CallWrapper,
    call_wrapper_of,
    function_mode_installed,
    never_compiled,
)

_TORCH = str(Path(torch.__file__).parent) + os.sep
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_SCALER = torch.amp.grad_scaler.__file__
# The indices of so many batches that workers have been asked for are kept.
_PENDING_BATCHES = 1024


@never_compiled
def caller() -> FrameType:
    """The frame that called the function which asks."""
    return sys._getframe(2)


def users_frame(frame: FrameType) -> FrameType:
    """The innermost frame outside torch and this package."""
    while frame.f_back is not None and frame.f_code.co_filename.startswith((_TORCH, _PACKAGE)):
        frame = frame.f_back
    return frame


def is_our_call(frame: FrameType | None) -> bool:
    """Whether this package has made the torch call, itself or through torch's own Python."""
    while frame is not None and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_PACKAGE)


def position_of(frame: FrameType) -> tuple[CodeType, int, int]:
    return frame.f_code, frame.f_lasti, frame.f_lineno


def modules_at_work(frame: FrameType | None) -> Iterator[nn.Module]:
    """The modules whose methods are running, as a `training_step` is, from the innermost out."""
    while frame is not None:
        code = frame.f_code
        is_method = code.co_argcount and "." in code.co_qualname.rpartition("<locals>.")[2]
        if is_method and isinstance(owner := frame.f_locals.get(code.co_varnames[0]), nn.Module):
            yield owner
        frame = frame.f_back


@never_compiled
def called_module(wrapper: CallWrapper) -> Any:
    """From a wrapper's `__call__`. A replica for DataParallel has the wrapper of its original."""
    found = sys._getframe(2).f_locals.get("self")
    own = wrapper.module()
    return own if found is own or call_wrapper_of(found) is not wrapper else found


def as_compiled(wrapper: CallWrapper) -> Any:
    """The call that a wrapper stands around, in a form that the compiler can follow."""
    return wrapper.replaced or wrapper.module()._call_impl  # type: ignore[union-attr]


@reliance("the frame from which a module's call is made")
def CALLED_MODULE() -> bool:
    class Asking(CallWrapper):
        def __call__(self) -> Any:
            return called_module(self)

    module = nn.Identity()
    Asking(module)
    replica = object.__new__(nn.Identity)
    vars(replica).update(vars(module))
    return bool(module() is module and replica() is replica)


class GlobalPreHook:
    """A hook on every module that can be lifted and put back at little cost.

    All share one entry among torch's hooks, whose key never changes. Compiled code is guarded by
    those keys, and a thread that iterates over several entries would trip on a change.
    """

    _installed: ClassVar[dict["GlobalPreHook", None]] = {}
    _lock = threading.RLock()

    def __init__(self, hook: Callable[[nn.Module, Any, FrameType], None]) -> None:
        self.hook = hook
        self._hooks, self._key = _entry()

    def install(self) -> None:
        with self._lock:
            self._installed[self], self._hooks[self._key] = None, _call_pre_hooks

    def lift(self) -> None:
        with self._lock:
            self._installed.pop(self, None)
            if not self._installed:
                self._hooks.pop(self._key, None)


@cache
def _entry() -> tuple[Any, int]:
    with nn.modules.module.register_module_forward_pre_hook(_call_pre_hooks) as handle:
        return handle.hooks_dict_ref(), handle.id


@never_compiled
def _call_pre_hooks(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        for each in list(GlobalPreHook._installed):
            each.hook(module, args, caller())


def _unlock_in_child() -> None:
    GlobalPreHook._lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unlock_in_child)


@reliance("where it keeps the hooks of all modules")
def GLOBAL_HOOKS() -> bool:
    module, seen = nn.Identity(), []
    hook = GlobalPreHook(lambda called, args, frame: seen.append(called))
    hook.install()
    try:
        module(None)
    finally:
        hook.lift()
    module(None)
    return seen.count(module) == 1


def scaler_at_work(frame: FrameType | None) -> torch.amp.GradScaler | None:
    """The loss scaler that makes this torch call. A capture may stand between the two."""
    while frame is not None and frame.f_code.co_filename.startswith((_TORCH, _PACKAGE)):
        if frame.f_code.co_filename == _SCALER:
            scaler = frame.f_locals.get("self")
            return scaler if isinstance(scaler, torch.amp.GradScaler) else None
        frame = frame.f_back
    return None


class _Asking(TorchFunctionMode):
    def __init__(self, question: Callable[[FrameType], object]) -> None:
        self._question = question
        self.answers: dict[str, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.answers[func.__name__] = self._question(caller())
        return func(*args, **kwargs or {})


@reliance("how a loss scaler multiplies the loss")
def SCALER_CALL() -> bool:
    scaler, loss = torch.amp.GradScaler("cpu"), torch.ones((), device="cpu")
    with function_mode_installed(mode := _Asking(scaler_at_work)):
        scaler.scale(loss)
    return mode.answers.get("mul") is scaler


class CustomCall(NamedTuple):
    """A running call of a custom autograd function. `frame` is that of its `forward`."""

    frame: FrameType
    kind: Any
    args: tuple[Any, ...]


def custom_call_around(frame: FrameType | None) -> CustomCall | None:
    """The outermost one. From torch 2.14 on, `apply` itself leaves no frame."""
    kinds: list[Any] = list(with_subclasses(Function))
    by_code = {getattr(each.forward, "__code__", None): each for each in reversed(kinds)}
    outermost = None
    while frame is not None:
        outermost = frame if frame.f_code in by_code else outermost
        frame = frame.f_back
    if outermost is None:
        return None
    names, rest, _, values = inspect.getargvalues(outermost)
    args = (*(values.get(name) for name in names[: outermost.f_code.co_argcount]),)
    args += values.get(rest, ()) if rest else ()
    # A decorator gives many functions one code, but each context knows its own function.
    if args and isinstance(args[0], torch.autograd.function.FunctionCtx):
        return CustomCall(outermost, args[0]._forward_cls, args[1:])  # type: ignore[attr-defined]
    return CustomCall(outermost, by_code[outermost.f_code], args)


def is_within(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None


@reliance("how a custom autograd function is called")
def CUSTOM_CALL() -> bool:
    class Negated(Function):
        forward = staticmethod(lambda context, x, number: x.neg())

    x = torch.ones(1, device="cpu")
    with function_mode_installed(mode := _Asking(custom_call_around)):
        Negated.apply(x, 3)  # type: ignore[no-untyped-call]
    call = mode.answers["neg"]
    return call.kind is Negated and call.args[0] is x and call.args[1:] == (3,)


class Loaded(NamedTuple):
    """A batch as a DataLoader handed it out. `indices` are those of a map-style data set."""

    batch: Any
    indices: list[int] | None
    is_first_of_epoch: bool
    # False when the loader is known to have no other batch.
    has_others: bool


@contextmanager
def loaders_wrapped(around: Callable[[Callable[[], Loaded]], Loaded]) -> Iterator[None]:
    """Every `next` on a DataLoader's iterator goes through `around(load)`, on its own thread."""
    base: Any = dataloader._BaseDataLoaderIter
    next_batch, next_index = base.__next__, base._next_index
    asked: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()

    def noted_index(self: Any) -> Any:
        index = next_index(self)
        pending = asked.setdefault(self, {})
        pending[getattr(self, "_send_idx", -1)] = index
        if len(pending) > _PENDING_BATCHES:
            del pending[next(iter(pending))]
        return index

    def wrapped_next(self: Any) -> Any:
        __tracebackhide__ = True

        def load() -> Loaded:
            __tracebackhide__ = True
            batch = next_batch(self)
            index = asked.get(self, {}).pop(getattr(self, "_rcvd_idx", 0) - 1, None)
            is_mapped = self._dataset_kind == dataloader._DatasetKind.Map
            is_known = is_mapped and getattr(self, "_in_order", True) and type(index) is list
            sampled = getattr(self._index_sampler, "sampler", None)
            is_whole = is_known and hasattr(sampled, "__len__") and len(index) == len(sampled)  # type: ignore[arg-type]
            return Loaded(batch, index if is_known else None, self._num_yielded == 1, not is_whole)

        return around(load).batch

    base.__next__, base._next_index = wrapped_next, noted_index
    try:
        yield
    finally:
        # Whatever has wrapped ours meanwhile must keep working.
        if base.__next__ is wrapped_next:
            base.__next__, base._next_index = next_batch, next_index


@reliance("how a DataLoader hands out its batches")
def LOADER_CALLS() -> bool:
    # A generator of its own keeps the iterator from drawing its seed from torch's.
    batches = iter(dataloader.DataLoader([5, 6, 7], 2, generator=torch.Generator()))  # type: ignore[arg-type]
    first = batches._next_index()
    is_mapped = batches._dataset_kind == dataloader._DatasetKind.Map
    next(batches)
    has_sampler = hasattr(batches._index_sampler, "sampler")
    return bool(first == [0, 1] and is_mapped and batches._num_yielded == 1 and has_sampler)
