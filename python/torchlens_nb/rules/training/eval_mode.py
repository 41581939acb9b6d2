"""The rule `eval_mode`: training goes on in eval mode, in a model that had been in train mode.

Its dropout is then off and its batch norms are frozen. A model that was never in train mode is left
alone, as are parts of one that are frozen on purpose, and a model without such layers. It must last
for 8 steps in a row, since a single pass in eval mode may be meant, as for an adversarial example.
"""

import math

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import Evaluation, RunRule, Step

RULE = define(
    "eval_mode",
    "run",
    "Training goes on in eval mode after a validation",
    "call model.train() at the start of each epoch, or after the validation",
    order=20,
)
STEPS = 8


@RULE.implement
class EvalMode(RunRule):
    _in_a_row = 0
    _evaluated_after = -math.inf

    def evaluated(self, evaluation: Evaluation) -> None:
        self._evaluated_after = evaluation.step

    def before_update(self, step: Step) -> None:
        if not step.batches:
            return
        if not all(batch.left_train_mode for batch in step.batches):
            self._in_a_row = 0
            return
        self._in_a_row += 1
        since, batch = step.number - STEPS + 1, step.batches[0]
        # The validation may have come before the update of the last step in train mode.
        if self._in_a_row == STEPS and self._evaluated_after >= since - 2:
            found = RULE.finding(
                place=str(batch.place),
                evidence=f"From step {since:,} on, dropout and batch norm act as in validation",
                numbers={"since_step": since},
                step=since,
            )
            self.run.report(found, self.run.trace(batch))
