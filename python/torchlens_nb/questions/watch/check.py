"""The check of one step: it measures, fills the history, and says what is not finite."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.norms import (
    Held,
    Numbers,
    Reading,
    Readings,
    Tensors,
    cells,
    stacked,
)
from torchlens_nb.questions.watch.peers import Peers, copies_of
from torchlens_nb.questions.watch.tape import Entry
from torchlens_nb.records.history import Quantity

# The ids of some weights, or None for all.
Among = Container[int] | None


@dataclass
class Pass:
    """One backward pass. `entry` is None when it cannot be replayed."""

    entry: Entry | None
    loss: torch.Tensor | None
    value: float | None = None
    # The loop has made this loss and then left out its backward pass.
    is_dropped: bool = False

    @property
    def is_bad(self) -> bool:
        return self.value is not None and not math.isfinite(self.value)


@dataclass
class Symptoms:
    """What is wrong in a step on this rank. Tensors are given by address."""

    step: int
    passes: list[Pass]
    weights: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    # The weights that an update made non-finite, and the optimizer that applied it.
    ruined: list[Held] = field(default_factory=list)
    optimizer: torch.optim.Optimizer | None = None
    # Its parameter groups at that time. A scheduler may have changed them since.
    groups: list[dict[str, Any]] = field(default_factory=list)
    error: BaseException | None = None
    # Whether every rank is looking at this step now, so that they may wait for each other.
    is_shared: bool = False
    # Whether it was found at the end of the block, after the check of the last step had passed.
    is_final: bool = False

    def __bool__(self) -> bool:
        tensors = self.weights or self.gradients or self.buffers or self.ruined
        return bool(tensors or self.error or any(each.is_bad for each in self.passes))


@dataclass
class _Update:
    step: int
    optimizer: torch.optim.Optimizer | None
    groups: list[dict[str, Any]]
    weights: Tensors
    recorded: NDArray[np.bool_]
    # The norms of the weights before and after, and those of the changes of their samples.
    before: Numbers
    after: Reading
    changes: Reading


class Checker:
    def __init__(
        self, layers: Layers, peers: Peers, record: Callable[[int, Quantity, Numbers], None]
    ) -> None:
        self.readings = Readings()
        # False once a fault has been reported and the loop goes on, when only the history is kept.
        self.confirms = True
        self._layers, self._peers, self._record = layers, peers, record
        # The tensors whose infinities are intended, as those of a mask. Only a NaN counts in them.
        self._tolerated: set[str] = set()
        self._trained = self._buffers = Tensors([], (), None)
        self._weight_norms: Numbers = np.empty(0)
        # A sample of the trained weights before an update, and their norms then.
        self._before: tuple[list[torch.Tensor], Numbers] | None = None
        self._updates: list[_Update] = []

    @unobserved
    def tolerate_initial_infinities(self) -> None:
        """An observer's range begins at infinity, and a forbidden transition has weight -inf."""
        for held in self._layers.buffers:
            if (value := cells(held.get())) is not None and value.isinf().any():
                self._tolerated.add(held.address)
        weights = Tensors(self._layers.weights, (), None)
        for held, norm in zip(weights.held, weights.norms().tolist(), strict=True):
            value = cells(held.get()) if norm == math.inf else None
            if value is not None and value.isneginf().any() and not value.isposinf().any():
                self._tolerated.add(held.address)

    @property
    def has_hidden_weights(self) -> bool:
        return self._trained.has_hidden

    def _trained_now(self) -> Tensors:
        if not self._trained.is_current(self._layers.weights):
            self._trained = Tensors(self._layers.weights, self._tolerated, trained=True)
        return self._trained

    @unobserved
    def check(
        self,
        step: int,
        passes: list[Pass],
        *,
        gradients: Among,
        recorded: Among = None,
        is_sampled: bool = False,
        overflow: torch.Tensor | None = None,
        scale: torch.Tensor | None = None,
        together: bool = False,
    ) -> tuple[Symptoms | None, bool]:
        """What is wrong, if anything is on any rank, and whether a scaler skips the step.

        gradients, recorded: the weights whose gradients count, and those that go in the history.
        overflow, scale: what a scaler hands to an optimizer that does the unscaling itself.
        together: every rank makes this very check now.
        """
        layers, readings, trained = self._layers, self.readings, self._trained_now()
        if not self._buffers.is_current(layers.buffers):
            self._buffers = Tensors(layers.buffers, self._tolerated, trained=None)
        # A frozen weight does not change, and to read a large model takes time.
        frozen = Tensors(layers.weights, self._tolerated, trained=False) if is_sampled else None
        grad_norms, has_gradient = trained.gradient_norms(trained.among(gradients))
        if scale is not None:
            grad_norms = grad_norms / scale.to(grad_norms.device)
        if overflow is not None:
            grad_norms = grad_norms.where(overflow.to(grad_norms.device) == 0, 0)
        if is_sampled and has_gradient.any():
            layers.measure_idle_rows()
        unread = [each for each in passes if each.value is None and each.loss is not None]
        losses = readings.add(stacked([each.loss for each in unread if each.loss is not None]))
        measured = [trained, trained, frozen] if frozen else [trained, trained]
        sizes = [readings.add(grad_norms), *(readings.add(each.norms()) for each in measured[1:])]
        skips = readings.add(stacked([] if overflow is None else [overflow.sum()]))
        outputs = layers.take_outputs(readings)
        buffers = readings.add(self._buffers.norms())
        checked = [losses, *sizes, buffers, *(update.after for update in self._updates)]
        shared = self._share(checked, sizes, together)
        readings.fetch()

        for each, value in zip(unread, losses.values.tolist(), strict=True):
            each.value, each.loss = value, None
        is_skipped = bool(skips.values.any())
        self._weight_norms = sizes[1].values
        whole = self._whole_norms(measured, sizes, shared)
        kept = trained.among(recorded)
        if not is_skipped and (graded := kept & has_gradient).any():
            self._record(
                step, "grad_norm", layers.by_layer(trained.layers[graded], whole[0][graded])
            )
        if frozen and recorded is None:
            columns, found = np.append(trained.layers, frozen.layers), np.hstack(whole[1:])
        else:
            columns, found = trained.layers[kept], whole[1][kept]
        self._record(step, "weight_norm", layers.by_layer(columns, found))
        self._record_outputs(step, outputs)
        ruined = self._record_updates()

        alarm = any(each.is_bad for each in passes)
        alarm |= not np.isfinite(np.concatenate([reading.values for reading in checked])).all()
        if not (self.confirms and (alarm if shared is None else shared.values[0])):
            return None, is_skipped
        symptoms = ruined or self._confirm(step, passes, () if is_skipped else gradients)
        symptoms.is_shared = shared is not None
        is_fault = any(self._peers.gather(bool(symptoms)).values()) if shared else bool(symptoms)
        return symptoms if is_fault else None, is_skipped

    def _share(
        self, checked: list[Reading], sizes: list[Reading], together: bool
    ) -> Reading | None:
        """How many ranks have something that is not finite, and the sums of squares of shards."""
        peers = self._peers
        if not (together and peers.is_parallel):
            return None
        if not peers.is_decided:
            # Once the gradients are here, every rank has been through its forward pass.
            self.readings.fetch()
        if not peers.can_agree():
            return None
        alarm = stacked([~reading.tensor.isfinite().all() for reading in checked]).sum(0, True)
        squares = [size.tensor.to(alarm.device) ** 2 for size in sizes if peers.is_sharded]
        return self.readings.add(peers.total(torch.cat([alarm, *squares])))

    def _whole_norms(
        self, measured: list[Tensors], sizes: list[Reading], shared: Reading | None
    ) -> list[Numbers]:
        """Where weights are sharded, the norms over all ranks."""
        if shared is None or not self._peers.is_sharded:
            return [size.values for size in sizes]
        ranks = len(self._peers.ranks)
        copies = [copies_of(weight, ranks) for each in measured for weight in each.objects]
        ends = np.cumsum([len(each.objects) for each in measured])
        return np.split(np.sqrt(shared.values[1:] / copies), ends[:-1])

    def _record_outputs(self, step: int, outputs: list[tuple[list[int], Reading]]) -> None:
        quantities: tuple[Quantity, ...] = ("activation", "dead_share")
        for quantity, (columns, reading) in zip(quantities, outputs, strict=False):
            if columns:
                self._record(step, quantity, self._layers.greatest(columns, reading.values))

    @unobserved
    def before_update(self, is_just_checked: bool) -> None:
        trained = self._trained if is_just_checked else self._trained_now()
        self._before = trained.sample(), self._weight_norms

    @unobserved
    def has_update(self) -> bool:
        """Whether the weights have changed since the sample. This waits for their device."""
        changes = self._before and self._trained_now().change_since(self._before[0])
        return changes is not None and bool(changes.any())

    @unobserved
    def after_update(
        self, step: int, optimizer: torch.optim.Optimizer | None, recorded: Among = None
    ) -> None:
        before, self._before, weights = self._before, None, self._trained_now()
        if before is None or len(before[1]) != len(weights.held) or not weights.held:
            return
        if (changes := weights.change_since(before[0])) is not None:
            groups = list(map(dict, optimizer.param_groups)) if optimizer else []
            norms = before[1], self.readings.add(weights.norms()), self.readings.add(changes)
            update = _Update(step, optimizer, groups, weights, weights.among(recorded), *norms)
            self._updates.append(update)

    @unobserved
    def check_updates(self) -> Symptoms | None:
        """For when waiting costs nothing. Otherwise the next check does this."""
        self.readings.fetch()
        return self._record_updates()

    def _record_updates(self) -> Symptoms | None:
        updates, self._updates = self._updates, []
        symptoms = None
        for update in updates:
            weights, kept = update.weights, update.recorded
            columns, changes = weights.layers[kept], update.changes.values * weights.factors
            moved = self._layers.by_layer(columns, changes[kept])
            before = self._layers.by_layer(columns, update.before[kept])
            # A layer that starts at zero has no ratio yet.
            before[(before == 0) | (before == np.inf)] = np.nan
            self._record(update.step, "update_ratio", moved / before)
            spoiled = np.isfinite(update.before) & ~np.isfinite(update.after.values) & kept
            if self.confirms and not symptoms and spoiled.any():
                suspects = [weights.held[position] for position in np.flatnonzero(spoiled)]
                if ruined := [each for each in suspects if self._is_spoiled(each, each.get())]:
                    symptoms = Symptoms(update.step, [], ruined=ruined, groups=update.groups)
                    symptoms.optimizer = update.optimizer
        return symptoms

    @unobserved
    def check_at_end(self, step: int) -> Symptoms | None:
        """The loop may have written to weights or buffers after its last update."""
        self._buffers = Tensors(self._layers.buffers, self._tolerated, trained=None)
        symptoms = self._confirm(step, [], ())
        symptoms.is_final = True
        return symptoms or None

    def _confirm(self, step: int, passes: list[Pass], gradients: Among) -> Symptoms:
        """The norm of huge finite numbers overflows too, so now look at the cells themselves."""
        layers, trained = self._layers, self._trained
        for held in self._buffers.held:
            if (value := cells(held.get())) is not None and _is_mask(value):
                self._tolerated.add(held.address)
                self._buffers = Tensors([], (), None)
        graded = [trained.held[position] for position in np.flatnonzero(trained.among(gradients))]
        return Symptoms(
            step,
            passes,
            [held.address for held in layers.weights if self._is_spoiled(held, held.get())],
            [held.address for held in graded if self._is_spoiled(None, held.get().grad)],
            [held.address for held in layers.buffers if self._is_spoiled(held, held.get())],
        )

    def _is_spoiled(self, held: Held | None, tensor: torch.Tensor | None) -> bool:
        if tensor is None or (value := cells(tensor)) is None:
            return False
        is_tolerated = held is not None and held.address in self._tolerated
        return bool(value.isnan().any() if is_tolerated else not value.isfinite().all())


def _is_mask(value: torch.Tensor) -> bool:
    """Only zero and the lowest number. One of nothing but -inf may well be an overflow."""
    shown, hidden = value == 0, value <= torch.finfo(value.dtype).min
    return bool(shown.any() and hidden.any() and (shown | hidden).all())
