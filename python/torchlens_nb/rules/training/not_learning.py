"""The rule `not_learning`: the loss stays where guessing would put it.

Guessing gives the entropy of the labels, which is at most ln(classes), or the variance of a
regression's targets. The upper end of what the latest labels allow is used, so rare classes give
no false alarm. After 200 steps, the mean of the last 100 must be within 3% of that, and no lower
than that of the 100 before. The latest batch must not be predicted well either. A loss that leaves
such a plateau later withdraws the finding.

A regression counts only if its losses vary by less than half their mean, since a heavy tail hides
any progress. Where the target moves, as in a GAN, ln 2 is the very aim.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean, pstdev, quantiles

import torch

from torchlens_nb.analysis.health import describe_place
from torchlens_nb.ops.arguments import literal
from torchlens_nb.ops.table import canonical
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.losses import class_losses, ignored_label, operand, trained_losses
from torchlens_nb.rules.training.observed import Batch, Checkup, RunRule, Step, WatchedRun
from torchlens_nb.tensors.facts import sampling_stride

RULE = define(
    "not_learning",
    "run",
    "The loss stays where guessing would put it",
    "train on one batch until the loss is near zero, and check that inputs and labels stay paired",
    order=70,
)
STEPS, NEAR, LEFT, SCALE_SLACK = 100, 0.97, 0.9, 1.25
LABELS_OF_A_STEP, VARIANCE_EVERY = 256, 4
# Updates below and above these shares of the weights are too small to tell and too large to keep.
TOO_SMALL, TOO_LARGE = 1e-5, 0.05
# Updates below this share suit a pretrained model, but leave a new one where it began for long.
MODEST = 5e-4
_LOWER = "lower the learning rate"


@RULE.implement
class NotLearning(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._losses: deque[float] = deque(maxlen=2 * STEPS)
        self._series: int | None = None
        self._steps = 0
        self._labels: deque[torch.Tensor] = deque(maxlen=STEPS)
        self._variances: deque[torch.Tensor] = deque(maxlen=STEPS // VARIANCE_EVERY)
        self._sample: torch.Tensor | None = None
        self._position: int | None = None
        self._classes = 0
        # The level of guessing, and what turns a pass's loss into a mean over its targets.
        self._guess = self._factor = self._smoothing = 0.0
        self._level_name = self._place = ""
        self._is_regression = self._ignores_input = self._is_said = self._is_rising = False
        self._rate = 0.0

    def checked_up(self, checkup: Checkup) -> None:
        recording = checkup.look.recording
        losses, self._factor = trained_losses(recording), 0.0
        if len(losses) != 1 or not checkup.loss or losses[0].shape:
            return
        op = losses[0]
        scores, targets = (operand(recording, op, name) for name in ("input", "target"))
        weights = (operand(recording, op, name) for name in ("weight", "pos_weight"))
        if scores is None or targets is None or any(it is not None for it in weights):
            return
        self._smoothing = float(literal(op, "label_smoothing") or 0)
        if self._note_targets(checkup, op, targets) and (found := _mean_loss(recording)):
            self._factor, self._place = found[0] / checkup.loss, describe_place(recording, op)
            rows = scores[:256].float()
            self._ignores_input = len(rows) > 1 and bool(
                rows.std(0).mean() < 1e-3 * (1 + rows.abs().mean())
            )

    def _note_targets(self, checkup: Checkup, op: OpRecord, targets: torch.Tensor) -> bool:
        """Returns whether they tell what guessing gives."""
        name = canonical(op.func)
        self._is_regression = name == "mse_loss"
        if self._is_regression and len(targets) > 1:
            self._guess, self._sample = float(variance := _variance(targets)), targets
            self._variances.append(variance)
            return targets.numel() >= 32 and not targets.requires_grad
        if name.startswith("binary_cross_entropy") and ((targets == 0) | (targets == 1)).all():
            labels, classes = targets.flatten().long().cpu(), 2
        elif found := checkup.memo(class_losses):
            labels, classes = found[0].targets[found[0].counted], found[0].classes
        else:
            return False
        self._classes, self._sample = classes, targets
        self._labels.append(labels)
        self._guess = math.log(classes)
        return len(labels) > 0

    def _keep_labels(self, step: Step) -> None:
        """The checkup's step shows which of a batch's tensors they are."""
        tensors = step.learnt_from[0].tensors
        if (sample := self._sample) is not None:
            same = (
                at
                for at, it in enumerate(tensors)
                # The loss code may be what moves them to the device, or changes their dtype.
                if it.shape == sample.shape and it.to(sample).equal(sample)
            )
            self._position, self._sample = next(same, None), None
        elif self._position is not None and self._position < len(tensors):
            labels = tensors[self._position]
            if not self._is_regression:
                self._labels.append(_spread_sample(labels, self._steps))
            elif self._steps % VARIANCE_EVERY == 0 and labels.ndim and len(labels) > 1:
                self._variances.append(_variance(labels))

    def _settle_guess(self) -> None:
        if self._is_regression:
            self._guess = float(_joined(self._variances).mean())
            self._level_name = "the variance of the targets"
            return
        labels, classes = _joined(self._labels).long(), self._classes
        counts = labels[(labels >= 0) & (labels < classes)].bincount(minlength=classes).double()
        self._guess, self._level_name = math.log(classes), f"ln({classes:,})"
        if (total := float(counts.sum())) >= 8 * classes:
            shares = self._smoothed(counts / total)
            entropy = _entropy(shares)
            variance = max(float((shares * shares.log() ** 2).sum()) - entropy**2, 0) / total
            if (upper := entropy + classes / total + 3 * variance**0.5) < 0.99 * self._guess:
                self._guess, self._level_name = upper, "the entropy of the labels"

    def _smoothed(self, shares: torch.Tensor) -> torch.Tensor:
        """The shares of the classes that the loss aims at, without those that have none."""
        shares = (1 - self._smoothing) * shares + self._smoothing / self._classes
        return shares[shares > 0]

    def _is_below_guess(self, loss: float, share: float) -> bool:
        """With smoothed labels even a perfect model has a loss, so the share is of the rest."""
        floor = 0.0
        if self._smoothing:
            certain = (torch.arange(self._classes, device="cpu") == 0).double()
            floor = _entropy(self._smoothed(certain))
        return loss - floor < share * (self._guess - floor)

    def before_update(self, step: Step) -> None:
        if step.series != self._series and not self.run.has_moving_target:
            self._series, self._steps = step.series, 0
            self._losses.clear()
        if not (losses := [it.loss or 0 for it in step.learnt_from]):
            return
        self._losses.append(sum(losses) / len(losses))
        self._steps += 1
        self._keep_labels(step)
        if self._steps % 50 == 0:
            rate = max(step.rates, default=0.0)
            self._is_rising, self._rate = rate > self._rate, rate
            if self._can_judge:
                self._judge(step)

    @property
    def _can_judge(self) -> bool:
        is_known = self._factor > 0 and self._guess > 0 and not self.run.has_moving_target
        return is_known and self._steps >= 2 * STEPS

    def _judge(self, step: Step) -> None:
        self._settle_guess()
        losses = [loss * self._factor for loss in self._losses]
        before, now, spread = fmean(losses[:STEPS]), fmean(losses[STEPS:]), pstdev(losses[STEPS:])
        if self._is_said:
            if self._is_below_guess(now, LEFT):
                self.run.withdraw(RULE.code)
            return
        # The first steps bring any model down to guessing, which is no sign that it learns.
        halves = fmean(losses[STEPS : -STEPS // 2]), fmean(losses[-STEPS // 2 :])
        is_falling = halves[0] - halves[1] > max(3 * spread / STEPS**0.5 * 2, 0.005 * now)
        is_hidden = self._is_regression and (spread > now / 2 or now < 0.9 * before)
        # The steps of another task, with a loss on another scale, may be what lifts the mean.
        is_mixed = now > 1.1 * self._guess and quantiles(losses[STEPS:])[0] < 0.7 * self._guess
        has_learnt = self._is_below_guess(now, NEAR)
        if has_learnt or is_falling or is_hidden or is_mixed or self._is_rising:
            return
        trace = self.run.trace(batch := step.learnt_from[-1])
        if trace and self._is_refuted(trace, batch):
            self._steps = 0
            self._losses.clear()
            return
        self._is_said = True
        why, advice = self._reason(is_far_above=now > 1.5 * self._guess)
        where = "near" if now < 1.1 * self._guess else "above"
        found = RULE.finding(
            "" if where == "near" else "The loss stays above where guessing would put it",
            advice,
            place=self._place,
            evidence=f"Its mean over {STEPS} steps is {now:.3g}, and {self._level_name} is "
            f"{self._guess:.3g}. {why}",
            numbers={"loss": now, "guess": self._guess},
            step=step.number,
        )
        self.run.report(found, trace)

    def _is_refuted(self, trace: Recording, batch: Batch) -> bool:
        """The batches and the loss code may have changed since the checkup, so this one decides."""
        if (found := _mean_loss(trace)) is None:
            return False
        mean, targets = found
        # Compiled code draws other random numbers, so the step's own loss is not the trace's.
        loss = self.run.loss_now(batch)
        if loss and SCALE_SLACK * mean < self._factor * loss:
            # The loss has grown beside its mean, as a sum does with its batch.
            self._factor = mean / loss
            return True
        if self._is_regression:
            return len(targets) > 1 and mean < LEFT * float(_variance(targets, correction=0))
        return mean < LEFT * _entropy(targets.cpu().unique(return_counts=True)[1] / targets.numel())

    def _reason(self, is_far_above: bool) -> tuple[str, str]:
        """What can be told of it, and what to try."""
        ratio, largest = self.run.update_ratios()
        if ratio > TOO_LARGE or (is_far_above and ratio >= TOO_SMALL):
            return f"A step moves the weights by {ratio:.1g} of their norm", _LOWER
        if largest > TOO_LARGE and (ratio < TOO_SMALL or self._ignores_input):
            # Such updates leave dead or saturated units, through which no gradient passes.
            since = "they have all but stopped" if ratio < TOO_SMALL else "the input has no effect"
            why = f"Early steps moved the weights by {largest:.1g} of their norm, and now {since}"
            return why, _LOWER
        if ratio == 0:
            advice = "check that the optimizer's weights get gradients, or raise the learning rate"
            return "The weights do not move", advice
        if ratio < TOO_SMALL:
            why = f"A step moves the weights by only {ratio:.1g} of their norm"
            return why, "raise the learning rate"
        if self._ignores_input:
            advice = "look for dead units, and for an input that is constant or cut off"
            return "The outputs are the same for every input", advice
        if ratio < MODEST:
            why = f"A step moves the weights by {ratio:.1g} of their norm"
            return f"{why}, so the rate may be low, or the inputs may not explain the labels", ""
        why = "The weights move and the outputs follow the input"
        return f"{why}, so the inputs may not explain the labels", ""

    def not_checked(self) -> str:
        if self.run.has_moving_target:
            return "the loss of such a loop need not fall"
        if self._steps < 2 * STEPS:
            return self.run.too_few_steps
        return "" if self._can_judge else "it is not known what guessing gives for this loss"


def _mean_loss(recording: Recording) -> tuple[float, torch.Tensor] | None:
    """The mean of the one loss function that was trained, and the targets that count in it."""
    if len(losses := trained_losses(recording)) != 1 or (op := losses[0]).shape:
        return None
    slot, targets = recording.slot("op", op.index), operand(recording, op, "target")
    if slot.missing or targets is None:
        return None
    if not targets.is_floating_point():
        targets = targets[targets != ignored_label(op)]
    if not targets.numel():
        return None
    count = targets.numel() if literal(op, "reduction") == "'sum'" else 1
    return float(slot.get()) / count, targets


def _spread_sample(labels: torch.Tensor, step: int) -> torch.Tensor:
    """The first cells would not do, since those of a segmentation are all background."""
    stride = sampling_stride(labels.numel(), LABELS_OF_A_STEP)
    return labels if stride == 1 else labels.reshape(-1)[step % stride :: stride].clone()


def _entropy(shares: torch.Tensor) -> float:
    return float(-(shares * shares.log()).sum())


def _variance(targets: torch.Tensor, correction: int = 1) -> torch.Tensor:
    return targets.detach().float().var(0, correction=correction).mean()


def _joined(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    """On the host, with one wait for the device."""
    return torch.cat([it.flatten().to(parts[-1].device) for it in parts]).cpu()
