"""What the op records tell of how a run used a weight, and whether it can have been bad.

A finite result of `linear` shows that its weight is finite, since every cell of the weight goes
into it and IEEE arithmetic keeps a NaN or an infinity even when it is multiplied by zero.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from torchlens_nb.capture.nonfinite.cells import BadCell
from torchlens_nb.ops.arguments import argument_names
from torchlens_nb.ops.table import CONVOLUTIONS, NORMS, PRODUCTS, ROW_NORMS, TRANSPOSES, functions
from torchlens_nb.records.schema import Arg, OpRecord, ParamRecord, Shape

# A weight that meets only these has been overwritten or passed on, but not used.
NOT_READING = functions(
    "copy fill zero normal uniform kaiming_uniform constant setitem data detach"
)

_CONVOLUTIONS = CONVOLUTIONS - functions("conv_transpose*")
_SHOWING = (
    _CONVOLUTIONS
    | ROW_NORMS
    | TRANSPOSES
    | functions("linear matmul addmm add sub mul view reshape float")
)
# What these read is used as a number, so it is not a mask however it looks.
_NOT_FOR_MASKS = CONVOLUTIONS | PRODUCTS | NORMS | functions("linear addmm embedding div")
_TAKING_MASKS = functions("*softmax *logsumexp *attention cross_entropy")


def shown_finite(op: OpRecord, ops: Sequence[OpRecord], params: Sequence[ParamRecord]) -> list[int]:
    """The weights that this op's result shows to be finite, provided that all of them are dense."""
    if not (op.check == "finite" and op.func in _SHOWING and _uses_every_cell(op, ops)):
        return []
    read = [it.param for it in op.args if it.param is not None and it.op is None if not it.writes]
    if not read or op.func not in _CONVOLUTIONS:
        return read
    # The stride can pass over cells of the input.
    read = [index for index in read if index != op.args[0].param]
    return read if _has_whole_window(op, ops, params) else []


def _uses_every_cell(op: OpRecord, ops: Sequence[OpRecord]) -> bool:
    if op.kind != "op" or op.intervention or not op.nbytes or op.layout != "strided":
        return False
    for arg in () if op.func in ROW_NORMS else op.args:
        if arg.name in ("alpha", "beta", "out"):
            return False
        # A sparse operand leaves out the cells that its zeros would meet.
        if arg.op is not None and ops[arg.op].layout != "strided":
            return False
    return True


def _has_whole_window(op: OpRecord, ops: Sequence[OpRecord], params: Sequence[ParamRecord]) -> bool:
    """Whether some window lies off the padding, which a kernel is free to skip."""
    args = dict(zip(argument_names(op), op.args, strict=True))

    def largest(name: str) -> int:
        text = args[name].text if name in args else "1"
        return max(map(int, re.findall(r"\b\d+", text or "")))

    def sizes(arg: Arg) -> Shape:
        shape = params[arg.param or 0].shape if arg.op is None else ops[arg.op].shape
        return (shape or ())[-int(op.func[4]) :]

    with suppress(KeyError, ValueError):
        stride, dilation = largest("stride"), largest("dilation")
        pairs = zip(sizes(args["input"]), sizes(args["weight"]), strict=True)
        return all(size >= dilation * (kernel - 1) + stride for size, kernel in pairs)
    return False


def readers_of(weights: Iterable[int], ops: Sequence[OpRecord]) -> dict[int, list[OpRecord]]:
    """The ops that used each of these weights, directly or through views."""
    readers: dict[int, list[OpRecord]] = {index: [] for index in weights}
    views: dict[int, int] = {}
    for op in ops if readers else ():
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


def is_mask(
    weight: ParamRecord, bad: BadCell, readers: Sequence[OpRecord], ops: Sequence[OpRecord]
) -> bool:
    if not bad.only_negative or any(op.func in _NOT_FOR_MASKS for op in readers):
        return False
    if bad.plain_mask and not weight.requires_grad:
        return True
    if weight.kind != "buffer" or not readers:
        return False
    # A mask may also carry a bias for the positions that it lets through. Its infinities must then
    # arrive at an op that takes masks, unless the run read only its finite cells.
    origins = {op.index for op in readers if op.nonfinite}
    for op in ops[readers[0].index :]:
        if op.func in _TAKING_MASKS:
            held = (ops[parent].nonfinite for parent in op.parents)
            arrived = (origin for found in held if found for origin in found.origins)
            if not origins or op.index in origins or not origins.isdisjoint(arrived):
                return True
    return False
