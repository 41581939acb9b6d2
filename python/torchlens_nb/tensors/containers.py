"""Finds the tensors inside whatever a model takes or returns."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch

from torchlens_nb.tensors.facts import is_causal_bias

_SCALARS = frozenset({int, float, bool, str, bytes, complex, type(None)})
# These lead to the whole program, not to data that was handed over.
NOT_DATA = (type, ModuleType, FunctionType, MethodType, torch.nn.Module)


def find_tensors(value: object, path: str = "") -> list[tuple[str, torch.Tensor]]:
    """Each tensor with its path, such as `["steps"][0]`, in the order of the containers."""
    found = []
    # Holding each visited object keeps its id from being reused meanwhile.
    visited: dict[int, object] = {}
    stack = [(path, value)]
    while stack:
        path, value = stack.pop()
        if isinstance(value, torch.Tensor):
            if not is_causal_bias(type(value)):
                found.append((path, value))
        elif id(value) not in visited and not isinstance(value, NOT_DATA):
            visited[id(value)] = value
            stack += reversed([(path + step, item) for step, item in _members(value)])
    return found


def _members(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", item) for key, item in value.items() if type(item) not in _SCALARS)
    if isinstance(value, list | tuple | deque | set | frozenset):
        return ((f"[{at}]", item) for at, item in enumerate(value) if type(item) not in _SCALARS)
    attributes = dict(getattr(value, "__dict__", {}))
    for owner in type(value).__mro__:
        if "__slots__" in vars(owner):
            for name, member in vars(owner).items():
                if isinstance(member, MemberDescriptorType):
                    with suppress(AttributeError):
                        attributes[name] = member.__get__(value)
    return ((f".{name}", item) for name, item in attributes.items() if type(item) not in _SCALARS)


def weights_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def find_inputs(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[str, torch.Tensor]]:
    """The tensors among the arguments of a call, under the function's own names for them."""
    names: list[str] = []
    # Built-in functions have no signature.
    with suppress(ValueError, TypeError):
        for parameter in inspect.signature(func).parameters.values():
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                names.append(parameter.name)
    names += [f"args[{position}]" for position in range(len(args) - len(names))]
    named = [*zip(names, args, strict=False), *kwargs.items()]
    return [found for name, value in named for found in find_tensors(value, name)]
