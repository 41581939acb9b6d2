"""Interventions: rules that change chosen values while the model runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from torchlens_nb.records.errors import UsageError
from torchlens_nb.records.selectors import Selector

Action = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Intervention:
    """Applies `action` to the value of every op that `selector` matches."""

    selector: Selector
    action: Action

    @property
    def name(self) -> str:
        return getattr(self.action, "__name__", type(self.action).__name__)

    def apply(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        # The action gets a copy, so it may write in place without reaching other values.
        changed = self.action(tensor.clone())
        if not isinstance(changed, torch.Tensor):
            kind = type(changed).__name__
            raise UsageError(f"intervention {self.name} at {label} returned {kind}, not a tensor")
        if changed.shape != tensor.shape:
            raise UsageError(
                f"intervention {self.name} at {label} returned shape {list(changed.shape)} "
                f"for a value of shape {list(tensor.shape)}"
            )
        # It may be a tensor of the user's, which the model must not go on to write.
        return changed.to(tensor.device, tensor.dtype, copy=True)


def when(selector: Selector, action: Action) -> Intervention:
    """Replace the value of each selected op with `action(value)`, a tensor of the same shape."""
    if not isinstance(selector, Selector):
        raise UsageError(f"tl.when takes a selector such as tl.module('fc'), not {selector!r}")
    if not callable(action):
        raise UsageError(f"tl.when takes a function of the tensor, not {action!r}")
    factories: tuple[object, ...] = (zero_ablate, scale, replace_with)
    if action in factories:
        raise UsageError(f"tl.when takes the result of tl.{action.__name__}(...); call it")
    if selector.shuns_outputs:
        raise UsageError(
            "an intervention cannot use ~tl.module(...): whether a value is a module's output is "
            "known only after it has been used; try ~tl.in_module(...)"
        )
    return Intervention(selector, action)


def zero_ablate() -> Action:
    """The action that sets every cell to zero."""

    def zero_ablate(tensor: torch.Tensor) -> torch.Tensor:
        # Unlike `zeros_like`, this stays in the autograd graph.
        return tensor.zero_()

    return zero_ablate


def scale(factor: float) -> Action:
    """The action that multiplies by `factor`."""

    def scale(tensor: torch.Tensor) -> torch.Tensor:
        return tensor * factor

    return scale


def replace_with(value: Any) -> Action:
    """The action that puts `value`, or another trace's op, in the op's place, broadcast to fit."""
    value = getattr(value, "out", value)

    def replace_with(tensor: torch.Tensor) -> torch.Tensor:
        replacement = torch.as_tensor(value, dtype=tensor.dtype, device=tensor.device)
        try:
            return tensor.copy_(replacement)
        except RuntimeError as error:
            raise UsageError(
                f"replace_with: shape {list(replacement.shape)} does not fit {list(tensor.shape)}"
            ) from error

    return replace_with


def as_rules(intervene: Intervention | Iterable[Intervention] | None) -> list[Intervention]:
    if intervene is None:
        return []
    rules = list(intervene) if isinstance(intervene, Iterable) else [intervene]
    if not all(isinstance(rule, Intervention) for rule in rules):
        raise UsageError("intervene takes tl.when(selector, action), or a list of them")
    return rules
