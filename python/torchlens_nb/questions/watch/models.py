"""The models of a run: those that the user has named, and those that the loop turns out to call.

All are held weakly, so a model that the loop lets go of is freed as it would be without us.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from torchlens_nb.internals.interpreter import living_models
from torchlens_nb.internals.torch_private import (
    CallWrapper,
    call_wrapper_of,
    compiled_wrapper_class,
    is_compiled_in_place,
)
from torchlens_nb.internals.training import modules_at_work
from torchlens_nb.observe.interrupts import interrupts

# A search over settings makes ever more models, so only the latest have their layers measured.
MEASURED_MODELS = 8


def innermost(module: nn.Module) -> nn.Module:
    """The model inside the wrappers of `torch.compile` and of data parallelism."""
    wrappers = (DistributedDataParallel, DataParallel, compiled_wrapper_class())
    while isinstance(module, tuple(filter(None, wrappers))):
        module = next(module.children())
    return module


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


@dataclass(eq=False)
class Model:
    root: weakref.ref[nn.Module]
    # False for one that is only called beside those that the user has named, as a teacher is.
    is_measured: bool
    # Whether a backward pass has gone through it, and whether it was in train mode in the latest.
    learns: bool = False
    learns_in_train_mode: bool | None = None
    # Whether it was in train mode in its latest call that a backward pass might follow.
    was_training: bool = True


class Models:
    def __init__(
        self,
        named: Sequence[nn.Module] | None,
        wrap: Callable[[nn.Module, Model], CallWrapper],
        changed: Callable[[], None],
    ) -> None:
        self.are_named = named is not None
        self.has_compiled_parts = False
        # Whether a capture would miss some calls, or change how they run.
        self.has_hidden_calls = False
        self.all: list[Model] = []
        self._wrap, self._changed = wrap, changed
        # What the loop calls: a model, or a wrapper around one.
        self._outers: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self._model_of: weakref.WeakKeyDictionary[nn.Module, Model] = weakref.WeakKeyDictionary()
        self._wrappers: list[CallWrapper] = []
        for module in named or ():
            self._add(module, is_measured=True)

    @property
    def roots(self) -> list[nn.Module]:
        """The models that are measured."""
        roots = [model.root() for model in self.all if model.is_measured]
        alive = [root for root in roots if root is not None]
        return alive if self.are_named else alive[-MEASURED_MODELS:]

    @property
    def outers(self) -> list[nn.Module]:
        return list(self._outers)

    def model_of(self, module: nn.Module) -> Model | None:
        return self._model_of.get(module)

    def adopt(self, module: nn.Module, frame: FrameType) -> None:
        """The loop calls a module with weights that has no wrapper of ours."""
        inner = innermost(module)
        if inner not in self._model_of:
            known = {id(weight) for outer in self._outers for weight in outer.parameters()}
            if known.issuperset(map(id, inner.parameters())):
                # As `model[1:]`, whose layers have their wrappers.
                return
            for owner in modules_at_work(frame):
                if any(each is module for each in owner.modules()):
                    module = owner
        elif module in self._model_of:
            return
        self._add(module, is_measured=not self.are_named)
        self.wrap()
        self._changed()

    def adopt_owners(self, weights: Iterable[torch.Tensor]) -> None:
        """Find the models of weights whose calls were not seen, as those in a compiled step."""
        wanted = {id(weight) for weight in weights if isinstance(weight, nn.Parameter)}
        wanted -= {id(weight) for outer in self._outers for weight in outer.parameters()}
        if not wanted:
            return
        for module in living_models():
            own = set(map(id, module.parameters()))
            if not wanted.isdisjoint(own):
                wanted.difference_update(own)
                self._add(module, is_measured=True)
        self.wrap()
        self._changed()

    def _add(self, outer: nn.Module, is_measured: bool) -> None:
        root = innermost(outer)
        self._outers[outer] = None
        if (model := self._model_of.get(root)) is None:
            model = Model(weakref.ref(root, self._let_go), is_measured)
            inside = set(root.modules())
            # A part that was called before the whole gives way to it, unless the user named it.
            self.all = [
                each
                for each in self.all
                if each.root() is not None
                if each.root() not in inside or (self.are_named and each.is_measured)
            ]
            self.all.append(model)
        for module in outer.modules():
            if self._model_of.get(module) not in self.all:
                self._model_of[module] = model

    def _let_go(self, dead: object) -> None:
        self._changed()

    def wrap(self) -> None:
        """Give each module that the loop may call a wrapper. Modules may have come and gone."""
        with interrupts.deferred():
            self.unwrap()
            seen: set[nn.Module] = set()
            outers = sorted(self._outers, key=lambda outer: innermost(outer) is outer)
            for outer in outers:
                if (model := self._model_of.get(outer)) is None:
                    continue
                for module in self._callable_parts([outer], seen):
                    if call_wrapper_of(module) is None:
                        own = self._model_of.setdefault(module, model)
                        self._wrappers.append(self._wrap(module, own))

    def _callable_parts(
        self, modules: Iterable[nn.Module], seen: set[nn.Module]
    ) -> Iterator[nn.Module]:
        for module in modules:
            if module in seen:
                continue
            seen.add(module)
            is_compiled = isinstance(module, compiled_wrapper_class() or ())
            if is_compiled or is_compiled_in_place(module) or isinstance(module, DataParallel):
                # The compiler would notice a wrapper inside, and replicas run on other threads.
                self.has_hidden_calls = True
                self.has_compiled_parts |= not isinstance(module, DataParallel)
                seen.update(module.modules())
                yield module
                continue
            self.has_hidden_calls |= isinstance(module, torch.jit.ScriptModule)
            # DDP moves the inputs to its device, and a replay has to do without DDP.
            if not isinstance(module, DistributedDataParallel):
                yield module
            yield from self._callable_parts(module.children(), seen)

    def unwrap(self) -> None:
        for wrapper in self._wrappers:
            wrapper.remove()
        self._wrappers = []
