"""The verdict: whether a run was healthy and, if not, where the harm began and why.

`harm.py` decides which non-finite values matter. All others are quiet, for a stated reason.
"""

from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from torchlens_nb.analysis.gradients import gradient_verdict
from torchlens_nb.analysis.harm import Harm, harm_of, harmful_ops
from torchlens_nb.analysis.wording import (
    describe_operand,
    describe_param,
    describe_place,
    evidence_lines,
    listed,
    source_lines,
    subscripted,
)
from torchlens_nb.ops.table import UNINITIALISED
from torchlens_nb.records.counts import nonfinite_text
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import BadNumber, Cause, Document, Failure, OpRecord
from torchlens_nb.records.wording import counted, plural

__all__ = ["QuietReason", "Status", "Verdict", "describe_place", "verdict_of"]

Status = Literal["healthy", "nonfinite", "failed", "unchecked"]
QuietReason = Literal[
    "intended mask", "uninitialised memory", "discarded by the model", "skipped by the loss scaler"
]

# By the code of its notice, what the check has not seen.
_GAPS = {
    "weights_unchecked": "some weights",
    "gradients_elsewhere": "the gradients made on other threads",
    "opaque": "the inside of opaque ops",
    "other_thread": "the ops on other threads",
    "parameters_gone": "the weights",
    "halted": "the rest of the run",
    "scaler_cause_unknown": "whether a smaller loss scale would help",
}


@dataclass(frozen=True)
class Verdict:
    """The facts behind `log.health`. Ops are given by position.

    The headline quotes no value. The details quote only what the document holds, so those of a
    document without values have none.
    """

    status: Status
    # The first line of everything shown, and the lines that follow it.
    headline: str
    details: tuple[str, ...]
    # What the non-finite check covered, for the PROOF row.
    coverage: str
    first_bad: int | None
    # The parameter, buffer or constant that was already bad when `first_bad` read it.
    cause: Cause | None
    frontier: tuple[int, ...]
    harmful: frozenset[int]
    quiet: dict[int, QuietReason]

    @property
    def ok(self) -> bool | None:
        return None if self.status == "unchecked" else self.status == "healthy"

    def __str__(self) -> str:
        return "\n".join((self.headline, *self.details))


def verdict_of(recording: Recording) -> Verdict:
    return recording.memo(_assess)


def _assess(recording: Recording) -> Verdict:
    document = recording.document
    ops = document.ops
    harm, backward = harm_of(recording), gradient_verdict(recording)
    harmful, first_bad, in_forward = harm.ops, harm.first, harm.first is not None
    if backward and not backward.ok and (first_bad is None or harm.is_from_gradient):
        first_bad, in_forward = backward.first_bad, False
        if first_bad is not None and (origin := backward.forward_origin) is not None:
            also = {index: {origin} for index in (first_bad, *ops[first_bad].parents)}
            harmful |= harmful_ops(recording, harm.touched, also=also)
            first_bad, in_forward = origin, origin != first_bad
    roots = {index for index in harmful if harmful.isdisjoint(ops[index].parents)}
    if not in_forward and first_bad is not None:
        roots = {first_bad}
    frontier = {
        near for root in roots for near in (root, *ops[root].parents, *recording.children[root])
    }
    quiet = {
        index: _quiet_reason(ops, index, harm)
        for index in harm.touched
        if ops[index].nonfinite and index not in harmful
    }
    checks = Counter(map(attrgetter("check"), ops))
    checked = checks["finite"] + checks["nonfinite"]
    unchecked = checks["unchecked"] - (document.failure is not None)

    status: Status = "failed" if document.failure else "nonfinite"
    lines = _describe_failure(recording, document.failure) if document.failure else []
    cause = None
    if in_forward and first_bad is not None:
        cause = _cause(document, ops[first_bad])
        lines += _describe_fault(recording, ops[first_bad], cause, len(harmful))
        lines += _describe_hiding(recording, harm, first_bad)
    number = document.bad_number
    if not lines and number and number.value != "-inf":
        lines += _describe_number(number)
    if not lines and (backward is None or backward.ok):
        status, headline = _without_fault(document, checked, unchecked, bool(quiet or number))
        if harm.skipped_step and status == "healthy":
            headline += "; GradScaler skipped the step"
        lines.append(headline)
    gradients = [backward.headline, *backward.details] if backward else []
    weights = _describe_weights(document, cause)
    lines += weights + gradients if in_forward else gradients + weights
    return Verdict(
        status,
        lines[0],
        tuple(lines[1:]),
        f"{checked:,} of {checked + unchecked:,} floating ops checked",
        first_bad,
        cause,
        tuple(sorted(frontier)),
        harmful,
        quiet,
    )


def _without_fault(
    document: Document, checked: int, unchecked: int, any_quiet: bool
) -> tuple[Status, str]:
    codes = {notice.code for notice in document.notices}
    count = counted(unchecked, "floating op")
    if not document.ops:
        return "unchecked", "Not checked: no torch op ran on this thread"
    if not codes.isdisjoint(("check_failed", "recording_failed", "device_lost")):
        return "unchecked", "Not checked in full: part of the check failed; the rest found no fault"
    if unchecked and (
        not checked or any(op.check == "unchecked" and op.kind == "output" for op in document.ops)
    ):
        return (
            "unchecked",
            f"Not checked: {count} {plural(unchecked, 'has', 'have')} no values to check",
        )
    headline = f"Healthy: no {'harmful ' if any_quiet else ''}NaN or infinity"
    left_out = [count] * bool(unchecked) + [what for code, what in _GAPS.items() if code in codes]
    if left_out:
        headline += f" in what was checked, which leaves out {' and '.join(left_out)}"
    return "healthy", headline


