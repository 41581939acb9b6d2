"""Which non-finite values did harm, from the document alone.

Capture follows each non-finite cell forward from the op where it began, its origin. An origin is
harmful when its cells reach a result or decide something, and always when they come from a damaged
weight. The exception is the overflow that a loss scaler provokes on purpose and then throws away.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from torchlens_nb.analysis.wording import is_gradient
from torchlens_nb.capture.nonfinite.origins import MAX_ORIGINS
from torchlens_nb.capture.nonfinite.weight_uses import NOT_READING
from torchlens_nb.ops.table import LOOKUPS, TESTS, UNINITIALISED, canonical
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document, OpRecord

# The kernel with which `GradScaler` looks for an overflow, which makes it skip the step.
UNSCALE = "amp_foreach_non_finite_check_and_unscale"


@dataclass(frozen=True)
class SkippedStep:
    # None when the trace does not hold it.
    scale: float | None
    origins: frozenset[int]


@dataclass(frozen=True)
class Harm:
    # Every op that holds non-finite cells or was shaped by some, harmful or not.
    touched: tuple[int, ...]
    ops: frozenset[int]
    first: int | None
    # Whether that op only read a bad gradient, as an optimizer does.
    is_from_gradient: bool
    skipped_step: SkippedStep | None


def harm_of(recording: Recording) -> Harm:
    return recording.memo(_assess)


def harmful_ops(
    recording: Recording,
    touched: tuple[int, ...],
    excused: Container[int] = (),
    also: Mapping[int, set[int]] | None = None,
) -> set[int]:
    """The ops through which non-finite cells travel from an origin to where they matter.

    Cells of the `excused` origins matter nowhere. `also` gives, by op, origins that matter there.
    """
    document = recording.document
    ops = document.ops
    unfinished = document.open_ended or document.failure is not None
    from_weights = {index for index in touched if _reads_damaged_weight(document, ops[index])}
    stored = {param.fault.op for param in document.params if param.fault and param.fault.written}
    wanted = {index: set(origins) for index, origins in (also or {}).items()}
    harm: set[int] = set()
    for index in reversed(touched):
        op = ops[index]
        held = set(op.nonfinite.origins) if op.nonfinite else set()
        origins = wanted.pop(index, set()) | (held & from_weights)
        if op.kind == "output" or index in stored:
            origins |= held
        elif unfinished and held and _is_loose_end(recording, op):
            origins |= {origin for origin in held if not _may_be_unfilled(ops, origin)}
        # Resizing a buffer stores nothing in it: the cells are its old ones, or uninitialised.
        shaped = () if op.func.startswith("resize") else op.harmed_by
        origins = {origin for origin in (*(origins & held), *shaped) if origin not in excused}
        if origins & held:
            harm.add(index)
        for parent in op.parents if origins else ():
            if found := ops[parent].nonfinite:
                # A value with this many origins names only the earliest.
                crowded = len(held) > MAX_ORIGINS
                wanted.setdefault(parent, set()).update(found.origins if crowded else origins)
    return harm


def _assess(recording: Recording) -> Harm:
    document = recording.document
    ops = document.ops
    touched = tuple(op.index for op in ops if op.nonfinite or op.harmed_by)
    skipped = _skipped_step(recording, touched)
    harm = harmful_ops(recording, touched, skipped.origins if skipped else ())
    at_weights = {param.fault.op for param in document.params if param.fault}
    # A bad row that a lookup never touched cannot be the cause of what follows it.
    idle = {at for at in at_weights if ops[at].func in LOOKUPS and not ops[at].nonfinite}
    first = min((harm | at_weights) - idle or idle, default=None)
    from_gradient = first is not None and _reads_gradient(document, ops[first])
    return Harm(touched, frozenset(harm | at_weights), first, from_gradient, skipped)


def _reads_damaged_weight(document: Document, op: OpRecord) -> bool:
    cause = op.nonfinite and op.nonfinite.cause
    if not cause:
        return False
    param = document.params[cause.param]
    # The files of the first release have causes, but no faults.
    is_used_nan = cause.value == "nan" and param.kind != "constant" and op.func not in NOT_READING
    return is_used_nan or param.fault is not None


def _reads_gradient(document: Document, op: OpRecord) -> bool:
    """Whether the op's bad cells were already in a `.grad` that it read or wrote."""
    if op.nonfinite is None or op.index not in op.nonfinite.origins or op.reason:
        return False
    cause = op.nonfinite.cause
    read = [cause.param] if cause else [arg.param for arg in op.args if arg.param is not None]
    return any(is_gradient(document.params[index]) for index in read)


def _may_be_unfilled(ops: list[OpRecord], index: int) -> bool:
    """A kernel from outside torch need not fill all of the memory that it is given."""
    op = ops[index]
    if op.kind == "opaque" and op.mutates is not None:
        while (place := op.aliases if op.mutates is None else op.mutates) is not None:
            if (source := op.args[place].op) is None:
                break
            op = ops[source]
    return op.func in UNINITIALISED


def _is_loose_end(recording: Recording, op: OpRecord) -> bool:
    """Whether nothing went on to use it. A test of it that led to an exception is no use."""
    document = recording.document
    children = (document.ops[child] for child in recording.children[op.index])
    return all(
        child.kind == "failed" or (document.failure is not None and child.func in TESTS)
        for child in children
    )


def _skipped_step(recording: Recording, touched: tuple[int, ...]) -> SkippedStep | None:
    """A step that a loss scaler skipped, if nothing but the scale made its gradients overflow."""
    document = recording.document
    ops = document.ops
    checks = [ops[at] for at in touched if ops[at].func == UNSCALE and ops[at].nonfinite]
    if not checks or any(op.grad and op.grad.singular for op in ops):
        return None
    # No scaler has thrown away the gradients of what ran after its last look.
    if any(op.grad and op.grad.began_here for op in ops[checks[-1].index :]):
        return None
    check = checks[0]
    origins = {index for index in touched if _reads_gradient(document, ops[index])}
    # The scaled loss itself can overflow, although the loss is finite.
    for seed in document.backward.seeds if document.backward else ():
        if canonical(ops[seed].func) == "mul" and not any(
            ops[at].nonfinite for at in ops[seed].parents
        ):
            origins.add(seed)
    if min(harmful_ops(recording, touched, origins), default=len(ops)) < check.index:
        return None
    for param in document.params:
        if param.fault and param.fault.written:
            found = ops[param.fault.op].nonfinite
            if found and not origins.isdisjoint(found.origins):
                return None
    return SkippedStep(_scale(document, check), frozenset(origins))


def _scale(document: Document, check: OpRecord) -> float | None:
    """The scaler divides the scale out, or else leaves that to a fused optimizer."""

    def magnitude(op: OpRecord, name: str) -> float | None:
        found = (arg.op for arg in op.args if arg.name == name and arg.op is not None)
        return next((document.ops[index].absmax for index in found), None)

    inverse = magnitude(check, "2")
    if inverse != 1:
        return 1 / inverse if inverse else None
    fused = (op for op in document.ops[check.index :] if op.func.startswith("fused_"))
    return next((magnitude(op, "grad_scale") or inverse for op in fused), inverse)
