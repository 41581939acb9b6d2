"""The call that a profile makes again and again, each time from where its first run left off."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchlens_nb.observe.observer import Args, Kwargs
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import ParamKind
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.rerun.undo import State
from torchlens_nb.results.tracing import root_module

_NOT_ARGUMENTS = (torch.Tensor, nn.Module, Optimizer, FunctionType, MethodType, type)


class Repeater:
    """Make it before the first run."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
        loss_of: Callable[[Any], torch.Tensor] | None,
    ) -> None:
        self.root = root_module(model)
        # The parameters, buffers and constants that the first run found, and the kind of each.
        self.stored: dict[torch.Tensor, ParamKind] = {}
        self.model, self._arguments, self._loss_of = model, (args, kwargs), loss_of
        # As the next run is to find things.
        self.state = State(model, args, kwargs)
        # The same random numbers and the same cache lead a repeat down the same path.
        self._before = State(args, kwargs, copies=False, without=_NOT_ARGUMENTS)

    def first_run_ended(self, recording: Recording) -> None:
        params = recording.document.params
        for index, slot in recording.values.get("param", {}).items():
            if slot.tensor is not None:
                self.stored[slot.tensor] = params[index].kind
        del self.state
        self.state = State(self.model, *self._before.objects.values(), *self.stored)
        # A repeat starts without gradients, so that their memory counts, unless it reads them.
        reads_gradients = any(param.address.endswith(".grad") for param in params)
        self._keeps_gradients = reads_gradients and self._loss_of is None

    def learners(self) -> list[torch.Tensor]:
        return [it for it in self.state.instances(torch.Tensor) if it.requires_grad and it.is_leaf]

    def next_run(self) -> Callable[[], Any]:
        """Prepares one more run, and gives the function that makes it. Use it in `state.undone`."""

        def run() -> Any:
            output = self.model(*args, **kwargs)
            if self._loss_of is not None:
                self._loss_of(output).backward()
            return output

        self._before.restore()
        args, kwargs = rebuild(self._arguments, torch.Tensor, _without_history)
        for tensor in () if self._keeps_gradients else self.learners():
            tensor.grad = None
        return run


def _without_history(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, through which a backward pass reaches nothing of the user's."""
    is_subclass = type(tensor) is not torch.Tensor
    if isinstance(tensor, nn.Parameter) or (is_subclass and not tensor.requires_grad):
        return tensor
    fresh = tensor.detach().requires_grad_(tensor.requires_grad)
    # A model may write to an input that is no leaf.
    return fresh if tensor.is_leaf else fresh.clone()
