"""The reductions over tokens that `tl.collect` has by name."""

from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchlens_nb.capture.interventions import ValuePlace
from torchlens_nb.errors import UsageError
from torchlens_nb.observe.observer import Args, Kwargs, Listener
from torchlens_nb.questions.sweep.visiting import Runner
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.rerun.undo import State
from torchlens_nb.rules.leaks.masks import FOR_DECODER, padded_by, padding_masks
from torchlens_nb.tensors.containers import find_inputs


def _mean(value: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    # Padding may hold NaN, so it is replaced and not multiplied by zero.
    wide = value.to(torch.promote_types(value.dtype, torch.float32))
    mean = wide.masked_fill(~real[..., None], 0).sum(1) / real.sum(1, keepdim=True)
    return mean.to(value.dtype) if value.is_floating_point() else mean


def _last_token(value: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    rows, positions = (torch.arange(length, device=value.device) for length in real.shape)
    return value[rows, (real * positions).amax(1)]


REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "mean": _mean,
    "last_token": _last_token,
}


class Reducer(Listener):
    """Sizes cannot tell rows from tokens, so it first runs a batch with another number of rows."""

    def __init__(self, name: str, model: Callable[..., Any], runner: Runner) -> None:
        self._name, self._model, self._runner = name, model, runner
        # The axis of the rows in each site's value, where that has been found.
        self._axes: dict[ValuePlace, int] | None = None

    def begin(self, args: Args, kwargs: Kwargs) -> None:
        self._inputs = find_inputs(_naming_function(self._model), args, kwargs)
        if self._axes is None:
            state = State(self._model, args, kwargs)
            found = (self._find_axes(state, (args, kwargs), axis) for axis in (0, 1))
            self._axes = next(filter(None, found), {})

    def _find_axes(self, state: State, arguments: Any, axis: int) -> dict[ValuePlace, int]:
        """Empty if the model cannot have the rows of its inputs along that axis."""
        by_row = {id(mask) for it in (False, True) for _, mask in padding_masks(self._inputs, it)}
        masks = {id(tensor) for name, tensor in self._inputs if "mask" in name}
        data = [it for _, it in self._inputs if id(it) not in masks and it.dim() > axis]
        if not data:
            return {}
        rows = data[0].shape[axis]
        sizes = {size for _, tensor in self._inputs for size in tensor.shape}
        self._trial_rows = next(count for count in range(3, 99, 2) if count not in sizes)
        self._is_sequence = False
        found: dict[ValuePlace, int] = {}

        def resized(tensor: torch.Tensor) -> torch.Tensor:
            along = 0 if id(tensor) in by_row else axis
            is_causal_mask = id(tensor) in masks - by_row and tensor.shape == (rows, rows)
            if is_causal_mask or tensor.shape[along:][:1] != (rows,):
                return tensor
            chosen = torch.arange(self._trial_rows, device=tensor.device) % rows
            return tensor.index_select(along, chosen)

        def note(tensor: torch.Tensor, place: ValuePlace) -> torch.Tensor:
            if tensor.shape[:2].count(self._trial_rows) == 1:
                found[place] = tensor.shape.index(self._trial_rows)
            return tensor

        # An error that the other size did not cause is raised again by the batch itself.
        with suppress(Exception), state.undone():
            args, kwargs = rebuild(arguments, torch.Tensor, resized)
            self._runner.run(args, kwargs, note, self)
            return {} if self._is_sequence else found
        return {}

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        """A layer that knows its layout shows when what was resized is the sequence."""
        is_batch_first = getattr(module, "batch_first", None)
        if type(is_batch_first) is bool and args and getattr(args[0], "ndim", 0) == 3:
            rows, tokens = args[0].shape[:2][:: 1 if is_batch_first else -1]
            self._is_sequence |= tokens == self._trial_rows != rows

    def apply(self, value: torch.Tensor, place: ValuePlace) -> torch.Tensor:
        problem = f"reduce={self._name!r} cannot reduce {place}, of shape {list(value.shape)}"
        if value.ndim != 3:
            raise UsageError(
                f"{problem}: it takes [batch, token, feature]; give a function instead"
            )
        if (axis := (self._axes or {}).get(place)) is None:
            rows = {len(tensor) for _, tensor in self._inputs if tensor.ndim}
            if len(value) not in rows or len(value) == value.shape[1] > 1:
                raise UsageError(f"{problem}: its batch axis is not known; give a function instead")
        value = value.movedim(axis or 0, 0)
        has_decoder = any(FOR_DECODER.search(name) for name, _ in self._inputs)
        in_decoder = has_decoder and "encoder" not in place.name.split(".")
        real = value.new_ones(value.shape[:2], dtype=torch.bool)
        for name, mask in padding_masks(self._inputs, in_decoder)[:1]:
            if mask.shape != value.shape[:2]:
                raise UsageError(f"{problem}: the mask has shape {list(mask.shape)}")
            if (padded := padded_by(name, mask)) is None:
                raise UsageError(f"{problem}: the mask is additive, and not 1 for a real token")
            real = ~padded.to(value.device)
        if not real.any(1).all():
            raise UsageError(f"{problem}: the mask leaves no token in one row")
        return REDUCTIONS[self._name](value, real)


def _naming_function(model: Callable[..., Any]) -> Callable[..., Any]:
    """The function that names the arguments, which wrappers only pass on."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    return model.forward if isinstance(model, nn.Module) else model
