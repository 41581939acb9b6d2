"""Finds the objects that a call can reach, through containers, attributes, closures and globals.

The search stops at what belongs to the process and not to the call: the globals of installed
libraries, and objects that own a resource or that threads share, such as a file or a logger.
"""

import sys
import threading
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain
from queue import Queue
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import nn

from torchlens_nb.internals.interpreter import names_in

CONTAINERS = (dict, list, tuple, set, frozenset, deque, bytearray)
PLAIN = frozenset({int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device})
# A longer container is a data set or a vocabulary, whose items are not looked into.
MOST_ITEMS = 10_000
_HOLDERS = (*CONTAINERS, SimpleNamespace, UserDict, UserList, ChainMap, partial, FunctionType)
_SHARED = (type(threading.Lock()), type(threading.RLock()), threading.Thread, Queue)


class Names:
    """Some names of a module or a class, which a function may bind anew."""

    def __init__(self, owner: Any, names: frozenset[str]) -> None:
        self.owner, self.names = owner, names

    def values(self) -> dict[str, Any]:
        scope = self.owner if isinstance(self.owner, dict) else vars(self.owner)
        return {name: scope[name] for name in self.names if name in scope}


def is_enterable(value: object) -> bool:
    kind: Any = type(value)
    if issubclass(kind, (nn.Module, torch.Tensor, *_HOLDERS)):
        return True
    if _is_closed(kind):
        return False
    return not any(issubclass(type(it), _SHARED) for it in attributes_of(value).values())


@lru_cache(maxsize=4096)
def _is_closed(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if str(kind.__module__).startswith(("torchlens_nb", "torch._", "IPython", "ipykernel")):
        return True
    # A dataclass that `make_dataclass` made claims to be from `types`.
    is_standard = package in sys.stdlib_module_names and not hasattr(kind, "__dataclass_fields__")
    is_resource = hasattr(kind, "__del__") or issubclass(kind, (type, ModuleType))
    return is_resource or (is_standard and kind.__name__ != "Namespace")


def attributes_of(value: object) -> dict[str, Any]:
    """The object's own dictionary, found without running its `__getattr__`."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


@lru_cache(maxsize=4096)
def slots_of(kind: type) -> tuple[MemberDescriptorType, ...]:
    owners = (owner for owner in kind.__mro__ if "__slots__" in vars(owner))
    members = chain.from_iterable(vars(owner).values() for owner in owners)
    return tuple(member for member in members if isinstance(member, MemberDescriptorType))


def slot_values(value: object) -> dict[MemberDescriptorType, Any]:
    kind: Any = type(value)
    found = {}
    for slot in slots_of(kind):
        with suppress(AttributeError):
            found[slot] = slot.__get__(value)
    return found


def members(value: Any) -> Iterator[Any]:
    """What can be reached from an object that `is_enterable`, in one step."""
    kind = type(value)
    if issubclass(kind, CONTAINERS) and len(value) <= MOST_ITEMS:
        yield from dict.values(value) if issubclass(kind, dict) else value
    if kind in CONTAINERS:
        return
    if kind is FunctionType:
        yield from (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
        yield from _globals_of(value)
    elif issubclass(kind, partial):
        yield from (value.func, value.args, value.keywords)
    elif issubclass(kind, torch.jit.ScriptModule):
        yield from chain(value.parameters(), value.buffers())
        return
    yield attributes_of(value)
    yield from slot_values(value).values()
    yield from kind.__mro__


def lent_by(value: Any) -> Iterator[Any]:
    """What can be reached from a method, a class, or an object that is itself left alone."""
    kind = type(value)
    if kind is MethodType or kind is BuiltinMethodType:
        yield from (value.__self__, getattr(value, "__func__", None))
    elif kind in (staticmethod, classmethod, property):
        yield value.fget if kind is property else value.__func__
    elif issubclass(kind, type) and is_users(value.__module__):
        yield Names(value, frozenset(vars(value)) - {"__dict__", "__weakref__", "__annotations__"})
    elif not (issubclass(kind, (type, ModuleType)) or kind.__module__.startswith("torchlens_")):
        held = list(attributes_of(value).values())
        yield from (it for it in held if issubclass(type(it), (torch.Tensor, nn.Module)))


def _globals_of(function: FunctionType) -> Iterator[Names]:
    scope = function.__globals__
    if is_users(scope.get("__name__")):
        used, attributes = names_in(function.__code__)
        yield Names(scope, used)
        for name in used:
            if type(module := scope.get(name)) is ModuleType and is_users(module.__name__):
                yield Names(vars(module), attributes)


@cache
def is_users(module: str | None) -> bool:
    """A library's globals are its registries and caches, which must keep up with the process."""
    package = str(module).partition(".")[0]
    if package == "__main__":
        return True
    if package in sys.stdlib_module_names or package in ("torch", "torchlens_nb"):
        return False
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    return "site-packages" not in path and "dist-packages" not in path
