"""The check of one step: it measures, fills the history, and says what is not finite."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchlens_nb.capture.watch.measures import (
    Held,
    Layers,
    Numbers,
    Reading,
    Readings,
    Sample,
    cells,
    norms,
    stacked,
)
from torchlens_nb.capture.watch.peers import Peers, copies_of
from torchlens_nb.capture.watch.tape import Entry
from torchlens_nb.records.run import Quantity
from torchlens_nb.records.torch_private import unobserved

Measured = list[tuple[Held, torch.Tensor]]


@dataclass
class Pass:
    """One backward pass. `entry` is None when it cannot be replayed."""

    entry: Entry | None
    loss: torch.Tensor | None
    value: float | None = None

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

    def __bool__(self) -> bool:
        tensors = self.weights or self.gradients or self.buffers or self.ruined
        return bool(tensors or self.error or any(each.is_bad for each in self.passes))


@dataclass
class _Update:
    step: int
    optimizer: torch.optim.Optimizer | None
    groups: list[dict[str, Any]]
    sample: Sample
    sizes: Reading
    weights: Reading
    # The norms before the update, of the same weights.
    before: Numbers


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
        self._weight_norms: dict[str, float] = {}
        self._sample: Sample | None = None
        self._updates: list[_Update] = []

    @unobserved
    def tolerate_initial_infinities(self) -> None:
        """An observer's range begins at infinity, and a forbidden transition has weight -inf."""
        for held, value in self._measured(self._layers.buffers):
            if value.isinf().any():
                self._tolerated.add(held.address)
        weights = self._measured(self._layers.weights)
        for (held, value), norm in zip(weights, _norms(weights).tolist(), strict=True):
            if norm == math.inf and value.isneginf().any() and not value.isposinf().any():
                self._tolerated.add(held.address)

    @unobserved
    def check(
        self,
        step: int,
        passes: list[Pass],
        *,
        gradients: Sequence[Held],
        recorded: Callable[[Held], bool] = lambda held: True,
        is_sampled: bool = False,
        overflow: torch.Tensor | None = None,
        scale: torch.Tensor | None = None,
        together: bool = False,
    ) -> tuple[Symptoms | None, bool]:
        """What is wrong, if anything is on any rank, and whether a scaler skips the step.

        overflow, scale: what a scaler hands to an optimizer that does the unscaling itself.
        together: every rank makes this very check now.
        """
        layers, readings = self._layers, self.readings
        trained = [held for held in layers.weights if is_sampled or _is_trained(held)]
        weights, buffers = self._measured(trained), self._measured(layers.buffers)
        graded = self._measured(filter(_is_trained, gradients))
        grads = [None if (grad := held.get().grad) is None else cells(grad) for held, _ in graded]
        # Every rank must send as many numbers, also where it has no gradient.
        grad_norms = norms(
            [w.new_empty(0) if g is None else g for g, (_, w) in zip(grads, graded, strict=True)]
        )
        if scale is not None:
            grad_norms = grad_norms / scale.to(grad_norms.device)
        if overflow is not None:
            grad_norms = grad_norms.where(overflow.to(grad_norms.device) == 0, 0)
        if is_sampled and gradients and overflow is None:
            layers.measure_idle_rows()
        unread = [each for each in passes if each.value is None and each.loss is not None]
        losses = readings.add(stacked([each.loss for each in unread if each.loss is not None]))
        own = [readings.add(found) for found in (grad_norms, _norms(weights), _norms(buffers))]
        skips = readings.add(stacked([] if overflow is None else [overflow.sum()]))
        outputs = layers.take_outputs(readings)
        checked = [losses, *own, *(update.weights for update in self._updates)]
        shared = self._share(checked, own[:2], together)
        readings.fetch()

        for each, value in zip(unread, losses.values, strict=True):
            each.value, each.loss = float(value), None
        is_skipped = bool(skips.values.any())
        grad_sizes, weight_sizes = own[0].values, own[1].values
        self._weight_norms = dict(zip((h.address for h, _ in weights), weight_sizes, strict=True))
        if shared is not None and self._peers.is_sharded:
            ranks = len(self._peers.ranks)
            copies = [copies_of(held.get(), ranks) for held, _ in (*graded, *weights)]
            grad_sizes, weight_sizes = np.split(np.sqrt(shared.values[1:] / copies), [len(graded)])
        kept = [at for at, (h, _) in enumerate(graded) if grads[at] is not None and recorded(h)]
        if kept and not is_skipped:
            sizes = layers.by_layer([graded[at][0] for at in kept], grad_sizes[kept])
            self._record(step, "grad_norm", sizes)
        kept = [at for at, (held, _) in enumerate(weights) if recorded(held)]
        sizes = layers.by_layer([weights[at][0] for at in kept], weight_sizes[kept])
        self._record(step, "weight_norm", sizes)
        self._record_outputs(step, outputs)
        ruined = self._record_updates()

        alarm = any(each.is_bad for each in passes)
        alarm |= not all(np.isfinite(reading.values).all() for reading in checked)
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

    def _record_outputs(self, step: int, outputs: list[tuple[list[int], Reading]]) -> None:
        quantities: tuple[Quantity, ...] = ("activation", "dead_share")
        for quantity, (columns, reading) in zip(quantities, outputs, strict=True):
            if columns:
                self._record(step, quantity, self._layers.greatest(columns, reading.values))

    @unobserved
    def before_update(self, weights: Iterable[Held]) -> None:
        self._sample = Sample([held for held, _ in self._measured(filter(_is_trained, weights))])

    @unobserved
    def has_update(self) -> bool:
        """Whether the weights have changed since the sample. This waits for their device."""
        sample = self._sample
        return sample is not None and bool(sample.sizes().any())

    @unobserved
    def after_update(self, step: int, optimizer: torch.optim.Optimizer | None) -> None:
        sample, self._sample = self._sample, None
        if sample is not None and sample.held:
            after = self.readings.add(_norms(self._measured(sample.held)))
            before = np.array([self._weight_norms.get(h.address, np.nan) for h in sample.held])
            sizes = self.readings.add(sample.sizes())
            groups = list(map(dict, optimizer.param_groups)) if optimizer else []
            self._updates.append(_Update(step, optimizer, groups, sample, sizes, after, before))

    @unobserved
    def check_updates(self) -> Symptoms | None:
        """For when waiting costs nothing. Otherwise the next check does this."""
        self.readings.fetch()
        return self._record_updates()

    def _record_updates(self) -> Symptoms | None:
        updates, self._updates = self._updates, []
        symptoms = None
        for update in updates:
            held, layers = update.sample.held, self._layers
            moved = layers.by_layer(held, update.sizes.values * update.sample.factors)
            before = layers.by_layer(held, update.before)
            # A layer that starts at zero has no ratio yet.
            with np.errstate(invalid="ignore"):
                ratios = moved / np.where(before > 0, before, np.nan)
            self._record(update.step, "update_ratio", ratios)
            if self.confirms and not symptoms and not np.isfinite(update.weights.values).all():
                spoiled = np.isfinite(update.before) & ~np.isfinite(update.weights.values)
                suspects = [
                    each for each, is_spoiled in zip(held, spoiled, strict=True) if is_spoiled
                ]
                if ruined := [each for each in suspects if self._is_spoiled(each, each.get())]:
                    symptoms = Symptoms(update.step, [], ruined=ruined, groups=update.groups)
                    symptoms.optimizer = update.optimizer
        return symptoms

    def _confirm(self, step: int, passes: list[Pass], gradients: Sequence[Held]) -> Symptoms:
        """The norm of huge finite numbers overflows too, so now look at the cells themselves."""
        layers = self._layers
        for held, value in self._measured(layers.buffers):
            is_mask = (value == 0) | (value <= torch.finfo(value.dtype).min)
            if value.any() and is_mask.all():
                self._tolerated.add(held.address)
        grads = [(held, held.get().grad) for held in gradients if _is_trained(held)]
        return Symptoms(
            step,
            passes,
            [held.address for held in layers.weights if self._is_spoiled(held, held.get())],
            [held.address for held, grad in grads if self._is_spoiled(None, grad)],
            [held.address for held in layers.buffers if self._is_spoiled(held, held.get())],
        )

    def _is_spoiled(self, held: Held | None, tensor: torch.Tensor | None) -> bool:
        if tensor is None or (value := cells(tensor)) is None:
            return False
        is_tolerated = held is not None and held.address in self._tolerated
        return bool(value.isnan().any() if is_tolerated else not value.isfinite().all())

    def _measured(self, held: Iterable[Held]) -> Measured:
        found = []
        for each in held:
            if (tensor := each.get()) is not None and (value := cells(tensor)) is not None:
                if each.address in self._tolerated:
                    value = value.nan_to_num(math.nan, 0, 0).clamp(-1e4, 1e4)
                found.append((each, value))
        return found


def _norms(measured: Measured) -> torch.Tensor:
    return norms([value for _, value in measured])


def _is_trained(held: Held) -> bool:
    weight = held.get()
    return weight is not None and weight.requires_grad
