"""Applies selectors and interventions to ops while the model runs."""

from collections.abc import Callable, Sequence

import torch

from torchlens_nb.capture.interventions import Intervention, ValuePlace
from torchlens_nb.capture.inventory import Inventory
from torchlens_nb.internals.torch_private import spare_saved_result
from torchlens_nb.records.module_calls import ModuleCall, ModuleTable
from torchlens_nb.records.schema import CallRecord, OpRecord
from torchlens_nb.records.selectors import Site, Sites


class Selection:
    def __init__(
        self,
        inventory: Inventory,
        calls: list[CallRecord],
        rules: list[Intervention],
        label_ops: Callable[[], None],
    ) -> None:
        self.rules = rules
        # The ops that each rule has changed.
        self.applied: dict[Intervention, set[int]] = {rule: set() for rule in rules}
        self.sites = Sites(ModuleTable(inventory.modules, inventory.class_of), calls)
        # The ops that are being changed as the input or the output of a module.
        self.places: dict[int, ValuePlace] = {}
        self._label_ops = label_ops

    def site_of(self, op: OpRecord, input_of: tuple[ModuleCall, ...] | None = None) -> Site:
        self._label_ops()
        return self.sites.of(op, input_of)

    def rules_for(self, op: OpRecord, input_of: tuple[ModuleCall, ...] = ()) -> list[Intervention]:
        site = self.site_of(op, input_of)
        return [
            rule
            for rule in self.rules
            if op.index not in self.applied[rule] and rule.selector.matches(site)
        ]

    def intervene(
        self, op: OpRecord, tensor: torch.Tensor, rules: Sequence[Intervention], in_place: bool
    ) -> torch.Tensor:
        """The op's result after the rules. An op that works in place keeps its tensor."""
        place = self.places.pop(op.index, None) or ValuePlace.of_op(op)
        for rule in rules:
            changed = rule.apply(tensor, place)
            if in_place:
                spare_saved_result(tensor)
            tensor = tensor.copy_(changed) if in_place else changed
            self.applied[rule].add(op.index)
            op.intervention = ", ".join(filter(None, (op.intervention, rule.name)))
        return tensor
