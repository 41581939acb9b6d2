"""Keeps values within the save budget, and copies one only when it is about to be written."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from torchlens_nb.capture.spill import SpillFile
from torchlens_nb.capture.tensors import bytes_of, is_dense
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.values import Slot


def free_memory(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        runtime = torch.get_device_module(device)
        cached = runtime.memory_reserved(device) - runtime.memory_allocated(device)
        return int(runtime.mem_get_info(device)[0] + cached)
    free = int(psutil.virtual_memory().available)
    # A container or a cluster job is killed at its own limit, which is "max" when it has none.
    with suppress(OSError, ValueError):
        group = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        limit = int(Path("/sys/fs/cgroup", group, "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(free, 0)


class Keeper:
    def __init__(self, options: CaptureOptions) -> None:
        self.budget = None if options.max_saved_bytes is None else int(options.max_saved_bytes)
        self.spent = 0
        self._per_device = self.budget
        self._left: dict[str, int] = {}
        self._spill = None if options.spill_dir is None else SpillFile(options.spill_dir)
        # The slots that lie in each block of memory. A block is paid for when it is entered here.
        self._slots: dict[int, list[Slot]] = {}

    def keep(self, value: torch.Tensor, memory: int | None, fresh: OpRecord | None = None) -> Slot:
        """`fresh` is the record of a value that has its memory to itself."""
        if memory is None:
            # Writes to sparse and other special tensors cannot be followed, so copy at once.
            return self.keep_copy(value)
        sharing = self._slots.get(memory)
        if sharing is None:
            device = fresh.device if fresh else str(value.device)
            if not self._pay(device, fresh.nbytes if fresh else value.untyped_storage().nbytes()):
                return self._past_budget(value, Slot(reason="over_budget"))
            sharing = self._slots[memory] = []
        slot = Slot(value)
        sharing.append(slot)
        return slot

    def keep_copy(self, value: torch.Tensor) -> Slot:
        if self._pay(str(value.device), bytes_of(value)):
            return Slot(value.clone())
        return self._past_budget(value, Slot(reason="over_budget"))

    def borrow(self, memory: int | None, *slots: Slot) -> None:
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
        storage = held[0][1].untyped_storage()
        separately = sum(value.nbytes for _, value in held)
        if not self._pay(str(storage.device), min(separately, storage.nbytes())):
            for slot, value in held:
                if from_write or slot.version is None or self._spill:
                    slot.drop("overwritten")
                    self._past_budget(value, slot)
        elif separately <= storage.nbytes() or any(v.is_conj() or v.is_neg() for _, v in held):
            for slot, value in held:
                slot.hold(value.clone())
        else:
            copy = storage.clone()
            for slot, value in held:
                view = value.new_empty(0)
                slot.hold(view.set_(copy, value.storage_offset(), value.shape, value.stride()))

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
            return False
        self._left[device] = left - size
        self.spent += size
        return True
