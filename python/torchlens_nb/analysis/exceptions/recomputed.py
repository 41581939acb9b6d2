"""Explains a failure while a checkpoint is recomputed, by how that differs from the first pass."""

from itertools import islice

from torchlens_nb.analysis.exceptions.clues import at_line, clue_at, tensors_of
from torchlens_nb.capture.listeners.backward import RecomputedCall, TensorType
from torchlens_nb.capture.listeners.failures import FailureFacts
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Clue, Failure, OpRecord, ParamRecord, RootCause
from torchlens_nb.records.wording import counted

Pairs = list[tuple[RecomputedCall, OpRecord | None]]

# How many ops of the first pass may lie between two that are recomputed, as in attention.
_GAP = 48
# How many earlier runs of the first line are tried as the start of the checkpoint.
_STARTS = 64
_ADVICE = "A checkpointed function must do the same twice; look for a cache or a flag that changed"


def explain_recomputation(
    recording: Recording, failure: Failure, facts: FailureFacts
) -> RootCause | None:
    node = facts.node
    if node is None or not (node.recomputed and facts.in_checkpoint):
        return None
    pairs = _pairs(recording.document.ops, node.recomputed, node.op)
    last, op = pairs[-1]
    raised = last.results is None and failure.type != "CheckpointError"
    clues = []
    if raised:
        summary = f"{op.label if op else last.func} raised while a checkpoint was recomputed"
        clues.append(_clue(recording, last, op, "raised in the recomputation"))
        if op:
            changes = _operand_changes(recording, last, op)
            clues += map(Clue, changes or ["Its operands have their first shapes and dtypes"])
    elif failure.type == "CheckpointError":
        summary = "a checkpoint was recomputed, and did not do what it did in the first pass"
    else:
        summary = f"the code{at_line(facts.raised_at)} raised while a checkpoint was recomputed"
        clues.append(Clue(f"It was raised{at_line(facts.raised_at)}", facts.raised_at))
    difference = _first_difference(recording, pairs[: -1 if raised else None])
    if not (difference or clues):
        difference = [_clue(recording, *pairs[0], "is where the checkpoint starts")]
    return RootCause(summary, (*clues, *difference, Clue(_ADVICE)))


def _pairs(ops: list[OpRecord], calls: list[RecomputedCall], inside: int | None) -> Pairs:
    """Each call with its op of the first pass. Layers share lines, so their weights count too."""
    places = {(op.func, op.source) for op in ops}
    first = next((it for it in calls if (it.func, it.source) in places), calls[0])
    before = ops if inside is None else ops[: inside + 1]
    starts = (op.index for op in reversed(before) if _is_same(first, op))

    def paired_from(start: int) -> Pairs:
        pairs: Pairs = []
        for call in calls:
            op = next((op for op in ops[start : start + _GAP] if _is_same(call, op)), None)
            pairs.append((call, op))
            start = op.index + 1 if op else start
        return pairs

    def likeness(pairs: Pairs) -> int:
        return sum(1 + (call.params <= {arg.param for arg in op.args}) for call, op in pairs if op)

    return max(map(paired_from, [*islice(starts, _STARTS)] or [len(ops)]), key=likeness)


def _is_same(call: RecomputedCall, op: OpRecord) -> bool:
    return op.func == call.func and op.source == call.source and not op.result


def _first_difference(recording: Recording, pairs: Pairs) -> list[Clue]:
    for call, op in pairs:
        if op is None:
            # A cast that leaves a weight as it is has no op.
            if call.results and not (call.params and call.results == call.operands[:1]):
                return [_clue(recording, call, None, "runs only in the recomputation")]
        elif call.results and call.results[0] != _type_of(op):
            text = f"is the first to differ: it {_change(call.results[0], _type_of(op), 'gives')}"
            return [clue_at(recording, op, text), *map(Clue, _operand_changes(recording, call, op))]
    return []


def _operand_changes(recording: Recording, call: RecomputedCall, op: OpRecord) -> list[str]:
    args = tensors_of(op)
    if len(args) != len(call.operands):
        return [f"It gets {counted(len(call.operands), 'tensor')}, and got {len(args)} at first"]
    return [
        f"Its operand {arg.name} {_change(now, before, 'is')}"
        for arg, now in zip(args, call.operands, strict=True)
        if now != (before := _type_of(recording.record_of(arg)))
    ]


def _change(now: TensorType, before: TensorType, verb: str) -> str:
    new, old = (
        f"{it.dtype}{list(it.shape or ())}" + f" on {it.device}" * (now.device != before.device)
        for it in (now, before)
    )
    return f"{verb} {new}, against {old} in the first pass"


def _type_of(record: OpRecord | ParamRecord) -> TensorType:
    return TensorType(record.dtype, record.shape, record.device)


def _clue(recording: Recording, call: RecomputedCall, op: OpRecord | None, text: str) -> Clue:
    if op:
        return clue_at(recording, op, text)
    return Clue(f"{call.func}{at_line(call.source)} {text}", call.source)
