"""Answers the array viewer. Every size is checked against the budget before a cell is read."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from torchlens_nb.analysis.attention import FUSED, Attention
from torchlens_nb.arrays.cells import Box, Cells, Convert, find_first, magnitude, phase
from torchlens_nb.arrays.layouts import cells_of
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

TILE_CELLS = 128 * 128
# Two float64 for each cell, and room for the message around them.
CELL_BYTES, ENVELOPE_BYTES = 16, 1024
TOKEN_LENGTH = 40
BINS = 64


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
            return self._info(recording, request.target, request.aspect), []
        if request.aspect not in _aspects(recording, request.target):
            raise UsageError(f"this value has no {request.aspect}")
        cells = _cells(recording, request.target, request.aspect)
        convert = phase if request.aspect == "phase" else magnitude
        match request:
            case TileRequest():
                return self._tile(cells, _box(request.box, cells.shape), convert)
            case SummaryRequest():
                box = _box([(start, stop, 1) for start, stop, _ in request.box], cells.shape)
                stats = scan(cells, box, convert)
                return ArraySummary(stats, histogram(cells, box, convert, stats, BINS)), []
            case CellRequest():
                box = _box([(at, at + 1, 1) for at in request.index], cells.shape)
                return _exact(cells.read(box)), []
            case FindRequest():
                return _find(cells, _box(request.box, cells.shape), convert, request.landmark), []

    def _info(self, recording: Recording, target: Target, aspect: Aspect) -> ArrayInfo:
        aspects = _aspects(recording, target)
        info = ArrayInfo(aspect if aspect in aspects else "value", aspects)
        try:
            cells = _cells(recording, target, info.aspect)
        except ValueUnavailableError as error:
            info.missing = str(error)
            return info
        info.shape, info.dtype = cells.shape, str(cells.dtype).removeprefix("torch.")
        info.lowest, info.accessor, info.tile_cells = cells.lowest, cells.accessor, self.tile_cells
        info.notes = [cells.note] if cells.note else []
        slot, record = recording.slot(target.kind, target.index), _record(recording, target)
        if slot.live and slot.changed:
            info.notes.append("changed since the capture: this is its value now")
        if 0 in cells.shape:
            info.missing = f"this tensor is empty: its shape is {list(cells.shape)}"
        if not isinstance(record, OpRecord):
            return info
        if record.nonfinite and target.kind == "op" and info.aspect == "value":
            info.start = record.nonfinite.first
        if self.tokens and len(self.tokens) in cells.shape:
            if len(msgspec.json.encode(self.tokens)) > self.room // 4:
                info.notes.append("tokens are not shown: they exceed the transfer budget")
            else:
                info.tokens, info.token_axes = self.tokens, _token_axes(cells, len(self.tokens))
        return info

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
    records = document.ops if target.kind.startswith("op") else document.params
    if target.index >= len(records):
        raise UsageError(f"there is no {target.kind} {target.index} in this trace")
    return records[target.index]


def _aspects(recording: Recording, target: Target) -> list[Aspect]:
    record = _record(recording, target)
    if record.dtype.startswith("complex"):
        return ["value", "phase"]
    fused = isinstance(record, OpRecord) and record.func == FUSED and record.kind == "op"
    return ["value", "attention"] if fused and target.kind == "op" else ["value"]


def _last_opened(recording: Recording) -> dict[object, Cells]:
    """A cache of one entry that dies with its recording. Some layouts are costly to open."""
    return {}


def _cells(recording: Recording, target: Target, aspect: Aspect) -> Cells:
    if aspect == "attention":
        return Attention(recording, target.index)
    slot, opened = recording.slot(target.kind, target.index), recording.memo(_last_opened)
    key = (slot, id(slot.tensor), None if slot.tensor is None else version_of(slot.tensor))
    if slot.missing or (cells := opened.get(key)) is None:
        record = _record(recording, target)
        name = record.label if isinstance(record, OpRecord) else record.address
        opened.clear()
        cells = opened[key] = cells_of(
            slot.get(f"the gradient of {name}" if target.kind.endswith("grad") else name)
        )
    return cells


def _box(spans: list[tuple[int, int, int]], shape: Shape) -> Box:
    if len(spans) != len(shape):
        raise UsageError(f"the tensor has {len(shape)} axes, not {len(spans)}")
    for axis, ((start, stop, step), size) in enumerate(zip(spans, shape, strict=True)):
        if not (start < stop <= size and step):
            raise UsageError(f"{start}:{stop}:{step} does not fit axis {axis}, of size {size}")
    return tuple(range(start, stop, min(step, stop - start)) for start, stop, step in spans)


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
    # Worked out in other chunks, a reconstructed value may differ in its last digits.
    if isinstance(cells, Attention):
        return find_first(cells, box, lambda block: (block - wanted).abs() <= abs(wanted) * 1e-5)
    return find_first(cells, box, lambda block: convert(block) == wanted)
