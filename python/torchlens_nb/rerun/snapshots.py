"""What a call found around it: its arguments, the random state and the state of its modules."""

import copy
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchlens_nb.internals.torch_private import foreach_mul
from torchlens_nb.rerun.invoke import RandomSource, random_state, set_random_state
from torchlens_nb.rerun.reach import PLAIN, attributes_of, is_enterable, slot_values
from torchlens_nb.tensors.facts import is_dense

# A larger buffer is nearly always a constant, such as a mask or a table of positions.
COPIED_BUFFER_BYTES = 1 << 22
_DEEPEST = 12
_BASES = (OrderedDict, dict, list, deque)
_NOT_DATA = (type, ModuleType, FunctionType, MethodType, nn.Module, Optimizer, torch.Tensor)


def rebuild(value: Any, kind: Any, change: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """A copy of the containers, with `change` applied to each instance of `kind` in them.

    Any other object is copied only if it holds such an instance, as a batch or a cache does.
    """
    return _Rebuilder(kind, change).copy(value, depth)


class _Rebuilder:
    __slots__ = ("change", "changes", "kind", "seen")

    def __init__(self, kind: Any, change: Callable[[Any], Any]) -> None:
        self.kind, self.change, self.changes = kind, change, 0
        self.seen: dict[int, Any] = {}

    def copy(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in PLAIN:
            return value
        if isinstance(value, self.kind):
            self.changes += 1
            return self.change(value)
        if not depth or cls is torch.Size or isinstance(value, _NOT_DATA):
            return value
        depth -= 1
        if cls is tuple or cls is list or cls is set or cls is frozenset:
            return cls([self.copy(item, depth) for item in value])
        if cls is dict or cls is MappingProxyType:
            return cls({key: self.copy(item, depth) for key, item in value.items()})
        if cls is slice:
            return slice(*self.copy((value.start, value.stop, value.step), 1))
        if cls is np.ndarray:
            return value.copy()
        if isinstance(value, tuple):
            items = [self.copy(item, depth) for item in value]
            # A PackedSequence checks its fields in `__new__`, which `_make` does not call.
            return cls._make(items) if hasattr(cls, "_make") else cls(items)
        if id(value) not in self.seen and is_enterable(value):
            # An object that leads back to itself finds the original there.
            self.seen[id(value)] = value
            self.seen[id(value)] = self._copy_object(value, depth)
        twin = self.seen.get(id(value), value)
        self.changes += twin is not value
        return twin

    def _copy_object(self, value: Any, depth: int) -> Any:
        # The base class's own methods are used, since a subclass may refuse writes.
        base: Any = next((it for it in _BASES if isinstance(value, it)), None)
        pairs = base.items(value) if isinstance(value, dict) else enumerate(value if base else ())
        before = self.changes
        attributes, slots, items = (
            self.copy(dict(part), depth + 1)
            for part in (attributes_of(value), slot_values(value), pairs)
        )
        if self.changes == before:
            return value
        twin = copy.copy(value)
        attributes_of(twin).update(attributes)
        for slot, item in slots.items():
            slot.__set__(twin, item)
        for key, item in items.items():
            base.__setitem__(twin, key, item)
        return twin


class RandomState:
    """torch's generators, and with `others` also those of Python and NumPy."""

    def __init__(self, sources: Iterable[RandomSource], others: bool) -> None:
        self.sources = list(sources)
        self.states = [random_state(source) for source in self.sources]
        self._others = (random.getstate(), np.random.get_state(legacy=False)) if others else None

    def has_moved(self) -> bool:
        """Whether one of torch's generators has been drawn from since."""
        return not all(map(torch.equal, map(random_state, self.sources), self.states))

    def restore(self) -> None:
        for source, state in zip(self.sources, self.states, strict=True):
            set_random_state(source, state)
        if self._others:
            random.setstate(self._others[0])
            np.random.set_state(self._others[1])


class ModuleState:
    """The modes and the small buffers of some modules, which their call may go on to change."""

    def __init__(self, modules: Sequence[nn.Module], tables: Sequence[Any]) -> None:
        """`tables` are the modules' dicts of buffers."""
        self.modules = modules
        self.training = [module.training for module in modules]
        self.buffers: list[tuple[MutableMapping[str, Any], str, torch.Tensor]] = []
        found: list[tuple[Any, str, torch.Tensor]] = [
            (table, name, buffer)
            for table in filter(None, tables)
            for name, buffer in table.items()
            if buffer is not None and is_dense(buffer) and buffer.nbytes <= COPIED_BUFFER_BYTES
        ]
        # One kernel copies all buffers of a dtype. A product with 1 would change that of a mask.
        for dtype in {buffer.dtype for _, _, buffer in found}:
            group = [entry for entry in found if entry[2].dtype == dtype]
            buffers = [buffer for _, _, buffer in group]
            plain = dtype.itemsize > 1
            copies = foreach_mul(buffers, 1) if plain else [buffer.clone() for buffer in buffers]
            self.buffers += [(*entry[:2], kept) for entry, kept in zip(group, copies, strict=True)]
