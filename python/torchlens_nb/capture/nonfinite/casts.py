"""Follows non-finite cells that were cast to integers, where they no longer show.

Such a cast is harmful unless the model drops those cells before it uses them, as T5 does with the
logarithm of distance 0 in its position buckets.
"""

from collections.abc import Container

import torch

from torchlens_nb.capture.dataflow import OpResult
from torchlens_nb.capture.nonfinite.origins import reads_only_shape
from torchlens_nb.ops.table import CASTS, functions
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rerun.invoke import invoke
from torchlens_nb.tensors.facts import value_of

_CELL_BY_CELL = CASTS | functions("add sub mul neg abs min max minimum maximum clamp")


class Casts:
    def __init__(self, ops: list[OpRecord]) -> None:
        self._ops = ops
        # For each op that holds such cells: the casts that made them, and the cells.
        self.holders: dict[int, tuple[set[int], torch.Tensor]] = {}
        self._read: set[int] = set()
        self._used: set[int] = set()
        self._casts: list[int] = []

    def begin(self, result: OpResult) -> None:
        """Start to follow the bad cells if this op, whose result they shaped, is a cast."""
        op = result.op
        if op.func in CASTS and "int" in op.dtype and op.layout == "strided":
            self._casts.append(op.index)
            self.holders[op.index] = (
                {op.index},
                ~value_of(result.arguments.operands[0][1]).isfinite(),
            )

    def follow(self, result: OpResult) -> None:
        """Follow the cells through an op that reads a value which holds some."""
        if reads_only_shape(result.op):
            return
        held = [parent for parent in result.op.parents if parent in self.holders]
        self._read.update(held)
        casts = {cast for parent in held for cast in self.holders[parent][0]}
        cells = self._reach(result)
        if cells is None:
            self._used |= casts
        elif bool(cells.any()):
            self.holders[result.op.index] = (casts, cells)

    def _reach(self, result: OpResult) -> torch.Tensor | None:
        """The cells of the result that stem from them, or None when the op makes use of them."""
        op, operands = result.op, result.arguments.operands
        if "int" not in op.dtype or op.shape is None or any(arg.writes for arg in op.args):
            return None
        nothing = torch.zeros(op.shape, dtype=torch.bool, device=op.device)
        cells = {
            position: self.holders[binding.op][1]
            for position, _, binding in operands
            if binding.op in self.holders
        }
        if op.func in _CELL_BY_CELL and all(c.shape == op.shape for c in cells.values()):
            return torch.stack(list(cells.values())).any(0)
        if op.func == "where" and result.invocation and len(operands) == 3:
            given = {
                position: tensor if tensor.dtype is torch.bool else cells.get(position, nothing)
                for position, tensor, _ in operands
            }
            return invoke(result.invocation, given.__getitem__)[0]
        return None

    def clear_unused(self, escaped: Container[int], open_ended: bool) -> None:
        """At the end, take the harm off the casts whose bad cells were never used."""
        for index, (casts, _) in self.holders.items():
            if index in escaped or (open_ended and index not in self._read):
                self._used |= casts
        for cast in self._casts:
            if cast not in self._used:
                self._ops[cast].harmed_by = ()
