"""The error between paired values.

A cell differs when `|after - before| > atol + rtol * |before|`. By default `rtol` suits the
coarsest float that the value passed through in either run, and `atol` is `rtol` times its root mean
square, since a sum that cancels to nearly zero keeps the rounding error of its terms.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

import torch
from msgspec import Struct

from torchlens_nb.analysis.matching.side import Side
from torchlens_nb.arrays.cells import CHUNK, Box, Cells, split, whole
from torchlens_nb.arrays.layouts import Ragged, Strided, cells_of
from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.internals.torch_private import local_part
from torchlens_nb.ops.masks import LARGE_MASK, mask_level
from torchlens_nb.ops.table import (
    AFFINE,
    ATTENTION,
    CONVOLUTIONS,
    PRODUCTS,
    RECURRENT,
    UNINITIALISED,
)
from torchlens_nb.records.values import WHY_MISSING, Slot
from torchlens_nb.records.wording import counted

DEFAULT_RTOL = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 1e-2,
    "bfloat16": 5e-2,
}
_FLOAT8_RTOL = 0.25
# The share of the tolerance that another order of summation within one op may use up.
NOISE_SHARE = 0.1
# The functions that each TF32 switch governs. They then round their operands as float16 does.
_USES_TF32 = {"matmul": PRODUCTS | AFFINE | ATTENTION, "conv": CONVOLUTIONS | RECURRENT}
# Past this a tensor is sparse or expanded, and reading it cell by cell would never end.
_MAX_CELLS = 1 << 34
# Pairing by values rearranges whole tensors, which may copy them.
_MAX_PLAIN_CELLS = 1 << 31


@dataclass(frozen=True)
class Tolerance:
    """What the user asked for. None leaves it to the dtypes."""

    rtol: float | None
    atol: float | None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
                raise UsageError(f"{name} must be a finite number, zero or more, not {value!r}")

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None

    def given(self, default_rtol: float) -> tuple[float, float | None]:
        return default_rtol if self.rtol is None else self.rtol, self.atol


class Error(Struct, frozen=True, gc=False):
    """How far a value is from its partner. A NaN or infinity on one side only is infinitely far."""

    max_abs: float
    # The norm of the difference over the norm of `before`.
    relative: float
    # How many of the cells lie outside the tolerance.
    differing: int
    cells: int
    rtol: float
    atol: float
    # The relative error that the op has when it is given its partner's operands.
    added: float = 0.0

    def __str__(self) -> str:
        beyond = f"{self.differing:,} of {counted(self.cells, 'cell')} beyond"
        cells = beyond if self.differing else "within"
        return (
            f"relative error {self.relative:.3g}, largest {self.max_abs:.3g}; "
            f"{cells} rtol={self.rtol:.3g}, atol={self.atol:.3g}"
        )


def default_rtols(side: Side) -> list[float]:
    """For each op, the tolerance of the coarsest float on the way to it."""
    rtols: list[float] = []
    tf32 = [_USES_TF32.get(name, ()) for name in side.recording.document.conditions.tf32]
    for op in side.ops:
        dtypes = [op.dtype, *(side.params[a.param].dtype for a in op.args if a.param is not None)]
        if op.dtype == "float32" and any(op.func in governed for governed in tf32):
            dtypes.append("float16")
        own = (_FLOAT8_RTOL if "float8" in name else DEFAULT_RTOL.get(name, 0) for name in dtypes)
        rtols.append(max((*own, *(rtols[parent] for parent in op.parents))))
    return rtols


def kernel_noise(dtype: str) -> float:
    """The most that another order of summation moves the norm of one op's result."""
    return DEFAULT_RTOL.get(dtype, _FLOAT8_RTOL) * NOISE_SHARE


def uninitialised(side: Side) -> set[int]:
    """The ops that may still hold whatever `torch.empty` found in memory."""
    found: set[int] = set()
    for op in side.ops:
        shared = op.aliases if op.mutates is None else op.mutates if op.func == "setitem" else None
        if op.func in UNINITIALISED or (shared is not None and op.args[shared].op in found):
            found.add(op.index)
    return found


def _is_packed(value: object) -> bool:
    """Whether it is of a class, such as those of torchao, that holds floats in fewer bits."""
    return isinstance(value, torch.Tensor) and type(value).dequantize is not torch.Tensor.dequantize


def read(slot: Slot, which: str) -> Cells:
    """The cells of a value, or an error whose message is the reason for skipping it."""
    if slot.missing:
        raise ValueUnavailableError(f"no value in {which}: {WHY_MISSING[slot.missing]}")
    value = local_part(slot.get())
    cells = cells_of(value.dequantize() if _is_packed(value) else value)
    if isinstance(cells, Ragged) or math.prod(cells.shape) > _MAX_CELLS:
        raise ValueUnavailableError("ragged tensors and vast sparse ones are not compared")
    return cells


