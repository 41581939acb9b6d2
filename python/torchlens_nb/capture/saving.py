"""Decides which values a trace keeps, and lets go of the user's memory at the end."""

from collections.abc import Callable
from typing import Literal

import torch

from torchlens_nb.capture.dataflow import Binding, Dataflow, OpResult
from torchlens_nb.capture.inventory import Inventory
from torchlens_nb.capture.keeper import Keeper
from torchlens_nb.capture.tensors import ORDINARY, memory_of, value_of
from torchlens_nb.records.errors import UsageError
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.schema import OpRecord, Saving
from torchlens_nb.records.selectors import Selector, Site
from torchlens_nb.records.values import Slot, ValueKind

SavePolicy = Literal["all", "none"] | Selector

# A buffer up to this size is copied at the end, since the next call may well change it.
SMALL_BUFFER_BYTES = 1 << 20
# What may be kept past the budget around the first faults.
FAULT_VALUES = 32
FAULT_BYTES = 1 << 30


class Saver:
    def __init__(
        self,
        policy: SavePolicy,
        options: CaptureOptions,
        flow: Dataflow,
        site: Callable[[OpRecord], Site],
    ) -> None:
        if not isinstance(policy, Selector) and not (
            isinstance(policy, str) and policy in ("all", "none")
        ):
            raise UsageError(f'save is "all", "none" or a selector, not {policy!r}')
        self.selector = policy if isinstance(policy, Selector) else None
        self.keeper = Keeper(options)
        self.slots: dict[int, Slot] = {}
        self.values: dict[ValueKind, dict[int, Slot]] = {"op": self.slots}
        self.initial_params: dict[int, Slot] = {}
        self._policy = str(policy)
        self._flow = flow
        self._site = site
        self._written: set[int | None] = set()
        self._faults: set[int] = set()
        self._around_fault: list[int] = []
        # The operand that the latest in-place op destroyed, in case that op is the fault.
        self._before_write: tuple[int, torch.Tensor] | None = None

    def save(self, op: OpRecord, value: torch.Tensor, memory: int | None) -> None:
        if self._policy == "none" or (
            self.selector is not None and not self.selector.matches(self._site(op))
        ):
            self.slots.pop(op.index, None)
        elif op.kind == "input":
            self.slots[op.index] = self.keeper.keep_copy(value)
            self.keeper.borrow(memory)
        else:
            fresh = op.aliases is None and op.mutates is None
            self.slots[op.index] = self.keeper.keep(value, memory, op if fresh else None)

    def save_param(self, index: int, tensor: torch.Tensor, memory: int | None) -> None:
        if self._policy != "none" and index not in self.initial_params:
            slot = Slot(tensor if type(tensor) in ORDINARY else value_of(tensor))
            slot.memory = memory
            self.initial_params[index] = slot
            self.keeper.borrow(memory, slot)

    def save_gradient(self, kind: ValueKind, index: int, grad: torch.Tensor) -> Slot | None:
        wanted = index in self.slots if kind == "op_grad" else self._policy != "none"
        slot = self.keeper.keep(grad, memory_of(grad)) if wanted else Slot(reason="unsaved")
        self.values.setdefault(kind, {})[index] = slot
        return None if slot.missing else slot

    def before_write(self, tensor: torch.Tensor, binding: Binding) -> None:
        self._written.add(binding.memory)
        self.keeper.protect(binding.memory)
        if binding.op is not None and self._lacks_room(binding.op):
            self._before_write = (binding.op, value_of(tensor).clone())

    def keep_around_fault(self, result: OpResult) -> None:
        """Keep an origin, its operands and its consumers even when the budget is spent."""
        op, value = result.op, result.value
        if op.nonfinite and op.index in op.nonfinite.origins:
            self._faults.add(op.index)
            self._rescue(op.index, value)
            for _, tensor, binding in result.arguments.operands:
                if binding.op is not None and self._flow.is_current(tensor, binding):
                    self._rescue(binding.op, value_of(tensor))
            if self._before_write and self._before_write[0] in op.parents:
                self._rescue(*self._before_write)
        elif not self._faults.isdisjoint(op.parents):
            self._rescue(op.index, value)

    def _lacks_room(self, index: int) -> bool:
        slot = self.slots.get(index)
        return slot is not None and slot.missing == "over_budget"

    def _rescue(self, index: int, value: torch.Tensor) -> None:
        kept = self._around_fault
        if self._lacks_room(index) and len(kept) < FAULT_VALUES and sum(kept) < FAULT_BYTES:
            self.slots[index].hold(value.clone())
            kept.append(value.numel() * value.element_size())

    def release(self, inventory: Inventory, reachable: set[int]) -> None:
        """Copy the values that the user can still write to. Untouched parameters stay live.

        A tensor that requires grad may be alive only because autograd holds it, so it counts only
        if its id is in `reachable`.
        """
        exposed: set[int | None] = set()
        live: set[int | None] = set()
        for key, binding in self._flow.bindings.items():
            tensor = binding.ref()
            if tensor is None:
                continue
            if binding.param is None:
                if key in reachable or not tensor.requires_grad:
                    exposed.add(binding.memory)
                continue
            param = inventory.params[binding.param]
            small = param.kind != "parameter" and param.nbytes <= SMALL_BUFFER_BYTES
            (exposed if small or binding.memory in self._written else live).add(binding.memory)
        for memory in exposed - live:
            self.keeper.protect(memory, from_write=False)

    def live_params(self, inventory: Inventory) -> None:
        live = self.values["param"] = {}
        for index, tensor in enumerate(inventory.tensors):
            initial = self.initial_params.get(index)
            if initial is not None and initial.tensor is tensor:
                initial.live = True
                live[index] = self.initial_params.pop(index)
            elif not torch.nn.parameter.is_lazy(tensor):
                value = tensor if type(tensor) in ORDINARY else value_of(tensor)
                live[index] = Slot(value, live=True)
                live[index].memory = memory_of(value)
                binding = self._flow.known(tensor)
                if binding and binding.memory in self._written:
                    # No tensor has this version, so the slot reads as changed.
                    live[index].version = -1

    def account(self) -> Saving:
        absent = [slot for slot in self.slots.values() if slot.tensor is None]
        spilled = sum(slot.on_disk for slot in absent)
        over_budget = sum(slot.missing in ("over_budget", "overwritten") for slot in absent)
        return Saving(
            self._policy,
            saved=len(self.slots) - len(absent) + spilled,
            saved_bytes=self.keeper.spent + sum(self._around_fault),
            spilled=spilled,
            over_budget=over_budget,
            around_fault=len(self._around_fault),
            budget=self.keeper.budget if spilled or over_budget or self._around_fault else None,
        )
