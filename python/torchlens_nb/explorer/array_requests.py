"""Answers the array viewer. Every size is checked against the budget before a cell is read."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchlens_nb.analysis.attention import FUSED, Attention
from torchlens_nb.arrays.cells import Box, Cells, Convert, find_first, magnitude, phase, whole
from torchlens_nb.arrays.layouts import Ragged, Strided, cells_of
from torchlens_nb.arrays.patches import Patches, side_of
from torchlens_nb.arrays.photos import colour_axis
from torchlens_nb.arrays.stats import Counts, count_nonfinite, histogram, scan
from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.explorer.array_schema import (
    ArrayInfo,
    ArrayRequest,
    ArraySummary,
    ArrayTarget,
    Aspect,
    CellRequest,
    FindRequest,
    InfoRequest,
    Landmark,
    PatchesOrigin,
    SummaryRequest,
    TileRequest,
)
from torchlens_nb.explorer.previews import recorded_start
from torchlens_nb.explorer.tokens import Tokens
from torchlens_nb.explorer.writes import Writes
from torchlens_nb.internals.torch_private import version_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, ParamRecord, Shape
from torchlens_nb.records.values import Slot, ValueKind
from torchlens_nb.records.wording import counted

TILE_CELLS = 128 * 128
# Two float64 for each cell, and room for the message around them.
CELL_BYTES, ENVELOPE_BYTES = 16, 1024
BINS = 64
MAX_PANELS = 64
# The most cells that are searched for NaN without being asked: stored ones, and computed ones.
COUNT_GATE, COMPUTED_COUNT_GATE = 1 << 28, 1 << 24


class ArrayRequests:
    def __init__(
        self, tokens: Iterable[object] | None = None, max_message_bytes: int = 1 << 20
    ) -> None:
        self.room = max_message_bytes - ENVELOPE_BYTES
        self.tile_cells = max(1, min(TILE_CELLS, self.room // CELL_BYTES))
        self.tokens = Tokens(tokens, self.room // 2)
        self.writes = Writes()

    def handle(
        self, recording: Recording, message: dict[str, Any]
    ) -> tuple[object, Sequence[bytes]]:
        try:
            request: ArrayRequest = msgspec.convert(message, ArrayRequest)
        except msgspec.ValidationError as error:
            raise UsageError(f"bad array request: {str(error)[:200]}") from None
        if isinstance(request, InfoRequest):
            return self._info(recording, request), []
        if request.aspect not in _aspects(recording, request.target):
            raise UsageError(f"this value has no {request.aspect}")
        cells = _cells(recording, request.target, request.aspect)
        if request.patches is not None:
            if request.patches not in _square_axes(cells):
                raise UsageError(f"axis {request.patches} does not hold a square of patches")
            cells = Patches(cells, request.patches)
        convert = phase if request.aspect.endswith("phase") else magnitude
        match request:
            case TileRequest():
                return self._tile(cells, _box(request.box, cells.shape), convert)
            case SummaryRequest():
                box = _box([(start, stop, 1) for start, stop, _ in request.box], cells.shape)
                return _summary(cells, box, convert, request.panels), []
            case CellRequest():
                box = _box([(at, at + 1, 1) for at in request.index], cells.shape)
                return _exact(cells.read(box)), []
            case FindRequest():
                return _find(cells, _box(request.box, cells.shape), convert, request.landmark), []

    def _info(self, recording: Recording, request: InfoRequest) -> ArrayInfo:
        target, aspects = request.target, _aspects(recording, request.target)
        info = ArrayInfo(request.aspect if request.aspect in aspects else "value", aspects)
        # The value may have been given other memory, which no count of writes shows.
        recording.memo(_last_opened).clear()
        slot = _slot(recording, target, info.aspect)
        info.live = slot.live
        if slot.live and self.writes.watch(recording, *_slot_key(target, info.aspect)):
            since = "it was opened" if target.kind == "op" else "the capture"
            info.notes.append(f"changed since {since}: this is its value now")
        elif info.aspect == "value" and "initial" in aspects:
            info.notes.append("this is its value now, which the run may have changed")
        try:
            cells = _cells(recording, target, info.aspect)
        except ValueUnavailableError as error:
            info.missing = str(error)
            return info
        if 0 in cells.shape:
            info.missing = f"this tensor is empty: its shape is {list(cells.shape)}"
        info.names = [""] * len(cells.shape)
        if info.aspect == "attention":
            info.names[-3:] = ["heads", "queries", "keys"][-len(cells.shape) :]
        if target.kind == "op":
            self.tokens.label(info, recording, target.index, cells)
        record = _record(recording, target)
        # A record describes neither a tensor that can still change nor one that is computed.
        described = not info.live and isinstance(cells, Strided)
        recorded = _recorded_counts(record, info.aspect) if described else None
        try:
            info.nonfinite = recorded or _count(cells, request)
        except ValueUnavailableError as error:
            # A pattern that is worked out is checked as it is read.
            info.missing = str(error)
            return info
        if (axis := request.patches) is not None and _suits(request.patches_origin, cells, axis):
            info.patches, cells = axis, Patches(cells, axis)
            info.names[axis : axis + 1] = ["patch row", "patch column"]
            info.token_axes = [at + (at > axis) for at in info.token_axes if at != axis]
            if info.samples and info.samples.axis >= axis:
                info.tokens, info.token_axes, info.samples = [], [], None
        else:
            info.colour_axis = colour_axis(cells) if info.aspect == "value" else None
            info.square_axes = _square_axes(cells)
        is_activation = described and info.aspect in ("value", "phase")
        info.start = _start(cells, info.nonfinite, record if is_activation else None)
        info.shape, info.dtype = cells.shape, str(cells.dtype).removeprefix("torch.")
        info.lowest, info.accessor, info.tile_cells = cells.lowest, cells.accessor, self.tile_cells
        info.negligible = cells.negligible
        info.notes += [cells.note] if cells.note else []
        return info

    def _tile(self, cells: Cells, box: Box, convert: Convert) -> tuple[str, list[bytes]]:
        if (size := math.prod(map(len, box))) > self.tile_cells:
            raise UsageError(f"a tile holds at most {self.tile_cells:,} cells, not {size:,}")
        low, high = cells.pool(box, convert)
        dtype = "float32" if high.dtype == torch.float32 else "float64"
        most, least = (pools.numpy().astype(dtype).tobytes() for pools in (high, low))
        return dtype, [most] if most == least else [most, least]


def _record(recording: Recording, target: ArrayTarget) -> OpRecord | ParamRecord:
    document = recording.document
    records = document.ops if target.kind == "op" else document.params
    if target.index >= len(records):
        raise UsageError(f"there is no {target.kind} {target.index} in this trace")
    return records[target.index]


def _aspects(recording: Recording, target: ArrayTarget) -> list[Aspect]:
    record = _record(recording, target)
    aspects: list[Aspect] = ["value", "phase"]
    if recording.document.backward is not None:
        aspects += ["gradient", "gradient_phase"]
    if not record.dtype.startswith("complex"):
        aspects = [aspect for aspect in aspects if not aspect.endswith("phase")]
    if isinstance(record, OpRecord) and record.func == FUSED and record.kind == "op":
        aspects.append("attention")
    if target.kind == "param" and (copy := recording.initial_params.get(target.index)):
        aspects += [] if copy.missing else ["initial"]
    return aspects


def _square_axes(cells: Cells) -> list[int]:
    if isinstance(cells, Ragged):
        return []
    return [axis for axis, size in enumerate(cells.shape) if side_of(size)]


def _suits(origin: PatchesOrigin | None, cells: Cells, axis: int) -> bool:
    """Whether patches that were chosen for one value go for this one, and not just by its size."""
    here = PatchesOrigin(isinstance(cells, Attention), cells.shape[: axis + 1])
    return axis in _square_axes(cells) and origin in (None, here)


def _recorded_counts(record: OpRecord | ParamRecord, aspect: Aspect) -> Counts | None:
    """What the capture counted, which saves reading a value that may be on disk."""
    if aspect.startswith("gradient"):
        return Counts() if record.grad and not record.grad.nonfinite else None
    if not isinstance(record, OpRecord):
        return None
    if found := record.nonfinite:
        return Counts(found.nan, found.posinf, found.neginf)
    return Counts() if record.check == "finite" else None


def _count(cells: Cells, request: InfoRequest) -> Counts | None:
    if not (cells.dtype.is_floating_point or cells.dtype.is_complex) or 0 in cells.shape:
        return Counts()
    gate = COMPUTED_COUNT_GATE if isinstance(cells, Attention) else COUNT_GATE
    allowed = request.count_anyway or math.prod(cells.shape) <= gate
    return count_nonfinite(cells) if allowed else None


def _start(cells: Cells, counts: Counts | None, record: object) -> Shape | None:
    """The first NaN, or else the first infinity. `record` may already know where that is."""
    kinds: list[Landmark] = ["nan", "posinf", "neginf"]
    kinds = [kind for kind in kinds if counts and getattr(counts, kind)]
    if isinstance(record, OpRecord) and record.nonfinite:
        if not record.nonfinite.origins and "nan" not in kinds:
            return None
        if len(kinds) == 1 and not isinstance(cells, Patches):
            return recorded_start(record)
    return _find(cells, whole(cells.shape), magnitude, kinds[0]) if kinds else None


def _slot(recording: Recording, target: ArrayTarget, aspect: Aspect) -> Slot:
    if aspect == "initial":
        return recording.slot_as_read(target.index)
    return recording.slot(*_slot_key(target, aspect))


def _slot_key(target: ArrayTarget, aspect: Aspect) -> tuple[ValueKind, int]:
    if aspect.startswith("gradient"):
        return "op_grad" if target.kind == "op" else "param_grad", target.index
    return target.kind, target.index


def _last_opened(recording: Recording) -> dict[object, Cells]:
    """A cache of one entry that dies with its recording. Some layouts are costly to open."""
    return {}


def _cells(recording: Recording, target: ArrayTarget, aspect: Aspect) -> Cells:
    if aspect == "attention":
        return Attention(recording, target.index)
    slot, opened = _slot(recording, target, aspect), recording.memo(_last_opened)
    key = (slot, id(slot.tensor), None if slot.tensor is None else version_of(slot.tensor))
    if slot.missing or (cells := opened.get(key)) is None:
        record = _record(recording, target)
        name = record.label if isinstance(record, OpRecord) else record.address
        opened.clear()
        cells = opened[key] = cells_of(
            slot.get(f"the gradient of {name}" if aspect.startswith("gradient") else name)
        )
    return cells


def _box(spans: list[tuple[int, int, int]], shape: Shape) -> Box:
    if len(spans) != len(shape):
        raise UsageError(f"the tensor has {counted(len(shape), 'axis', 'axes')}, not {len(spans)}")
    for axis, ((start, stop, step), size) in enumerate(zip(spans, shape, strict=True)):
        if not (start < stop <= size and step):
            raise UsageError(f"{start}:{stop}:{step} does not fit axis {axis}, of size {size}")
    return tuple(range(start, stop, min(step, stop - start)) for start, stop, step in spans)


def _summary(cells: Cells, box: Box, convert: Convert, axis: int | None) -> ArraySummary:
    panels = []
    if axis is not None:
        if axis >= len(box) or len(box[axis]) > MAX_PANELS:
            raise UsageError(f"small multiples need an axis cut to at most {MAX_PANELS} cells")
        for at in box[axis]:
            own = scan(cells, (*box[:axis], range(at, at + 1), *box[axis + 1 :]), convert)
            panels.append((at, float(own.min or 0), float(own.max or 0)))
    stats = scan(cells, box, convert)
    return ArraySummary(stats, histogram(cells, box, convert, stats, BINS), panels)


def _exact(cell: Tensor) -> str:
    """The shortest text that reads back as this value."""
    if not cell.numel():
        return "no cell"
    value = cell.item()
    if cell.dtype == torch.float32:
        return str(cell.cpu().resolve_neg().numpy().flat[0])
    if cell.dtype == torch.complex64:
        return str(cell.cpu().resolve_conj().numpy().flat[0]).strip("()")
    return str(value).strip("()")


def _find(cells: Cells, box: Box, convert: Convert, landmark: Landmark) -> Shape | None:
    tests: dict[Landmark, Convert] = {
        "nonfinite": lambda values: ~values.isfinite(),
        "nan": torch.isnan,
        "posinf": torch.isposinf,
        "neginf": torch.isneginf,
    }
    if landmark in tests:
        return find_first(cells, box, lambda block: tests[landmark](convert(block)))
    wanted = cells.lowest if landmark == "masked" else getattr(scan(cells, box, convert), landmark)
    if wanted is None:
        return None
    if slack := abs(wanted) * cells.tolerance:
        return find_first(cells, box, lambda block: (block - wanted).abs() <= slack)
    return find_first(cells, box, lambda block: convert(block) == wanted)
