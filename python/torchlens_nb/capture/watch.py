"""Checks every floating result for NaN and infinity, whether or not it is saved.

The check is one reduction to the least and greatest cell. On the CPU it is read at once. On an
accelerator reading would stall the device, so results wait in a bounded window and are read
together.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from torchlens_nb.capture.dataflow import Binding
from torchlens_nb.capture.taint import Step, Tainter
from torchlens_nb.capture.tensors import cells_of
from torchlens_nb.records.schema import OpRecord

READ_AT_ONCE = frozenset({"cpu"})
WINDOW_OPS = 256
WINDOW_BYTES = 256 << 20

_COMMON = frozenset({torch.float32, torch.float16, torch.bfloat16, torch.float64})
Bounds = tuple[torch.Tensor, torch.Tensor]


class _Waiting(NamedTuple):
    step: Step
    # One item, so that a copy can take its place before a write.
    value: list[torch.Tensor]
    bounds: Bounds | None


def _bounds(value: torch.Tensor) -> Bounds | None:
    """None for a value with no cells."""
    if value.dtype not in _COMMON or value.layout is not torch.strided or value.is_nested:
        value = cells_of(value)
        if value.is_complex():
            value = torch.view_as_real(value.resolve_conj())
    if not value.numel():
        return None
    # `aminmax` would first copy a tensor that is not contiguous.
    return torch.aminmax(value) if value.is_contiguous() else (value.amin(), value.amax())


class Watch:
    def __init__(
        self,
        ops: list[OpRecord],
        writers: dict[int, Binding],
        on_nonfinite: Callable[[Step, torch.Tensor], None],
    ) -> None:
        self._ops = ops
        self._tainter = Tainter(ops, writers)
        self._on_nonfinite = on_nonfinite
        self._any_nonfinite = False
        self._window: list[_Waiting] = []
        self._window_bytes = 0

    def check(self, step: Step, value: torch.Tensor) -> None:
        op = step.op
        bounds = None
        if op.device == "meta" or self._inherit(step):
            return
        if op.check != "not_float":
            try:
                bounds = _bounds(value)
            except (RuntimeError, TypeError):
                # Packed dtypes and some subclasses have no reductions. They stay unchecked.
                return
            if bounds is None:
                op.check = "finite"
        if op.device in READ_AT_ONCE and not self._window:
            self._judge(step, value, bounds and (bounds[0].item(), bounds[1].item()))
            return
        self._window.append(_Waiting(step, [value], bounds))
        self._window_bytes += op.nbytes
        if len(self._window) >= WINDOW_OPS or self._window_bytes >= WINDOW_BYTES:
            self.flush()

    def _inherit(self, step: Step) -> bool:
        """A view of a finite value needs no check of its own."""
        op = step.op
        if op.aliases is None or (viewed := op.args[op.aliases]).op is None or viewed.writes:
            return False
        parent = self._ops[viewed.op]
        if parent.check != "finite" or parent.dtype != op.dtype or op.intervention:
            return False
        op.check = "finite"
        if op.nbytes == parent.nbytes:
            op.absmax = parent.absmax
        return True

    def protect(self, memory: int | None) -> None:
        for waiting in self._window:
            if waiting.step.binding.memory == memory:
                waiting.value[0] = waiting.value[0].clone()

    def flush(self) -> None:
        window, self._window, self._window_bytes = self._window, [], 0
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        for _, _, bounds in window:
            if bounds:
                groups[bounds[0].device, bounds[0].dtype] += bounds
        numbers = {key: iter(torch.stack(group).tolist()) for key, group in groups.items()}
        for step, (value,), bounds in window:
            read = bounds and numbers[bounds[0].device, bounds[0].dtype]
            self._judge(step, value, (next(read), next(read)) if read else None)

    def _judge(self, step: Step, value: torch.Tensor, bounds: tuple[float, float] | None) -> None:
        op = step.op
        if bounds:
            low, high = bounds
            if not (math.isfinite(low) and math.isfinite(high)):
                op.check = "nonfinite"
                self._any_nonfinite = True
                self._tainter.follow(step, cells_of(value))
                self._on_nonfinite(step, value)
                return
            op.check = "finite"
            op.absmax = high if high > -low else -low
        if self._any_nonfinite and any(self._ops[parent].nonfinite for parent in op.parents):
            self._tainter.follow(step, None)
            self._on_nonfinite(step, value)
