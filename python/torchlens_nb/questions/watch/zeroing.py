"""Notices a gradient that stays from step to step, by following one weight of each optimizer."""

import weakref

import torch

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.norms import ModelTensor, Reading, Readings, cells, norms

# An optimizer that has not stepped for this many backward passes is out of use.
MAX_PASSES = 1024


class Zeroing:
    def __init__(self) -> None:
        self._probes: dict[int, tuple[str, weakref.ref[torch.Tensor]]] = {}
        # The norm of the probe's gradient at the start of each backward pass since its step.
        self._carried: dict[int, list[Reading]] = {}

    @unobserved
    def choose_probe(self, series: int, ids: set[int] | None, weights: list[ModelTensor]) -> None:
        if series not in self._probes:
            own = [held for held in weights if ids is None or id(held.get()) in ids]
            if graded := [held for held in own if held.grad is not None]:
                self._probes[series] = graded[-1].address, weakref.ref(graded[-1].get())
        if series in self._probes:
            self._carried[series] = []

    @unobserved
    def backward_starting(self, readings: Readings) -> None:
        for series, carried in list(self._carried.items()):
            grad = getattr(self._probes[series][1](), "grad", None)
            if grad is None or (value := cells(grad)) is None or len(carried) > MAX_PASSES:
                del self._carried[series]
            else:
                carried.append(readings.add(norms([value])))

    def kept_gradient(self, series: int) -> str:
        carried = self._carried.pop(series, [])
        stayed = bool(carried) and all(reading.values[0] > 0 for reading in carried)
        return self._probes[series][0] if stayed else ""
