"""The memory that a run holds, and what autograd saves of it.

A dispatch mode sees the results of every kernel, also in the backward pass and on the meta device.
A block of memory counts from the kernel that made it until its storage is freed, however many
tensors are views of it.
"""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from torchlens_nb.internals.torch_private import (
    DispatchMode,
    FakeTensor,
    base_of,
    dispatch_mode_installed,
    function_mode_installed,
    next_node_number,
    without_function_modes,
)
from torchlens_nb.observe.observer import Args
from torchlens_nb.ops.functions import describe
from torchlens_nb.questions.profile.matching import Record, StepMatcher, all_records
from torchlens_nb.questions.profile.meta import FusedAttentionOnMeta
from torchlens_nb.questions.profile.repeats import Repeater
from torchlens_nb.questions.profile.scratch import Scratch
from torchlens_nb.questions.profile.steps import StepListener
from torchlens_nb.records.schema import Document, Held, HeldAs, Memory, MemoryLevel, OpRecord
from torchlens_nb.rerun.invoke import results_of
from torchlens_nb.tensors.facts import memory_of, value_of

MOST_LEVELS = 240


@dataclass(eq=False, slots=True)
class _Block:
    nbytes: int
    step: int
    held_as: HeldAs
    # It counted in `Ledger._levels[first:stop]`.
    first: int
    stop: float = math.inf


@dataclass(slots=True)
class _Level:
    step: int
    backward: bool
    nbytes: int
    counts: bool = True


@dataclass(eq=False)
class _Saved:
    """What autograd holds in place of a tensor. It dies when autograd lets go of the tensor."""

    tensor: torch.Tensor


