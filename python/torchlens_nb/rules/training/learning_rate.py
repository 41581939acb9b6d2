"""The rule `learning_rate`: the schedule keeps the rate from doing its work.

- It has decayed to nothing early: below a ten-thousandth of its peak for two thirds of the run. The
  usual decays spend at most a quarter of the run below a thousandth.
- Its scheduler is never stepped. One that steps by epochs is given two of those, or 500 steps,
  and a later step of it withdraws the finding.
- The run ends at the foot of its warm-up: after 50 steps or more, the rate is still rising and is
  below a tenth of what it was set to. A base of 1 is a factor, as in the Noam schedule, and no
  rate.
"""

import weakref
from dataclasses import dataclass

from torch.optim.lr_scheduler import LRScheduler

from torchlens_nb.internals.interpreter import living
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import RunRule, Step, WatchedRun

RULE = define(
    "learning_rate",
    "run",
    "The learning rate has decayed to nothing early",
    "step the scheduler as often as it expects: one that counts epochs, once in each epoch",
    order=25,
)
NOTHING, FEWEST_STEPS, FOOT = 1e-4, 50, 0.1
EPOCHS, STEPS_WITHOUT_LOADER = 2, 500


@dataclass
class _Course:
    steps: int = 0
    peak: float = 0.0
    latest: float = 0.0
    base: float = 0.0
    has_changed: bool = False
    has_fallen: bool = False
    # The latest step at which it rose, and the first of its present stretch at nothing.
    rose_at: int = 0
    low_since: int | None = None
    low_steps: int = 0
    # The optimizer's scheduler, for as long as that has not been stepped.
    idle_scheduler: weakref.ref[LRScheduler] | None = None
    scheduler_name: str = ""
    is_called_idle: bool = False


@RULE.implement
class LearningRate(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._courses: dict[int, _Course] = {}

    def before_update(self, step: Step) -> None:
        if not step.rates or step.optimizer is None:
            return
        if (course := self._courses.get(step.series)) is None:
            course = self._courses[step.series] = _Course(latest=max(step.rates))
        rate = max(step.rates)
        course.steps += 1
        course.has_changed |= rate != course.latest
        course.has_fallen |= rate < course.latest
        course.rose_at = course.steps if rate > course.latest else course.rose_at
        course.latest, course.peak = rate, max(course.peak, rate)
        if rate >= NOTHING * course.peak:
            course.low_since, course.low_steps = None, 0
        else:
            course.low_since = step.number if course.low_since is None else course.low_since
            course.low_steps += 1
            if course.low_steps >= max(FEWEST_STEPS, 2 * course.steps / 3):
                self._report_decay(course, step.number)
        if course.steps == FEWEST_STEPS:
            groups = step.optimizer.param_groups
            course.base = max(float(it.get("max_lr", it.get("initial_lr", 0))) for it in groups)
            if course.base and not course.has_changed:
                self._find_scheduler(course, step)
        if course.idle_scheduler is not None:
            self._look_at_scheduler(course, step.number)

    def _report_decay(self, course: _Course, step: int) -> None:
        found = RULE.finding(
            evidence=f"It fell from {course.peak:.3g} to below a ten-thousandth of that by step "
            f"{course.low_since:,}, and was {course.latest:.3g} at step {step:,}",
            numbers={"peak": course.peak, "rate": course.latest},
            step=course.low_since,
        )
        self.run.report(found)

    def _find_scheduler(self, course: _Course, step: Step) -> None:
        groups = step.optimizer.param_groups if step.optimizer else None
        own = [
            it
            for it in living(LRScheduler)
            if getattr(getattr(it, "optimizer", None), "param_groups", None) is groups
        ]
        if own and all(getattr(it, "last_epoch", 1) == 0 for it in own):
            # A scheduler that chains others is made after them, and counts for itself.
            outer = max(own, key=lambda it: hasattr(it, "_schedulers"))
            course.idle_scheduler, course.scheduler_name = weakref.ref(outer), type(outer).__name__

    def _look_at_scheduler(self, course: _Course, step: int) -> None:
        scheduler, run = course.idle_scheduler() if course.idle_scheduler else None, self.run
        if scheduler is None or scheduler.last_epoch or course.has_changed:
            course.idle_scheduler = None
            if course.is_called_idle and scheduler is not None and scheduler.last_epoch:
                run.withdraw(RULE.code)
            return
        is_due = run.epochs > EPOCHS if run.has_loader else course.steps >= STEPS_WITHOUT_LOADER
        is_due |= course.latest == 0 and course.steps >= 2 * FEWEST_STEPS
        if is_due and not course.is_called_idle:
            course.is_called_idle = True
            found = RULE.finding(
                "The scheduler of the learning rate is never stepped",
                "call scheduler.step() after each update, or after each epoch if it counts those",
                evidence=f"After {course.steps:,} steps the {course.scheduler_name} is still at "
                f"its start, and the rate is {course.latest:.3g}",
                numbers={"rate": course.latest},
                step=step,
            )
            run.report(found)

    def ended(self) -> None:
        for course in self._courses.values():
            is_rising = course.rose_at > 0 and not course.has_fallen
            if is_rising and course.latest < FOOT * course.base < FOOT:
                found = RULE.finding(
                    "The run ended at the foot of its warm-up",
                    "shorten the warm-up, or step the scheduler after each update and not each "
                    "epoch",
                    evidence=f"After {course.steps:,} steps the rate had reached "
                    f"{course.latest:.3g}, which is {course.latest / course.base:.1%} of "
                    f"{course.base:.3g}",
                    numbers={"rate": course.latest, "base": course.base},
                    step=self.run.steps - 1,
                )
                self.run.report(found)

    def not_checked(self) -> str:
        if not self._courses:
            return "no learning rate was seen"
        longest = max(course.steps for course in self._courses.values())
        return "" if longest >= FEWEST_STEPS else self.run.too_few_steps
