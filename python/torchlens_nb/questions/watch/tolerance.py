"""Which weights and buffers are meant to hold numbers that are not finite."""

import math
from collections.abc import Container

import torch

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.ops.masks import outside_mask
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.norms import ModelTensor, Tensors, cells


class ToleratedTensors:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        # The tensors whose infinities are intended, as those of a mask. Only a NaN counts in them.
        self.tolerated: set[object] = set()
        # The buffers that are not looked at, and the tensors that have had their first look.
        self._ignored: set[object] = set()
        self._met: set[object] = set()
        self.watched_buffers: list[ModelTensor] = []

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
                self.tolerated.add(held.key)
        weights = Tensors([it for it in layers.weights if it.key not in self._met], (), None)
        for held, norm in zip(weights.held, weights.norms().tolist(), strict=True):
            value = cells(held.get()) if norm == math.inf else None
            if value is not None and value.isneginf().any() and not value.isposinf().any():
                self.tolerated.add(held.key)
        self._met = {held.key for held in (*layers.weights, *layers.buffers)}
        self.tolerated &= self._met
        self._ignored &= self._met
        self.ignore_buffers(())
        return placeholders

    def ignore_buffers(self, addresses: Container[str]) -> None:
        """One that has been reported would hide every later fault."""
        buffers = self._layers.buffers
        self._ignored.update(held.key for held in buffers if held.address in addresses)
        self.watched_buffers = [held for held in buffers if held.key not in self._ignored]

    def tolerate_masks(self, buffers: list[ModelTensor]) -> bool:
        """Returns whether any of them has become a mask."""
        masks = {it.key for it in buffers if (got := cells(it.get())) is not None and _is_mask(got)}
        self.tolerated |= masks
        return bool(masks)

    def is_spoiled(self, held: ModelTensor | None, tensor: torch.Tensor | None) -> bool:
        if tensor is None or (value := cells(tensor)) is None:
            return False
        is_tolerated = held is not None and held.key in self.tolerated
        return bool(value.isnan().any() if is_tolerated else not value.isfinite().all())


def _is_mask(value: torch.Tensor) -> bool:
    """Only zero and the lowest number. One of nothing but -inf may well be an overflow."""
    return bool((value == 0).any() and value.any() and not outside_mask(value).any())