def _quiet_reason(ops: list[OpRecord], index: int, harm: Harm) -> QuietReason:
    found = ops[index].nonfinite
    if not (found and found.origins):
        return "intended mask"
    if harm.skipped_step and harm.skipped_step.origins.issuperset(found.origins):
        return "skipped by the loss scaler"
    if all(ops[origin].func in UNINITIALISED for origin in found.origins):
        return "uninitialised memory"
    return "discarded by the model"


def _cause(document: Document, op: OpRecord) -> Cause | None:
    if op.nonfinite and op.nonfinite.cause:
        return op.nonfinite.cause
    for index, param in enumerate(document.params):
        if (fault := param.fault) and fault.op == op.index and not fault.written:
            return Cause(index, fault.index, fault.value)
    return None


def _describe_failure(recording: Recording, failure: Failure) -> list[str]:
    document = recording.document
    op = document.ops[failure.op]
    headline = f"Failed: {failure.type} at {describe_place(recording, op)}"
    if explanation := failure.explanation:
        lines = [f"{headline}: {explanation.summary}"]
        for clue in explanation.clues:
            lines += [clue.text, *source_lines(clue)]
        return lines
    if (overwrite := failure.overwrite) is None:
        return [
            headline + (f": {op.reason.text}" if op.reason else ""),
            *evidence_lines(document, op),
        ]
    saver, writer = document.ops[overwrite.saved_by], document.ops[overwrite.written_by]
    tensor = "its result"
    if overwrite.operand is not None:
        tensor = describe_operand(document, saver.args[overwrite.operand])
    inside = f", inside {saver.autograd_function}" if saver.autograd_function else ""
    return [
        f"{headline}: {writer.label} overwrote a tensor that {saver.label} had saved",
        f"{describe_place(recording, saver)} saved {tensor} for the backward pass{inside}",
        f"{describe_place(recording, writer)} then wrote to it in place",
        *source_lines(writer),
    ]


def _describe_fault(
    recording: Recording, op: OpRecord, cause: Cause | None, spread: int
) -> list[str]:
    document, place = recording.document, describe_place(recording, op)
    found = op.nonfinite
    blamed = cause and f"{describe_param(document, cause.param, cause.index)} is {cause.value}"
    at_weight = any(param.fault and param.fault.op == op.index for param in document.params)
    if found is None or (at_weight and op.index not in found.origins):
        # The op's result does not show the fault, which is in a weight that it read or wrote.
        if cause:
            is_operand = any(arg.param == cause.param for arg in op.args)
            whose = "of" if is_operand else "that Python read near"
            headline = f"{_noun(cause.value == 'nan')} in a weight {whose} {place}: {blamed}"
        else:
            index, fault = next(
                (index, param.fault)
                for index, param in enumerate(document.params)
                if param.fault and param.fault.op == op.index
            )
            written = f"it wrote {fault.value} to {describe_param(document, index, fault.index)}"
            headline = f"{_noun(fault.value == 'nan')} began at {place}: {written}"
        unseen = [] if found else [f"The result of {op.label} does not show it"]
        return [headline, *source_lines(op), *unseen]
    why, evidence = "", []
    if blamed:
        why = blamed
    elif op.intervention:
        why = f"after the intervention {op.intervention}"
    elif op.kind == "input":
        why = f"the input {subscripted(op.name, found.first)} is not finite"
    elif op.func == "buffer" and op.name:
        # TorchLens records the reading of a buffer as an op.
        why = f"buffer {subscripted(op.name, found.first)} is not finite"
    elif op.reason:
        why, evidence = op.reason.text, evidence_lines(document, op)
    elif found.mask is not None and found.mask != op.index:
        why = f"its cause is the mask from {document.ops[found.mask].label}"
    elif op.func in UNINITIALISED:
        why = "uninitialised memory was used"
    first = f", first at {list(found.first)}" if found.first else ""
    return [
        f"{_noun(found.nan > 0)} began at {place}{why and ': '}{why}",
        *source_lines(op),
        *evidence,
        f"{nonfinite_text(found)} in {op.dtype}{list(op.shape or ())}{first}; "
        f"{counted(spread, 'op')} affected",
    ]


def _describe_number(number: BadNumber) -> list[str]:
    name = subscripted(f"the result{number.path}", number.index)
    lines = [f"{_noun(number.value == 'nan')} began outside torch: {name} is {number.value}"]
    if read := number.read_at:
        lines += [f"Python or NumPy first took values from torch at {read.brief}", read.text]
    return [line for line in lines if line]


def _describe_hiding(recording: Recording, harm: Harm, origin: int) -> list[str]:
    """Finite numbers after a fault are a puzzle, unless the op that made them is named."""
    for index in harm.touched:
        op = recording.document.ops[index]
        if op.check == "finite" and op.kind == "op" and origin in op.harmed_by:
            return [f"{describe_place(recording, op)} hides it, by turning it into finite numbers"]
    return []


def _describe_weights(document: Document, cause: Cause | None) -> list[str]:
    """The damaged parameters and buffers, in the order in which the run met them."""
    faults = [(index, param.fault) for index, param in enumerate(document.params) if param.fault]
    read, written = [], []
    for index, fault in sorted(faults, key=lambda pair: pair[1].op):
        cell, op = describe_param(document, index, fault.index), document.ops[fault.op]
        if fault.written:
            written.append(f"{cell} became {fault.value} at {op.label}")
        elif cause is None or cause.param != index:
            read.append(f"{cell} is {fault.value}")
    return listed("Also damaged", read) + listed("Damaged by the run", written)


def _noun(is_nan: bool) -> str:
    return "NaN" if is_nan else "Infinity"
