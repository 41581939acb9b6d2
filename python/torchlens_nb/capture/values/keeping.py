"""Decides which values a trace keeps, and lets go of the user's memory at the end."""

import weakref
from typing import Literal

import torch

from torchlens_nb.capture.dataflow import Binding, OpResult
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.values.store import ValueStore
from torchlens_nb.errors import UsageError
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.schema import OpRecord, Saving
from torchlens_nb.records.selectors import Selectable, Selector, as_selector
from torchlens_nb.records.values import Slot, ValueKind
from torchlens_nb.tensors.facts import ORDINARY, is_dense, memory_of, value_of

SavePolicy = Literal["all", "none"] | Selectable

# A buffer up to this size is copied at the end, since the next call may well change it.
SMALL_BUFFER_BYTES = 1 << 20
# What may be kept past the budget around the first faults.
FAULT_VALUES = 32
FAULT_BYTES = 1 << 30


class ValueKeeper(OpListener):
    def __init__(self, recorder: Recorder, policy: SavePolicy, options: CaptureOptions) -> None:
        if isinstance(policy, list | tuple):
            policy = as_selector(policy)
        if not isinstance(policy, Selector) and not (
            isinstance(policy, str) and policy in ("all", "none")
        ):
            raise UsageError(f'save is "all", "none" or a selector, not {policy!r}')
        self.selector = policy if isinstance(policy, Selector) else None
        self.store = ValueStore(options)
        self.slots: dict[int, Slot] = {}
        self.values: dict[ValueKind, dict[int, Slot]] = {"op": self.slots}
        self.initial_params: dict[int, Slot] = {}
        self._policy = str(policy)
        self._flow = recorder.flow
        self._inventory = recorder.inventory
        self._site = recorder.selection.site_of
        self._written: set[int | None] = set()
        self._faults: set[int] = set()
        self._around_fault: list[int] = []
        # The operand that the latest in-place op destroyed, in case that op is the fault.
        self._before_write: tuple[int, torch.Tensor] | None = None
        if self._policy == "all":
            recorder.backlog.ask_for_room = self.store.room_on_cpu

    def op_recorded(self, result: OpResult) -> None:
        op, memory, temporary = result.op, result.binding.memory, self._flow.temporary_weights
        if temporary and op.aliases is not None and memory in temporary.values():
            self.op_withheld(op)
        elif op.kind == "op" and self._policy == "all":
            self.slots[op.index] = self.store.keep(result.value, memory, op, result.version)
        else:
            self._save(op, result.value, memory)
            if op.kind == "output":
                self._share_with_parent(result)

    def op_withheld(self, op: OpRecord) -> None:
        self.slots[op.index] = Slot(reason="gathered")

    def select_again(self, op: OpRecord, tensor: torch.Tensor, memory: int | None) -> None:
        """More is known of the op now, so the selector may decide otherwise."""
        if self.selector is not None and memory not in self._flow.temporary_weights.values():
            self._save(op, value_of(tensor), memory)

    def _share_with_parent(self, output: OpResult) -> None:
        """An output that still is what its op made needs no slot of its own."""
        index, source = output.op.index, output.op.args[0]
        parent = self.slots.get(source.op) if source.op is not None else None
        unchanged = not source.writes and not output.arguments.operands[0][2].untracked
        if parent and unchanged and index in self.slots and not parent.missing:
            self.slots[index].drop("unsaved")
            self.slots[index] = parent

    def _save(self, op: OpRecord, value: torch.Tensor, memory: int | None) -> None:
        if self._policy == "none" or (
            self.selector is not None and not self.selector.matches(self._site(op))
        ):
            self.slots.pop(op.index, None)
        elif op.kind == "input":
            self.slots[op.index] = self.store.keep_copy(value)
            self.store.add_users_memory(memory)
        else:
            self.slots[op.index] = self.store.keep(value, memory, op)

    def param_found(self, index: int, tensor: torch.Tensor, memory: int | None) -> None:
        wanted = self._policy != "none" and index not in self._flow.temporary_weights
        if wanted and index not in self.initial_params:
            slot = self.initial_params[index] = _slot_of_weight(tensor)
            self.store.add_users_memory(memory, slot)

    def save_gradient(self, kind: ValueKind, index: int, grad: torch.Tensor) -> Slot | None:
        wanted = index in self.slots if kind == "op_grad" else self._policy != "none"
        slot = self.store.keep(grad, memory_of(grad)) if wanted else Slot(reason="unsaved")
        self.values.setdefault(kind, {})[index] = slot
        return None if slot.missing else slot

    def before_write(self, tensor: torch.Tensor, binding: Binding) -> None:
        self._written.add(binding.memory)
        self.store.protect(binding.memory)
        if binding.op is not None and self._lacks_room(binding.op):
            copy = self.store.copy(value_of(tensor))
            self._before_write = None if copy is None else (binding.op, copy)

    def memory_exposed(self, memory: int | None) -> None:
        self.store.protect(memory)

    def make_room(self) -> bool:
        slots = [slot for table in self.values.values() for slot in table.values()]
        held = [slot for slot in slots if slot.tensor is not None]
        if held:
            self.store.give_up(held)
        return bool(held)

    def keep_around_fault(self, result: OpResult) -> None:
        """Keep an origin, its operands and its consumers even when the budget is spent."""
        op, value = result.op, result.value
        if op.nonfinite and op.index in op.nonfinite.origins:
            self._faults.add(op.index)
            self._keep_past_budget(op.index, value)
            for _, tensor, binding in result.arguments.operands:
                if binding.op is not None and self._flow.is_current(tensor, binding):
                    self._keep_past_budget(binding.op, value_of(tensor))
            if self._before_write and self._before_write[0] in op.parents:
                self._keep_past_budget(*self._before_write)
        elif not self._faults.isdisjoint(op.parents):
            self._keep_past_budget(op.index, value)

    def _lacks_room(self, index: int) -> bool:
        slot = self.slots.get(index)
        return slot is not None and slot.missing == "over_budget"

    def _keep_past_budget(self, index: int, value: torch.Tensor) -> None:
        kept = self._around_fault
        wanted = self._lacks_room(index) and len(kept) < FAULT_VALUES and sum(kept) < FAULT_BYTES
        if wanted and (copy := self.store.copy(value)) is not None:
            self.slots[index].hold(copy)
            kept.append(value.numel() * value.element_size())

    def release(self, reachable: set[int]) -> None:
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
            param = self._inventory.params[binding.param]
            small = param.kind != "parameter" and param.nbytes <= SMALL_BUFFER_BYTES
            (exposed if small or binding.memory in self._written else live).add(binding.memory)
        for memory in exposed - live:
            self.store.protect(memory, from_write=False)

    def add_live_params(self) -> None:
        live = self.values["param"] = {}
        for index, tensor in enumerate(self._inventory.tensors):
            initial = self.initial_params.get(index)
            if initial is not None and initial.tensor is tensor:
                initial.live = True
                live[index] = self.initial_params.pop(index)
            elif not torch.nn.parameter.is_lazy(tensor):
                live[index] = _slot_of_weight(tensor, live=True)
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
            saved_bytes=self.store.spent + sum(self._around_fault),
            spilled=spilled,
            over_budget=over_budget,
            around_fault=len(self._around_fault),
            budget=self.store.budget if spilled or over_budget or self._around_fault else None,
        )


def _slot_of_weight(tensor: torch.Tensor, live: bool = False) -> Slot:
    value = tensor if type(tensor) in ORDINARY else value_of(tensor)
    slot = Slot(value, live=live)
    if is_dense(value):
        slot.storage = weakref.ref(value.untyped_storage())
    return slot
