"""The rule `discarded_gradients`: gradients are zeroed between the micro-batches of one step.

Only the last micro-batch is then learnt from. An attack or SAM also throws gradients away, but
of passes over the batch that it goes on to train on. So the passes must come from one line, and a
DataLoader must have handed out a new batch between them. Three steps in a row rule out a loop that
skips a batch now and then.
"""

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import RunRule, Step

RULE = define(
    "discarded_gradients",
    "run",
    "Gradients are zeroed between micro-batches, so only the last is learnt from",
    "call optimizer.zero_grad() once for each optimizer.step()",
    order=10,
)
STEPS = 3


@RULE.implement
class DiscardedGradients(RunRule):
    _in_a_row = 0
    _has_discarded = False

    def before_update(self, step: Step) -> None:
        discarded = [batch for batch in step.batches if batch.is_discarded]
        self._has_discarded |= bool(discarded)
        is_lost = bool(discarded) and all(
            batch.is_newly_loaded and batch.place == discarded[0].place
            for batch in step.batches[1:]
        )
        self._in_a_row = self._in_a_row + 1 if is_lost else 0
        if self._in_a_row == STEPS:
            since, passes = step.number - STEPS + 1, len(step.batches)
            found = RULE.finding(
                place=str(discarded[0].place),
                evidence=f"From step {since:,} on, the gradients of {len(discarded):,} of "
                f"{passes:,} backward passes were gone before the update",
                numbers={"discarded": len(discarded), "passes": passes},
                step=since,
            )
            self.run.report(found)

    def not_checked(self) -> str:
        return "no DataLoader was seen" if self._has_discarded and not self.run.has_loader else ""
