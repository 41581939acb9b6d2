"""Finds NaN and infinity in the parameters and buffers that a run reads or writes.

What becomes of such a cell downstream does not matter: the model is damaged either way. Reading
every weight again would cost a good part of a forward pass, so a weight is read only when no op
has shown it to be finite. A finite result of `linear` shows that, since every cell of the weight
goes into it and IEEE arithmetic keeps a NaN or an infinity even when it is multiplied by zero.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from torchlens_nb.capture.aliasing import memory_roots
from torchlens_nb.capture.check.cells import (
    dense_index,
    find_cell,
    looks_like_mask,
    name_of_bad_value,
)
from torchlens_nb.capture.check.origins import ATTENTION
from torchlens_nb.capture.dataflow import Binding
from torchlens_nb.capture.functions import UNINITIALISED
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.tensors import FLOATING, cells_of, is_dense, value_of
from torchlens_nb.records.schema import Arg, BadValue, OpRecord, ParamFault, Shape
from torchlens_nb.records.torch_private import own_buffers, own_parameters, without_autocast

# Weights up to this size are looked at together, which spares a device a wait for each.
SMALL_CELLS = 1 << 14
MAX_WAITING = 1024

_CONVOLUTIONS = frozenset("conv1d conv2d conv3d".split())
_PRODUCTS = frozenset("linear matmul mm bmm addmm".split())
_NORMS = frozenset("layer_norm rms_norm group_norm".split())
_SAME_CELLS = frozenset("add sub mul t T transpose permute view reshape float".split())
_SHOWING = _CONVOLUTIONS | _PRODUCTS | _NORMS | _SAME_CELLS
# What these read is used as a number, so it is not a mask however it looks.
_NOT_FOR_MASKS = (
    _CONVOLUTIONS | _PRODUCTS | _NORMS | {"batch_norm", "instance_norm", "embedding", "div"}
)
_TAKING_MASKS = ("softmax", "logsumexp", "attention", "cross_entropy")
# A weight that meets only these has been overwritten or passed on, but not used.
_NOT_READING = frozenset(
    "copy fill zero normal uniform kaiming_uniform constant setitem data detach".split()
)


class _Look(NamedTuple):
    """A value of a weight that is to be looked at. `writer` is None for the one the run found."""

    param: int
    value: torch.Tensor
    writer: int | None


class _BadCell(NamedTuple):
    cell: Shape
    value: BadValue
    # Whether every bad cell is -inf, and whether all the others are zero as well.
    only_negative: bool = False
    plain_mask: bool = False


class WeightCheck(OpListener):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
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
        self._at_start: dict[int, _BadCell] = {}
        self._written: dict[int, tuple[int, _BadCell]] = {}

    def param_found(self, index: int, tensor: torch.Tensor, memory: int | None) -> None:
        record = self._inventory.params[index]
        if record.kind == "constant" or record.dtype not in FLOATING:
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
        if binding.param is not None and binding.param in self._met:
            self._look_at_side_write(binding.param, copy=True)
            self._last_write[binding.param] = (binding, len(self._ops))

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
        readers = self._readers()
        for index, (writer, bad) in self._written.items():
            fault = ParamFault(min(writer, len(self._ops) - 1), bad.cell, bad.value, written=True)
            self._inventory.params[index].fault = fault
        for index, bad in self._at_start.items():
            ops = readers[index]
            if ops and not self._is_harmless(index, bad, ops, current[index]):
                self._inventory.params[index].fault = ParamFault(ops[0].index, bad.cell, bad.value)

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
        start, self._ops_examined = self._ops_examined, len(self._ops)
        for op in self._ops[start:] if self._open else ():
            if op.func in _SHOWING and op.check == "finite" and self._uses_every_cell(op):
                # A convolution's stride can pass over cells of its input.
                for arg in op.args[1:] if op.func in _CONVOLUTIONS else op.args:
                    if arg.param is not None and arg.op is None and not arg.writes:
                        self._open.pop(arg.param, None)

    def _uses_every_cell(self, op: OpRecord) -> bool:
        if op.kind != "op" or op.intervention or not op.nbytes or op.layout != "strided":
            return False
        if op.func in _NORMS:
            return True
        for arg in op.args:
            if arg.name in ("alpha", "beta", "out"):
                return False
            # A sparse operand leaves out the cells that its zeros would meet.
            if arg.op is not None and self._ops[arg.op].layout != "strided":
                return False
            if arg.param is not None and not is_dense(self._inventory.tensors[arg.param]):
                return False
        return op.func not in _CONVOLUTIONS or self._has_whole_window(op)

    def _has_whole_window(self, op: OpRecord) -> bool:
        """Whether some window lies off the padding, which a kernel is free to skip."""
        args = {arg.name: arg for arg in op.args}

        def largest(*names: str) -> int:
            text = next((args[name].text for name in names if name in args), "1")
            return max(map(int, re.findall(r"\b\d+", text or "")))

        def sizes(arg: Arg) -> Shape:
            records = self._inventory.params if arg.op is None else self._ops
            shape = records[(arg.param or 0) if arg.op is None else arg.op].shape or ()
            return shape[-int(op.func[4]) :]

        with suppress(KeyError, ValueError):
            stride, dilation = largest("3", "stride"), largest("5", "dilation")
            pairs = zip(sizes(args["0"]), sizes(args["1"]), strict=True)
            return all(size >= dilation * (kernel - 1) + stride for size, kernel in pairs)
        return False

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
            bad = _first_bad_cell(cells_of(look.value))
        except (RuntimeError, TypeError):
            # Packed dtypes and some subclasses have no reductions.
            self._unreadable[self._inventory.params[look.param].address] = None
            return
        if bad is None:
            return
        bad = bad._replace(cell=dense_index(look.value, bad.cell))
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

    def _readers(self) -> dict[int, list[OpRecord]]:
        """The ops that used the bad weights as the run found them, directly or through views."""
        readers: dict[int, list[OpRecord]] = {index: [] for index in self._at_start}
        views: dict[int, int] = {}
        for op in self._ops if readers else ():
            # A collective only passes a weight on, to the op that then uses it.
            if op.collective:
                continue
            for position, arg in enumerate(op.args):
                index = arg.param if arg.op is None else views.get(arg.op)
                if index in readers and index is not None:
                    readers[index].append(op)
                    if op.aliases == position:
                        views[op.index] = index
        return readers

    def _is_harmless(
        self, index: int, bad: _BadCell, readers: list[OpRecord], current: torch.Tensor
    ) -> bool:
        record = self._inventory.params[index]
        funcs = {op.func for op in readers}
        if bad.only_negative and funcs.isdisjoint(_NOT_FOR_MASKS):
            if bad.plain_mask and not record.requires_grad:
                return True
            # A mask may also carry a bias for the positions that it lets through.
            later = (op.func for op in self._ops[readers[0].index :])
            if record.kind == "buffer" and any(f.endswith(_TAKING_MASKS) for f in later):
                return True
        if bad.value == "nan" and not funcs <= _NOT_READING:
            return False
        # What is left is a starting value, provided that the run has replaced it.
        value = value_of(current)
        is_there = is_dense(value) and not value.is_meta and not record.placements
        return is_there and not _first_bad_cell(cells_of(value))


def _first_bad_cell(cells: torch.Tensor) -> _BadCell | None:
    """The first NaN, or else the first infinity."""
    if not cells.numel() or cells.is_meta:
        return None
    corner = (0,) * cells.dim()
    if cells.is_complex():
        cell = find_cell(cells, lambda block: ~block.isfinite())
        return None if cell is None else _BadCell(cell, name_of_bad_value(cells[cell]))
    if math.isnan(cells[corner].item()):
        return _BadCell(corner, "nan")
    ends = cells.aminmax() if cells.is_contiguous() else (cells.amin(), cells.amax())
    least, greatest = (end.item() for end in ends)
    if math.isfinite(least) and math.isfinite(greatest):
        return None
    cell = find_cell(cells, torch.isnan if math.isnan(least) else torch.isinf) or ()
    only_negative = least == -math.inf and greatest < math.inf
    plain_mask = only_negative and looks_like_mask(cells)
    return _BadCell(cell, name_of_bad_value(cells[cell]), only_negative, plain_mask)
