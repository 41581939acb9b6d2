"""The rule `uneven_accumulation`: micro-batches with unequal numbers of targets are each averaged.

A target in a short batch then weighs more than one in a long batch, so the step is not that of one
large batch. The loss must be the mean, or that over the number of micro-batches; any other factor
is taken for a weighting. Below 1.5 times as many targets the effect is small, and is left alone.
A pass from another line, with no batch loaded for it, is a term of its own and no micro-batch.
"""

import math

from torchlens_nb.analysis.health import describe_place
from torchlens_nb.ops.arguments import literal
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.losses import class_losses
from torchlens_nb.rules.training.observed import Batch, Checkup, RunRule, Step

RULE = define(
    "uneven_accumulation",
    "run",
    "Micro-batches with unequal numbers of targets are each averaged alone",
    'use reduction="sum", and divide by the number of targets in the whole step',
    order=35,
)
RATIO = 1.5


@RULE.implement
class UnevenAccumulation(RunRule):
    # Of the checkup's pass: its mean over its loss, the label that is ignored, and the loss's
    # place.
    _seen: tuple[float, int, str] | None = None
    _gap = ""

    def checked_up(self, checkup: Checkup) -> None:
        losses, recording = checkup.memo(class_losses) or [], checkup.look.recording
        if (
            len(losses) == 1
            and checkup.loss
            and literal(losses[0].op, "reduction") in (None, "'mean'")
        ):
            slot = recording.slot("op", losses[0].op.index)
            if not slot.missing:
                place = describe_place(recording, losses[0].op)
                self._seen = float(slot.get()) / checkup.loss, losses[0].ignored, place

    def before_update(self, step: Step) -> None:
        seen, self._seen = self._seen, None
        if seen is None or len(batches := step.learnt_from) < 2:
            return
        factor, ignored, place = seen
        if not any(math.isclose(factor, it, rel_tol=1e-2) for it in (1, len(batches))):
            return
        first = batches[0].place
        parts = [it for it in batches if it.place == first or it.is_newly_loaded]
        counts = [count for batch in parts if (count := _targets(batch, ignored))]
        if len(counts) > 1 and max(counts) >= RATIO * min(counts):
            found = RULE.finding(
                place=place,
                evidence=f"Step {step.number:,} has {len(parts)} of them, with between "
                f"{min(counts):,} and {max(counts):,} targets",
                numbers={"fewest": min(counts), "most": max(counts)},
                step=step.number,
            )
            self.run.report(found)


def _targets(batch: Batch, ignored: int) -> int:
    """The labels come after the tokens and the mask, and one that has ignored cells is certain."""
    whole = [
        it for it in batch.tensors if not it.is_floating_point() and it.itemsize > 2 and it.ndim
    ]
    labels = [it for it in whole if ignored < 0 and (it == ignored).any()] or whole
    return int((labels[-1] != ignored).sum()) if labels else 0
