"""The rule `not_updated` of a run: the loop runs backward passes, and no weight ever changes.

Hardly anyone accumulates 512 batches, so it is said by then. It is withdrawn if an update comes.
"""

from torchlens_nb.records.wording import counted
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import RunRule

RULE = define(
    "not_updated",
    "run",
    "The loop runs backward passes and never updates the weights",
    "call optimizer.step() after the backward pass",
    order=5,
)
PASSES = 512


@RULE.implement
class NeverUpdated(RunRule):
    _passes = 0

    def backward_done(self, passes_since_update: int) -> None:
        if not self.run.steps:
            self._passes = passes_since_update
            if self._passes == PASSES:
                self.ended()

    def step_ended(self, number: int, is_skipped_by_scaler: bool) -> None:
        if not number:
            self.run.withdraw(RULE.code)

    def ended(self) -> None:
        if self._passes and not self.run.steps:
            passes = counted(self._passes, "backward pass", "backward passes")
            evidence = f"No optimizer stepped and no weight changed in {passes}"
            self.run.report(
                RULE.finding(evidence=evidence, numbers={"passes": self._passes}, step=0)
            )
