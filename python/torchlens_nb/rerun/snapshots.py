"""What a call found around it: its arguments, the random state and the state of its modules."""

import copy
import dataclasses
import random
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from torchlens_nb.internals.torch_private import foreach_mul
from torchlens_nb.rerun.invoke import RandomSource, random_state, set_random_state
from torchlens_nb.tensors.facts import is_dense

# A larger buffer is nearly always a constant, such as a mask or a table of positions.
COPIED_BUFFER_BYTES = 1 << 22
_DEEPEST = 8
_LEAVES = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.Size})
_NOT_DATA = (type, ModuleType, FunctionType, MethodType, nn.Module, torch.optim.Optimizer)


def rebuild(value: Any, kind: Any, change: Callable[[Any], Any], depth: int = _DEEPEST) -> Any:
    """A copy of the containers, with `change` applied to each instance of `kind` in them.

    Any other object is copied only if it holds such an instance, as a batch class does.
    """
    cls = type(value)
    if cls in _LEAVES:
        return value
    if isinstance(value, kind):
        return change(value)
    if not depth or isinstance(value, _NOT_DATA):
        return value
    if cls is tuple or cls is list:
        return cls([rebuild(item, kind, change, depth - 1) for item in value])
    if cls is dict:
        return {key: rebuild(item, kind, change, depth - 1) for key, item in value.items()}
    if cls is slice:
        return slice(*rebuild((value.start, value.stop, value.step), kind, change, 1))
    if cls is np.ndarray:
        return value.copy()
    if isinstance(value, tuple):
        items = [rebuild(item, kind, change, depth - 1) for item in value]
        # A PackedSequence checks its fields in `__new__`, which `_make` does not call.
        return cls._make(items) if hasattr(cls, "_make") else cls(items)
    return _rebuild_object(value, kind, change, depth - 1)


def _rebuild_object(value: Any, kind: Any, change: Callable[[Any], Any], depth: int) -> Any:
    changed: list[object] = []

    def noted(found: Any) -> Any:
        changed.append(found)
        return change(found)

    attributes = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value) and not attributes:
        attributes = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    items: Mapping[Any, Any] = value if isinstance(value, dict) else {}
    items = dict(enumerate(value)) if isinstance(value, list) else items
    attributes, items = rebuild((attributes, dict(items)), kind, noted, depth + 1)
    if not changed:
        return value
    rebuilt = copy.copy(value)
    for name, item in attributes.items():
        object.__setattr__(rebuilt, name, item)
    for key, item in items.items():
        rebuilt[key] = item
    return rebuilt


class RandomState:
    """torch's generators, and with `others` also those of Python and NumPy."""

    def __init__(self, sources: Iterable[RandomSource], others: bool) -> None:
        self.sources = list(sources)
        self._states = [random_state(source) for source in self.sources]
        self._others = (random.getstate(), np.random.get_state(legacy=False)) if others else None

    def restore(self) -> None:
        for source, state in zip(self.sources, self._states, strict=True):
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
