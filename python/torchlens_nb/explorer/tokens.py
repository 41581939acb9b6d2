"""Puts the user's tokens on the axes of a value, each sample's on its own cells."""

import json
import weakref
from collections.abc import Iterable
from typing import Any

from torchlens_nb.analysis.attention import Attention
from torchlens_nb.arrays.cells import Cells
from torchlens_nb.errors import UsageError
from torchlens_nb.explorer.array_schema import ArrayInfo, Samples
from torchlens_nb.explorer.token_axes import AxisFlow, Track, guess_tracks
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import counted

TOKEN_LENGTH = 40


class Tokens:
    """One list of labels for each sample. `room` is the most bytes that they may take."""

    def __init__(self, given: Iterable[object] | None, room: int) -> None:
        self.lists = [] if given is None else _label_lists(given)
        self.length = len(self.lists[0]) if self.lists else 0
        self._too_large = len(json.dumps(self.lists)) > room
        self._flows: weakref.WeakKeyDictionary[Recording, AxisFlow] = weakref.WeakKeyDictionary()

    def label(self, info: ArrayInfo, recording: Recording, op: int, cells: Cells) -> None:
        if self.length and cells.shape and (obstacle := self._label(info, recording, op, cells)):
            info.notes.append(f"tokens are not shown: {obstacle}")

    def _label(self, info: ArrayInfo, recording: Recording, op: int, cells: Cells) -> str:
        shape, length = cells.shape, self.length
        if length not in shape:
            return f"no axis has {counted(length, 'position')}"
        if self._too_large:
            return "they exceed the transfer budget"
        ops = recording.document.ops
        if recording not in self._flows:
            self._flows[recording] = AxisFlow(ops, length)
        flow = self._flows[recording]
        tracks = flow.tracks(op) if ops[op].kind != "input" or len(ops) > 1 else None
        if tracks is None:
            tracks = guess_tracks(shape, length, cells.order, not cells.dtype.is_floating_point)
            if flow.samples and len(ops) > 1:
                tracks = frozenset(
                    it for it in tracks if it.of == "tokens" or it.total == flow.samples
                )
        if isinstance(cells, Attention):
            rank = len(shape)
            tracks = frozenset(it for it in tracks if it.of == "samples" and it.axis < rank - 2)
            tracks |= {Track("tokens", axis, 1, length) for axis in (rank - 2, rank - 1)}
        along = min((it for it in tracks if it.of == "samples"), default=None)
        samples = along.total if along else (len(ops) > 1 and flow.samples) or 1
        alike = len(self.lists) == samples and all(it == self.lists[0] for it in self.lists)
        if len(self.lists) not in (1, samples):
            return f"there are {len(self.lists):,} lists of them for {counted(samples, 'sample')}"
        if not (along or alike):
            return "this value belongs to no single sample"
        info.tokens = self.lists[:1] if alike else self.lists
        info.token_axes = sorted(
            it.axis for it in tracks if it.of == "tokens" and shape[it.axis] == length
        )
        if along and not alike:
            info.samples = Samples(along.axis, along.step, samples)
            if shape[along.axis] == samples:
                info.names[along.axis] = "samples"
        if len(self.lists) < samples:
            info.notes.append("only the first sample has tokens: give one list for each sample")
        return ""


def _label_lists(tokens: Any) -> list[list[str]]:
    def listed(items: Any) -> list[Any] | None:
        items = items.tolist() if hasattr(items, "tolist") else items
        is_list = isinstance(items, Iterable) and not isinstance(items, str | bytes | dict)
        return list(items) if is_list else None

    if (items := listed(tokens)) is None:
        raise UsageError(
            "tokens is a list with one label a position, or one such list for each sample, "
            f"not {type(tokens).__name__}"
        )
    inner = [listed(item) for item in items]
    lists = [it for it in inner if it is not None] if None not in inner else [items]
    if len(lengths := sorted({*map(len, lists)})) > 1:
        raise UsageError(
            f"the samples have from {lengths[0]:,} to {lengths[-1]:,} tokens; "
            "pad the lists as the batch is padded"
        )
    return [[*map(_label, own)] for own in lists]


def _label(token: object) -> str:
    # Half of a surrogate pair, which a byte-level tokenizer can produce, has no encoding.
    text = str(token).encode(errors="replace").decode()
    return text if len(text) <= TOKEN_LENGTH else f"{text[:TOKEN_LENGTH]}…"
