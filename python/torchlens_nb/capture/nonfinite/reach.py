"""Which cells of a call's result depend on chosen cells of its operands.

Plain arithmetic needs no experiment. Any other call is made again on stand-in values, so no table
has to say how each function moves cells.
"""

import math
from collections.abc import Callable, Mapping

import torch

from torchlens_nb.capture.dataflow import Binding, OpResult
from torchlens_nb.ops.table import KEEPS_NAN, SELECTS, SKIPS_NAN
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rerun.invoke import invoke
from torchlens_nb.tensors.facts import is_dense, value_of

# By position in the op's arguments, the cells of each operand that are being followed.
Marked = Mapping[int, torch.Tensor]

# A map that marks a whole value, whatever its shape. It is recognised by identity.
EVERY_CELL = torch.ones((), dtype=torch.bool, device="cpu")

# Inside the domain of log, sqrt, logit, acos and division.
_HARMLESS = 0.5
_REPLACEMENTS = (_HARMLESS, -100.0, 100.0)


def is_over_lists(op: OpRecord) -> bool:
    """Whether the call handles lists of tensors item by item, as optimizers' kernels do."""
    return op.func.startswith(("foreach_", "amp_foreach_", "fused_")) and "[" in op.args[0].name


def own_operands(result: OpResult) -> list[tuple[int, torch.Tensor, Binding]]:
    """The operands of this result, without those of the other items of a call over lists."""
    op, operands = result.op, result.arguments.operands
    if not (operands and is_over_lists(op)):
        return operands
    item = f"[{op.result}]"
    names = [op.args[position].name for position, _, _ in operands]
    return [
        operand
        for operand, name in zip(operands, names, strict=True)
        if name[-1] != "]" or name.endswith(item)
    ]


def spread(cells: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The map as a tensor of the shape and device of `like`."""
    return cells.to(like.device).expand(like.shape) if cells is EVERY_CELL else cells


def reached(result: OpResult, marked: Marked) -> torch.Tensor | None:
    """Where the result would be NaN if only the marked cells were. None when that is unknown."""
    op, value = result.op, result.value
    if is_over_lists(op):
        if any(cells.shape != value.shape for cells in marked.values()):
            return None
    elif op.func not in KEEPS_NAN or any(op.args[at].name == "out" for at in marked):
        found = _rerun(result, marked, math.nan, lambda real: torch.full_like(real, _HARMLESS))
        return None if found is None else found.isnan()
    if not all(is_dense(value_of(tensor)) for _, tensor, _ in own_operands(result)):
        return None
    union = torch.zeros_like(value, dtype=torch.bool)
    for cells in marked.values():
        union |= spread(cells, union)
    return union


def swallows(result: OpResult, marked: Marked) -> bool:
    """Whether the kernel gives finite cells for a NaN that it uses, as fused attention can.

    A finite cell that changes when a number is put in the place of the NaN was computed from it.
    One that stays the same was not: the model's code has left that NaN out.
    """
    op = result.op
    if op.func in KEEPS_NAN or op.func in SELECTS or op.func in SKIPS_NAN:
        return False
    if op.aliases is not None or op.intervention or is_over_lists(op):
        return False
    with_nan = _rerun(result, marked, math.nan, torch.clone)
    if with_nan is None or not bool((finite := with_nan.isfinite()).any()):
        return False
    for number in _REPLACEMENTS:
        other = _rerun(result, marked, number, torch.clone)
        if other is None or other.shape != with_nan.shape:
            continue
        # Some kernels add in another order each time.
        if bool((finite & ~other.isclose(with_nan, rtol=1e-3, atol=1e-6)).any()):
            return True
    return False


def _rerun(
    result: OpResult, marked: Marked, number: float, start: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor | None:
    """The result when each floating operand is `start(operand)`, with `number` where marked."""
    if result.invocation is None:
        return None
    try:
        operands = {}
        for position, tensor, _ in result.arguments.operands:
            value = value_of(tensor)
            if not is_dense(value):
                return None
            if value.is_floating_point() or value.is_complex():
                cells = marked.get(position)
                if cells is not None or start is not torch.clone:
                    value = start(value)
                if cells is not None and (cells := spread(cells, value)).shape == value.shape:
                    value.masked_fill_(cells, number)
            operands[position] = value
        return invoke(result.invocation, operands.__getitem__)[result.op.result]
    except Exception:
        # Some functions refuse the stand-in values, as a Cholesky factorisation does.
        return None
