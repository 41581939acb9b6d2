"""Keeps values within the save budget, and copies one only when it is about to be written."""

from typing import TypeVar

import torch

from torchlens_nb.capture.values.free_memory import free_memory
from torchlens_nb.capture.values.spill import SpillFile
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.values import Slot
from torchlens_nb.tensors.facts import bytes_of, is_dense, is_out_of_memory

_Copyable = TypeVar("_Copyable", torch.Tensor, torch.UntypedStorage)


class ValueStore:
    def __init__(self, options: CaptureOptions) -> None:
        self.budget = None if options.max_saved_bytes is None else int(options.max_saved_bytes)
        self.spent = 0
        # Whether values were dropped because memory ran out, whatever the budget allowed.
        self.ran_out = False
        self._has_refused = False
        self._per_device = self.budget
        self._left: dict[str, int] = {}
        self._spill = None if options.spill_dir is None else SpillFile(options.spill_dir)
        # The slots that lie in each block of memory. A block is paid for when it is entered here.
        self._slots: dict[int, list[Slot]] = {}

    def keep(
        self,
        value: torch.Tensor,
        memory: int | None,
        op: OpRecord | None = None,
        version: int | None = None,
    ) -> Slot:
        """The value's record, if it has one, saves asking the tensor. `version` is as in `Slot`."""
        if memory is None:
            # Writes to sparse and other special tensors cannot be followed, so copy at once.
            return self.keep_copy(value)
        sharing = self._slots.get(memory)
        if sharing is None:
            if op and op.aliases is None and op.mutates is None:
                is_paid = self._pay(op.device, op.nbytes)
            else:
                is_paid = self._pay(str(value.device), value.untyped_storage().nbytes())
            if not is_paid:
                return self._past_budget(value, Slot(reason="over_budget"))
            sharing = self._slots[memory] = []
        slot = Slot(value, version)
        sharing.append(slot)
        return slot

    def room_on_cpu(self) -> int:
        """0 once any value has been turned away, since a small result would hold on to it."""
        return 0 if self._has_refused else self._left.get("cpu", 0)

    def keep_copy(self, value: torch.Tensor) -> Slot:
        if self._pay(str(value.device), bytes_of(value)) and (copy := self.copy(value)) is not None:
            return Slot(copy)
        return self._past_budget(value, Slot(reason="over_budget"))

    def copy(self, value: _Copyable) -> _Copyable | None:
        """None when the copy does not fit in memory, which must not end the user's run."""
        try:
            copy: _Copyable = value.clone()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            self.ran_out = True
            return None
        return copy

    def give_up(self, slots: list[Slot]) -> None:
        """Free these values for the model's own use, and keep no more in memory."""
        self.ran_out, self.spent, self._per_device = True, 0, 0
        self._left.clear()
        for slot in slots:
            if (value := slot.tensor) is not None:
                changed = slot.changed
                slot.drop("over_budget")
                if not changed:
                    self._past_budget(value, slot)
        self._slots = {
            memory: held
            for memory, sharing in self._slots.items()
            if (held := [slot for slot in sharing if slot.tensor is not None])
        }

    def add_users_memory(self, memory: int | None, *slots: Slot) -> None:
        """Values in memory that the user holds anyway cost nothing until they are written."""
        if memory is not None:
            self._slots.setdefault(memory, []).extend(slots)

    def protect(self, memory: int | None, *, from_write: bool = True) -> None:
        """Move the values that lie in this memory to a copy.

        When the budget allows none they are lost, unless no write is certain and one would show.
        """
        if memory is None or not (slots := self._slots.get(memory)):
            return
        self._slots[memory] = []
        held = [(slot, slot.tensor) for slot in slots if slot.tensor is not None]
        held = [(slot, value.detach()) for slot, value in held if not slot.changed]
        if not held:
            return
        copies = self._copies([value for _, value in held])
        for (slot, value), copy in zip(held, copies, strict=True):
            if copy is not None:
                slot.hold(copy)
            elif from_write or slot.version is None or self._spill:
                slot.drop("overwritten")
                self._past_budget(value, slot)

    def _copies(self, views: list[torch.Tensor]) -> list[torch.Tensor | None]:
        """Copy views of one block of memory, each alone or all in one piece, whichever is less."""
        storage = views[0].untyped_storage()
        separately = sum(view.nbytes for view in views)
        if not self._pay(str(storage.device), min(separately, storage.nbytes())):
            return [None] * len(views)
        if separately <= storage.nbytes() or any(v.is_conj() or v.is_neg() for v in views):
            return [self.copy(view) for view in views]
        if (whole := self.copy(storage)) is None:
            return [None] * len(views)
        return [v.new_empty(0).set_(whole, v.storage_offset(), v.shape, v.stride()) for v in views]

    def _past_budget(self, value: torch.Tensor, slot: Slot) -> Slot:
        if not value.numel():
            slot.hold(value.clone())
        elif self._spill and is_dense(value):
            slot.loader = self._spill.write(value)
        return slot

    def stop_spilling(self) -> None:
        self._spill = None

    def _pay(self, device: str, size: int) -> bool:
        left = self._left.get(device)
        if left is None:
            if device == "meta":
                return True
            left = self._per_device
            if left is None:
                left = free_memory(torch.device(device)) // 2
            self._left[device] = left
            self.budget = max(self.budget or 0, left)
        if size > left:
            self._has_refused = True
            return False
        self._left[device] = left - size
        self.spent += size
        return True
