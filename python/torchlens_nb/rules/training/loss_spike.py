"""The rule `loss_spike`: a finite loss leaps, or climbs and stays.

A leap is to three times the greatest of the last 64 losses, and to at least half of where the loss
began, so the jitter of a model that has converged is none. An earlier batch is then tried with the
weights of now. If its loss has leapt too the weights did it, and otherwise the data, or the
loss code if that has changed.

Heavy tails also give leaps, which one or two rows carry. Such a leap counts only when it is five
times as far out as any before it, on a logarithmic scale, which a power law all but never gives.
Where the target moves, as in a GAN or in reinforcement learning, only a thousandfold leap counts.
A sum that merely has more terms has not leapt. Nor has the last step of an epoch, if it has fewer
micro-batches and each therefore gets a larger share of the loss.

A climb is a median over 20 steps that is ten times both its best and the loss at the start. It is
also one that has doubled and has lost half of all progress, twice in a row and without falling.
Harder data, larger batches and a rising weight on the loss do that too, so a batch from the start
or from the best time must fare as badly with the weights of now.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from torchlens_nb.analysis.trends import layer_name
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import listed
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import Batch, RunRule, Step, WatchedRun
from torchlens_nb.rules.training.row_losses import loss_terms, row_losses

RULE = define(
    "loss_spike",
    "run",
    "The loss leapt",
    "look at the trace of that step",
    order=30,
)
WINDOW, FEWEST_STEPS = 64, 20
LEAP, MOVING_LEAP, BEYOND_TAIL, CLIMB = 3, 1000, 5, 10
# A median that is above this share of the one before is not falling.
STAYS = 0.9
# More rows than these, or than a tenth of the batch, are no tail.
TAIL_ROWS, LISTED_ROWS = 3, 32


@dataclass
class _Course:
    first: list[float] = field(default_factory=list)
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW))
    rates: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=16))
    earlier: Batch | None = None
    of_start: Batch | None = None
    # The least median so far with a batch of that time, and the latest median.
    best: float = math.inf
    of_best: Batch | None = None
    level: float = 0.0
    steps: int = 0
    # The micro-batches of the latest step that counted, and whether one with far fewer came next.
    passes: int = 0
    was_short: bool = False


@RULE.implement
class LossSpike(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._courses: dict[int, _Course] = {}
        self._longest = 0
        # Replays are costly, so a run that keeps leaping gets only a few.
        self._said: set[str] = set()
        self._tries = 0

    def before_update(self, step: Step) -> None:
        batches = step.learnt_from
        if step.loss is None or not math.isfinite(step.loss) or not batches:
            return
        if (course := self._courses.get(step.series)) is None:
            self._courses = dict(list(self._courses.items())[-3:])
            course = self._courses[step.series] = _Course()
        if 2 * len(batches) <= course.passes:
            if not course.was_short:
                course.was_short = True
                return
            course = self._courses[step.series] = _Course()
        course.passes, course.was_short = len(batches), False
        worst = max(batches, key=lambda batch: abs(batch.loss or 0))
        loss = abs(worst.loss or 0)
        course.steps += 1
        self._longest = max(self._longest, course.steps)
        course.rates.append((step.number, max(step.rates, default=0.0)))
        if not course.first:
            course.of_start = worst
        if len(course.first) < 5:
            course.first.append(loss)
        if course.steps > FEWEST_STEPS and self._is_leap(course, loss) and self._tries < 16:
            self._tries += 1
            self._explain_leap(course, step, worst)
        course.recent.append(loss)
        course.earlier = worst
        if course.steps % FEWEST_STEPS == 0 and not self.run.has_moving_target:
            self._look_for_climb(course, step, worst)

    def let_go(self) -> None:
        for course in self._courses.values():
            course.earlier = course.of_start = course.of_best = None

    def _is_leap(self, course: _Course, loss: float) -> bool:
        if loss <= LEAP * course.recent[-1]:
            return False
        if self.run.has_moving_target:
            return loss > MOVING_LEAP * max(*course.recent, *course.first, 1.0)
        return loss > LEAP * max(course.recent) > 0 and loss > median(course.first) / 2

    def _explain_leap(self, course: _Course, step: Step, batch: Batch) -> None:
        loss, usual, greatest = abs(batch.loss or 0), median(course.recent), max(course.recent)
        earlier = course.earlier
        again = None if earlier is None else self.run.loss_now(earlier)
        leap = f"It went from about {usual:.3g} to {batch.loss:.3g}"
        numbers: dict[str, Any] = {"loss": batch.loss, "usual": usual}
        is_beyond_tail = usual <= 0 or loss / usual > max(greatest / usual, 2) ** BEYOND_TAIL
        if earlier is None or again is None:
            if is_beyond_tail:
                evidence = f"{leap}. No replay could tell whether the data or the weights did it"
                self._say("", "", "", step, batch, evidence, numbers)
        elif not abs(again) < math.sqrt(loss * greatest):
            evidence = (
                f"{leap}, and that of the batch before from {earlier.loss:.3g} to {again:.3g}"
            )
            self._blame_weights(course, step, batch, "leapt", evidence, numbers)
        elif "data" not in self._said:
            trace = self.run.trace(batch)
            rows = (trace and row_losses(trace, batch.rows)) or []
            ranked = sorted(range(len(rows)), key=lambda row: -rows[row])
            # In units of the batch's loss, so that sums and means are alike.
            shares = [rows[row] * len(rows) / (sum(rows) or 1) * loss for row in ranked]
            tail = max(TAIL_ROWS, len(rows) // 10)
            is_broad = len(rows) > 2 * tail and sum(shares[tail:]) / len(rows) > 1.5 * greatest
            if not (is_broad or is_beyond_tail):
                return
            if trace and self._is_only_longer(trace, earlier, loss / greatest):
                return
            evidence = f"{leap}, while the batch before gives {again:.3g} with the same weights"
            if bad := [row for row, it in zip(ranked, shares, strict=True) if it > LEAP * greatest]:
                numbers["rows"] = bad[:LISTED_ROWS]
                evidence += f". The worst rows are {listed(bad)}"
                if indices := self.run.indices_of(batch):
                    numbers["indices"] = [indices[row] for row in numbers["rows"]]
                    evidence += f", which the data set has at {listed(indices[row] for row in bad)}"
            what = "The loss leapt because of the batch"
            advice = "look at those rows and their labels"
            if line := self.run.changed_code(batch, earlier):
                what, advice = f"{what} or the loss code", f"look at {line}, or {advice}"
                evidence += f". For that earlier batch, {line} had other numbers or did not run"
            self._say("data", what, advice, step, batch, evidence, numbers, trace)

    def _is_only_longer(self, trace: Recording, earlier: Batch, leap: float) -> bool:
        """Whether the loss is a sum that has more terms now, and not greater ones."""
        if (terms := loss_terms(trace)) is None or not (before := self.run.trace(earlier)):
            return False
        if (old := loss_terms(before)) is None or terms.numel() * LEAP < leap * old.numel():
            return False
        return bool(terms.abs().mean() < math.sqrt(leap) * old.abs().mean())

    def _look_for_climb(self, course: _Course, step: Step, batch: Batch) -> None:
        level, start = median(list(course.recent)[-FEWEST_STEPS:]), course.first[0]
        # A loss that is wild in its first steps often recovers.
        if (
            course.steps > FEWEST_STEPS
            and "weights" not in self._said
            and level > CLIMB * max(start, min(course.best, CLIMB * start)) > 0
        ):
            again = self.run.loss_now(course.of_start) if course.of_start else None
            if again is not None and abs(again) < math.sqrt(level * start):
                # The loss is on another scale now, so its course begins anew.
                course.first, course.best = [], math.inf
                return
            evidence = (
                f"It began at {start:.3g}, and its median over {FEWEST_STEPS} steps is {level:.3g}"
            )
            numbers = {"loss": level, "usual": start}
            self._blame_weights(
                course, step, batch, "has climbed and stays high", evidence, numbers
            )
        elif (again := self._loss_after_relapse(course, level)) is not None:
            evidence = (
                f"Its median over {FEWEST_STEPS} steps had fallen from {start:.3g} to "
                f"{course.best:.3g} and is now {level:.3g}. A batch of that time now gives "
                f"{again:.3g}"
            )
            numbers = {"loss": level, "usual": course.best}
            self._blame_weights(
                course, step, batch, "has climbed back and stays high", evidence, numbers
            )
        course.level = level
        if level < course.best:
            course.best, course.of_best = level, batch

    def _loss_after_relapse(self, course: _Course, level: float) -> float | None:
        """That of the batch from the best time, if the model has lost what it had learnt."""
        high = max(2 * course.best, (course.first[0] + course.best) / 2)
        stays = course.level > high and level > max(high, STAYS * course.level)
        has_learnt = course.best < median(course.first) / 2
        if not (stays and has_learnt and course.of_best) or "weights" in self._said:
            return None
        # One try settles it, until there is a new best.
        batch, course.of_best = course.of_best, None
        again = self.run.loss_now(batch)
        return again if again is not None and again > max(high, 2 * (batch.loss or 0)) else None

    def _blame_weights(
        self, course: _Course, step: Step, batch: Batch, how: str, evidence: str, numbers: Any
    ) -> None:
        if "weights" in self._said:
            return
        module, advice = "", "lower the learning rate or warm it up, or clip the gradients"
        largest, written = self.run.most_changed_layer(), self.run.most_overwritten_layer()
        if written and written[-1] > (largest[-1] if largest else 0):
            module, kind, ratio = written
            numbers |= {"overwritten_ratio": ratio}
            layer = layer_name(module, kind) or "the model"
            evidence += f". Since the latest update, other code has moved {layer}"
            evidence += f" by {ratio:.3g} of its norm"
            advice = "look for what loads, resets or prunes weights between these two steps"
        elif largest and largest[-1]:
            update, module, kind, ratio = largest
            numbers |= {"update_step": update, "update_ratio": ratio}
            layer = layer_name(module, kind) or "the model"
            evidence += f". The update of step {update:,} moved {layer} by {ratio:.3g} of its norm"
        elif largest:
            evidence += ". The latest updates moved no weight"
            advice = "look for other code that writes to the weights"
        (_, before), (_, now) = course.rates[0], course.rates[-1]
        if now > 1.5 * before:
            changed = next(number for number, rate in course.rates if rate > before)
            numbers |= {"rate_before": before, "rate": now}
            evidence += (
                f". The learning rate rose from {before:.3g} to {now:.3g} from step {changed:,} on"
            )
        what = f"The loss {how}" + " because of the weights" * (how == "leapt")
        self._say("weights", what, advice, step, batch, evidence, numbers, module=module)

    def _say(
        self,
        cause: str,
        what: str,
        advice: str,
        step: Step,
        batch: Batch,
        evidence: str,
        numbers: Any,
        trace: Any = None,
        module: str = "",
    ) -> None:
        if cause not in self._said:
            self._said.add(cause)
            fields = {"place": str(batch.place), "evidence": evidence, "module": module}
            found = RULE.finding(what, advice, **fields, numbers=numbers, step=step.number)
            self.run.report(found, trace or self.run.trace(batch))

    def not_checked(self) -> str:
        if self.run.has_moving_target:
            return "in such a loop only a thousandfold leap counts"
        return "" if self._longest > FEWEST_STEPS else self.run.too_few_steps
