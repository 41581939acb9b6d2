"""Finds the op of the eager trace that a node of a captured graph stands for, by its value.

Names and lines are not enough, since every block of a model has the same ones.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchlens_nb.ops.functions import describe
from torchlens_nb.ops.masks import mask_level
from torchlens_nb.ops.table import MOVES_DATA, canonical
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, Shape
from torchlens_nb.tensors.facts import is_dense

_FRAME = re.compile(r'File "(.+)", line (\d+)')
# Both sides run the same eager kernels, so their values are the same but for another path to them.
_ROUNDINGS = 4


class ValueSummary(NamedTuple):
    """Two sums of the cells with irregular weights, and their norm."""

    shape: Shape
    sums: tuple[float, float]
    norm: float

    def is_near(self, other: "ValueSummary", rounding: float) -> bool:
        pairs = zip(self.sums, other.sums, strict=True)
        return all(abs(one - two) <= _ROUNDINGS * rounding * self.norm for one, two in pairs)


class Seen(NamedTuple):
    func: str
    # The lines that led to it, the innermost last.
    lines: list[tuple[str, int]]
    summary: ValueSummary | None


def seen_in(node: Node, value: Any) -> list[Seen]:
    """One for each tensor among the node's results, and at least one."""
    name = node.target if isinstance(node.target, str) else describe(node.target).name
    func = canonical(name.strip("_").removeprefix("true"))
    lines = [(file, int(line)) for file, line in _FRAME.findall(node.stack_trace or "")]
    summaries = [_summary(tensor) for tensor in tensors_of(value)]
    return [Seen(func, lines, summary) for summary in summaries or [None]]


def tensors_of(value: Any) -> list[torch.Tensor]:
    """Only sequences are opened, since a symbolic size leads to the whole compiler."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_of(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class ValueMatcher:
    def __init__(self, recording: Recording, rounding: float) -> None:
        self._ops, self._rounding = recording.document.ops, rounding
        self._children = recording.children
        slots = ((op, recording.slot("op", op.index)) for op in self._ops)
        self._summaries = {op.index: _summary(slot.get()) for op, slot in slots if not slot.missing}

    def op_of(self, seen: Seen) -> OpRecord | None:
        """Several ops may hold the value. The one with its name, and then its line, is meant."""

        def likeness(op: OpRecord) -> tuple[bool, bool, int]:
            is_there = op.source is not None and (op.source.file, op.source.line) in seen.lines
            return canonical(op.func) == seen.func, is_there, -op.index

        ops = (op for op in self._ops if op.kind == "op" and self._holds(op, [seen.summary]))
        return max(ops, key=likeness, default=None)

    def first_not_captured(self, seen: Iterable[Seen], outputs: list[int]) -> OpRecord | None:
        """The first op behind these outputs whose value no graph had, and none made up for."""
        by_shape: dict[Shape | None, list[ValueSummary | None]] = defaultdict(list)
        for each in seen:
            by_shape[each.summary and each.summary.shape].append(each.summary)
        had = {op.index for op in self._ops if self._holds(op, by_shape[op.shape])}
        # From the outputs back, as far as the values that the graphs had too.
        lasting = list(outputs)
        reached = set(lasting)
        for index in lasting:
            new = set(self._ops[index].parents) - had - reached
            reached |= new
            lasting += new
        ops = [self._ops[index] for index in sorted(reached)]
        if any(op.index not in self._summaries for op in ops):
            return None
        # Code that ran before any graph, and outside them, reads nothing that they had.
        inside = [op for op in ops if op.kind == "op" and not had.isdisjoint(op.parents)]
        return min(inside, key=lambda op: (op.func in MOVES_DATA, op.index), default=None)

    def _holds(self, op: OpRecord, summaries: Iterable[ValueSummary | None]) -> bool:
        own = self._summaries.get(op.index)
        return own is not None and any(
            other and other.shape == own.shape and own.is_near(other, self._rounding)
            for other in summaries
        )


def _summary(value: torch.Tensor) -> ValueSummary | None:
    if not is_dense(value) or value.is_meta or value.is_complex():
        return None
    cells = value.detach().cpu().double().flatten().nan_to_num(3, 5, -7)
    if value.is_floating_point():
        cells = cells.masked_fill(cells <= mask_level(value.dtype), -7)
    angles = torch.arange(len(cells), dtype=torch.float64, device="cpu").square_() + 1
    sums = float(cells @ angles.cos()), float(cells @ angles.sin())
    return ValueSummary(tuple(value.shape), sums, float(cells.norm()))
