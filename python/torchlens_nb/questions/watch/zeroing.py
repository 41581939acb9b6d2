"""Notices a gradient that stays from step to step, and one that is gone before its step.

Both are told by following one weight.
"""

import weakref
from typing import Literal

import torch

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.ops.table import functions
from torchlens_nb.questions.watch.norms import ModelTensor, Reading, Readings, cells, norms
from torchlens_nb.tensors.facts import gradient_of, memory_of

# An optimizer that has not stepped for this many backward passes is out of use.
MAX_PASSES = 1024
ZEROING = functions("zero foreach_zero")
CLIPPING = functions("mul foreach_mul clamp* foreach_clamp*")
_SCALING = CLIPPING | functions("div foreach_div")


class Zeroing:
    def __init__(self) -> None:
        self._probes: dict[int, tuple[str, weakref.ref[torch.Tensor]]] = {}
        # The norm of the probe's gradient at the start of each backward pass since its step.
        self._carried: dict[int, list[Reading]] = {}
        self._latest: dict[int, weakref.ref[torch.Tensor]] = {}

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
                self._latest[series] = weakref.ref(grad)

    @unobserved
    def kept_gradient(self, series: int, has_own_pass: bool) -> str:
        carried, latest = self._carried.pop(series, []), self._latest.pop(series, None)
        stayed = bool(carried) and all(reading.values[0] > 0 for reading in carried)
        if stayed and latest and not has_own_pass:
            # The loop may have zeroed it and made another in a pass that was out of sight.
            stayed = (old := latest()) is not None and old is gradient_of(self._probes[series][1]())
        return self._probes[series][0] if stayed else ""


class LeftGradient:
    """What becomes of a gradient that a backward pass has left in `.grad`."""

    def __init__(self, gradient: torch.Tensor) -> None:
        self._gradient, self._memory = weakref.ref(gradient), _memory_of(gradient)
        self._fate: Literal["kept", "zeroed", "rewritten"] = "kept"

    def writing(self, func: str, written: list[torch.Tensor]) -> None:
        if func not in _SCALING and any(map(self._holds_it, written)):
            self._fate = "zeroed" if func in ZEROING else "rewritten"

    def _holds_it(self, tensor: torch.Tensor) -> bool:
        if tensor is (gradient := self._gradient()):
            return True
        is_followed = gradient is not None and self._memory is not None
        return is_followed and _memory_of(tensor) == self._memory

    def is_discarded(self, present: torch.Tensor | None) -> bool:
        return present is None or self._fate == "zeroed"

    def is_replaced(self, present: torch.Tensor | None) -> bool:
        """Whether the loop has put numbers of its own there."""
        return present is None or present is not self._gradient() or self._fate == "rewritten"


_memory_of = unobserved(memory_of)
