"""Finds the tensors that a function reads besides its arguments, as a `score_mod` reads a bias."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchlens_nb.observe.observer import Args, Call
from torchlens_nb.rerun.invoke import results_of, substitute


def note_captured_tensors(
    call: Call, is_wanted: Callable[[torch.Tensor], bool]
) -> dict[int, torch.Tensor]:
    """Wrap the functions among the call's arguments. The dict fills, by id, while they run."""
    given = {id(tensor) for tensor in results_of(call.args, ())}
    captured: dict[int, torch.Tensor] = {}

    class Reads(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Args = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            for tensor in results_of((args, tuple(kwargs.values())), ()):
                if id(tensor) not in given and is_wanted(tensor):
                    captured[id(tensor)] = tensor
            return func(*args, **kwargs)

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with Reads():
                return function(*args, **kwargs)

        return wrapped

    call.args = substitute(call.args, wrap, FunctionType | MethodType | functools.partial)
    return captured
