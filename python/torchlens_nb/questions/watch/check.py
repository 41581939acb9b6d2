"""The check of one step: it measures, fills the history, and says what is not finite."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens_nb.internals.torch_private import local_part, unobserved
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.norms import (
    Among,
    Numbers,
    Reading,
    Readings,
    Tensors,
    are_finite,
    stacked,
)
from torchlens_nb.questions.watch.symptoms import Pass, Symptoms
from torchlens_nb.questions.watch.tolerance import ToleratedTensors
from torchlens_nb.questions.watch.updates import Updates
from torchlens_nb.records.history import Quantity
from torchlens_nb.tensors.facts import memory_of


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
    def __init__(self, layers: Layers) -> None:
        self.readings = Readings()
        # True from a fault after which the loop goes on, until a check finds nothing.
        self.is_in_fault = False
        # The ids of the weights that have had a gradient other than zero in any step.
        self.ever_graded: set[int] = set()
        self._layers = layers
        self._trained = self._buffers = Tensors([], (), None)
        self._graded: tuple[Tensors | None, bytes] = None, b""
        self._before_clipping: _Gradients | None = None
        self.tolerance = ToleratedTensors(layers)
        self.updates = Updates(
            layers, self.readings, self.tolerance, self.trained_now, lambda: self.is_in_fault
        )

    def let_go(self) -> None:
        self._trained = self._buffers = Tensors([], (), None)
        self._graded, self.tolerance.watched_buffers = (None, b""), []
        self.updates.let_go()

    @property
    def has_hidden_weights(self) -> bool:
        return self._trained.has_hidden

    def trained_now(self) -> Tensors:
        if not self._trained.is_current(self._layers.weights):
            self._trained = Tensors(self._layers.weights, self.tolerance.tolerated, trained=True)
        return self._trained

    @unobserved
    def first_gradient(self) -> torch.Tensor | None:
        return next(
            (grad for held in self._layers.weights if (grad := held.grad) is not None), None
        )

    def gradients_changed(self) -> None:
        self._before_clipping = None

    @unobserved
    def before_clipping(self, written: list[torch.Tensor]) -> None:
        """Clipping leaves finite gradients finite, so the check need not measure them again."""
        if self._before_clipping is None:
            trained, memory = self.trained_now(), memory_of(local_part(written[0]))
            grads = (weight.grad for weight in trained.objects if weight.grad is not None)
            if memory is not None and any(memory_of(local_part(it)) == memory for it in grads):
                found = trained.gradient_norms(trained.among(None), {})
                self._before_clipping = _Gradients([*map(id, trained.objects)], *found)

    def _gradient_norms(
        self, trained: Tensors, among: Among, returned: Mapping[int, torch.Tensor]
    ) -> tuple[torch.Tensor, Any]:
        if (early := self._before_clipping) is None or early.weights != [*map(id, trained.objects)]:
            return trained.gradient_norms(trained.among(among), returned)
        return early.norms, early.exist & trained.among(among)

    @unobserved
    def check(
        self,
        step: int,
        passes: list[Pass],
        *,
        gradients: Among,
        returned: Mapping[int, torch.Tensor],
        is_sampled: bool = False,
        takes_sample: bool = False,
        overflow: torch.Tensor | None = None,
        scale: torch.Tensor | None = None,
    ) -> Checked:
        """gradients: the weights whose gradients count.
        returned: by the id of a weight, its gradient from `autograd.grad`.
        takes_sample: an update may follow, whose size is to be measured.
        overflow, scale: what a scaler hands to an optimizer that does the unscaling itself.
        """
        layers, readings, trained = self._layers, self.readings, self.trained_now()
        if not self._buffers.is_current(self.tolerance.watched_buffers):
            self._buffers = Tensors(
                self.tolerance.watched_buffers, self.tolerance.tolerated, trained=None
            )
        # A frozen weight does not change, and to read a large model takes time.
        frozen = (
            Tensors(layers.weights, self.tolerance.tolerated, trained=False) if is_sampled else None
        )
        grad_norms, has_gradient = self._gradient_norms(trained, gradients, returned)
        if scale is not None:
            grad_norms = grad_norms / scale.to(grad_norms.device)
        if is_sampled and has_gradient.any():
            layers.measure_idle_rows()
        unread = [each for each in passes if each.value is None and each.loss is not None]
        losses = readings.add(stacked([each.loss for each in unread if each.loss is not None]))
        measured = [trained, trained, frozen] if frozen else [trained, trained]
        sizes = [readings.add(grad_norms), *(readings.add(each.norms()) for each in measured[1:])]
        skips = None if overflow is None else readings.add(stacked([overflow.sum()]))
        outputs = layers.take_outputs(readings)
        buffers = readings.add(self._buffers.norms())
        if takes_sample:
            self.updates.take_sample(trained)
        readings.fetch()

        for each, value in zip(unread, losses.data.tolist(), strict=True):
            each.value, each.loss = value, None
        is_skipped = skips is not None and bool(skips.values.any())
        norms = [size.values for size in sizes]
        if is_skipped or has_gradient is not trained.everything:
            norms[0] = np.where(has_gradient & (not is_skipped), norms[0], 0)
        if takes_sample:
            self.updates.note_norms(norms[0], norms[1])
        is_graded = has_gradient if is_skipped else norms[0] != 0
        if self._graded != (trained, is_graded.tobytes()):
            self._graded = trained, is_graded.tobytes()
            self.ever_graded.update(id(trained.objects[at]) for at in np.flatnonzero(is_graded))
        self._record_outputs(step, outputs)
        symptoms = self.updates.take_symptoms()
        alarm = any(each.is_bad for each in passes)
        alarm |= not are_finite(*norms, buffers.data)
        self.is_in_fault &= alarm
        if alarm and not (symptoms or self.is_in_fault):
            symptoms = (
                self._confirm(step, passes, () if is_skipped else gradients, returned) or None
            )
        return Checked(symptoms, is_skipped, norms, measured, has_gradient)

    def record_norms(self, step: int, checked: Checked, recorded: Among) -> None:
        """recorded: the weights that go in the history."""
        layers, (trained, _, *frozen) = self._layers, checked.measured
        kept, norms, columns = trained.among(recorded), checked.norms, trained.layers
        has_gradient = checked.has_gradient
        if not checked.is_skipped_by_scaler:
            layers.record(
                step, "grad_norm", lambda: layers.by_layer(columns, norms[0], kept & has_gradient)
            )
        if frozen and recorded is None:
            every = np.append(columns, frozen[0].layers), np.hstack(norms[1:])
            layers.record(step, "weight_norm", partial(layers.by_layer, *every))
        else:
            layers.record(step, "weight_norm", partial(layers.by_layer, columns, norms[1], kept))

    def _record_outputs(self, step: int, outputs: list[tuple[list[int], Reading]]) -> None:
        quantities: tuple[Quantity, ...] = ("activation", "dead_share")
        for quantity, (columns, reading) in zip(quantities, outputs, strict=False):
            if columns:
                greatest = partial(self._layers.greatest, columns, reading.values)
                self._layers.record(step, quantity, greatest)

    @unobserved
    def check_at_end(self, step: int) -> Symptoms | None:
        """The loop may have written to weights or buffers after its last update."""
        self._buffers = Tensors(
            self.tolerance.watched_buffers, self.tolerance.tolerated, trained=None
        )
        symptoms = self._confirm(step, [], (), {})
        symptoms.is_final = True
        return symptoms or None

    def _confirm(
        self, step: int, passes: list[Pass], gradients: Among, returned: Mapping[int, torch.Tensor]
    ) -> Symptoms:
        """The norm of huge finite numbers overflows too, so now look at the cells themselves."""
        trained, is_spoiled = self._trained, self.tolerance.is_spoiled
        if self.tolerance.tolerate_masks(self._buffers.held):
            self._buffers = Tensors([], (), None)
        graded = [trained.held[position] for position in np.flatnonzero(trained.among(gradients))]
        return Symptoms(
            step,
            passes,
            [held.address for held in self._layers.weights if is_spoiled(held, held.get())],
            [
                held.address
                for held in graded
                if is_spoiled(None, returned.get(id(held.get()), held.grad))
            ],
            [
                held.address
                for held in self.tolerance.watched_buffers
                if is_spoiled(held, held.get())
            ],
        )
