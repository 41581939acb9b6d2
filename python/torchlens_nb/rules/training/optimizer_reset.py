"""The rule `optimizer_reset`: each step has a new optimizer for the same weights.

Its state then never outlives one update. Adam moves each cell by the whole learning rate, and
momentum does nothing. An optimizer without a state loses nothing, and one for each epoch or round
may be meant. So may one for each task, where the weights are copied or loaded anew as well.
"""

import weakref
from typing import NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from torchlens_nb.internals.torch_private import version_of
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import RunRule, Step, WatchedRun
from torchlens_nb.tensors.containers import weights_of

RULE = define(
    "optimizer_reset",
    "run",
    "Each step has a new optimizer, so its state never builds up",
    "make the optimizer once, before the loop; a new rate can be set in its param_groups",
    order=11,
)
STEPS = 16


class _Streak(NamedTuple):
    """Steps in a row that each had a new optimizer, and the weight's count of writes after them."""

    steps: int
    version: int | None


@RULE.implement
class OptimizerReset(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        # By the first weight of each optimizer.
        self._streaks = WeakIdKeyDictionary()
        self._newest_series = 0
        # An optimizer that is making its first step, and the streak that it would make.
        self._new: tuple[weakref.ref[Optimizer], int] | None = None

    def before_update(self, step: Step) -> None:
        self._new = None
        if step.optimizer is None or (weight := _first_weight(step.optimizer)) is None:
            return
        streak = self._streaks.pop(weight, None)
        if step.series > self._newest_series:
            goes_on = streak is not None and streak.version == version_of(weight)
            self._newest_series = step.series
            self._new = weakref.ref(step.optimizer), streak.steps + 1 if goes_on else 1

    def step_ended(self, number: int, is_skipped_by_scaler: bool) -> None:
        new, self._new = self._new, None
        if new is None or (optimizer := new[0]()) is None:
            return
        steps, weight = new[1], _first_weight(optimizer)
        if weight is None or not any(
            map(torch.is_tensor, optimizer.state.get(weight, {}).values())
        ):
            return
        self._streaks[weight] = _Streak(steps, version_of(weight))
        if steps == STEPS:
            since, kind = number - STEPS + 1, type(optimizer).__name__
            evidence = f"From step {since:,} on, {STEPS} steps in a row each had a new {kind}"
            self.run.report(
                RULE.finding(evidence=evidence, numbers={"since_step": since}, step=since)
            )


def _first_weight(optimizer: Optimizer) -> torch.Tensor | None:
    return next((weight for weight in weights_of(optimizer) if weight.requires_grad), None)
