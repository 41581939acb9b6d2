"""The verdict on the backward pass, from the document alone.

A non-finite gradient is harmful when it reaches a parameter or an input. One that is dropped on
the way, as `relu` drops that of a `sqrt` after it, is only mentioned.
"""

from dataclasses import dataclass

from torchlens_nb.analysis import health
from torchlens_nb.analysis.contributions import Quantity
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord

NAMES_SHOWN = 6


@dataclass(frozen=True)
class GradientVerdict:
    ok: bool
    # The op whose derivative made the first non-finite gradient, in the order of the backward pass.
    first_bad: int | None
    headline: str
    details: tuple[str, ...]


def gradient_verdict(recording: Recording) -> GradientVerdict | None:
    return None if recording.document.backward is None else recording.memo(_assess)


def spoiled_leaves(recording: Recording) -> list[Quantity]:
    """The parameters, inputs and other leaves whose gradient is not finite."""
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
    trainable = [p for p in document.params if p.kind == "parameter" and p.requires_grad]
    missing = [param.address for param in trainable if param.grad is None]
    origins = [op for op in reversed(document.ops) if op.grad and op.grad.began_here]
    spoiled = [
        record.name or record.label if isinstance(record, OpRecord) else record.address
        for record in (leaf.record(recording) for leaf in spoiled_leaves(recording))
    ]
    details = []
    if origins:
        first = origins[0]
        headline = f"NaN or infinite gradient began at {health.describe_place(recording, first)}"
        if first.autograd_function:
            headline += f", in the backward of {first.autograd_function}"
        if first.source and first.source.text:
            details.append(first.source.text)
        used = (document.ops[index] for index in (*first.parents, first.index))
        if already := next((op for op in used if op.nonfinite), None):
            details.append(f"{already.label} was already not finite in the forward pass")
        elif first.grad and not first.grad.nonfinite:
            details.append(
                f"{first.label} received a finite gradient and its derivative spoiled it"
            )
        details += _listed("It also began at", [op.label for op in origins[1:]])
    elif spoiled:
        headline = "NaN or infinite gradient, from a step that was not recorded"
    elif not any(op.grad and op.device != "meta" for op in document.ops):
        headline = "Gradients were not checked: no recorded op has gradient values"
    elif document.failure:
        return GradientVerdict(True, None, "Gradients may be incomplete: the run failed", ())
    else:
        quiet = [op.label for op in document.ops if op.grad and op.grad.nonfinite]
        headline = f"Gradients are finite{' where it matters' if quiet else ''}"
        details += _listed("Non-finite but dropped before any parameter or input", quiet)
    details += _listed("Non-finite gradient in", spoiled)
    details += _listed("No gradient reached", missing)
    zero = [p.address for p in trainable if p.grad and not (p.grad.norm != 0 or spoiled)]
    details += _listed("The gradient is all zero for", zero)
    first_bad = origins[0].index if origins else None
    return GradientVerdict(not spoiled, first_bad, headline, tuple(details))


def _listed(lead: str, names: list[str]) -> list[str]:
    cut = f" (shown {NAMES_SHOWN} of {len(names):,})" if len(names) > NAMES_SHOWN else ""
    return [f"{lead}: {', '.join(names[:NAMES_SHOWN])}{cut}"] if names else []
