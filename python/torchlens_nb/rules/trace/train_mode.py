"""The rule `train_mode`: dropout or batch statistics are active in a module in eval mode.

Its results then depend on chance or on the other rows, and look worse than the model is.
"""

from collections.abc import Iterator

from torchlens_nb.ops.arguments import literal
from torchlens_nb.ops.table import ATTENTION, DROPOUTS, REARRANGES, canonical, functions
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.inspection import Inspection, by_line, number
from torchlens_nb.rules.registry import define

RULE = define(
    "train_mode",
    "trace",
    "Dropout or batch statistics are active in eval mode",
    "pass training=self.training",
    order=30,
)


@RULE.implement
def train_mode(look: Inspection) -> Iterator[FindingRecord]:
    spans = look.usage.eval_spans
    candidates = look.calling(DROPOUTS | ATTENTION | functions("batch_norm"))
    active = [
        op
        for op in candidates
        if _drop_rate(op) or _uses_batch_statistics(look, op)
        if any(start <= op.index < stop for start, stop in spans)
    ]
    for ops in by_line(active):
        op = ops[0]
        if rate := _drop_rate(op):
            flag = "training=self.training"
            if op.func not in DROPOUTS:
                flag = "dropout_p=0 unless self.training"
            elif look.recording.module_of(op).type.endswith(("Dropout", "Dropout1d", "Dropout2d")):
                flag = ""
            yield look.finding(
                RULE,
                "Dropout is active in eval mode",
                ops=ops,
                evidence=f"It drops {rate:.0%} of the cells at random",
                advice=f"pass {flag}"
                if flag
                else "make it an attribute, so that eval() reaches it",
                rate=rate,
            )
        else:
            rows = (op.shape or (0,))[0]
            yield look.finding(
                RULE,
                "Batch statistics are used in eval mode",
                ops=ops,
                evidence=f"Each of the {rows:,} rows is normalised by the others",
                advice="keep running statistics, and pass training=self.training",
                rows=rows,
            )


def _drop_rate(op: OpRecord) -> float | None:
    if op.func in ATTENTION:
        return number(literal(op, "dropout_p"))
    training = literal(op, "training")
    return number(literal(op, "p")) if op.func in DROPOUTS and training == "True" else None


def _uses_batch_statistics(look: Inspection, op: OpRecord) -> bool:
    if canonical(op.func) != "batch_norm" or literal(op, "training") != "True":
        return False
    # Weight standardisation and hand-made instance norms borrow the kernel, with a batch of one.
    source = look.source_of(look.operand(op), REARRANGES)
    if source is None or (source.func in REARRANGES and source.args[0].param is not None):
        return False
    return bool(op.shape and op.shape[0] > 1)
