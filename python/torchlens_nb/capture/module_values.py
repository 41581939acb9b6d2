"""Finds and replaces tensors among the arguments and the results of a module."""

from typing import Any

import torch

from torchlens_nb.errors import UsageError
from torchlens_nb.internals.torch_private import map_tensors
from torchlens_nb.observe.observer import Args, Kwargs
from torchlens_nb.tensors.containers import find_tensors


def tensors_given(args: Args, keywords: Kwargs) -> list[torch.Tensor]:
    """The tensor arguments, also in lists and dicts. Objects such as caches are not opened."""
    found = []
    for value in (*args, *keywords.values()) if keywords else args:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_given(tuple(value), {})
        elif type(value) is dict:
            found += tensors_given((), value)
    return found


def replace_in_arguments(
    args: Args, keywords: Kwargs, old: torch.Tensor, new: torch.Tensor
) -> Args:
    """Gives the positional arguments, and changes `keywords` in place."""

    def swap(value: Any) -> Any:
        holds_it = any(tensor is old for tensor in tensors_given((value,), {}))
        return map_tensors(lambda t: new if t is old else t, value) if holds_it else value

    keywords.update({name: swap(value) for name, value in keywords.items()})
    return tuple(map(swap, args))


def replace_in_output(output: Any, replaced: dict[int, torch.Tensor], address: str) -> Any:
    """`replaced` has the new tensors by the ids of the old."""
    output = map_tensors(lambda tensor: replaced.get(id(tensor), tensor), output)
    if any(id(tensor) in replaced for _, tensor in find_tensors(output)):
        raise UsageError(
            "an intervention cannot replace a tensor inside the object that "
            f"{address or 'the model'} returns; narrow the selector with tl.where or tl.func"
        )
    return output
