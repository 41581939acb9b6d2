"""Checks every floating result for NaN and infinity, whether or not it is saved.

The check is one reduction to the least and greatest cell. Results wait in a bounded window and
are read together: reading each would stall an accelerator, and small values are far cheaper to
reduce in one stack. A large value on the CPU is read at once, so that nothing holds it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from msgspec import Struct

from torchlens_nb.capture.casts import Casts
from torchlens_nb.capture.dataflow import Binding, Step
from torchlens_nb.capture.taint import Tainter
from torchlens_nb.capture.tensors import cells_of
from torchlens_nb.records.schema import OpRecord

FREE_TO_READ = frozenset({"cpu"})
WINDOW_OPS = 128
WINDOW_BYTES = 256 << 20
SMALL_BYTES = 4096

_COMMON = frozenset({"float32", "float16", "bfloat16", "float64"})


class _Waiting(Struct, gc=False):
    step: Step
    value: torch.Tensor
    # What has the value's least and greatest cell: the value itself if small, else those two.
    extremes: torch.Tensor | None
    bounds: tuple[float, float] | None = None


def _extremes(value: torch.Tensor) -> torch.Tensor | None:
    """None for a value with no cells."""
    value = cells_of(value)
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    if not value.numel():
        return None
    # `aminmax` would first copy a tensor that is not contiguous.
    return torch.stack(value.aminmax() if value.is_contiguous() else (value.amin(), value.amax()))


class Watch:
    def __init__(
        self,
        ops: list[OpRecord],
        writers: dict[int, Binding],
        on_nonfinite: Callable[[Step, torch.Tensor], None],
    ) -> None:
        self.casts = Casts(ops)
        self._ops = ops
        self._tainter = Tainter(ops, writers)
        self._on_nonfinite = on_nonfinite
        self._any_nonfinite = False
        self._window: list[_Waiting] = []
        self._window_bytes = 0

    def check(self, step: Step, value: torch.Tensor) -> None:
        op = step.op
        if op.device == "meta" or (op.aliases is not None and self._inherit(op)):
            return
        # The window holds the operands too.
        held = op.nbytes
        for parent in op.parents:
            held += self._ops[parent].nbytes
        extremes: torch.Tensor | None = None
        if 0 < op.nbytes <= SMALL_BYTES and op.dtype in _COMMON and step.binding.memory is not None:
            extremes = value
        elif op.check != "not_float":
            try:
                extremes = _extremes(value)
            except (RuntimeError, TypeError):
                # Packed dtypes and some subclasses have no reductions. They stay unchecked.
                return
            if extremes is None:
                op.check = "finite"
        self._window.append(_Waiting(step, value, extremes))
        self._window_bytes += held
        if (
            len(self._window) >= WINDOW_OPS
            or self._window_bytes >= WINDOW_BYTES
            or (held > 4 * SMALL_BYTES and op.device in FREE_TO_READ)
        ):
            self.flush()

    def _inherit(self, op: OpRecord) -> bool:
        """A view of a finite value needs no check of its own."""
        viewed = op.args[op.aliases or 0]
        if viewed.op is None or viewed.writes or op.intervention:
            return False
        parent = self._ops[viewed.op]
        if parent.check != "finite" or parent.dtype != op.dtype:
            return False
        op.check = "finite"
        if op.nbytes == parent.nbytes:
            op.absmax = parent.absmax
        return True

    def protect(self, memory: int | None) -> None:
        """Something is about to write to this memory."""
        if self._window and self._window[-1].step.op.device in FREE_TO_READ:
            self.flush()
        for waiting in self._window:
            if waiting.step.binding.memory == memory:
                small = waiting.extremes is waiting.value
                waiting.value = waiting.value.clone()
                waiting.extremes = waiting.value if small else waiting.extremes

    def flush(self) -> None:
        window, self._window, self._window_bytes = self._window, [], 0
        groups: dict[Hashable, list[_Waiting]] = defaultdict(list)
        for waiting in window:
            if waiting.extremes is not None:
                op = waiting.step.op
                shape = op.shape if waiting.extremes is waiting.value else (2,)
                groups[op.device, op.dtype, shape].append(waiting)
        reduced: dict[torch.device, list[tuple[list[_Waiting], torch.Tensor]]] = defaultdict(list)
        for group in groups.values():
            rows = torch.stack([w.extremes for w in group if w.extremes is not None])
            rows = rows.reshape(len(group), -1)
            if rows.shape[1] != 2:
                rows = torch.stack((rows.amin(1), rows.amax(1)), 1)
            reduced[rows.device].append((group, rows))
        for parts in reduced.values():
            # The one read from this device. `cat` widens mixed dtypes without loss.
            pairs = iter(torch.cat([rows for _, rows in parts]).tolist())
            for group, _ in parts:
                for waiting in group:
                    waiting.bounds = next(pairs)
        for waiting in window:
            self._judge(waiting)

    def _judge(self, waiting: _Waiting) -> None:
        step, op = waiting.step, waiting.step.op
        if self.casts.holders and not self.casts.holders.keys().isdisjoint(op.parents):
            self.casts.follow(step)
        if waiting.bounds:
            low, high = waiting.bounds
            if not (math.isfinite(low) and math.isfinite(high)):
                op.check = "nonfinite"
                self._any_nonfinite = True
                self._tainter.follow(step, cells_of(waiting.value))
                self._on_nonfinite(step, waiting.value)
                return
            op.check = "finite"
            op.absmax = max(abs(low), abs(high))
        if self._any_nonfinite and any(self._ops[parent].nonfinite for parent in op.parents):
            self._tainter.follow(step, None)
            if op.harmed_by:
                self.casts.begin(step)
            self._on_nonfinite(step, waiting.value)
