"""The check of one step: it measures, fills the history, and says what is not finite."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens_nb.internals.torch_private import local_part, unobserved
from torchlens_nb.ops.masks import outside_mask
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.norms import (
    Held,
    Numbers,
    Reading,
    Readings,
    Tensors,
    cells,
    norms,
    stacked,
    sum_of_bits,
)
from torchlens_nb.questions.watch.peers import copies_of
from torchlens_nb.questions.watch.tape import Entry, Result
from torchlens_nb.records.history import Quantity
from torchlens_nb.rules.training.observed import Batch
from torchlens_nb.tensors.facts import memory_of

# The ids of some weights, or None for all.
Among = Container[int] | None
# An optimizer's state is looked at in so few steps, unless a gradient was large enough to ruin it.
STATE_EVERY = 100


@dataclass
class Pass:
    """One backward pass. `entry` is None when it cannot be replayed."""

    entry: Entry | None
    loss: torch.Tensor | None
    value: float | None = None
    # The loop has made this loss and then left out its backward pass.
    is_dropped: bool = False
    # The loop has read a number that is not finite after it, and so may discard its gradients.
    is_noticed: bool = False
    # The loop has read any number after it, and may have tested that in a way that we cannot tell.
    was_read: bool = False
    # Where the tape has the loss, before a scaler multiplied it.
    made_by: Result | None = None
    batch: Batch = field(default_factory=Batch)

    def forget(self) -> None:
        """Let go of the copies of its batch."""
        self.entry = self.made_by = self.batch.handle = None
        self.batch.tensors = ()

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
    # The entry of the optimizer's state, when it was ruined and the weights were not.
    state: str = ""
    # Its parameter groups at that time. A scheduler may have changed them since.
    groups: list[dict[str, Any]] = field(default_factory=list)
    error: BaseException | None = None
    # Whether it was found at the end of the block, after the check of the last step had passed.
    is_final: bool = False
    # How many bad batches in a row the loop has skipped, if that is the fault.
    skips: int = 0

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
    may_ruin_state: bool


class _Gradients(NamedTuple):
    # The ids of the weights.
    weights: list[int]
    norms: torch.Tensor
    exist: NDArray[np.bool_]


@dataclass
class Checked:
    """The outcome of a check on this rank."""

    symptoms: Symptoms | None
    is_skipped_by_scaler: bool
    # The norms of the gradients, of the trained weights and, in some steps, of the frozen ones.
    norms: list[Numbers]
    measured: list[Tensors]
    has_gradient: NDArray[np.bool_]


class Checker:
    def __init__(self, layers: Layers, record: Callable[[int, Quantity, Numbers], None]) -> None:
        self.readings = Readings()
        # True from a fault after which the loop goes on, until a check finds nothing.
        self.is_in_fault = False
        # The ids of the weights that have had a gradient in any step.
        self.ever_graded: set[int] = set()
        self._layers, self._record = layers, record
        # The tensors whose infinities are intended, as those of a mask. Only a NaN counts in them.
        self._tolerated: set[object] = set()
        # The buffers that are not looked at, and the tensors that have had their first look.
        self._ignored: set[object] = set()
        self._met: set[object] = set()
        self._watched_buffers: list[Held] = []
        self._trained = self._buffers = Tensors([], (), None)
        self._graded: tuple[Tensors | None, bytes] = None, b""
        self._before_clipping: _Gradients | None = None
        self._weight_norms: Numbers = np.empty(0)
        self._largest_gradient = 0.0
        # A sample of the trained weights before an update.
        self._before: list[torch.Tensor] | None = None
        self._bits: list[Reading] = []
        self._updates: list[_Update] = []
        self._ruined_states: WeakSet[torch.optim.Optimizer] = WeakSet()

    def let_go(self) -> None:
        self._trained = self._buffers = Tensors([], (), None)
        self._before, self._updates = None, []
        self._graded, self._watched_buffers = (None, b""), []

    @unobserved
    def meet_new_tensors(self) -> list[str]:
        """What is not finite from the start is meant so. Returns the buffers that hold a NaN.

        An observer's range begins at infinity, a forbidden transition has weight -inf, and a
        placeholder may be NaN. If that is read, the loss shows it.
        """
        layers, placeholders = self._layers, []
        for held in layers.buffers:
            value = None if held.key in self._met else cells(held.get())
            if value is not None and not value.isfinite().all():
                if value.isnan().any():
                    placeholders.append(held.address)
                    self._ignored.add(held.key)
                self._tolerated.add(held.key)
        weights = Tensors([it for it in layers.weights if it.key not in self._met], (), None)
        for held, norm in zip(weights.held, weights.norms().tolist(), strict=True):
            value = cells(held.get()) if norm == math.inf else None
            if value is not None and value.isneginf().any() and not value.isposinf().any():
                self._tolerated.add(held.key)
        self._met = {held.key for held in (*layers.weights, *layers.buffers)}
        self._tolerated &= self._met
        self._ignored &= self._met
        self.ignore_buffers(())
        return placeholders

    def ignore_buffers(self, addresses: Container[str]) -> None:
        """One that has been reported would hide every later fault."""
        buffers = self._layers.buffers
        self._ignored.update(held.key for held in buffers if held.address in addresses)
        self._watched_buffers = [held for held in buffers if held.key not in self._ignored]

    @property
    def has_hidden_weights(self) -> bool:
        return self._trained.has_hidden

    def trained_now(self) -> Tensors:
        if not self._trained.is_current(self._layers.weights):
            self._trained = Tensors(self._layers.weights, self._tolerated, trained=True)
        return self._trained

    def gradients_changed(self) -> None:
        self._before_clipping = None

    @unobserved
    def before_clipping(self, written: list[torch.Tensor]) -> None:
        """Clipping leaves finite gradients finite, so the check need not measure them again."""
        if self._before_clipping is None:
            trained, memory = self.trained_now(), memory_of(local_part(written[0]))
            grads = (weight.grad for weight in trained.objects if weight.grad is not None)
            if memory is not None and any(memory_of(local_part(it)) == memory for it in grads):
                found = trained.gradient_norms(trained.among(None))
                self._before_clipping = _Gradients([*map(id, trained.objects)], *found)

    def _gradient_norms(self, trained: Tensors, among: Among) -> tuple[torch.Tensor, Any]:
        if (early := self._before_clipping) is None or early.weights != [*map(id, trained.objects)]:
            return trained.gradient_norms(trained.among(among))
        return early.norms, early.exist & trained.among(among)

    @unobserved
    def check(
        self,
        step: int,
        passes: list[Pass],
        *,
        gradients: Among,
        is_sampled: bool = False,
        takes_sample: bool = False,
        overflow: torch.Tensor | None = None,
        scale: torch.Tensor | None = None,
    ) -> Checked:
        """gradients: the weights whose gradients count.
        takes_sample: an update may follow, whose size is to be measured.
        overflow, scale: what a scaler hands to an optimizer that does the unscaling itself.
        """
        layers, readings, trained = self._layers, self.readings, self.trained_now()
        if not self._buffers.is_current(self._watched_buffers):
            self._buffers = Tensors(self._watched_buffers, self._tolerated, trained=None)
        # A frozen weight does not change, and to read a large model takes time.
        frozen = Tensors(layers.weights, self._tolerated, trained=False) if is_sampled else None
        grad_norms, has_gradient = self._gradient_norms(trained, gradients)
        if scale is not None:
            grad_norms = grad_norms / scale.to(grad_norms.device)
        if is_sampled and has_gradient.any():
            layers.measure_idle_rows()
        unread = [each for each in passes if each.value is None and each.loss is not None]
        losses = readings.add(stacked([each.loss for each in unread if each.loss is not None]))
        measured = [trained, trained, frozen] if frozen else [trained, trained]
        sizes = [readings.add(grad_norms), *(readings.add(each.norms()) for each in measured[1:])]
        skips = readings.add(stacked([] if overflow is None else [overflow.sum()]))
        outputs = layers.take_outputs(readings)
        buffers = readings.add(self._buffers.norms())
        if takes_sample:
            self._before = trained.sample()
            self._bits = [readings.add(sum_of_bits(part)) for part in self._before]
        readings.fetch()

        for each, value in zip(unread, losses.values.tolist(), strict=True):
            each.value, each.loss = value, None
        is_skipped = bool(skips.values.any())
        norms = [size.values for size in sizes]
        norms[0] = np.where(has_gradient & (not is_skipped), norms[0], 0)
        if takes_sample:
            self._weight_norms, self._largest_gradient = norms[1], norms[0].max(initial=0)
        if self._graded != (trained, has_gradient.tobytes()):
            self._graded = trained, has_gradient.tobytes()
            self.ever_graded.update(id(trained.objects[at]) for at in np.flatnonzero(has_gradient))
        self._record_outputs(step, outputs)
        symptoms = self._record_updates()
        alarm = any(each.is_bad for each in passes)
        alarm |= not np.isfinite(np.concatenate([*norms, buffers.values])).all()
        self.is_in_fault &= alarm
        if alarm and not (symptoms or self.is_in_fault):
            symptoms = self._confirm(step, passes, () if is_skipped else gradients) or None
        return Checked(symptoms, is_skipped, norms, measured, has_gradient)

    def sample_bits(self) -> bytes:
        """They change with any sampled cell of the weights."""
        return b"".join(reading.data.tobytes() for reading in self._bits)

    def record_norms(self, step: int, checked: Checked, recorded: Among) -> None:
        """recorded: the weights that go in the history."""
        layers, (trained, _, *frozen) = self._layers, checked.measured
        kept, norms = trained.among(recorded), checked.norms
        if not checked.is_skipped_by_scaler and (graded := kept & checked.has_gradient).any():
            found = layers.by_layer(trained.layers[graded], norms[0][graded])
            self._record(step, "grad_norm", found)
        if frozen and recorded is None:
            columns, found = np.append(trained.layers, frozen[0].layers), np.hstack(norms[1:])
        else:
            columns, found = trained.layers[kept], norms[1][kept]
        self._record(step, "weight_norm", layers.by_layer(columns, found))

    def _record_outputs(self, step: int, outputs: list[tuple[list[int], Reading]]) -> None:
        quantities: tuple[Quantity, ...] = ("activation", "dead_share")
        for quantity, (columns, reading) in zip(quantities, outputs, strict=False):
            if columns:
                self._record(step, quantity, self._layers.greatest(columns, reading.values))

    @unobserved
    def has_update(self) -> bool:
        """Whether the weights have changed since the sample. This waits for their device."""
        changes = self.trained_now().change_since(self._before) if self._before else None
        return changes is not None and bool(changes.any())

    @unobserved
    def after_update(
        self, step: int, optimizer: torch.optim.Optimizer | None, recorded: Among = None
    ) -> None:
        before, self._before, weights = self._before, None, self.trained_now()
        if not before or len(self._weight_norms) != len(weights.held):
            return
        if (changes := weights.change_since(before)) is not None:
            groups = list(map(dict, optimizer.param_groups)) if optimizer else []
            norms = self.readings.add(weights.norms()), self.readings.add(changes)
            # A state that holds squares of gradients overflows at the root of its limit.
            at_risk = not self._largest_gradient < weights.largest_number**0.5 / 4
            kept, at_risk = (
                weights.among(recorded),
                at_risk or step % STATE_EVERY == STATE_EVERY - 1,
            )
            self._updates.append(
                _Update(step, optimizer, groups, weights, kept, self._weight_norms, *norms, at_risk)
            )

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
            if self.is_in_fault or symptoms:
                continue
            spoiled = np.isfinite(update.before) & ~np.isfinite(update.after.values) & kept
            suspects = [weights.held[position] for position in np.flatnonzero(spoiled)]
            if ruined := [each for each in suspects if self._is_spoiled(each, each.get())]:
                symptoms = Symptoms(update.step, [], ruined=ruined, optimizer=update.optimizer)
            elif update.may_ruin_state and update.optimizer is not None:
                symptoms = self.check_state(update.step, update.optimizer)
            if symptoms:
                symptoms.groups = update.groups
        return symptoms

    @unobserved
    def check_state(self, step: int, optimizer: torch.optim.Optimizer) -> Symptoms | None:
        """An infinite second moment leaves the weights finite, and never lets them move again."""
        found = [
            (held, str(name), value)
            for held in self._trained.held
            for name, tensor in optimizer.state.get(held.get(), {}).items()
            if isinstance(tensor, torch.Tensor) and tensor.shape == held.get().shape
            if held.key not in self._tolerated and (value := cells(tensor)) is not None
        ]
        if not found or optimizer in self._ruined_states:
            return None
        sizes = self.readings.add(norms([value for _, _, value in found]))
        self.readings.fetch()
        suspects = (found[at] for at in np.flatnonzero(~np.isfinite(sizes.values)))
        if not (bad := [(held, name) for held, name, it in suspects if not it.isfinite().all()]):
            return None
        self._ruined_states.add(optimizer)
        ruined = [held for held, name in bad if name == bad[0][1]]
        groups = list(map(dict, optimizer.param_groups))
        return Symptoms(
            step, [], ruined=ruined, optimizer=optimizer, state=bad[0][1], groups=groups
        )

    @unobserved
    def check_at_end(self, step: int) -> Symptoms | None:
        """The loop may have written to weights or buffers after its last update."""
        self._buffers = Tensors(self._watched_buffers, self._tolerated, trained=None)
        symptoms = self._confirm(step, [], ())
        symptoms.is_final = True
        return symptoms or None

    def _confirm(self, step: int, passes: list[Pass], gradients: Among) -> Symptoms:
        """The norm of huge finite numbers overflows too, so now look at the cells themselves."""
        trained = self._trained
        for held in self._buffers.held:
            if (value := cells(held.get())) is not None and _is_mask(value):
                self._tolerated.add(held.key)
                self._buffers = Tensors([], (), None)
        graded = [trained.held[position] for position in np.flatnonzero(trained.among(gradients))]
        return Symptoms(
            step,
            passes,
            [held.address for held in self._layers.weights if self._is_spoiled(held, held.get())],
            [held.address for held in graded if self._is_spoiled(None, held.get().grad)],
            [held.address for held in self._watched_buffers if self._is_spoiled(held, held.get())],
        )

    def _is_spoiled(self, held: Held | None, tensor: torch.Tensor | None) -> bool:
        if tensor is None or (value := cells(tensor)) is None:
            return False
        is_tolerated = held is not None and held.key in self._tolerated
        return bool(value.isnan().any() if is_tolerated else not value.isfinite().all())


def whole_norms(checked: Checked, of_ranks: list[bytes]) -> list[Numbers]:
    """The norms over all ranks, from the `squares` of each rank's shards."""
    weights = [weight for each in checked.measured for weight in each.objects]
    copies = [copies_of(weight, len(of_ranks)) for weight in weights]
    total = np.sum([np.frombuffer(each, "<f8") for each in of_ranks], 0)
    ends = np.cumsum([len(each.objects) for each in checked.measured])
    return np.split(np.sqrt(total / copies), ends[:-1])


def squares(checked: Checked) -> bytes:
    with np.errstate(over="ignore"):
        return np.square(np.hstack(checked.norms)).astype("<f8").tobytes()


def _is_mask(value: torch.Tensor) -> bool:
    """Only zero and the lowest number. One of nothing but -inf may well be an overflow."""
    return bool((value == 0).any() and value.any() and not outside_mask(value).any())
