"""Checks every floating result for NaN and infinity, whether or not it is saved.

The check is one reduction to the least and greatest cell. Results wait in a bounded window and
are read together: reading each would stall an accelerator, and small values are far cheaper to
reduce in one stack. A large value on the CPU is read at once, so that nothing holds it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch

from torchlens_nb.capture.check.casts import Casts
from torchlens_nb.capture.check.origins import OriginFinder
from torchlens_nb.capture.dataflow import Binding, OpResult
from torchlens_nb.capture.tensors import cells_of
from torchlens_nb.records.schema import OpRecord

FREE_TO_READ = frozenset({"cpu"})
WINDOW_OPS = 128
WINDOW_BYTES = 256 << 20
SMALL_BYTES = 4096

_COMMON = frozenset({"float32", "float16", "bfloat16", "float64"})


def _least_and_greatest(value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # `aminmax` would first copy a tensor that is not contiguous.
    return value.aminmax() if value.is_contiguous() else (value.amin(), value.amax())


def _extremes(value: torch.Tensor) -> torch.Tensor | None:
    """None for a value with no cells."""
    value = cells_of(value)
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    return torch.stack(_least_and_greatest(value)) if value.numel() else None


class FiniteCheck:
    def __init__(
        self,
        ops: list[OpRecord],
        writers: dict[int, Binding],
        on_nonfinite: Callable[[OpResult], None],
    ) -> None:
        self.casts = Casts(ops)
        self._ops = ops
        self._tainter = OriginFinder(ops, writers)
        self._on_nonfinite = on_nonfinite
        self.any_nonfinite = False
        self._window: list[OpResult] = []
        self._window_bytes = 0

    def check(self, result: OpResult) -> None:
        op = result.op
        if op.device == "meta" or (op.aliases is not None and self._inherit(op)):
            return
        common = op.dtype in _COMMON and result.binding.memory is not None
        if common and op.nbytes > 4 * SMALL_BYTES and op.device in FREE_TO_READ:
            self._check_now(result)
            return
        # The window holds the operands too.
        held = op.nbytes
        for parent in op.parents:
            held += self._ops[parent].nbytes
        if common and 0 < op.nbytes <= SMALL_BYTES:
            result.extremes = result.value
        elif op.check != "not_float":
            try:
                result.extremes = _extremes(result.value)
            except (RuntimeError, TypeError):
                # Packed dtypes and some subclasses have no reductions. They stay unchecked.
                return
            if result.extremes is None:
                op.check = "finite"
        self._window.append(result)
        self._window_bytes += held
        if (
            len(self._window) >= WINDOW_OPS
            or self._window_bytes >= WINDOW_BYTES
            or (held > 4 * SMALL_BYTES and op.device in FREE_TO_READ)
        ):
            self.flush()

    def _check_now(self, result: OpResult) -> None:
        if self._window:
            self.flush()
        least, greatest = _least_and_greatest(result.value)
        self._settle(result.op, max(abs(least.item()), abs(greatest.item())))
        if self.any_nonfinite:
            self._follow(result)

    def _settle(self, op: OpRecord, magnitude: float) -> None:
        if math.isfinite(magnitude):
            op.check, op.absmax = "finite", magnitude
        else:
            op.check, self.any_nonfinite = "nonfinite", True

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
        if self._window and self._window[-1].op.device in FREE_TO_READ:
            self.flush()
        for result in self._window:
            if result.binding.memory == memory:
                small = result.extremes is result.value
                result.value = result.value.clone()
                result.extremes = result.value if small else result.extremes

    def flush(self) -> None:
        window, self._window, self._window_bytes = self._window, [], 0
        groups: dict[Hashable, list[OpResult]] = defaultdict(list)
        for result in window:
            if result.extremes is not None:
                op = result.op
                shape = op.shape if result.extremes is result.value else None
                groups[op.device, op.dtype, shape].append(result)
        reduced: dict[torch.device, list[tuple[list[OpResult], torch.Tensor]]] = defaultdict(list)
        for group in groups.values():
            rows = torch.stack([w.extremes for w in group if w.extremes is not None])
            reduced[rows.device].append((group, rows.reshape(len(group), -1).abs_().amax(1)))
        for parts in reduced.values():
            # The one read from this device. `cat` widens mixed dtypes without loss.
            magnitudes = iter(torch.cat([rows for _, rows in parts]).tolist())
            for group, _ in parts:
                for result, magnitude in zip(group, magnitudes, strict=False):
                    self._settle(result.op, magnitude)
        if self.any_nonfinite:
            for result in window:
                self._follow(result)

    def _follow(self, result: OpResult) -> None:
        op = result.op
        if not self.casts.holders.keys().isdisjoint(op.parents):
            self.casts.follow(result)
        if op.check == "nonfinite":
            self._tainter.follow(result, cells_of(result.value))
        elif any(self._ops[parent].nonfinite for parent in op.parents):
            self._tainter.follow(result, None)
            if op.harmed_by:
                self.casts.begin(result)
        else:
            return
        self._on_nonfinite(result)
