"""The verdict: whether a run was healthy and, if not, where the harm began.

Capture follows each non-finite cell forward from the op where it began, its origin. An origin is
harmful when its cells reach a result or decide something; all other non-finite values are quiet.
"""

from dataclasses import dataclass
from typing import Literal

from torchlens_nb.analysis import gradients
from torchlens_nb.capture.functions import UNINITIALISED
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Cause, NonFinite, OpRecord

Status = Literal["healthy", "nonfinite", "failed", "unchecked"]
QuietReason = Literal["intended mask", "uninitialised memory", "discarded by the model"]


@dataclass(frozen=True)
class Verdict:
    """The facts behind `log.health`. Ops are given by position. No text here quotes a value."""

    status: Status
    # The first line of everything shown, and the lines that follow it.
    headline: str
    details: tuple[str, ...]
    # What the non-finite check covered, for the PROOF row.
    coverage: str
    first_bad: int | None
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


def describe_place(recording: Recording, op: OpRecord) -> str:
    """An op with its module and line, such as `linear_2_3 in head (model.py:12)`."""
    module = recording.module_of(op).address
    text = f"{op.label} in {module}" if module else op.label
    return f"{text} ({op.source.brief})" if op.source else text


def _assess(recording: Recording) -> Verdict:
    document = recording.document
    ops = document.ops
    harm = _harm(recording)
    roots = [index for index in harm if not any(parent in harm for parent in ops[index].parents)]
    frontier = {
        near for root in roots for near in (root, *ops[root].parents, *recording.children[root])
    }
    quiet = {op.index: _quiet_reason(ops, op.nonfinite) for op in ops if op.nonfinite}
    quiet = {index: reason for index, reason in quiet.items() if index not in harm}
    first_bad = min(harm, default=None)
    checked = sum(op.check in ("finite", "nonfinite") for op in ops)
    unchecked = sum(op.check == "unchecked" and op.kind != "failed" for op in ops)
    coverage = f"{checked:,} of {checked + unchecked:,} floating ops checked"

    status: Status
    lines: list[str] = []
    cause = None
    if document.failure:
        failed = ops[document.failure.op]
        lines.append(f"Failed: {document.failure.type} at {describe_place(recording, failed)}")
    backward = gradients.gradient_verdict(recording)
    if first_bad is not None:
        found = ops[first_bad].nonfinite
        assert found is not None
        # When an optimiser meets a bad gradient, the backward pass is where it began.
        from_gradient = found.cause and document.params[found.cause.param].address.endswith(".grad")
        if not (from_gradient and backward and not backward.ok):
            cause = found.cause
            lines += _describe_fault(recording, ops[first_bad], found, len(harm))
    if backward and not backward.ok and not lines:
        status, first_bad = "nonfinite", backward.first_bad
        if first_bad is not None:
            frontier = {first_bad, *ops[first_bad].parents, *recording.children[first_bad]}
    elif lines:
        status = "failed" if document.failure else "nonfinite"
    elif not ops:
        status = "unchecked"
        lines.append("Not checked: no torch op ran on this thread")
    elif any(op.check == "unchecked" and op.kind == "output" for op in ops) or (
        unchecked and not checked
    ):
        status = "unchecked"
        lines.append(f"Not checked: {unchecked:,} floating ops have no values to check")
    else:
        status = "healthy"
        lines.append(f"Healthy: no {'harmful ' if quiet else ''}NaN or infinity")
    if backward:
        lines += (backward.headline, *backward.details)
    return Verdict(
        status,
        lines[0],
        tuple(lines[1:]),
        coverage,
        first_bad,
        cause,
        tuple(sorted(frontier)),
        frozenset(harm),
        quiet,
    )


def _harm(recording: Recording) -> set[int]:
    """The ops through which non-finite cells travel from an origin to where they matter."""
    document = recording.document
    ops = document.ops
    unfinished = document.open_ended or document.failure is not None
    wanted: dict[int, set[int]] = {}
    harm: set[int] = set()
    for op in reversed(ops):
        origins = wanted.pop(op.index, set())
        held = set(op.nonfinite.origins) if op.nonfinite else set()
        if op.kind == "output":
            origins |= held
        elif unfinished and held and _is_loose_end(recording, op):
            origins |= {origin for origin in held if ops[origin].func not in UNINITIALISED}
        origins = (origins & held) | set(op.harmed_by)
        if origins & held:
            harm.add(op.index)
        if origins:
            for parent in op.parents:
                wanted.setdefault(parent, set()).update(origins)
    return harm


def _is_loose_end(recording: Recording, op: OpRecord) -> bool:
    ops = recording.document.ops
    return all(ops[child].kind == "failed" for child in recording.children[op.index])


def _quiet_reason(ops: list[OpRecord], found: NonFinite) -> QuietReason:
    if not found.origins:
        return "intended mask"
    if all(ops[origin].func in UNINITIALISED for origin in found.origins):
        return "uninitialised memory"
    return "discarded by the model"


def _describe_fault(recording: Recording, op: OpRecord, found: NonFinite, spread: int) -> list[str]:
    document = recording.document
    headline = f"{'NaN' if found.nan else 'Infinity'} began at {describe_place(recording, op)}"
    if found.cause:
        param = document.params[found.cause.param]
        cell = f"{param.address}{list(found.cause.index) if found.cause.index else ''}"
        headline += f": {param.kind} {cell} is {found.cause.value}"
    elif op.intervention:
        headline += f": after the intervention {op.intervention}"
    elif op.kind == "input":
        cell = f"{op.name}{list(found.first) if found.first else ''}"
        headline += f": the input {cell} is not finite"
    elif found.mask is not None and found.nan:
        headline += f": its cause is the mask from {document.ops[found.mask].label}"
    elif op.func in UNINITIALISED:
        headline += ": uninitialised memory was used"
    counts = {"NaN": found.nan, "+inf": found.posinf, "-inf": found.neginf}
    cells = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    lines = [headline]
    if op.source and op.source.text:
        lines.append(op.source.text)
    lines.append(
        f"{cells} in {op.dtype}{list(op.shape or ())}, first at {list(found.first)}; "
        f"{spread:,} op{'s' if spread != 1 else ''} affected"
    )
    return lines
