"""The rule `missing_softmax`: a loss wants log-probabilities of the classes, and gets none.

On a layer's raw scores such a loss falls without end. Under a softmax along another axis, the rows
of a batch compete with each other. With `reduction="none"`, `nll_loss` also serves as a lookup, and
a layer may weigh log-probabilities, so those are left alone.
"""

from collections.abc import Iterator

from torchlens_nb.analysis.health import describe_place
from torchlens_nb.ops.arguments import literal
from torchlens_nb.ops.table import AFFINE, CONVOLUTIONS, REARRANGES, canonical, functions
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.inspection import Inspection, by_line, number
from torchlens_nb.rules.registry import define

RULE = define(
    "missing_softmax",
    "trace",
    "A loss that expects log-probabilities gets no softmax over the classes",
    "apply log_softmax along the classes first",
    order=21,
)
_LAYERS = AFFINE | CONVOLUTIONS


@RULE.implement
def missing_softmax(look: Inspection) -> Iterator[FindingRecord]:
    losses = look.calling(functions("nll_loss ctc_loss"))
    faults = {op.index: text for op in losses if (text := _fault(look, op))}
    for ops in by_line(look.ops[index] for index in faults):
        what = f"{ops[0].func} gets no log-probabilities of the classes"
        yield look.finding(RULE, what, ops=ops, evidence=faults[ops[0].index])


def _fault(look: Inspection, loss: OpRecord) -> str:
    given = look.operand(loss, "input") or look.operand(loss, "log_probs")
    source = look.source_of(given, REARRANGES)
    if not (given and given.shape and source) or literal(loss, "reduction") == "'none'":
        return ""
    place, axes = describe_place(look.recording, source), len(given.shape)
    if source.func in _LAYERS:
        above = look.source_of(look.operand(source), REARRANGES)
        is_weighing = above is not None and canonical(above.func) in ("log_softmax", "log")
        return "" if is_weighing else f"Its input is the raw result of {place}"
    classes = axes - 1 if canonical(loss.func) == "ctc_loss" else min(1, axes - 1)
    axis = number(literal(source, "dim"))
    is_direct = source is given and canonical(source.func) == "log_softmax"
    if is_direct and axis is not None and axis % axes != classes:
        return f"{place} normalises axis {axis % axes:.0f}, and the classes are on axis {classes}"
    return ""
