"""The rule `double_softmax`: probabilities go where logits, or their logarithms, are expected.

The loss squashes them a second time, so it cannot fall far and its gradient is small.
"""

from collections.abc import Collection, Iterator

from torchlens_nb.analysis.health import describe_place
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.inspection import (
    REARRANGES,
    Inspection,
    by_line,
    number,
    words,
)
from torchlens_nb.rules.registry import define

RULE = define(
    "double_softmax",
    "trace",
    "Probabilities go into a loss that expects logits",
    "pass the logits",
    order=20,
)

_WANT_LOGITS = words(
    "cross_entropy cross_entropy_loss binary_cross_entropy_with_logits multilabel_soft_margin_loss"
)
_WANT_LOG_PROBABILITIES = words("nll_loss kl_div ctc_loss")
_TAKE_PROBABILITIES = words("binary_cross_entropy")
_COMPARING_LOSSES = words(
    "mse_loss l1_loss smooth_l1_loss huber_loss poisson_nll_loss gaussian_nll_loss"
)
LOSSES = _WANT_LOGITS | _WANT_LOG_PROBABILITIES | _TAKE_PROBABILITIES | _COMPARING_LOSSES

_KEEP_PROBABILITIES = REARRANGES | words("clamp clip index_select dropout")
_MAKE_PROBABILITIES = words("softmax sigmoid special_expit")
# These smooth probabilities or join those of several heads, if their result stays below 1.
_MIX_PROBABILITIES = words("add mul div mean cat concat stack")
_ARITHMETIC = words("add sub rsub mul div subtract multiply divide")


@RULE.implement
def double_softmax(look: Inspection) -> Iterator[FindingRecord]:
    sources: dict[int, OpRecord] = {}
    for op in look.calling(_WANT_LOGITS | _WANT_LOG_PROBABILITIES | {"log_softmax", "log_sigmoid"}):
        if source := _probabilities(look, look.operand(op), _MAKE_PROBABILITIES):
            sources[op.index] = source
    # `Categorical(logits=...)` writes its log_softmax out.
    for op in look.calling({"logsumexp"}):
        source = _probabilities(look, look.operand(op), {"softmax"})
        if source and any(
            it.func == "sub" and op.parents[0] in it.parents for it in look.children(op)
        ):
            sources[op.index] = source
    # A loss that is written out in steps has a softmax or a sigmoid of its own.
    for op in look.calling(_WANT_LOG_PROBABILITIES | _TAKE_PROBABILITIES | {"log"}):
        own = look.source_of(look.operand(op), _KEEP_PROBABILITIES | {"log"})
        applies_one = own is not None and own.func in ("softmax", "sigmoid")
        if own and applies_one and (source := _probabilities(look, look.operand(own), {own.func})):
            sources[own.index] = source
    for ops in by_line(look.ops[index] for index in sorted(sources)):
        loss, source = ops[0], sources[ops[0].index]
        wants_log = loss.func in _WANT_LOG_PROBABILITIES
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
    if source is None or source.func in funcs:
        return source
    if not steps or source.func not in _MIX_PROBABILITIES or (source.absmax or 2) > 1.001:
        return None
    if source.func in _ARITHMETIC and not all(
        arg.op is not None or (number(arg.text) or 0) > 0 for arg in source.args
    ):
        return None
    found = [_probabilities(look, look.ops[at], funcs, steps - 1) for at in source.parents]
    return found[0] if found and all(found) else None
