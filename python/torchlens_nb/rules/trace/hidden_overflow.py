"""The rule `hidden_overflow`: a kernel divides by a norm that has overflowed inside it.

The result is then finite, and usually zero, so no check of values sees the infinity. The operand's
magnitude tells which calls may have overflowed, and a replay in a wider float settles it.
"""

import math
from collections.abc import Iterator

import torch

from torchlens_nb.analysis.replay import operand_slots, replay, replay_wider, widest_float
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.arguments import literal
from torchlens_nb.ops.masks import lowest
from torchlens_nb.ops.table import DIVIDES_BY_NORM, NORMS
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import Arg, OpRecord
from torchlens_nb.rules.inspection import Inspection, by_line, number
from torchlens_nb.rules.registry import define

RULE = define(
    "hidden_overflow",
    "trace",
    "A norm overflows inside a kernel, which returns wrong but finite numbers",
    "find what makes the operand so large, or scale it down first",
    order=0,
    reads_values=True,
)

# A result is wrong when it is off by this share of its largest cell. Rounding is far less.
WRONG = 0.1


@RULE.implement
def hidden_overflow(look: Inspection) -> Iterator[FindingRecord]:
    look.require_magnitudes()
    largest: dict[int, float] = {}
    for op in look.calling(DIVIDES_BY_NORM):
        if op.check == "finite" and not (op.result or op.intervention):
            sizes = [_size(look, arg) for arg in op.args[:2] if arg.is_tensor]
            if any(_may_overflow(op, *size) for size in sizes) and _is_wrong(look, op):
                largest[op.index] = max(sizes)[0]
    for ops in by_line(look.ops[index] for index in largest):
        op = ops[0]
        yield look.finding(
            RULE,
            f"The norm inside {op.func} overflows in {op.dtype}, and its result is wrong",
            ops=ops,
            evidence=f"Its operand reaches {largest[op.index]:.3g}, and it divides by infinity"
            + (", which leaves only zeros" if look.magnitude(op) == 0 else ""),
            advice="compute this op in float32" if op.dtype == "float16" else "",
            largest=largest[op.index],
        )


def _size(look: Inspection, arg: Arg) -> tuple[float, int]:
    """The operand's largest magnitude, and how many cells it has."""
    if arg.op is not None:
        source = look.ops[arg.op]
        return look.magnitude(source) or 0, math.prod(source.shape or ())
    # The gain of a norm is a vector, and the kernel takes no norm of it.
    if len(look.params[arg.param or 0].shape) < 2 and arg.name != "0":
        return 0, 0
    value = look.value(operand_slots(look.recording, arg)[0])
    if value is None or not value.numel() or not look.charge(value.nbytes):
        return 0, 0
    return float(value.abs().amax()), value.numel()


def _may_overflow(op: OpRecord, magnitude: float, cells: int) -> bool:
    limit = -(lowest(getattr(torch, op.dtype)) or -math.inf)
    power = number(literal(op, "p")) or 2
    if not (magnitude and cells and 0 < power < math.inf):
        return False
    if op.func == "local_response_norm":
        return magnitude * math.sqrt(cells) >= math.sqrt(limit)
    # Kernels add up in at least 32 bits. Those of the layers also keep the norm in that many.
    of_sum = max(limit, torch.finfo(torch.float32).max)
    log_sum = power * math.log(magnitude) + math.log(cells)
    # This loss multiplies the two sums of squares before it takes the root.
    log_sum *= 2 if op.func == "cosine_embedding_loss" else 1
    return log_sum >= math.log(of_sum) or (
        op.func not in NORMS and log_sum / power >= math.log(limit)
    )


def _is_wrong(look: Inspection, op: OpRecord) -> bool:
    dtype, wide = getattr(torch, op.dtype), None
    reason = "there is no wider float to settle a large operand"
    if dtype != widest_float(op.device) and look.charge(op.nbytes):
        try:
            wide, result = replay_wider(look.recording, op), replay(look.recording, op)
        except ValueUnavailableError:
            reason = "values were not saved"
    if wide is None:
        # From so large an operand, a result of nothing but zeros needs no replay.
        if look.magnitude(op) == 0 and math.prod(op.shape or ()) > 1:
            return True
        look.gap = look.gap or reason
        return False
    # The cosine of two vectors at right angles is nothing but rounding.
    floor = 2 * torch.finfo(dtype).eps if "cosine" in op.func else 0
    return float((wide - result).abs().max()) > max(WRONG * float(wide.abs().max()), floor)
