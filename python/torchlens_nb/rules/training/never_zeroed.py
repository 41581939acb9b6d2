"""The rule `never_zeroed`: gradients stay from one step to the next.

Each update then also applies all earlier gradients. Three steps in a row are no accident of how
the loop begins.
"""

from collections import Counter

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import RunRule, Step, WatchedRun

RULE = define(
    "never_zeroed",
    "run",
    "Gradients are not zeroed between steps",
    "call optimizer.zero_grad() once in each step, before the backward pass",
    order=10,
)
STEPS = 3


@RULE.implement
class NeverZeroed(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._streaks: Counter[int] = Counter()

    def before_update(self, step: Step) -> None:
        streak = self._streaks[step.series] + 1 if step.kept_gradient else 0
        self._streaks[step.series] = streak
        if streak == STEPS:
            since = step.number - STEPS + 1
            whose = f"the steps of {type(step.optimizer).__name__}" if step.optimizer else "steps"
            self.run.report(
                RULE.finding(
                    f"Gradients are not zeroed between {whose}, so each update also applies all "
                    "earlier gradients",
                    evidence=f"From step {since:,} on, {step.kept_gradient} still had its gradient "
                    "from the step before when the backward pass began",
                    numbers={"since_step": since},
                    params=(step.kept_gradient,),
                    step=since,
                )
            )
