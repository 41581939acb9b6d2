"""The rule `slow_data`: most of each step is spent waiting for a DataLoader.

It is judged over 64 steps, without the three longest waits, which are the starts of workers. A wait
under 10 ms a step is left alone: the model is then tiny, and workers would cost as much as they
save.
"""

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import RunRule, Step, WatchedRun

RULE = define(
    "slow_data",
    "run",
    "Most of each step is spent waiting for the DataLoader",
    "raise its num_workers, or do the costly preparation once beforehand",
    order=90,
)
STEPS, LEFT_OUT, LEAST_SECONDS = 64, 3, 0.01


@RULE.implement
class SlowData(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        # For each step, the wait and the rest of its time.
        self._times: list[tuple[float, float]] = []
        self._waited = 0.0
        self._has_looked = False

    def before_update(self, step: Step) -> None:
        # `seconds` is that of the step before, to which the wait before belongs.
        self._times.append((self._waited, max(step.seconds - self._waited, 0)))
        self._waited = step.loader_seconds
        if len(self._times) < STEPS:
            return
        times, self._times, self._has_looked = self._times, [], True
        wait, rest = (sum(sorted(part)[:-LEFT_OUT]) / STEPS for part in zip(*times, strict=True))
        if wait > max(rest, LEAST_SECONDS):
            share = wait / (wait + rest)
            found = RULE.finding(
                evidence=f"A step waits {1000 * wait:,.0f} ms for its batch, which is {share:.0%} "
                "of its time",
                numbers={"seconds": wait, "share": share},
                step=step.number,
            )
            self.run.report(found)

    def not_checked(self) -> str:
        if not self.run.has_loader:
            return "no DataLoader was seen"
        return "" if self._has_looked else "too few steps"
