"""The rule `input_shift`: the inputs of validation are on another scale than those of training.

Leaving out a normalisation changes their spread about threefold, and leaving out a division by 255
far more. Augmentation changes it by much less than 2.5 times. The comparison is with the range over
the sampled training batches, so data whose batches differ much among themselves are left alone.
"""

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import Evaluation, RunRule, Scale, Step, WatchedRun

RULE = define(
    "input_shift",
    "run",
    "The inputs of validation are on another scale than those of training",
    "give both the same normalisation",
    order=15,
)
FACTOR, FEWEST_BATCHES, KEPT_BATCHES = 2.5, 4, 64


@RULE.implement
class InputShift(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._scales: list[Scale] = []
        self._has_floats = self._has_looked = self._is_said = False

    def before_update(self, step: Step) -> None:
        if step.batches and not step.number:
            self._has_floats = any(it.is_floating_point() for it in step.batches[0].tensors[:1])
        if step.batches and (scale := step.batches[0].scale):
            self._scales = [*self._scales[-KEPT_BATCHES:], scale]

    def evaluated(self, evaluation: Evaluation) -> None:
        scale, is_validation = evaluation.scale, evaluation.is_scored or evaluation.is_loaded
        if self._is_said or not (scale and is_validation) or len(self._scales) < FEWEST_BATCHES:
            return
        self._has_looked = True
        means, spreads = zip(*self._scales, strict=True)
        is_scaled = scale.spread > FACTOR * max(spreads) or 0 < FACTOR * scale.spread < min(spreads)
        is_moved = max(min(means) - scale.mean, scale.mean - max(means)) > FACTOR * max(spreads)
        if (is_scaled or is_moved) and min(spreads) > 0 and not self.run.has_moving_target:
            self._is_said, usual = True, self._scales[-1]
            found = RULE.finding(
                place=str(evaluation.place),
                evidence=f"They have a mean of {scale.mean:.3g} and a spread of "
                f"{scale.spread:.3g}, "
                f"where the training's have {usual.mean:.3g} and {usual.spread:.3g}",
                numbers={**scale._asdict(), "training_mean": usual[0], "training_spread": usual[1]},
                step=evaluation.step,
            )
            self.run.report(found, self.run.trace(evaluation))

    def not_checked(self) -> str:
        applies = self._has_floats or self._scales
        return "no validation could be compared" if applies and not self._has_looked else ""
