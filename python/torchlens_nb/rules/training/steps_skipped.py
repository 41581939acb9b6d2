"""The rule `steps_skipped`: a loss scaler has skipped 24 steps in a row.

Each skip halves the scale, so by then the usual one is far below 1 and no scale will help.
"""

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import RunRule

RULE = define(
    "steps_skipped",
    "run",
    "The loss scaler skips every step, so the gradients are not finite at any scale",
    "run one step without the scaler, and the watcher will trace where they begin",
    order=3,
)
STEPS = 24


@RULE.implement
class StepsSkipped(RunRule):
    _in_a_row = 0

    def step_ended(self, number: int, is_skipped_by_scaler: bool) -> None:
        self._in_a_row = self._in_a_row + 1 if is_skipped_by_scaler else 0
        if self._in_a_row == STEPS:
            since = number + 1 - STEPS
            evidence = f"It skipped {STEPS} steps in a row from step {since:,} on"
            self.run.report(
                RULE.finding(evidence=evidence, numbers={"since_step": since}, step=since)
            )
