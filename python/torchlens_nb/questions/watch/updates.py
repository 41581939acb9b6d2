"""Measures each update from a sample of the weights, and notices one that ruins them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.norms import (
    Among,
    Numbers,
    Reading,
    Readings,
    Tensors,
    are_finite,
    cells,
    norms,
)
from torchlens_nb.questions.watch.symptoms import Symptoms
from torchlens_nb.questions.watch.tolerance import ToleratedTensors
from torchlens_nb.tensors.bits import sum_of_bits

# An optimizer's state is looked at in so few steps, unless a gradient was large enough to ruin it.
STATE_EVERY = 100


@dataclass
class _Update:
    step: int
    optimizer: torch.optim.Optimizer | None
    groups: list[dict[str, Any]]
    weights: Tensors
    recorded: NDArray[np.bool_]
    # The norms of the weights before, of those that are not sampled whole after, and of the
    # changes of all samples.
    before: Numbers
    after: Reading
    changes: Reading
    may_ruin_state: bool


class _Sampled(NamedTuple):
    """What tells an update from later writes. It keeps neither model nor optimizer alive."""

    sample_before: list[torch.Tensor]
    norms_before: Numbers
    changes: Reading


class Updates:
    def __init__(
        self,
        layers: Layers,
        readings: Readings,
        tolerance: ToleratedTensors,
        trained_now: Callable[[], Tensors],
        is_in_fault: Callable[[], bool],
    ) -> None:
        self._layers, self._readings, self._tolerance = layers, readings, tolerance
        self._trained_now, self._is_in_fault = trained_now, is_in_fault
        self.sees_gradients = True
        # Of the trained weights before an update: a sample, its bits and their norms.
        self._before: list[torch.Tensor] | None = None
        self._bits: list[Reading] = []
        self._weight_norms: Numbers = np.empty(0)
        self._largest_gradient = 0.0
        self._updates: list[_Update] = []
        self._latest: _Sampled | None = None
        self._ruined_states: WeakSet[torch.optim.Optimizer] = WeakSet()

    def let_go(self) -> None:
        self._before, self._updates, self._latest = None, [], None

    def take_sample(self, trained: Tensors) -> None:
        self._before = trained.sample()
        self._bits = [self._readings.add(sum_of_bits(part)) for part in self._before]

    def note_norms(self, of_gradients: Numbers, of_weights: Numbers) -> None:
        self._weight_norms, self._largest_gradient = (
            of_weights,
            max(of_gradients.tolist(), default=0),
        )

    def sample_bits(self) -> bytes:
        """They change with any sampled cell of the weights."""
        return b"".join(reading.data.tobytes() for reading in self._bits)

    @unobserved
    def has_come(self) -> bool:
        """Whether the weights have changed since the sample. This waits for their device."""
        changes = self._trained_now().change_since(self._before) if self._before else None
        return changes is not None and bool(changes.any())

    @unobserved
    def after_update(
        self, step: int, optimizer: torch.optim.Optimizer | None, recorded: Among = None
    ) -> None:
        before, self._before, weights = self._before, None, self._trained_now()
        self._latest = None
        if not before or len(self._weight_norms) != len(weights.held):
            return
        if (changes := weights.change_since(before)) is not None:
            groups = list(map(dict, optimizer.param_groups)) if optimizer else []
            norms = self._readings.add(weights.norms_of_large()), self._readings.add(changes)
            # A state that holds squares of gradients overflows at the root of its limit.
            at_risk = not self._largest_gradient < weights.largest_number**0.5 / 4
            kept, at_risk = (
                weights.among(recorded),
                at_risk or step % STATE_EVERY == STATE_EVERY - 1,
            )
            self._updates.append(
                _Update(step, optimizer, groups, weights, kept, self._weight_norms, *norms, at_risk)
            )
            self._latest = _Sampled(before, self._weight_norms, norms[1])

    @unobserved
    def ratios_since_update(self) -> Numbers | None:
        """By what share of its norm other code has moved each layer, at the least. This waits."""
        latest, weights = self._latest, self._trained_now()
        if latest is None or len(latest.norms_before) != len(weights.held):
            return None
        if (changes := weights.change_since(latest.sample_before)) is None:
            return None
        whole = self._readings.add(changes)
        self._readings.fetch()
        rest = np.maximum(whole.values - latest.changes.values, 0)
        sizes = weights.factors, rest, latest.norms_before
        return self._ratios(weights.layers, *sizes, weights.everything)

    @unobserved
    def check(self) -> Symptoms | None:
        """For when waiting costs nothing. Otherwise the next check does this."""
        self._readings.fetch()
        return self.take_symptoms()

    def take_symptoms(self) -> Symptoms | None:
        updates, self._updates = self._updates, []
        symptoms = None
        for update in updates:
            weights, kept = update.weights, update.recorded
            sizes = weights.layers, weights.factors, update.changes.values, update.before, kept
            self._layers.record(update.step, "update_ratio", partial(self._ratios, *sizes))
            if self._is_in_fault() or symptoms:
                continue
            suspects = []
            if not are_finite(update.after.data, update.changes.data):
                was_finite = np.flatnonzero(np.isfinite(update.before) & kept)
                suspects = [weights.held[position] for position in was_finite]
            if ruined := [
                each for each in suspects if self._tolerance.is_spoiled(each, each.get())
            ]:
                symptoms = Symptoms(update.step, [], ruined=ruined, optimizer=update.optimizer)
            elif update.may_ruin_state and update.optimizer is not None:
                symptoms = self.check_state(update.step, update.optimizer)
            if symptoms:
                symptoms.groups, symptoms.saw_gradients = update.groups, self.sees_gradients
        return symptoms

    def _ratios(
        self, columns: Any, factors: Numbers, changes: Numbers, before: Numbers, kept: Any
    ) -> Numbers:
        moved = self._layers.by_layer(columns, changes * factors, kept)
        before = self._layers.by_layer(columns, before, kept)
        # A layer that starts at zero has no ratio yet.
        before[(before == 0) | (before == np.inf)] = np.nan
        return moved / before

    @unobserved
    def check_state(self, step: int, optimizer: torch.optim.Optimizer) -> Symptoms | None:
        """An infinite second moment leaves the weights finite, and never lets them move again."""
        found = [
            (held, str(name), value)
            for held in self._trained_now().held
            for name, tensor in optimizer.state.get(held.get(), {}).items()
            if isinstance(tensor, torch.Tensor) and tensor.shape == held.get().shape
            if held.key not in self._tolerance.tolerated and (value := cells(tensor)) is not None
        ]
        if not found or optimizer in self._ruined_states:
            return None
        sizes = self._readings.add(norms([value for _, _, value in found]))
        self._readings.fetch()
        suspects = (found[at] for at in np.flatnonzero(~np.isfinite(sizes.values)))
        if not (bad := [(held, name) for held, name, it in suspects if not it.isfinite().all()]):
            return None
        self._ruined_states.add(optimizer)
        ruined = [held for held, name in bad if name == bad[0][1]]
        groups = list(map(dict, optimizer.param_groups))
        return Symptoms(
            step, [], ruined=ruined, optimizer=optimizer, state=bad[0][1], groups=groups
        )
