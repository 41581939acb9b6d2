"""How the axes of an op's operands meet each other, and become those of its result."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import torch

from torchlens_nb.analysis.exceptions.clues import tensors_of
from torchlens_nb.ops.table import CONVOLUTIONS, JOINS, RESHAPES, canonical, functions
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, OpRecord, Shape
from torchlens_nb.rerun.invoke import invoke

_PRODUCTS = functions("matmul addmm baddbmm")


class Axis(NamedTuple):
    """One axis of an operand."""

    arg: Arg
    shape: Shape
    dim: int

    @property
    def size(self) -> int:
        return self.shape[self.dim]


def axes_of(recording: Recording, op: OpRecord) -> list[list[Axis]]:
    """The axes of each tensor operand."""
    shapes = [(arg, recording.record_of(arg).shape or ()) for arg in tensors_of(op)]
    return [[Axis(arg, shape, dim) for dim in range(len(shape))] for arg, shape in shapes]


def meeting_axes(recording: Recording, op: OpRecord) -> Iterator[tuple[Axis, Axis]]:
    """The pairs of axes that the op needs to be of one size, the likeliest to differ first."""
    operands, func = [axes for axes in axes_of(recording, op) if axes], canonical(op.func)
    if len(operands) < 2:
        return
    first, second = operands[-2:] if func in _PRODUCTS else operands[:2]
    if func == "linear":
        yield first[-1], second[-1]
    elif func in _PRODUCTS:
        yield first[-1], second[-2:][0]
        yield from _broadcast(first[:-2], second[:-2])
    elif func in CONVOLUTIONS and len(first) + 1 >= len(second) > 2:
        yield first[1 - len(second)], second[0 if "transpose" in func else 1]
    elif func in ("batch_norm", "group_norm", "instance_norm", "prelu"):
        yield first[:2][-1], second[0]
    elif func in ("cross_entropy", "nll_loss") and len(first) != len(second):
        yield from zip(first[:1] + first[2:], second, strict=False)
        yield from ((first[:2][-1], weights[0]) for weights in operands[2:])
    elif func == "scaled_dot_product_attention" and min(map(len, operands[:3])) > 1:
        yield from ((first[-1], second[-1]), (second[-2], operands[2][-2]))
        yield from _broadcast(first[:-2], second[:-2])
        for mask in operands[3:]:
            yield from _broadcast([*first[:-1], second[-2]], mask)
    elif func == "einsum":
        equation = (op.args[0].text or "").strip("'").replace(" ", "").partition("->")[0]
        by_letter: dict[str, Axis] = {}
        for term, axes in zip(equation.split(","), operands, strict=False):
            left, _, right = term.partition("...")
            named = (*zip(left, axes, strict=False), *zip(right[::-1], axes[::-1], strict=False))
            yield from ((by_letter.setdefault(letter, axis), axis) for letter, axis in named)
    elif func in ("getitem", "setitem", "index_put"):
        for axes in operands[1:]:
            if recording.record_of(axes[0].arg).dtype == "bool":
                yield from zip(first, axes, strict=False)
        yield from _broadcast(first, operands[-1]) if func != "getitem" else ()
    else:
        for one, other in combinations(operands, 2):
            is_joined = func in JOINS
            yield from zip(one, other, strict=False) if is_joined else _broadcast(one, other)


def _broadcast(first: list[Axis], second: list[Axis]) -> Iterator[tuple[Axis, Axis]]:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return ((one, other) for one, other in pairs if 1 not in (one.size, other.size))


def sources_of(recording: Recording, op: OpRecord, dim: int) -> list[Axis]:
    """The operand's axis that becomes this axis of the result.

    There is none if the op sets the size itself, and several if it cannot be told which it is.
    """
    shape, operands = op.shape or (), axes_of(recording, op)
    if not any(operands):
        return []
    alike = [axis for axes in operands for axis in axes if axis.size == shape[dim]]
    if (known := _by_rule(op, operands, dim)) is not None:
        return [axis for axis in known if axis in alike][:1]
    if op.aliases is None or op.func.startswith("expand") or op.returns_operand:
        # A result that is no view, and has lost no axis, is lined up with its operands at the end.
        lined_up = [it for it in alike if len(it.shape) - it.dim == len(shape) - dim]
        if len(shape) == max(map(len, operands)) or op.func.startswith("expand"):
            return sorted(lined_up, key=lambda axis: axis.arg.op is None)[:1]
    tried = {axis: _passes_on(recording, op, axis, dim) for axis in alike}
    return [it for it in alike if tried[it]][:1] or [it for it in alike if tried[it] is None]


def _by_rule(op: OpRecord, operands: list[list[Axis]], dim: int) -> list[Axis] | None:
    shape, func, first = op.shape or (), canonical(op.func), operands[0]
    from_end = dim - len(shape)
    if func in RESHAPES:
        before = math.prod(shape[:dim])
        return [axis for axis in first if math.prod(axis.shape[: axis.dim]) == before]
    if len(operands) < 2:
        return None
    second = operands[1]
    if func == "linear":
        return second[:1] if from_end == -1 else first[dim : dim + 1]
    if func == "embedding" and len(second) == 2 and len(first) == len(shape) - 1:
        return second[1:] if from_end == -1 else first[dim : dim + 1]
    if func in CONVOLUTIONS and len(first) == len(shape):
        return [second["transpose" in func] if from_end == 1 - len(second) else first[dim]]
    if func in _PRODUCTS and min(map(len, operands[-2:])) > 1 and from_end >= -2:
        return [operands[from_end][from_end]]
    return None


def _passes_on(recording: Recording, op: OpRecord, axis: Axis, dim: int) -> bool | None:
    """Whether the result grows with the operand's axis, on tensors that have no values."""

    def operand(position: int) -> torch.Tensor:
        record = recording.record_of(op.args[position])
        shape = list(record.shape or ())
        if op.args[position] is axis.arg:
            shape[axis.dim] += 1
        return torch.empty(shape, dtype=getattr(torch, record.dtype), device="meta")

    try:
        return invoke(recording.invocations[op.index], operand)[op.result].shape[dim] > axis.size
    except (RuntimeError, LookupError, TypeError, ValueError):
        return None
