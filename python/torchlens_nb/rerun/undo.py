"""Notes all that a call can reach and change, and puts it back."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CellType, FrameType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from torchlens_nb.errors import warn
from torchlens_nb.internals.torch_private import (
    awaits_lazy_initialisation,
    dispatch_mode_installed,
    local_part,
    own_buffers,
    unobserved,
)
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.observe.observer import Args, Listener, Observer
from torchlens_nb.observe.shared_hooks import optimizer_hooks
from torchlens_nb.rerun import parts, reach
from torchlens_nb.rerun.iterators import Position, is_iterator
from torchlens_nb.rerun.writes import SavedValues, WriteGuard, span_of
from torchlens_nb.tensors.facts import gradient_of, is_dense, memory_of

T = TypeVar("T")

# Small tensors and arrays are copied at once, since NumPy or a custom kernel writes unseen.
SMALL_BYTES, ALL_SMALL_BYTES = 1 << 20, 1 << 25


class State(Listener):
    """The random state, and all that can be reached from `roots`, as it is now.

        state = State(model, args, kwargs)
        with state.undone():
            model(*args, **kwargs)

    Weights, gradients and large tensors are copied only when a kernel is about to write to them.

    copies: False copies not even small tensors beforehand.
    without: classes whose instances are left out.
    """

    def __init__(self, *roots: object, copies: bool = True, without: tuple[type, ...] = ()) -> None:
        # By their ids, which holding them keeps from being reused.
        self.objects: dict[int, Any] = {}
        self._without = without
        self._room = ALL_SMALL_BYTES if copies else 0
        self._parts: list[parts.Undo] = []
        # The memory of the tensors. What a run makes for itself is its result, and stays.
        self._reached: set[int] = set()
        self._values: dict[object, parts.Undo] = {}
        # For `iterators.moved`.
        self.positions: list[Position] = []
        # Noting switches grad mode and inference mode, which Ctrl-C must not leave half done.
        with interrupts.deferred():
            self._parts += unobserved(list)(parts.of_random_state())
            self.note(*roots)

    @unobserved
    def note(self, *roots: object) -> None:
        """Add these, as they are now. What was noted earlier stays as it was noted."""
        pending = deque(roots)
        while pending:
            value = pending.popleft()
            kind = type(value)
            if kind in reach.PLAIN or id(value) in self.objects or issubclass(kind, self._without):
                continue
            if not _is_lazy(value):
                self.objects[id(value)] = value
                # An object that cannot even be looked at, as a dead proxy, is out of reach.
                with suppress(Exception):
                    pending += self._note_one(value)

    def _note_one(self, value: Any) -> Iterable[object]:
        """Returns what it leads to."""
        kind = type(value)
        if kind is reach.Names:
            self._parts.append(parts.of_names(value))
            return list(value.values().values())
        if kind is CellType:
            self._parts.append(parts.of_cell(value))
            return parts.contents_of(value)
        if kind not in reach.CONTAINERS:
            if undo := parts.of_generator(value):
                self._parts.append(undo)
                return ()
            if is_iterator(value):
                self.positions.append(Position(value))
                return ()
            if issubclass(kind, np.ndarray | torch.Tensor):
                self._copy_if_small(value)
            if issubclass(kind, torch.Tensor):
                grad = gradient_of(value)
                self._reached.update(_memory(it) for it in (value, grad) if it is not None)
            if not reach.is_enterable(value):
                return reach.lent_by(value)
        self._parts += parts.undoers(value)
        return reach.members(value)

    def _copy_if_small(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= min(SMALL_BYTES, self._room):
                self._room -= value.nbytes
                self._values[id(value)] = partial(np.copyto, value, value.copy())
        elif is_dense(value) and not (value.requires_grad or isinstance(value, nn.Parameter)):
            start, stop = span_of(value)
            if stop - start <= min(SMALL_BYTES, self._room):
                self._room -= stop - start
                self._copy(value, on_cpu=False)

    @unobserved
    def note_buffers(self, root: nn.Module) -> None:
        """Only the buffers, with a copy of each however large it is."""
        for module in root.modules():
            if not _is_lazy(module):
                is_script = isinstance(module, torch.jit.ScriptModule)
                self.note(module if is_script else own_buffers(module))
                for buffer in module.buffers(recurse=False):
                    self._copy(buffer, on_cpu=False)

    def _before_change(self, value: torch.Tensor | torch.Generator) -> None:
        if isinstance(value, torch.Generator):
            self.note(value)
        elif _memory(value) in self._reached:
            # The copy is on the CPU, where it takes no room from the run.
            self._copy(value, on_cpu=True)

    @unobserved
    def _copy(self, tensor: torch.Tensor, on_cpu: bool) -> None:
        tensor = local_part(tensor)
        if tensor.is_meta or not tensor.numel():
            return
        if not is_dense(tensor):
            if id(tensor) not in self._values:
                self._values[id(tensor)] = partial(_fill, tensor, tensor.detach().clone())
            return
        start, stop = span_of(tensor)
        key = memory_of(tensor), start, stop
        if key not in self._values and stop <= tensor.untyped_storage().nbytes():
            self._values[key] = SavedValues(tensor, on_cpu)

    def instances(self, kind: type[T]) -> list[T]:
        return [it for it in self.objects.values() if issubclass(type(it), kind)]

    def make_dropout_repeatable(self) -> None:
        """Inside `undone`. cuDNN keeps its recurrent dropout's state outside the generator."""
        layers = (it for it in self.instances(nn.RNNBase) if it.training and it.dropout)
        if any(weight.is_cuda for layer in layers for weight in layer.parameters()):
            torch.backends.cudnn.enabled = False

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        if id(module) not in self.objects:
            self.note(module)

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self.note(optimizer)

    def restore(self) -> None:
        with interrupts.deferred():
            # Where two copies overlap, the older one is written last.
            unobserved(_do_all)([*reversed(self._values.values()), *reversed(self._parts)])

    @contextmanager
    def undone(self, guarded: bool = True, only_if_interrupted: bool = False) -> Iterator[None]:
        """Afterwards all is as it was noted, and torch's global switches are as they are now.

        guarded: look for writes to tensors, and for modules and optimizers out of reach. That
        slows each kernel, so a call that has been made under guard before may go without.
        """
        __tracebackhide__ = True
        switches = list(parts.of_switches())
        # From here on, Ctrl-C waits whenever it arrives in our own code.
        work = SimpleNamespace(paused=False)
        undoes = not only_if_interrupted
        interrupts.guard(work)
        try:
            with ExitStack() as stack:
                if guarded:
                    stack.enter_context(Observer([self]))
                    stack.enter_context(optimizer_hooks(self._note_optimizer, lambda *_: None))
                    stack.enter_context(dispatch_mode_installed(WriteGuard(self._before_change)))
                interrupts.deliver()
                yield
        except KeyboardInterrupt:
            undoes = True
            raise
        finally:
            work.paused = True
            try:
                _do_all([self.restore, *switches] if undoes else [])
            finally:
                interrupts.release(work)


def _memory(tensor: torch.Tensor) -> int:
    return memory_of(local_part(tensor)) or id(tensor)


def _is_lazy(value: Any) -> bool:
    """A module that has yet to make its weights cannot be taken back to that."""
    if issubclass(type(value), nn.Module):
        return awaits_lazy_initialisation(value)
    return issubclass(type(value), torch.Tensor) and nn.parameter.is_lazy(value)


def _fill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def _do_all(steps: Iterable[parts.Undo]) -> None:
    """Neither a failure nor an interrupt in one step keeps the others from being done."""
    interrupt, failure = None, None
    for step in steps:
        try:
            try:
                step()
            except KeyboardInterrupt as error:
                interrupt = error
                step()
        except Exception as error:
            failure = error
    if interrupt:
        raise interrupt
    if failure:
        warn("not_restored", f"A part of the state could not be put back: {failure!r}")
