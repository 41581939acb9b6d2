"""The rule `double_softmax`: probabilities go where logits, or their logarithms, are expected.

The loss squashes them a second time, so it cannot fall far and its gradient is small.
"""

from collections.abc import Collection, Iterator

from torchlens_nb.analysis.health import describe_place
from torchlens_nb.ops.table import (
    ARITHMETIC,
    JOINS,
    LOSSES_OF_LOG_PROBABILITIES,
    LOSSES_OF_LOGITS,
    REARRANGES,
    canonical,
    functions,
)
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.inspection import Inspection, by_line, number
from torchlens_nb.rules.registry import define

RULE = define(
    "double_softmax",
    "trace",
    "Probabilities go into a loss that expects logits",
    "pass the logits",
    order=20,
)

_WANT_NO_PROBABILITIES = (
    LOSSES_OF_LOGITS | LOSSES_OF_LOG_PROBABILITIES | functions("log_softmax log_sigmoid")
)
_TAKE_OWN = LOSSES_OF_LOG_PROBABILITIES | functions("binary_cross_entropy log")
_KEEP_PROBABILITIES = REARRANGES | functions("clamp dropout")
_MAKE_PROBABILITIES = ("softmax", "sigmoid")
# These smooth probabilities or join those of several heads, if their result stays below 1.
_MIX_PROBABILITIES = JOINS | functions("add mul div mean")


@RULE.implement
def double_softmax(look: Inspection) -> Iterator[FindingRecord]:
    sources: dict[int, OpRecord] = {}
    for op in look.calling(_WANT_NO_PROBABILITIES):
        if source := _probabilities(look, look.operand(op), _MAKE_PROBABILITIES):
            sources[op.index] = source
    # `Categorical(logits=...)` writes its log_softmax out.
    for op in look.calling(functions("logsumexp")):
        source = _probabilities(look, look.operand(op), {"softmax"})
        if source and any(
            canonical(it.func) == "sub" and op.parents[0] in it.parents for it in look.children(op)
        ):
            sources[op.index] = source
    # A loss that is written out in steps has a softmax or a sigmoid of its own.
    for op in look.calling(_TAKE_OWN):
        own = look.source_of(look.operand(op), _KEEP_PROBABILITIES | {"log"})
        applies_one = own is not None and canonical(own.func) in _MAKE_PROBABILITIES
        if (
            own
            and applies_one
            and (source := _probabilities(look, look.operand(own), {canonical(own.func)}))
        ):
            sources[own.index] = source
    for ops in by_line(look.ops[index] for index in sorted(sources)):
        loss, source = ops[0], sources[ops[0].index]
        wants_log = loss.func in LOSSES_OF_LOG_PROBABILITIES
        largest = (look.operand(loss) or source).absmax or source.absmax or 1.0
        yield look.finding(
            RULE,
            f"Probabilities go into {loss.func}, which expects "
            + ("log-probabilities" if wants_log else "logits"),
            ops=ops,
            evidence=f"Its input comes from {describe_place(look.recording, source)}, and lies "
            f"between 0 and {largest:.3g}",
            advice=f"use log_softmax in place of that {source.func}"
            if wants_log
            else f"remove that {source.func} and pass the logits",
            largest=largest,
        )


def _probabilities(
    look: Inspection, value: OpRecord | None, funcs: Collection[str], steps: int = 3
) -> OpRecord | None:
    """The call of one of these functions whose probabilities this value holds."""
    source = look.source_of(value, _KEEP_PROBABILITIES)
    if source is None or canonical(source.func) in funcs:
        return source
    if not steps or source.func not in _MIX_PROBABILITIES or (source.absmax or 2) > 1.001:
        return None
    if source.func in ARITHMETIC and not all(
        arg.op is not None or (number(arg.text) or 0) > 0 for arg in source.args
    ):
        return None
    found = [_probabilities(look, look.ops[at], funcs, steps - 1) for at in source.parents]
    return found[0] if found and all(found) else None