def read_plain(slot: Slot, which: str) -> torch.Tensor:
    """Like `read`, as an ordinary tensor that every kernel takes."""
    cells = read(slot, which)
    if math.prod(cells.shape) > (_MAX_PLAIN_CELLS if isinstance(cells, Strided) else 64 * CHUNK):
        raise ValueUnavailableError("it is too large to be paired by its values")
    tensor = cells.read(whole(cells.shape))
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


class Difference(Cells):
    """`after - before` for two values of one shape, worked out only for the cells that are read."""

    note = "after − before"

    def __init__(self, before: Cells, after: Cells) -> None:
        self.before, self.after, self.shape = before, after, after.shape
        self.dtype = torch.int64
        if before.dtype.is_complex or after.dtype.is_complex:
            self.dtype = torch.complex128
        elif before.dtype.is_floating_point or after.dtype.is_floating_point:
            self.dtype = torch.float64

    def read(self, box: Box) -> torch.Tensor:
        return self._subtract(box)[1]

    def measure(self, rtol: float, atol: float | None) -> Error:
        """Integers and booleans must agree exactly, whatever the tolerance."""
        if self.dtype == torch.int64:
            rtol = atol = 0.0
        cells = math.prod(self.shape)
        if not cells or self._identical():
            return Error(0.0, 0.0, 0, cells, rtol, atol or 0.0)
        if ordinary := self._measure_in_float32(rtol, atol):
            return ordinary
        # A single chunk, the usual case, is worked out once for both passes.
        kept = list(self._magnitudes()) if cells <= CHUNK else None
        norm = error = largest = 0.0
        for size, gap in kept or self._magnitudes():
            norm = math.hypot(norm, torch.linalg.vector_norm(size).item())
            error = math.hypot(error, torch.linalg.vector_norm(gap).item())
            largest = max(largest, gap.max().item())
        if atol is None:
            atol = rtol * norm / math.sqrt(cells)
        differing = 0
        if largest > atol:
            for size, gap in kept or self._magnitudes():
                differing += int(torch.count_nonzero(gap > size.mul_(rtol).add_(atol)))
        relative = error / norm if norm else math.inf if error else 0.0
        return Error(largest, relative, differing, cells, rtol, atol)

    def _measure_in_float32(self, rtol: float, atol: float | None) -> Error | None:
        """Several times quicker. None when there are masks, or squares out of float32's range."""
        if (
            self.dtype != torch.float64
            or max(self.before.dtype.itemsize, self.after.dtype.itemsize) > 4
        ):
            return None
        floor = mask_level(self.before.dtype)

        def chunks() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
            for box in split(whole(self.shape), self.after.order):
                new = self.after.read(box).float()
                old = self.before.read(box).to(new.device, torch.float32)
                yield old, (new - old).abs_()

        squares = errors = largest = 0.0
        for old, gap in chunks():
            numbers = old.amin(), gap.amax(), old.square().sum(), gap.square_().sum()
            lowest, most, square, error = torch.stack(numbers).tolist()
            if not (lowest > floor and math.isfinite(square + error)):
                return None
            squares, errors, largest = squares + square, errors + error, max(largest, most)
        if min(squares, errors) < 1e-24:
            return None
        cells = math.prod(self.shape)
        atol = rtol * math.sqrt(squares / cells) if atol is None else atol
        beyond = (gap > old.abs().mul_(rtol).add_(atol) for old, gap in chunks())
        differing = sum(int(found.count_nonzero()) for found in beyond) if largest > atol else 0
        return Error(largest, math.sqrt(errors / squares), differing, cells, rtol, atol)

    def _identical(self) -> bool:
        old, new = self.before, self.after
        return (
            isinstance(old, Strided)
            and isinstance(new, Strided)
            and (old.dtype, old.tensor.device) == (new.dtype, new.tensor.device)
            and (torch.equal(old.tensor, new.tensor))
        )

    def _magnitudes(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for box in split(whole(self.shape), self.after.order):
            old, gap = self._subtract(box)
            yield old.abs().double(), gap.abs().double().nan_to_num_(math.inf, math.inf)

    def _subtract(self, box: Box) -> tuple[torch.Tensor, torch.Tensor]:
        """`before` with zero for its masks and non-finite cells, and the difference."""
        new = self.after.read(box)
        # Apple's GPUs have no float64.
        device = torch.device("cpu") if new.is_mps else new.device
        old, new = (part.to(device).to(self.dtype) for part in (self.before.read(box), new))
        gap = new - old
        floor = mask_level(self.before.dtype, certain=True)
        if self.dtype == torch.int64 or (
            old.real.min() > max(floor, LARGE_MASK) and gap.sum().isfinite()
        ):
            return old, gap
        masked = old.real <= floor
        agree = (old == new) | (old.isnan() & new.isnan())
        agree |= masked & (new.real <= mask_level(self.after.dtype, certain=True))
        # Left in, such a mask would raise the default `atol` above any error in the other cells.
        masked |= agree & (old.real <= LARGE_MASK)
        return old.masked_fill(masked | ~old.isfinite(), 0), gap.masked_fill_(agree, 0)
