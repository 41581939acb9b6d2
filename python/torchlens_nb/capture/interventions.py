"""Interventions: rules that change chosen values while the model runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import torch

from torchlens_nb.errors import UsageError
from torchlens_nb.records.module_calls import ModuleCall
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.selectors import Selectable, Selector, as_selector

Action = Callable[[torch.Tensor], torch.Tensor]


class ValuePlace(NamedTuple):
    """Where a value arises, in terms that also hold for another run of the same model."""

    kind: Literal["op", "input", "output"]
    # The label of an op without its pass, or the address of a module.
    name: str
    # The op's pass or the module's call, from 1.
    number: int
    # Which of the module's outputs it is.
    position: int = 0

    @classmethod
    def of_op(cls, op: OpRecord) -> Self:
        layer, _, number = op.label.partition(":")
        return cls("op", layer, int(number or 1))

    @classmethod
    def of_call(cls, call: ModuleCall, kind: Literal["input", "output"], position: int = 0) -> Self:
        return cls(kind, call.addresses[0], call.number, position)

    def __str__(self) -> str:
        key = self.name if self.number == 1 else f"{self.name}:{self.number}"
        return key if self.kind == "op" else f"the {self.kind} of {key or 'the model'}"


class PlacedAction:
    """An action that is also told where it is applied."""

    def __init__(self, name: str, change: Callable[[torch.Tensor, Any], torch.Tensor]) -> None:
        self.__name__, self._change = name, change

    def __call__(self, tensor: torch.Tensor, place: ValuePlace | None = None) -> torch.Tensor:
        return self._change(tensor, place)


@dataclass(frozen=True, eq=False)
class Intervention:
    """Applies `action` to the value of every op that `selector` matches."""

    selector: Selector
    action: Action

    @property
    def name(self) -> str:
        return getattr(self.action, "__name__", type(self.action).__name__)

    def apply(self, tensor: torch.Tensor, place: ValuePlace) -> torch.Tensor:
        # The action gets a copy, so it may write in place without reaching other values.
        action, copy = self.action, tensor.clone()
        changed = action(copy, place) if isinstance(action, PlacedAction) else action(copy)
        if not isinstance(changed, torch.Tensor):
            kind = type(changed).__name__
            raise UsageError(f"intervention {self.name} at {place} returned {kind}, not a tensor")
        if changed.shape != tensor.shape:
            raise UsageError(
                f"intervention {self.name} at {place} returned shape {list(changed.shape)} "
                f"for a value of shape {list(tensor.shape)}"
            )
        # It may be a tensor of the user's, which the model must not go on to write.
        return changed.to(tensor.device, tensor.dtype, copy=True)


class Visit(Intervention):
    """Hands each value to a `PlacedAction` as it is, since most go on unchanged."""

    def apply(self, tensor: torch.Tensor, place: ValuePlace) -> torch.Tensor:
        assert isinstance(self.action, PlacedAction)
        return self.action(tensor, place)


def when(selector: Selectable, action: Action) -> Intervention:
    """Replace the value of each selected op with `action(value)`, a tensor of the same shape."""
    selector = as_selector(selector)
    check_action(action)
    check_known_in_time(selector)
    return Intervention(selector, action)


def check_action(action: Any) -> None:
    if not callable(action):
        raise UsageError(f"an action is a function of the tensor, not {action!r}")
    if getattr(action, "__module__", "") == f"{__package__}.actions":
        raise UsageError(f"an action is the result of tl.{action.__name__}(...); call it")


def check_known_in_time(selector: Selector) -> None:
    if selector.shuns_outputs or selector.shuns_inputs:
        raise UsageError(
            "an intervention cannot use ~tl.module(...) or ~tl.module_input(...): whether a value "
            "is one of those is known only after it has been used; try ~tl.in_module(...)"
        )


def as_rules(intervene: Intervention | Iterable[Intervention] | None) -> list[Intervention]:
    if intervene is None:
        return []
    rules = list(intervene) if isinstance(intervene, Iterable) else [intervene]
    if not all(isinstance(rule, Intervention) for rule in rules):
        raise UsageError("intervene takes tl.when(selector, action), or a list of them")
    return rules