class MemoryLedger(StepListener):
    def __init__(self, repeater: Repeater, device: torch.device) -> None:
        super().__init__(repeater.root, repeater.stored)
        stored = repeater.stored.items()
        self._repeater = repeater
        self._device = device
        weights = [value_of(tensor) for tensor, kind in stored if kind != "constant"]
        self._weights = {memory_of(weight) for weight in weights}
        self._blocks: list[_Block] = []
        self._alive: dict[int, tuple[_Block, weakref.ref[torch.UntypedStorage]]] = {}
        self._held = 0
        # One after each allocation.
        self._levels: list[_Level] = []
        # For each kernel, the place in `_levels` that is kept for its scratch memory.
        self._kernel_ends: list[int] = []
        self.scratch = Scratch(device)
        # What autograd holds now, and what it held when the forward pass was over.
        self._saving: weakref.WeakKeyDictionary[_Saved, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._saved: dict[object, tuple[int, int, int]] = {}
        self._saved_of_older: Counter[int] = Counter()
        self._saw_saves = False

    @contextmanager
    def installed(self, see_saves: bool) -> Iterator[None]:
        self._saw_saves = see_saves
        with ExitStack() as stack:
            stack.callback(self._alive.clear)
            stack.enter_context(self.scratch.measured())
            stack.enter_context(dispatch_mode_installed(_Kernels(self)))
            if self._device.type == "meta":
                stack.enter_context(function_mode_installed(FusedAttentionOnMeta()))
            if see_saves:
                stack.enter_context(saved_tensors_hooks(self._pack, lambda saved: saved.tensor))
            yield

    def run_kernel(self, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        function = describe(func)
        with self.scratch.around(len(self._kernel_ends)):
            returned = func(*args, **kwargs)
        # `torch.tensor` fills its result out of sight, and then hands it to `lift_fresh`. So does
        # `from_numpy`, whose memory cannot be resized and may have been there before.
        is_fresh = function.name == "lift_fresh" and returned.untyped_storage().resizable()
        given = () if is_fresh else (args, tuple(kwargs.values()))
        operands = {memory_of(tensor) for tensor in results_of(given, ())}
        for tensor in results_of(returned, ()):
            key = memory_of(tensor)
            if key is not None and (key in self._alive or key not in operands):
                self._note(key, tensor.untyped_storage())
        self._kernel_ends.append(len(self._levels))
        self._levels.append(_Level(self.current, self.in_backward, self._held, counts=False))
        return returned

    def _note(self, key: int, storage: torch.UntypedStorage) -> None:
        if key in self._alive:
            if self._alive[key][0].nbytes in (storage.nbytes(), self._counted(storage)):
                return
            # It was resized, as the tensor for `out=` is.
            self._free(key)
        held_as: HeldAs = "backward" if self.in_backward else "forward"
        block = _Block(self._counted(storage), self.current, held_as, len(self._levels))
        self._alive[key] = block, weakref.ref(storage, lambda _: self._free(key))
        if block.nbytes:
            self._blocks.append(block)
            self._held += block.nbytes
            self._levels.append(_Level(self.current, self.in_backward, self._held))

    def _counted(self, storage: torch.UntypedStorage) -> int:
        # A run on meta stands for a real one, in which its helper tensors would be on the device.
        return storage.nbytes() * (storage.device == self._device or self._device.type == "meta")

    def _free(self, key: int) -> None:
        block, _ = self._alive.pop(key)
        block.stop = len(self._levels)
        self._held -= block.nbytes

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        # Unobserved, and detached because a node that held its own result would never be freed.
        with without_function_modes():
            saved = _Saved(tensor.detach())
            # FSDP gathers a weight into a parameter that the recorded run does not list.
            is_weight = any(isinstance(it, torch.nn.Parameter) for it in (tensor, base_of(tensor)))
        if not (self.in_backward or is_weight):
            self._saving[saved] = self._saver()
        return saved

    def _saver(self) -> tuple[int, int]:
        """The step that is at work, and the one that more likely wanted the tensor saved."""
        if not self.is_module(self.current):
            return self.current, self.current
        # Between ops, a custom function saves after its work, and a checkpoint saves before.
        return self.current, self.inside_custom_function(next_node_number() - 1) or len(self.names)

    def backward_starting(self) -> None:
        self.note_saved()

    def note_saved(self) -> None:
        """Count what autograd holds now. What a branch saved and then dropped is gone already."""
        with without_function_modes():
            for saved, (at_work, wanted_by) in list(self._saving.items()):
                value = value_of(saved.tensor)
                if (key := memory_of(value)) is not None and key not in self._weights:
                    identity, nbytes = self._saved_memory(key, value)
                    self._saved.setdefault(identity, (at_work, wanted_by, nbytes))
        self._saving.clear()

    def _saved_memory(self, key: int, value: torch.Tensor) -> tuple[object, int]:
        if key in self._alive:
            block = self._alive[key][0]
            block.held_as = "saved"
            return block, block.nbytes
        # A batch may be a slice of a whole data set that was there before, so only it counts.
        part = (key, value.storage_offset(), value.nbytes)
        left = self._counted(value.untyped_storage()) - self._saved_of_older[key]
        nbytes = 0 if part in self._saved else min(value.nbytes, left)
        self._saved_of_older[key] += nbytes
        return part, nbytes

    def leaf_found(self, tensor: torch.Tensor) -> None:
        # A leaf that this run made must not be kept alive.
        if memory_of(value_of(tensor)) not in self._alive:
            self._repeater.state.note(tensor)

    def backward_ended(self) -> None:
        for tensor in self._repeater.learners():
            gradient = tensor.grad if isinstance(tensor, torch.nn.Parameter) else None
            if gradient is not None and (key := memory_of(value_of(gradient))) in self._alive:
                self._alive[key][0].held_as = "gradient"

    def _saving_step(self, at_work: int, wanted_by: int, records: list[Record]) -> int:
        """The first step from `wanted_by` on that does work, if it lies directly in `at_work`."""
        for step in range(wanted_by, len(records)):
            if self.parents[step] != at_work:
                break
            # In older torch a checkpoint saves through a function that only makes an empty tensor.
            record = records[step]
            if self.names[step] and not (
                isinstance(record, OpRecord) and 0 in (record.shape or ())
            ):
                return step
        return at_work

    def write(self, document: Document, matcher: StepMatcher) -> Memory:
        """Give each record the bytes that it saved, and describe the run's memory as a whole."""
        records = matcher.records_of(self.names, self.parents)
        op_of = _op_finder(document, records)
        if self._saw_saves:
            for record in all_records(document):
                record.saved_for_backward_bytes = 0
            for at_work, wanted_by, nbytes in self._saved.values():
                step = self._saving_step(at_work, wanted_by, records)
                record = records[step] if step == at_work else document.ops[op_of(step)]
                record.saved_for_backward_bytes = (record.saved_for_backward_bytes or 0) + nbytes
        for number, nbytes in self.scratch.by_kernel():
            at = self._kernel_ends[number]
            level = self._levels[at]
            level.nbytes, level.counts = level.nbytes + nbytes, True
            self._blocks.append(_Block(nbytes, level.step, "scratch", at, at + 1))
        levels = {
            at: MemoryLevel(op_of(level.step), level.nbytes, level.backward)
            for at, level in enumerate(self._levels)
            if level.counts
        }
        peak = max(levels, key=lambda at: levels[at].nbytes, default=None)
        held: dict[tuple[int, HeldAs], list[int]] = defaultdict(list)
        for block in self._blocks:
            if peak is not None and block.first <= peak < block.stop:
                held[op_of(block.step), block.held_as].append(block.nbytes)
        return Memory(
            peak=None if peak is None else levels[peak],
            held=tuple(Held(*key, sum(sizes), len(sizes)) for key, sizes in held.items()),
            levels=_pooled(list(levels.values())),
            gradient_bytes=sum(b.nbytes for b in self._blocks if b.held_as == "gradient"),
        )


class _Kernels(DispatchMode):
    def __init__(self, ledger: MemoryLedger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        # DTensor works out the shapes of its results on fake tensors, which hold no memory.
        if any(issubclass(kind, FakeTensor) for kind in types):
            return func(*args, **(kwargs or {}))
        # A subclass such as DTensor goes first, and then its kernels on plain tensors arrive here.
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        with without_function_modes():
            return self._ledger.run_kernel(func, args, kwargs or {})


def _op_finder(document: Document, records: list[Record]) -> Callable[[int], int]:
    """Gives the op at which to show a step's memory, also when the step is a module's call."""

    @cache
    def op_of(step: int) -> int:
        record = records[step]
        if isinstance(record, OpRecord):
            return record.index
        # Memory that is made between ops is mostly made by code that runs outside Python.
        ops = document.ops[record.start : record.stop]
        opaque = (
            op.index for op in ops if op.kind == "opaque" and document.calls[op.call] is record
        )
        return next(opaque, min(record.start, len(document.ops) - 1))

    return op_of


def _pooled(levels: list[MemoryLevel]) -> tuple[MemoryLevel, ...]:
    """The highest level at each op, and then of each run of ops, so that the peak is among them."""

    def highest(group: Any) -> MemoryLevel:
        found: MemoryLevel = max(group, key=lambda level: level.nbytes)
        return found

    by_op = [highest(group) for _, group in groupby(levels, lambda it: (it.op, it.backward))]
    width = math.ceil(len(by_op) / MOST_LEVELS) or 1
    return tuple(highest(by_op[start : start + width]) for start in range(0, len(by_op), width))
