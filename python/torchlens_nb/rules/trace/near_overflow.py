"""The rule `near_overflow`: a computed value is close to the largest that its dtype can hold.

Masks are that large on purpose. So each large value is followed up to where it began, and that op
tells which of the two it is.
"""

from collections.abc import Iterator

import torch

from torchlens_nb.analysis.replay import operand_slots
from torchlens_nb.ops.table import (
    FILLS,
    FROM_NUMBERS,
    JOINS,
    REARRANGES,
    UNINITIALISED,
    canonical,
    functions,
)
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.values import Slot
from torchlens_nb.rules.inspection import Inspection, number
from torchlens_nb.rules.registry import define

RULE = define(
    "near_overflow",
    "trace",
    "A value is close to the limit of its dtype",
    "find what makes it so large, or work with its logarithm",
    order=70,
    reads_values=True,
)

# 8-bit floats are left out, because their values are scaled to fill the range.
LIMITS = {
    name: torch.finfo(getattr(torch, name)).max
    for name in ("float16", "bfloat16", "float32", "float64")
}
# One doubling away from infinity.
NEAR = 0.5
# A value inherits its size from an operand that is at least this share of it.
INHERITED = 0.4

# Memory that has not been written yet may hold any number.
_FILLS = (
    FILLS
    | FROM_NUMBERS
    | UNINITIALISED
    | functions(
        "masked_fill fill_diagonal index_fill where setitem scatter pad nan_to_num clamp "
        "clamp_min max maximum"
    )
)
# These may make a mask from 0 and 1, or apply a stored one.
_CARRIERS = (
    REARRANGES
    | JOINS
    | functions("input add sub rsub mul neg triu tril baddbmm softmax log_softmax")
)


@RULE.implement
def near_overflow(look: Inspection) -> Iterator[FindingRecord]:
    look.require_magnitudes()
    near = [op for op in look.ops if op.absmax and op.absmax >= 3e4 and _share(op) >= NEAR]
    is_mask: dict[int, bool] = {}
    began: list[OpRecord] = []
    for op in near:
        source = _source(look, op, is_mask)
        inherits = source.index in is_mask
        if not inherits:
            is_mask[source.index] = _makes_mask(look, source)
        is_mask[op.index] = is_mask[source.index]
        if not (inherits or is_mask[op.index]):
            began.append(op)
    if began:
        op = began[0]
        largest, limit = op.absmax or 0, LIMITS[op.dtype]
        yield look.finding(
            RULE,
            f"A value is close to the limit of {op.dtype}",
            ops=began,
            evidence=f"It reaches {largest:.5g}, which is {_share(op):.0%} of {limit:.5g}",
            advice="run this part in bfloat16 or float32" if op.dtype == "float16" else "",
            largest=largest,
            limit=limit,
        )


def _share(op: OpRecord) -> float:
    return (op.absmax or 0) / LIMITS.get(op.dtype, float("inf"))


def _source(look: Inspection, op: OpRecord, known: dict[int, bool]) -> OpRecord:
    """The op at which this value became large, or the first on the way that has been judged."""
    least = INHERITED * (op.absmax or 0)
    while op.index not in known:
        parents = (look.ops[index] for index in op.parents)
        if not (above := next((it for it in parents if (look.magnitude(it) or 0) >= least), None)):
            break
        op = above
    return op


def _makes_mask(look: Inspection, op: OpRecord) -> bool:
    if op.func in _FILLS:
        return True
    if op.func not in _CARRIERS:
        return False
    least = INHERITED * (look.magnitude(op) or 0)
    recording = look.recording
    slots = [recording.slot("op", op.index)]
    for arg in op.args:
        # Magnitudes leave out the cells that hold exactly the lowest number of their dtype.
        if arg.op is not None and "float" in look.ops[arg.op].dtype:
            slots.append(recording.slot("op", arg.op))
        elif arg.param is not None and "float" in look.params[arg.param].dtype:
            slots.append(operand_slots(recording, arg)[0])
        elif canonical(op.func) in ("add", "sub") and abs(number(arg.text) or 0) >= least:
            return True
    return any(_holds_mask(look, slot, least) for slot in slots)


def _holds_mask(look: Inspection, slot: Slot, least: float) -> bool:
    """Whether the large cells all hold one number. When in doubt, they do."""
    value = look.value(slot)
    if value is None or not look.charge(value.nbytes):
        return True
    large = value[(value.abs() >= least) & value.isfinite()]
    if not len(large):
        return False
    if large.max() > 0:
        # A mask to subtract holds nothing else but zeros.
        return bool(
            large.min() == large.max() and value.count_nonzero() == len(large) < value.numel()
        )
    # Added to a score, a mask in 16 bits is off by a few steps of rounding.
    return bool(large.max() <= large.min() * 0.99)
