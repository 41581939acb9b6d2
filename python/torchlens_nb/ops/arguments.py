"""An op's arguments by name, whether the model gave them by position or by keyword."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchlens_nb.internals.schemas import Parameter, signatures
from torchlens_nb.ops.table import canonical
from torchlens_nb.records.schema import Arg, OpRecord

_SAME_NAME = {"self": "input", "train": "training", "axis": "dim", "scalar": "other"}
_SAME_NAME |= {"scalars": "other"}


def argument(op: OpRecord, name: str) -> Arg | None:
    """The argument of this name in torch's signature. The first is always `input`."""
    return next((op.args[at] for at, own in enumerate(argument_names(op)) if own == name), None)


def literal(op: OpRecord, name: str) -> str | None:
    """A Python argument as it would be written."""
    arg = argument(op, name)
    return arg.text if arg else None


def argument_names(op: OpRecord) -> list[str]:
    """The name of each of `op.args`, with its path if it is in a container, as `tensors[1]`."""
    parts = [arg.name.partition("[") for arg in op.args]
    kinds = {part[0]: arg.is_tensor for part, arg in zip(parts, op.args, strict=True)}
    names = _bind(op.func, tuple(kinds.items()))
    return [names[name] + bracket + path for name, bracket, path in parts]


def given(func: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call that is being made, by name. Defaults are not filled in."""
    values = {**{str(place): value for place, value in enumerate(args)}, **kwargs}
    names = _bind(func, tuple((name, torch.is_tensor(value)) for name, value in values.items()))
    return {names[name]: value for name, value in values.items()}


@functools.lru_cache(maxsize=4096)
def _bind(func: str, kinds: tuple[tuple[str, bool], ...]) -> dict[str, str]:
    """A record does not say which of a name's signatures was called, so take the best fit."""
    best = {name: "input" if name == "0" else _SAME_NAME.get(name, name) for name, _ in kinds}
    tensors = [name for name, is_tensor in kinds if is_tensor]
    least: tuple[int, ...] | None = None
    for signature in (*_python_signature(func), *(signatures(func) or signatures(canonical(func)))):
        by_name = {_SAME_NAME.get(it.name, it.name): it for it in signature}
        places = dict(zip(map(str, range(len(signature))), by_name, strict=False))
        names = {name: places.get(name) or _SAME_NAME.get(name, name) for name, _ in kinds}
        left = [it for name, it in by_name.items() if name not in names.values()]
        misfit = (
            len(kinds) - len(by_name.keys() & names.values()) + sum(it.required for it in left),
            sum(not by_name[names[at]].takes_tensor for at in tensors if names[at] in by_name),
            # A function of `torch.nn.functional` hands on every one of its arguments.
            len(left),
        )
        if least is None or misfit < least:
            best, least = names, misfit
    return best


def _python_signature(func: str) -> list[list[Parameter]]:
    function = getattr(torch.nn.functional, func, None)
    if not inspect.isfunction(function):
        return []
    parameters = inspect.signature(function).parameters.values()
    return [[Parameter(it.name, True, it.default is it.empty) for it in parameters]]
