"""For each kind of object, a function that makes it as it is now, writing only what has changed."""

import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType
from typing import Any

import numpy as np
import torch

from torchlens_nb.rerun.reach import Names, slot_values, slots_of
from torchlens_nb.tensors.facts import geometry_of, is_dense, memory_of

Undo = Callable[[], object]
Setting = tuple[Callable[[], Any], Callable[[Any], object]]


def _same(now: Any, before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def of_dict(table: dict[Any, Any]) -> Undo:
    # The base class's methods are used, since a subclass may refuse writes, as a config does.
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    keys, values = list(base.keys(table)), list(base.values(table))

    def undo() -> None:
        if _same(base.keys(table), keys) and _same(base.values(table), values):
            return
        before = dict(zip(keys, values, strict=True))
        _rebind(dict(base.items(table)), before, base.__setitem__, base.__delitem__, table)
        if list(base.keys(table)) != keys:
            for key, value in before.items():
                base.__delitem__(table, key)
                base.__setitem__(table, key, value)

    return undo


def _rebind(now: dict[Any, Any], before: dict[Any, Any], put: Any, drop: Any, owner: Any) -> None:
    for key, value in before.items():
        if key not in now or now[key] is not value:
            put(owner, key, value)
    for key in now.keys() - before.keys():
        drop(owner, key)


def of_names(names: Names) -> Undo:
    is_dict = isinstance(names.owner, dict)
    put, drop = (dict.__setitem__, dict.__delitem__) if is_dict else (setattr, delattr)
    before = names.values()
    return lambda: _rebind(names.values(), before, put, drop, names.owner)


def _of_slots(value: object) -> Undo:
    before = slot_values(value)
    writers = (lambda _, slot, item: slot.__set__(value, item), lambda _, it: it.__delete__(value))
    return lambda: _rebind(slot_values(value), before, *writers, value)


def _of_items(items: Any) -> Undo:
    before = list(items)

    def undo() -> None:
        if _same(items, before):
            return
        if isinstance(items, set):
            set.symmetric_difference_update(items, set.symmetric_difference(items, before))
        elif isinstance(items, deque):
            deque.extend(items, before)
            while len(items) > len(before):
                deque.popleft(items)
        else:
            base: Any = list if isinstance(items, list) else bytearray
            base.__setitem__(items, slice(None), before)

    return undo


def contents_of(cell: CellType) -> list[Any]:
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


def of_cell(cell: CellType) -> Undo:
    before = contents_of(cell)
    if before:
        return partial(setattr, cell, "cell_contents", before[0])
    return lambda: contents_of(cell) and delattr(cell, "cell_contents")  # type: ignore[func-returns-value]


def _of_tensor(tensor: torch.Tensor) -> Undo:
    """All but its values: which memory it is a view of, and its place in autograd."""
    is_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
    grad = tensor.grad if is_leaf else None
    data = tensor.data if is_dense(tensor) else None
    view = None if data is None else _view_of(data)

    def undo() -> None:
        if is_leaf and not tensor.is_leaf:
            tensor.detach_()
        if data is not None and _view_of(tensor) != view:
            tensor.data = data
        if is_leaf and tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if is_leaf and tensor.grad is not grad:
            tensor.grad = grad

    return undo


def _view_of(tensor: torch.Tensor) -> object:
    return memory_of(tensor), tensor.dtype, geometry_of(tensor)


def of_setting(read: Callable[[], Any], write: Callable[[Any], object]) -> Undo:
    before = read()

    def undo() -> None:
        now = read()
        if not (torch.equal(now, before) if isinstance(now, torch.Tensor) else now == before):
            write(before)

    return undo


def undoers(value: Any) -> Iterator[Undo]:
    """For the object itself. Its dictionary of attributes is another object."""
    kind: Any = type(value)
    if issubclass(kind, dict):
        yield of_dict(value)
    elif issubclass(kind, (list, set, deque, bytearray)):
        yield _of_items(value)
    elif issubclass(kind, torch.Tensor):
        yield _of_tensor(value)
    elif issubclass(kind, torch.jit.ScriptModule):
        for name, buffer in value.named_buffers(recurse=False):
            yield partial(setattr, value, name, buffer)
    if slots_of(kind):
        yield _of_slots(value)


def of_generator(value: Any) -> Undo | None:
    kind = type(value)
    if issubclass(kind, torch.Generator):
        return of_setting(value.get_state, value.set_state)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    if issubclass(kind, np.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if issubclass(kind, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def of_random_state() -> Iterator[Undo]:
    yield of_setting(torch.get_rng_state, torch.set_rng_state)
    yield partial(random.setstate, random.getstate())
    yield partial(np.random.set_state, np.random.get_state(legacy=False))
    if torch.accelerator.is_available():
        backend = torch.get_device_module(torch.accelerator.current_accelerator())
        for index in range(torch.accelerator.device_count()):
            read = partial(backend.get_rng_state, index)
            yield of_setting(read, partial(backend.set_rng_state, device=index))


def of_switches() -> Iterator[Undo]:
    for setting in _switches():
        # Some raise in some versions of torch, or after a newer setting has replaced them.
        with suppress(RuntimeError):
            yield of_setting(*setting)


def _switches() -> Iterator[Setting]:
    backends = torch.backends
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.get_default_device, torch.set_default_device
    yield torch.get_num_threads, torch.set_num_threads
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled
    for device in ("cpu", "cuda", "xpu", "mps"):
        yield (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        yield partial(torch.get_autocast_dtype, device), partial(torch.set_autocast_dtype, device)
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        names = (f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp")
        yield getattr(backends.cuda, names[0]), getattr(backends.cuda, names[1])
    for name in ("enabled", "benchmark", "deterministic", "allow_tf32"):
        yield partial(getattr, backends.cudnn, name), partial(setattr, backends.cudnn, name)
