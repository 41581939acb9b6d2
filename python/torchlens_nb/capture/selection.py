"""Applies selectors and interventions to ops while the model runs."""

from collections.abc import Sequence

import torch

from torchlens_nb.capture.interventions import Intervention
from torchlens_nb.records.schema import CallRecord, ModuleRecord, OpRecord
from torchlens_nb.records.selectors import Site, site_of
from torchlens_nb.records.torch_private import spare_saved_result


class Selection:
    def __init__(
        self, modules: list[ModuleRecord], calls: list[CallRecord], rules: list[Intervention]
    ) -> None:
        self.rules = rules
        # The ops that each rule has changed.
        self.applied: dict[Intervention, set[int]] = {rule: set() for rule in rules}
        self._modules = modules
        self._calls = calls
        self._output_of: dict[int, frozenset[str]] = {}

    def site(self, op: OpRecord) -> Site:
        inside: set[str] = set()
        call: int | None = op.call
        while call is not None:
            module = self._modules[self._calls[call].module]
            inside.update((module.address, *module.aliases))
            call = self._calls[call].parent
        address = self._modules[self._calls[op.call].module].address
        return site_of(op, address, frozenset(inside), self._output_of.get(op.index, frozenset()))

    def mark_output(self, index: int, module: int) -> None:
        record = self._modules[module]
        names = frozenset((record.address, *record.aliases))
        self._output_of[index] = names | self._output_of.get(index, names)

    def rules_for(self, op: OpRecord) -> list[Intervention]:
        site = self.site(op)
        return [
            rule
            for rule in self.rules
            if op.index not in self.applied[rule] and rule.selector.matches(site)
        ]

    def intervene(
        self, op: OpRecord, tensor: torch.Tensor, rules: Sequence[Intervention], in_place: bool
    ) -> torch.Tensor:
        """The op's result after the rules. An op that works in place keeps its tensor."""
        for rule in rules:
            changed = rule.apply(tensor, op.label)
            if in_place:
                spare_saved_result(tensor)
            tensor = tensor.copy_(changed) if in_place else changed
            self.applied[rule].add(op.index)
            op.intervention = ", ".join(filter(None, (op.intervention, rule.name)))
        return tensor
