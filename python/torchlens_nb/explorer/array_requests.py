"""Answers the array viewer. Every size is checked against the budget before a cell is read."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchlens_nb.analysis.attention import FUSED, Attention
from torchlens_nb.arrays.cells import Box, Cells, Convert, find_first, magnitude, phase
from torchlens_nb.arrays.layouts import Ragged, cells_of
from torchlens_nb.arrays.patches import Patches, side_of
from torchlens_nb.arrays.stats import histogram, scan
from torchlens_nb.explorer.array_schema import (
    ArrayInfo,
    ArrayRequest,
    ArraySummary,
    Aspect,
    CellRequest,
    FindRequest,
    InfoRequest,
    Landmark,
    SummaryRequest,
    Target,
    TileRequest,
)
from torchlens_nb.records.errors import UsageError, ValueUnavailableError
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, ParamRecord, Shape
from torchlens_nb.records.torch_private import version_of
from torchlens_nb.records.values import Slot

TILE_CELLS = 128 * 128
# Two float64 for each cell, and room for the message around them.
CELL_BYTES, ENVELOPE_BYTES = 16, 1024
TOKEN_LENGTH = 40
BINS = 64
MAX_PANELS = 64


class ArrayRequests:
    def __init__(
        self, tokens: Iterable[object] | None = None, max_message_bytes: int = 1 << 20
    ) -> None:
        self.room = max_message_bytes - ENVELOPE_BYTES
        self.tile_cells = max(1, min(TILE_CELLS, self.room // CELL_BYTES))
        self.tokens = _token_labels(tokens)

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
        try:
            cells = _cells(recording, target, info.aspect)
        except ValueUnavailableError as error:
            info.missing = str(error)
            return info
        if 0 in cells.shape:
            info.missing = f"this tensor is empty: its shape is {list(cells.shape)}"
        record = _record(recording, target)
        info.names = [""] * len(cells.shape)
        if info.aspect == "attention":
            info.names[-3:] = ["heads", "queries", "keys"][-len(cells.shape) :]
        if isinstance(record, OpRecord):
            if record.nonfinite and info.aspect == "value":
                info.start = record.nonfinite.first
            self._add_tokens(info, cells)
        if request.patches is not None and request.patches in _square_axes(cells):
            info.patches = axis = request.patches
            cells, info.start = Patches(cells, axis), None
            info.names[axis : axis + 1] = ["patch row", "patch column"]
            info.token_axes = [at + (at > axis) for at in info.token_axes if at != axis]
        else:
            info.square_axes = _square_axes(cells)
        info.shape, info.dtype = cells.shape, str(cells.dtype).removeprefix("torch.")
        info.lowest, info.accessor, info.tile_cells = cells.lowest, cells.accessor, self.tile_cells
        info.notes += [cells.note] if cells.note else []
        slot = _slot(recording, target, info.aspect)
        if slot.live and slot.changed:
            info.notes.append("changed since the capture: this is its value now")
        return info

    def _add_tokens(self, info: ArrayInfo, cells: Cells) -> None:
        if not self.tokens or len(self.tokens) not in cells.shape:
            return
        if len(json.dumps(self.tokens)) > self.room // 2:
            info.notes.append("tokens are not shown: they exceed the transfer budget")
        else:
            info.tokens, info.token_axes = self.tokens, _token_axes(cells, len(self.tokens))

    def _tile(self, cells: Cells, box: Box, convert: Convert) -> tuple[str, list[bytes]]:
        if (size := math.prod(map(len, box))) > self.tile_cells:
            raise UsageError(f"a tile holds at most {self.tile_cells:,} cells, not {size:,}")
        low, high = cells.pool(box, convert)
        dtype = "float32" if high.dtype == torch.float32 else "float64"
        most, least = (pools.numpy().astype(dtype).tobytes() for pools in (high, low))
        return dtype, [most] if most == least else [most, least]


def _token_labels(tokens: Any) -> list[str]:
    if tokens is None:
        return []
    if hasattr(tokens, "tolist"):
        tokens = tokens.squeeze().tolist()
    if isinstance(tokens, str | bytes | dict) or not isinstance(tokens, Iterable):
        raise UsageError(f"tokens is a list with one label a position, not {type(tokens).__name__}")
    # Half of a surrogate pair, which a byte-level tokenizer can produce, has no encoding.
    labels = (str(token).encode(errors="replace").decode() for token in tokens)
    return [text if len(text) <= TOKEN_LENGTH else f"{text[:TOKEN_LENGTH]}…" for text in labels]


def _token_axes(cells: Cells, length: int) -> list[int]:
    """A guess, which the viewer lets the user correct: heads may be as many as tokens."""
    rank = len(cells.shape)
    axes = [axis for axis, size in enumerate(cells.shape) if size == length][-2:]
    if isinstance(cells, Attention):
        return [axis for axis in axes if axis >= rank - 2]
    if len(axes) < 2 or axes[0] == rank - 2:
        return axes
    # Heads are cut from the features, so of two candidates the sequence lies further out in memory.
    return [max(axes, key=list(cells.order).index)] if axes[0] else axes[1:]


def _record(recording: Recording, target: Target) -> OpRecord | ParamRecord:
    document = recording.document
    records = document.ops if target.kind == "op" else document.params
    if target.index >= len(records):
        raise UsageError(f"there is no {target.kind} {target.index} in this trace")
    return records[target.index]


def _aspects(recording: Recording, target: Target) -> list[Aspect]:
    record = _record(recording, target)
    aspects: list[Aspect] = ["value", "phase"]
    if recording.document.backward is not None:
        aspects += ["gradient", "gradient_phase"]
    if not record.dtype.startswith("complex"):
        aspects = [aspect for aspect in aspects if not aspect.endswith("phase")]
    if isinstance(record, OpRecord) and record.func == FUSED and record.kind == "op":
        aspects.append("attention")
    return aspects


def _square_axes(cells: Cells) -> list[int]:
    if isinstance(cells, Ragged):
        return []
    return [axis for axis, size in enumerate(cells.shape) if side_of(size)]


def _slot(recording: Recording, target: Target, aspect: Aspect) -> Slot:
    if aspect.startswith("gradient"):
        return recording.slot("op_grad" if target.kind == "op" else "param_grad", target.index)
    return recording.slot(target.kind, target.index)


def _last_opened(recording: Recording) -> dict[object, Cells]:
    """A cache of one entry that dies with its recording. Some layouts are costly to open."""
    return {}


def _cells(recording: Recording, target: Target, aspect: Aspect) -> Cells:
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
        raise UsageError(f"the tensor has {len(shape)} axes, not {len(spans)}")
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
