"""The verdict on the backward pass, from the document alone.

A non-finite gradient is harmful when it reaches a parameter or an input. One that is dropped on
the way, as `relu` drops that of a `sqrt` after it, is only mentioned.
"""

from dataclasses import dataclass

from torchlens_nb.analysis.contributions import Quantity
from torchlens_nb.analysis.harm import SkippedStep, harm_of
from torchlens_nb.analysis.wording import describe_place, evidence_lines, listed, source_lines
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord


@dataclass(frozen=True)
class GradientVerdict:
    ok: bool
    # The op whose derivative made the first non-finite gradient, in the order of the backward pass.
    first_bad: int | None
    headline: str
    details: tuple[str, ...]
    # When that derivative used a value that was already not finite: the op where this began.
    forward_origin: int | None = None


def gradient_verdict(recording: Recording) -> GradientVerdict | None:
    return None if recording.document.backward is None else recording.memo(_assess)


def spoiled_leaves(recording: Recording) -> list[Quantity]:
    """The parameters, inputs and other leaves whose gradient is not finite, if that is harm.

    In a run that trains parameters, it is no harm when only tracked inputs have such gradients, as
    soft labels with a zero do. A plain backward pass would not compute those.
    """
    document, leaves = recording.document, _nonfinite_leaves(recording)
    tracked = {Quantity("op", at) for at in document.backward.tracked} if document.backward else ()
    trains = any(param.grad for param in document.params)
    return [] if trains and all(leaf in tracked for leaf in leaves) else leaves


def _nonfinite_leaves(recording: Recording) -> list[Quantity]:
    document = recording.document
    ops = document.ops
    params = [i for i, param in enumerate(document.params) if param.grad and param.grad.nonfinite]
    leaves = [
        op.index
        for op in ops
        if op.grad and op.grad.nonfinite and op.kind != "output" and not op.autograd_function
        if not any(ops[parent].requires_grad for parent in op.parents)
        if not any(a.param is not None and document.params[a.param].requires_grad for a in op.args)
    ]
    return [*(Quantity("param", i) for i in params), *(Quantity("op", i) for i in leaves)]


def _assess(recording: Recording) -> GradientVerdict:
    document = recording.document
    ops, harm = document.ops, harm_of(recording)
    trainable = [p for p in document.params if p.kind == "parameter" and p.requires_grad]
    # The weights behind a cut did get gradients in the run itself.
    unreached = () if recording.has_notice("cut_graph") else trainable
    missing = listed("No gradient reached", [p.address for p in unreached if p.grad is None])
    origins = [op for op in reversed(ops) if op.grad and op.grad.began_here]
    spoiled = _names(recording, spoiled_leaves(recording))
    if harm.skipped_step:
        headline, *where = _describe_skip(recording, harm.skipped_step, origins)
        return GradientVerdict(True, None, headline, (*where, *missing))
    details = []
    forward_origin = None
    if spoiled and _follows_forward_fault(recording, origins):
        [headline] = listed("Non-finite gradient in", spoiled)
        first_bad = origins[0].index if origins else None
        return GradientVerdict(False, first_bad, headline, tuple(missing))
    if origins:
        forward_origin = _forward_origin(ops, origins[0])
        headline, *details = _describe_origin(recording, origins[0], forward_origin)
        roots = (_forward_origin(ops, op) for op in origins)
        distinct = {
            op.index if r is None else r: None for op, r in zip(origins, roots, strict=True)
        }
        details += listed("It also began at", [ops[index].label for index in distinct][1:])
    elif spoiled:
        headline = "NaN or infinite gradient, from a step that was not recorded"
    elif document.failure:
        return GradientVerdict(True, None, "Gradients may be incomplete: the run failed", ())
    elif not any(op.grad and op.device != "meta" for op in ops):
        headline = "Gradients were not checked: no recorded op has gradient values"
    elif recording.has_notice("gradients_elsewhere"):
        headline = "Gradients are not all known: a backward pass ran on another thread"
    elif tracked := _names(recording, _nonfinite_leaves(recording)):
        headline = "The gradients of the parameters are finite"
        details += listed("Non-finite gradient in inputs that require none", tracked)
    else:
        quiet = [op.label for op in ops if op.grad and op.grad.nonfinite]
        headline = f"Gradients are finite{' where it matters' if quiet else ''}"
        details += listed("Non-finite but dropped before any parameter or input", quiet)
    details += listed("Non-finite gradient in", spoiled) + missing
    zero = [p.address for p in trainable if p.grad and not (p.grad.norm != 0 or spoiled)]
    details += listed("The gradient is all zero for", zero)
    first_bad = origins[0].index if origins else None
    return GradientVerdict(not spoiled, first_bad, headline, tuple(details), forward_origin)


def _names(recording: Recording, leaves: list[Quantity]) -> list[str]:
    records = (leaf.record(recording) for leaf in leaves)
    return [it.name or it.label if isinstance(it, OpRecord) else it.address for it in records]


def _follows_forward_fault(recording: Recording, origins: list[OpRecord]) -> bool:
    """Whether harm was done before the backward pass that went bad, which it then explains."""
    harm, backward = harm_of(recording), recording.document.backward
    if harm.first is None or harm.is_from_gradient or backward is None:
        return False
    earliest = origins[-1].index if origins else 0
    return harm.first <= min((at for at in backward.seeds if at >= earliest), default=harm.first)


def _forward_origin(ops: list[OpRecord], op: OpRecord) -> int | None:
    """Where the non-finite cells began that this op's derivative was computed from, if any."""
    used = (ops[index].nonfinite for index in (*op.parents, op.index))
    return min((origin for found in used if found for origin in found.origins), default=None)


def _describe_origin(recording: Recording, op: OpRecord, forward_origin: int | None) -> list[str]:
    ops, place = recording.document.ops, describe_place(recording, op)
    if forward_origin not in (None, op.index):
        return [
            "The forward pass discards those cells, but they ruin the gradients: "
            f"the backward of {place} uses them"
        ]
    headline = f"NaN or infinite gradient began at {place}"
    if op.autograd_function:
        headline += f", in the backward of {op.autograd_function}"
    lines = [headline, *source_lines(op)]
    used = (ops[index] for index in (*op.parents, op.index))
    if already := next((each for each in used if each.nonfinite), None):
        why = f": {op.reason.text}" if op.reason else ""
        lines.append(f"{already.label} was already not finite in the forward pass{why}")
        lines += evidence_lines(recording.document, op)
    elif op.grad and not op.grad.nonfinite:
        spoiler = "its derivative"
        if recording.has_notice("gradient_hook"):
            spoiler += " or a hook"
        lines.append(f"{op.label} received a finite gradient and {spoiler} spoiled it")
    return lines


def _describe_skip(recording: Recording, step: SkippedStep, origins: list[OpRecord]) -> list[str]:
    scale = "the loss scale"
    if step.scale is not None:
        scale = f"scale {step.scale:{'.0f' if 100 <= step.scale < 1e9 else '.6g'}}"
    labels = [op.label for op in origins[:1]]
    if not origins or recording.has_notice("scaler_cause_unknown"):
        headline = f"GradScaler skipped the step: the gradients were not finite at {scale}"
        return [headline, *listed("That began in the backward of", labels)]
    return [
        f"GradScaler skipped the step, as it is meant to: the gradients overflowed at {scale}",
        *listed("The overflow began in the backward of", labels),
    ]
