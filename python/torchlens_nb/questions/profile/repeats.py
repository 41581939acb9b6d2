"""Runs a call again and again, and each time leaves things as its first run left them."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torchlens_nb.internals.torch_private import without_function_modes
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.observe.observer import Args, Kwargs, Listener
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import ParamKind
from torchlens_nb.rerun.state import SavedState
from torchlens_nb.tensors.containers import NOT_DATA
from torchlens_nb.tensors.facts import ORDINARY, memory_of


def copy_around_tensors(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of the containers, such as a cache that a call adds to, with each tensor replaced.

    Modules, parameters and whatever cannot be copied harmlessly are shared.
    """
    copies: dict[int, Any] = {}

    def copied(item: Any) -> Any:
        if id(item) in copies:
            return copies[id(item)]
        # A copy of an object with a finalizer would close what the original holds open.
        if isinstance(item, (*NOT_DATA, nn.Parameter)) or hasattr(type(item), "__del__"):
            return item
        if isinstance(item, torch.Tensor):
            return copies.setdefault(id(item), replace(item))
        if type(item) is tuple:
            return tuple(map(copied, item))
        if isinstance(item, tuple):
            return tuple.__new__(type(item), map(copied, item)) if hasattr(item, "_make") else item
        if not (isinstance(item, list | dict) or hasattr(item, "__dict__")):
            return item
        try:
            twin = copies[id(item)] = copy.copy(item)
        except (TypeError, RuntimeError):
            return item
        if twin is not item:
            if isinstance(item, list | dict):
                for key, part in item.items() if isinstance(item, dict) else enumerate(item):
                    twin[key] = copied(part)
            for name, part in getattr(item, "__dict__", {}).items():
                vars(twin)[name] = copied(part)
        return twin

    try:
        return copied(value)
    finally:
        # The function refers to itself, so only a garbage collection would free its copies.
        copies.clear()


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, through which a backward pass reaches nothing of the user's."""
    if type(tensor) is not torch.Tensor and not tensor.requires_grad:
        return tensor
    fresh = tensor.detach().requires_grad_(tensor.requires_grad)
    # A model may write to an input that is no leaf.
    return fresh if tensor.is_leaf else fresh.clone()


def _modules_in_reach(model: object, args: Args, kwargs: Kwargs) -> list[nn.Module]:
    """A function may use a method of these, of which no module hook tells."""
    values = [*args, *kwargs.values()]
    if isinstance(model, FunctionType):
        # It raises for a variable that has no value yet.
        with suppress(ValueError):
            names = inspect.getclosurevars(model)
            values += [*names.nonlocals.values(), *names.globals.values()]
    return [value for value in values if isinstance(value, nn.Module)]


class Repeater(Listener):
    """Make it before the first run. As a listener, it learns which modules a repeat may change."""

    def __init__(
        self,
        model: Callable[..., Any],
        root: nn.Module | None,
        args: Args,
        kwargs: Kwargs,
        loss_of: Callable[[Any], torch.Tensor] | None,
    ) -> None:
        self.root = root
        # The parameters, buffers and constants that the first run found, and the kind of each.
        self.stored: dict[torch.Tensor, ParamKind] = {}
        # True while it takes copies, which are no part of the run's memory.
        self.is_busy = False
        self._model, self._loss_of = model, loss_of
        self._arguments = copy_around_tensors((args, kwargs), _without_history)
        self._random_before = SavedState()
        # The attributes of each module, and the state of each optimizer, by their owner's id.
        self._entries: dict[int, list[tuple[dict[Any, Any], dict[Any, Any]]]] = {}
        # Holding the owners keeps their ids from being reused.
        self._owners: list[object] = []
        # What each weight was a view of, since an assignment to `.data` writes to no memory.
        self._data: dict[torch.Tensor, torch.Tensor] = {}
        self._written: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        # Each tensor that a backward pass may reach, with the `.grad` that it is to end with.
        self.gradients: dict[torch.Tensor, torch.Tensor | None] = {}
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []

    def first_run_ended(self, recording: Recording) -> None:
        params = recording.document.params
        for index, slot in recording.values.get("param", {}).items():
            if slot.tensor is not None:
                self.stored[slot.tensor] = params[index].kind
        self._after = SavedState()
        # A repeat starts without gradients, so that their memory counts, unless it reads them.
        reads_gradients = any(param.address.endswith(".grad") for param in params)
        self._keeps_gradients = reads_gradients and self._loss_of is None
        for tensor in self.stored:
            self._note_weight(tensor)
        for module in [self.root, *_modules_in_reach(self._model, *self._arguments)]:
            if module is not None:
                self._note_modules(module)

    @contextmanager
    def prepared(self) -> Iterator[Callable[[], Any]]:
        """Gives the function that makes one more run, and afterwards undoes that run."""
        args, kwargs = copy_around_tensors(self._arguments, _without_history)

        def run() -> Any:
            output = self._model(*args, **kwargs)
            if self._loss_of is not None:
                self._loss_of(output).backward()
            return output

        try:
            # The same random numbers lead the run down the same path.
            self._random_before.restore()
            for tensor in () if self._keeps_gradients else self.gradients:
                tensor.grad = None
            with register_optimizer_step_pre_hook(self._note_optimizer):
                yield run
        finally:
            with interrupts.deferred():
                self._undo()

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        if id(module) not in self._entries:
            self.is_busy = True
            try:
                self._note_modules(module)
            finally:
                self.is_busy = False

    def before_write(self, tensor: torch.Tensor) -> None:
        """A repeat is about to write to memory that outlives it, such as an optimizer's."""
        key = memory_of(tensor)
        if key is not None and key not in self._written and not tensor.is_meta:
            storage = tensor.untyped_storage()
            # The copy is on the CPU, where it takes no room from the run.
            self._written[key] = storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)

    def before_gradient(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and tensor not in self.gradients:
            self.gradients[tensor] = tensor.grad

    def before_draw(self, generator: torch.Generator) -> None:
        self._generators.append((generator, generator.get_state()))

    def _note_modules(self, root: nn.Module) -> None:
        self._after.add(root)
        for module in root.modules():
            self._note_entries(module, [vars(module)])
        for parameter in root.parameters():
            self._note_weight(parameter)

    def _note_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        """Optimizers from outside torch count their steps in Python numbers."""
        self._note_entries(optimizer, [*optimizer.state.values(), *optimizer.param_groups])

    def _note_entries(self, owner: object, dicts: list[Any]) -> None:
        if id(owner) not in self._entries:
            self._owners.append(owner)
            self._entries[id(owner)] = [(it, dict(it)) for it in dicts if isinstance(it, dict)]

    def _note_weight(self, tensor: torch.Tensor) -> None:
        self.before_gradient(tensor)
        if type(tensor) in ORDINARY and tensor not in self._data:
            with without_function_modes():
                self._data[tensor] = tensor.data

    def _undo(self) -> None:
        for entries, before in chain.from_iterable(self._entries.values()):
            entries.update(before)
        for tensor, data in self._data.items():
            if memory_of(tensor) != memory_of(data):
                tensor.data = data
        for storage, saved in self._written.values():
            # FSDP frees the memory of a gathered weight.
            if storage.nbytes() == saved.nbytes():
                storage.copy_(saved)
        for generator, state in reversed(self._generators):
            generator.set_state(state)
        for tensor, gradient in self.gradients.items():
            tensor.grad = gradient
        self._after.restore()
