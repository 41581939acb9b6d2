"""Finds NaN and infinity in the parameters and buffers that a run reads or writes.

What becomes of such a cell downstream does not matter: the model is damaged either way. Reading
every weight again would cost a good part of a forward pass, so a weight is read only when no op
has shown it to be finite.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch

from torchlens_nb.capture.aliasing import memory_roots
from torchlens_nb.capture.dataflow import Binding
from torchlens_nb.capture.nonfinite.cells import BadCell, first_bad_cell
from torchlens_nb.capture.nonfinite.origins import ATTENTION
from torchlens_nb.capture.nonfinite.weight_uses import (
    NOT_READING,
    is_mask,
    readers_of,
    shown_finite,
)
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.internals.torch_private import own_buffers, own_parameters, without_autocast
from torchlens_nb.ops.table import UNINITIALISED
from torchlens_nb.records.schema import OpRecord, ParamFault, ParamRecord
from torchlens_nb.tensors.facts import FLOATING, is_dense, value_of

# Weights up to this size are looked at together, which spares a device a wait for each.
SMALL_CELLS = 1 << 14
MAX_WAITING = 1024


class _Look(NamedTuple):
    """A value of a weight that is to be looked at. `writer` is None for the one the run found."""

    param: int
    value: torch.Tensor
    writer: int | None


class WeightCheck(OpListener):
    def __init__(self, recorder: Recorder, packed: Container[int]) -> None:
        self._recorder = recorder
        self._packed = packed
        self._ops = recorder.ops
        self._inventory = recorder.inventory
        # The addresses of the weights whose values could not be read.
        self._unreadable: dict[str, None] = {}
        # The weights that the run has come upon, and those of them that are not yet vouched for.
        self._met: set[int] = set()
        self._open: dict[int, torch.Tensor] = {}
        self._in_memory: dict[int | None, list[int]] = defaultdict(list)
        self._ops_examined = 0
        # The latest write to each weight: the binding written through, and the op.
        self._last_write: dict[int, tuple[Binding, int]] = {}
        self._waiting: list[_Look] = []
        self._at_start: dict[int, BadCell] = {}
        self._written: dict[int, tuple[int, BadCell]] = {}

    def param_found(self, index: int, tensor: torch.Tensor, memory: int | None) -> None:
        record = self._inventory.params[index]
        if record.kind == "constant" or record.dtype not in FLOATING or index in self._packed:
            return
        if not self._inventory.is_temporary(index, tensor):
            if index not in self._met:
                self._open[index] = tensor
                self._in_memory[memory].append(index)
        elif index not in self._met or index in self._open:
            # It was gathered or loaded for this call, and will be gone by the end. It is the whole
            # weight, so it takes the place of a shard that was met on its way to be gathered.
            self._open.pop(index, None)
            self._look(index, tensor, None, copy=True)
        self._met.add(index)

    def before_write(self, tensor: torch.Tensor, binding: Binding) -> None:
        for index in self._in_memory.get(binding.memory, ()):
            if index in self._open:
                self._close_shown_finite()
            if (weight := self._open.pop(index, None)) is not None:
                self._look(index, weight, None, copy=True)
        written = [binding.param]
        if binding.param is None and binding.memory is not None:
            # It may be a view of a weight.
            written = [*self._in_memory.get(binding.memory, ())]
        for param in written:
            if param is not None and param in self._met:
                self._look_at_side_write(param, copy=True)
                self._last_write[param] = (binding, len(self._ops))

    def finish(self, any_nonfinite: bool) -> None:
        """Put a fault on the record of each weight that has one."""
        try:
            self._find_faults(any_nonfinite)
        except Exception as error:
            # A fault in the check must not cost the trace, and must not pass for good health.
            text = f"The check of the weights failed with {type(error).__name__}."
            self._recorder.notice("check_failed", text)
        if names := list(self._unreadable):
            text = f"{len(names):,} weights could not be checked for NaN, first {names[0]}."
            self._recorder.notice("weights_unchecked", text)

    def _find_faults(self, any_nonfinite: bool) -> None:
        self._close_shown_finite()
        for index, tensor in self._open.items():
            self._look(index, tensor, None)
        for index in self._constants_in_attention():
            self._look(index, self._inventory.tensors[index], None)
        for index in self._last_write:
            self._look_at_side_write(index)
        self._look_at_waiting()
        if not (any_nonfinite or self._at_start or self._written):
            return
        current = self._current_tensors()
        for index, writer in self._bad_writes(current):
            self._look(index, current[index], writer)
        self._look_at_waiting()
        readers = readers_of(self._at_start, self._ops)
        for index, (writer, bad) in self._written.items():
            fault = ParamFault(min(writer, len(self._ops) - 1), bad.cell, bad.value, written=True)
            self._inventory.params[index].fault = fault
        for index, bad in self._at_start.items():
            reader = self._first_harmful_read(index, bad, readers[index], current[index])
            if reader is not None:
                self._inventory.params[index].fault = ParamFault(reader, bad.cell, bad.value)

    def _constants_in_attention(self) -> set[int]:
        """Any other tensor from outside may hold NaN on purpose, so its cells are only followed.

        Following starts at a result that is not finite, which fused attention may never give.
        """
        constants = {
            i for i, param in enumerate(self._inventory.params) if param.kind == "constant"
        }
        return {
            arg.param
            for op in (self._ops if constants else ())
            if op.func == ATTENTION and op.check == "finite"
            for arg in op.args
            if arg.param is not None and arg.param in constants and arg.op is None
            if arg.name in ("0", "1", "query", "key")
        }

    def _close_shown_finite(self) -> None:
        """Strike off the weights that a finite result has vouched for."""
        inventory, still_open = self._inventory, self._open
        start, self._ops_examined = self._ops_examined, len(self._ops)
        # As a generator, this passes over an op whose weights have been struck off meanwhile.
        readers = (op for op in self._ops[start:] for arg in op.args if arg.param in still_open)
        for op in readers if still_open else ():
            shown = shown_finite(op, self._ops, inventory.params)
            if all(is_dense(inventory.tensors[index]) for index in shown):
                for index in shown:
                    still_open.pop(index, None)

    def _look_at_side_write(self, index: int, copy: bool = False) -> None:
        """No op's result shows what a call wrote beside it, as `batch_norm` does."""
        binding, writer = self._last_write.get(index, (None, 0))
        if binding is not None and binding.untracked and index not in self._written:
            self._look(index, self._inventory.tensors[index], writer, copy)

    def _look(
        self, index: int, tensor: torch.Tensor, writer: int | None, copy: bool = False
    ) -> None:
        """With `copy`, the tensor may change as soon as this returns."""
        value = value_of(tensor)
        if value.is_meta or not value.numel():
            return
        dense = is_dense(value)
        if dense and not value.untyped_storage().nbytes():
            # Offloading has freed its memory, and to read it would crash the process.
            self._unreadable[self._inventory.params[index].address] = None
        elif dense and value.numel() <= SMALL_CELLS and value.element_size() > 1:
            self._waiting.append(_Look(index, value.clone() if copy else value, writer))
            if len(self._waiting) >= MAX_WAITING:
                self._look_at_waiting()
        else:
            self._examine(_Look(index, value, writer))

    def _look_at_waiting(self) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[_Look]] = defaultdict(list)
        for look in self._waiting:
            groups[look.value.device, look.value.dtype].append(look)
        self._waiting = []
        for group in groups.values():
            with without_autocast():
                together = torch.cat([look.value.flatten() for look in group])
            if not bool(together.isfinite().all()):
                for look in group:
                    self._examine(look)

    def _examine(self, look: _Look) -> None:
        try:
            bad = first_bad_cell(look.value)
        except (RuntimeError, TypeError):
            # Packed dtypes and some subclasses have no reductions.
            self._unreadable[self._inventory.params[look.param].address] = None
            return
        if bad is None:
            return
        if look.writer is None:
            self._at_start[look.param] = bad
        else:
            self._written.setdefault(look.param, (look.writer, bad))

    def _current_tensors(self) -> list[torch.Tensor]:
        """What now has the address of each weight, since assigning to a buffer replaces it."""
        inventory = self._inventory
        by_address = {}
        for record, module in zip(inventory.modules, inventory.objects, strict=True):
            held = {} if module is None else {**own_parameters(module), **own_buffers(module)}
            for name, tensor in held.items():
                if tensor is not None:
                    by_address[f"{record.address}.{name}".removeprefix(".")] = tensor
        pairs = zip(inventory.params, inventory.tensors, strict=True)
        return [by_address.get(record.address, tensor) for record, tensor in pairs]

    def _bad_writes(self, current: list[torch.Tensor]) -> Iterator[tuple[int, int]]:
        """Each weight into which a bad result went, with the first op that put one there."""
        ops = self._ops
        writers: dict[int, int] = {}
        for op, (kind, index) in zip(ops, memory_roots(ops), strict=True):
            if kind == "param" and op.mutates is not None and self._has_real_origin(op):
                writers.setdefault(index, op.index)
        for index, tensor in enumerate(current):
            binding = self._recorder.flow.known(tensor)
            if binding and binding.op is not None and self._has_real_origin(ops[binding.op]):
                writers.setdefault(index, binding.op)
        params = self._inventory.params
        return (pair for pair in writers.items() if params[pair[0]].kind != "constant")

    def _has_real_origin(self, op: OpRecord) -> bool:
        origins = op.nonfinite.origins if op.nonfinite else ()
        return any(self._ops[origin].func not in UNINITIALISED for origin in origins)

    def _first_harmful_read(
        self, index: int, bad: BadCell, readers: list[OpRecord], current: torch.Tensor
    ) -> int | None:
        """None for a weight that is a mask or a starting value, or that nothing has read."""
        record, by_python = self._inventory.params[index], self._recorder.python_reads.get(index)
        places = [op.index for op in readers[:1]] + ([] if by_python is None else [by_python])
        if not (places and self._ops) or is_mask(record, bad, readers, self._ops):
            return None
        first = min(*places, len(self._ops) - 1)
        is_used = by_python is not None or any(op.func not in NOT_READING for op in readers)
        if bad.value == "nan" and is_used:
            return first
        # What is left is a starting value, provided that the run has replaced it.
        value = value_of(current)
        is_there = is_dense(value) and not value.is_meta and not record.placements
        return None if is_there and not first_bad_cell(value) else first


def find_faults_afterwards(
    ops: list[OpRecord], params: list[ParamRecord], weights: Mapping[int, torch.Tensor]
) -> None:
    """For a run that TorchLens recorded: its parameters as they are now, and its buffer ops."""
    # A weight that a result shows to have been finite went bad only after the run.
    shown = {index for op in ops for index in shown_finite(op, ops, params)}
    for index, readers in readers_of(weights.keys() - shown, ops).items():
        bad = (
            first_bad_cell(weights[index]) if readers and params[index].dtype in FLOATING else None
        )
        if bad and not is_mask(params[index], bad, readers, ops):
            params[index].fault = ParamFault(readers[0].index, bad.cell, bad.value)
    last_of_name = {op.name: op for op in ops if op.kind == "op"}
    for op in ops:
        if op.func == "buffer" and (found := op.nonfinite):
            # An infinity may be a starting value that the run replaces, or part of a mask.
            is_kept = last_of_name[op.name] is op and bool(found.posinf or op.parents)
            if found.nan or is_kept:
                op.harmed_by = found.origins
