"""FLOPs of an op from its shapes, where a multiply-add is 2.

As in torch's own counter, products of matrices are counted and elementwise work is not.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from string import digits
from typing import Literal

import torch
from torch.utils.flop_counter import conv_flop_count, sdpa_flop_count

from torchlens_nb.capture.dataflow import Arguments, OpResult
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.ops.table import MOVES_DATA, canonical, functions
from torchlens_nb.records.schema import OpRecord, Shape
from torchlens_nb.tensors.facts import ORDINARY, value_of

# From the shapes of the tensor operands and of the result, and the text of the first argument.
Formula = Callable[[Sequence[Shape], Shape, str], int | None]


def _contracting(operand: int) -> Formula:
    """Each result cell is a dot product along the last axis of this operand."""
    return lambda shapes, result, _: 2 * math.prod(result) * shapes[operand][-1]


def _grouped(shapes: Sequence[Shape], result: Shape, _: str) -> int:
    """Each row meets the matrix of its own group alone. Rows past the last offset count too."""
    left, right = shapes[:2]
    # With two plain matrices the groups split the summed axis, and each has a result of its own.
    cells = result[-2:] if len(left) == len(right) == 2 else result
    return 2 * math.prod(cells) * left[-1]


def _summed_batches(shapes: Sequence[Shape], result: Shape, _: str) -> int:
    return 2 * math.prod(shapes[1]) * result[-1]


def _tensordot(shapes: Sequence[Shape], result: Shape, _: str) -> int:
    # The summed axes are in both operands, and every other axis is in one and in the result.
    return 2 * math.isqrt(math.prod((*shapes[0], *shapes[1], *result)))


def _convolution(transposed: bool) -> Formula:
    def formula(shapes: Sequence[Shape], result: Shape, _: str) -> int:
        data, weight = shapes[:2]
        batch = [1] * (len(weight) - len(data))
        return conv_flop_count([*batch, *data], list(weight), [*batch, *result], transposed)

    return formula


def _attention(shapes: Sequence[Shape], result: Shape, _: str) -> int:
    # Grouped and broadcast heads do the work of as many heads as the result has.
    heads = math.prod(result[:-2])
    return int(sdpa_flop_count(*((1, heads, *shape[-2:]) for shape in shapes[:3])))


def _einsum(shapes: Sequence[Shape], result: Shape, equation: str) -> int | None:
    terms, arrow, kept = equation.strip("'").replace(" ", "").partition("->")
    if len(shapes) != 2:
        return None
    left, right = (_axes(term, shape) for term, shape in zip(terms.split(","), shapes, strict=True))
    if not arrow:
        kept = "..." + "".join(axis for axis in terms if terms.count(axis) == 1)
    # An axis that one operand lacks, or broadcasts, is summed before the product.
    summed = [
        min(left[axis], right[axis])
        for axis in left.keys() & right.keys()
        if axis.rstrip(digits) not in kept
    ]
    return 2 * math.prod(result) * math.prod(summed) if summed else None


def _axes(term: str, shape: Shape) -> dict[str, int]:
    """The axes of an ellipsis are numbered from its end, as they broadcast."""
    before, _, after = term.partition("...")
    hidden = [f"...{number}" for number in range(len(shape) - len(before + after), 0, -1)]
    return dict(zip([*before, *hidden, *after], shape, strict=True))


def _recurrent(last: int) -> Formula:
    """Each row of the input meets every weight matrix once. A cell's state is a matrix too."""

    def formula(shapes: Sequence[Shape], result: Shape, _: str) -> int:
        weights = [math.prod(shape) for shape in shapes[1:] if len(shape) == 2]
        return 2 * math.prod(shapes[0][:-1]) * sum(weights[-last:])

    return formula


_PRODUCTS = (
    "linear matmul vdot inner int_mm scaled_mm scaled_mm_v2 "
    "weight_int8pack_mm weight_int4pack_mm weight_int4pack_mm_for_cpu linear_relu linear_dynamic "
    "linear_relu_dynamic linear_dynamic_fp16 linear_relu_dynamic_fp16"
).split()
# The fallback is the operator that transformers uses where torch has no kernel.
_GROUPED_PRODUCTS = (
    "grouped_mm",
    "grouped_mm_fallback",
    "scaled_grouped_mm",
    "scaled_grouped_mm_v2",
)
# The endings are those of quantized kernels.
_CONVOLUTIONS = [f"{rank}d{ending}" for rank in (1, 2, 3) for ending in ("", "_relu", "_dynamic")]
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_PRODUCTS, _contracting(0)),
    **dict.fromkeys(_GROUPED_PRODUCTS, _grouped),
    "addbmm": _summed_batches,
    "tensordot": _tensordot,
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _contracting(1)),
    **{f"conv{kind}": _convolution(False) for kind in _CONVOLUTIONS},
    **{f"conv_transpose{kind}": _convolution(True) for kind in _CONVOLUTIONS},
    "scaled_dot_product_attention": _attention,
    "flex_attention": _attention,
    "einsum": _einsum,
    "bilinear": lambda shapes, result, _: 2 * math.prod(result) * math.prod(shapes[2][1:]),
    **dict.fromkeys(_RECURRENT, _recurrent(last=0)),
    **{f"{name}_cell": _recurrent(last=2) for name in _RECURRENT},
}
# Where an operand that is given by keyword stands among the others.
_KEYWORD_ORDER = {"input": 1, "query": 1, "mat": 2, "mat1": 2, "batch1": 2, "key": 2, "weight": 2}
_KEYWORD_ORDER |= {"value": 3}


_COUNTED = functions(" ".join(FORMULAS))


@lru_cache(maxsize=4096)
def _work_of(func: str) -> Literal["none", "counted", "unknown"]:
    return "none" if func in MOVES_DATA else "counted" if func in _COUNTED else "unknown"


class FlopCounter(OpListener):
    def op_recorded(self, result: OpResult) -> None:
        op = result.op
        if (work := _work_of(op.func)) != "unknown":
            # A call's work is counted at its first result.
            op.flops = 0 if op.result or work == "none" else _flops_of(op, result.arguments)


def _flops_of(op: OpRecord, arguments: Arguments) -> int | None:
    operands = arguments.operands
    if arguments.kwargs:
        names = [arg.name for arg in op.args]
        operands = sorted(
            operands,
            key=lambda o: 0 if names[o[0]][0].isdigit() else _KEYWORD_ORDER.get(names[o[0]], 4),
        )
    shapes: list[Shape] = []
    for _, tensor, binding in operands:
        # The shape of a sparse or ragged operand does not tell how much work it takes.
        if binding.memory is None and not tensor.is_quantized:
            return None
        shapes.append((tensor if type(tensor) in ORDINARY else value_of(tensor)).shape)
    for arg in arguments.args if op.func.startswith("conv") else ():
        # A quantized kernel gets its weight packed into an object, and a 1d one as 2d.
        if isinstance(arg, torch.ScriptObject) and hasattr(arg, "weight"):
            shapes.append((arg.weight().squeeze(2) if "1d" in op.func else arg.weight()).shape)
    if op.shape is None or not op.args:
        return None
    return _by_formula(op.func, tuple(shapes), op.shape, op.args[0].text or "")


@lru_cache(maxsize=1024)
def _by_formula(func: str, shapes: Sequence[Shape], result: Shape, first: str) -> int | None:
    try:
        return FORMULAS[canonical(func)](shapes, result, first)
    except (AssertionError, IndexError, ValueError):
        # An operator of another library may have a familiar name and other operands.
        return None
