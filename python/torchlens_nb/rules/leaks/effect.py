"""Compares the run of a probe with the plain run: did a protected result move, and since where."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import prod
from typing import NamedTuple

import torch

from torchlens_nb.ops.table import (
    CONVOLUTIONS,
    JOINS,
    LOOKUPS,
    PRODUCTS,
    REARRANGES,
    RECURRENT,
    RESHAPES,
    TRANSPOSES,
    functions,
)
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.inspection import Inspection
from torchlens_nb.rules.leaks import axes
from torchlens_nb.rules.leaks.axes import Layout, Placement
from torchlens_nb.rules.leaks.probes import Probe
from torchlens_nb.tensors.facts import is_dense

_CACHE = re.compile(r"cache|past_key_values")
_END_IN_FEATURES = RECURRENT | LOOKUPS | functions("linear addmm")


def results_among(outputs: list[OpRecord]) -> list[OpRecord]:
    """A cache holds the latest positions, or a summary of all, in a layout of its own."""
    return [op for op in outputs if not _CACHE.search(op.name)] or outputs


class Movement(NamedTuple):
    """How far the protected cells of a value moved, as a share of its magnitude `scale`."""

    share: float
    scale: float
    # None when nothing moved at all, or when the value has no axis for the rows or positions.
    layout: Layout | None = None


class Effect:
    """`look` is the user's trace. `plain` is that, or the same run with statistics fixed."""

    def __init__(self, look: Inspection, plain: Recording, probed: Recording, probe: Probe) -> None:
        self._look, self._runs, self._probe = look, (plain, probed), probe
        protected = probe.protected
        # Only the axes along which protection varies have to be found.
        varies = [bool((protected != protected.narrow(dim, 0, 1)).any()) for dim in (0, 1)]
        varies[1] |= probe.position_dim is not None
        self._dims = [dim for dim in (0, 1) if varies[dim]]
        self._protected = protected[tuple(slice(None) if it else 0 for it in varies)]
        self._inside: dict[int, Movement | None] = {}
        # Whether some value on the way could not be compared.
        self.has_gap = False

    def of_outputs(self) -> Iterator[tuple[OpRecord, Movement]]:
        """Each output that can show this leak."""
        results = results_among(self._look.calling({"output"}))
        if self._probe.code != "padding_leak" and not any(op.shape for op in results):
            results = self._last_layer(results)
        for op in results:
            if self._probe.code == "future_leak" and self._is_final_state(op):
                continue
            candidates = self._output_layouts(op)
            if not candidates and self._probe.code != "padding_leak":
                continue
            if (found := self._change(op)) is None:
                continue
            change, scale = found
            if change is None:
                yield op, Movement(0, 0)
            elif candidates or self._is_pooled(op):
                worst, layout = self._least(op, change, candidates, 0)
                yield op, Movement(worst / scale, scale, layout)
            else:
                yield op, Movement(self._least_slice(change) / scale, scale)

    def _least(
        self, op: OpRecord, change: torch.Tensor, candidates: Iterable[Layout], enough: float
    ) -> tuple[float, Layout | None]:
        """A cell with two rows, as in a matrix of similarities, is protected only if both are."""
        if op.index not in self._probe.paired:
            return axes.least_change(change, self._protected, candidates, enough)
        both, layout = self._protected[:, None] & self._protected, (Placement(0), Placement(1))
        return axes.least_change(change, both, [layout], enough)[0], layout[:1]

    def _is_final_state(self, output: OpRecord) -> bool:
        """An RNN's state has seen every position, even if it has as many layers as those."""
        sources = (self._look.ops[index] for index in output.parents)
        return any(op.func in RECURRENT and op.result > 0 for op in sources)

    def _last_layer(self, losses: list[OpRecord]) -> list[OpRecord]:
        """A loss depends on every row and position, so the prediction in it takes its place."""
        needed = {op.index for op in losses}
        for op in reversed(self._look.ops):
            if op.index in needed and op.index in self._look.layers:
                # A layer that runs several times may see one row or one position at a time.
                passes = sum(it.layer == op.layer for it in self._look.layers.values())
                return [op] if passes == 1 else []
            needed.update(op.parents if op.index in needed else ())
        return []

    def entry(self, output: OpRecord, noise: float) -> tuple[OpRecord, Movement | None]:
        """The first op on the way to this output whose protected cells moved by more than noise.

        The earliest operand that has moved is followed, which runs down a residual stream.
        """
        op = output
        while True:
            parents = [self._look.ops[index] for index in sorted(op.parents)]
            moved = (it for it in parents if (m := self._of(it, noise)) and m.share > noise)
            if (above := next(moved, None)) is None:
                return self._misarranged(op, parents, noise) or op, self._inside.get(op.index)
            op = above

    def _misarranged(self, op: OpRecord, parents: list[OpRecord], noise: float) -> OpRecord | None:
        """A wrong reshape mixes nothing itself; it leaves cells where a later op misreads them."""
        placed = [(it, m.layout) for it in parents if (m := self._of(it, noise)) and m.layout]
        for parent, _ in placed:
            if reshape := self._scrambling_reshape(parent, noise):
                return reshape
        disagree = len({layout for it, layout in placed if it.shape == op.shape}) > 1
        if not ((disagree and op.func not in PRODUCTS) or op.kind == "output"):
            return None
        origins = [self._last_rearranged(parent, noise) for parent, _ in placed]
        moves = [it for it in origins if it.func in REARRANGES or op.kind == "output"]
        return max(moves, key=lambda it: it.index, default=None)

    def _above(self, op: OpRecord, noise: float) -> Iterator[tuple[OpRecord, Layout]]:
        """The op and a line of those above it, as far as the input's axes are found in them."""
        waiting = [op]
        for step in waiting:
            if (movement := self._of(step, noise)) and movement.layout:
                yield step, movement.layout
                waiting[waiting.index(step) + 1 :] = [self._look.ops[i] for i in step.parents]

    def _scrambling_reshape(self, op: OpRecord, noise: float) -> OpRecord | None:
        """A reshape that cut through the rows or positions, and left them merged ever since."""
        for step, layout in self._above(op, noise):
            shape = step.shape or ()
            sizes = zip(layout, self._protected.shape, strict=True)
            mixed = [it.axis for it, size in sizes if it.offset is None and shape[it.axis] != size]
            if not mixed:
                break
            if step.func in RESHAPES and (operand := self._look.operand(step)):
                before = operand.shape or ()
                bounds = {prod(before[start:]) for start in range(len(before))}
                if any(prod(shape[axis:]) not in bounds for axis in mixed):
                    return step
        return None

    def _last_rearranged(self, op: OpRecord, noise: float) -> OpRecord:
        """The op since which the input's axes have lain where they lie in this one."""
        first = None
        for step, layout in self._above(op, noise):
            if layout != (first := first or layout):
                break
            op = step
        return op

    def _of(self, op: OpRecord, noise: float) -> Movement | None:
        if op.index not in self._inside:
            movement = None
            if (found := self._change(op)) is None:
                self.has_gap = True
            elif (change := found[0]) is None:
                movement = Movement(0, 0)
            else:
                scale, candidates = found[1], self._any_layouts(op)
                worst, layout = self._least(op, change, candidates, noise * scale)
                movement = Movement(0 if op.kind == "input" else worst / scale, scale, layout)
            self._inside[op.index] = movement
        return self._inside[op.index]

    def _change(self, op: OpRecord) -> tuple[torch.Tensor | None, float] | None:
        """How far each cell moved (None if none did), and the largest magnitude among those."""
        values = []
        for run in self._runs:
            # The value in a cell may decide which ops run, and so shift the later ones.
            ops, own = run.document.ops, self._look.ops
            at = op.index + (len(ops) - len(own) if op.kind == "output" else 0)
            if not 0 <= at < len(ops) or (ops[at].func, ops[at].shape) != (op.func, op.shape):
                return None
            if (slot := run.slot("op", at)).missing or not is_dense(value := slot.get()):
                return None
            values.append(value)
        plain, probed = values
        if torch.equal(plain, probed):
            return None, 0
        wide = torch.promote_types(plain.dtype, torch.float32)
        plain, probed = plain.to(wide), probed.to(wide)
        change = (probed - plain).abs()
        if not change.max().isfinite():
            same = (plain == probed) | (plain.isnan() & probed.isnan())
            change = change.nan_to_num(torch.inf, torch.inf).where(~same, 0)
            plain = plain.nan_to_num(0, 0, 0)
        # Masks do not move, so they stay out of the scale.
        return change, float(plain.abs().where(change > 0, 0).max()) or 1.0

    def _whole(self, op: OpRecord, dim: int, size: int) -> list[Placement]:
        return axes.whole(op.shape or (), size, self._offsets if dim == 1 else None)

    def _any_layouts(self, op: OpRecord) -> Iterator[Layout]:
        shape, sizes = op.shape or (), self._protected.shape
        choices = [
            self._whole(op, dim, size) + axes.merged(shape, size, self._probe.inputs[0].shape)
            for dim, size in zip(self._dims, sizes, strict=True)
        ]
        return axes.layouts(shape, sizes, choices)

    def _output_layouts(self, op: OpRecord) -> list[Layout]:
        """A verdict rests on these, so an axis that only happens to have the right size is out."""
        shape, sizes, probe = op.shape or (), self._protected.shape, self._probe
        given = probe.inputs[0].shape
        has_rows = probe.batch_dim is None or shape[probe.batch_dim :][:1] == (probe.rows,)
        # As in logits of shape [rows * positions, classes].
        flat = {probe.rows * n for dim, n in enumerate(given) if dim != probe.batch_dim}
        features = len(shape) - 1 if self._ends_in_features(op) else self._channels(op)
        choices = []
        for dim, size in zip(self._dims, sizes, strict=True):
            found = self._whole(op, dim, size)
            if not has_rows and shape and shape[0] in flat:
                found += [it for it in axes.merged(shape, size, given) if it.axis == 0]
            if dim == 1 and has_rows and probe.rows > 1 and shape.count(probe.rows) == 1:
                found = [it for it in found if it.axis != probe.batch_dim]
            choices.append([it for it in found if it.axis != features])
        return list(axes.layouts(shape, sizes, choices))

    def _ends_in_features(self, op: OpRecord) -> bool:
        given, probe = self._probe.inputs[0], self._probe
        has_features = given.dim() - 1 not in (probe.position_dim, probe.batch_dim)
        if given.is_floating_point() and not has_features and len(op.shape or ()) == given.dim():
            return False
        width = (op.shape or ())[-1:]
        while width and op.func not in _END_IN_FEATURES:
            if op.func in TRANSPOSES or not op.parents:
                return False
            before, op = op, self._look.ops[op.parents[0]]
            squeezed = len(op.shape or ()) != len(before.shape or ()) and before.func in RESHAPES
            if (op.shape or ())[-1:] != width or (squeezed and op.shape and op.shape[-1] == 1):
                return False
        return bool(width)

    def _channels(self, op: OpRecord) -> int | None:
        """The axis of the channels, if the value is laid out as the convolution before it."""
        while op.func not in CONVOLUTIONS:
            if op.func in TRANSPOSES or not op.parents:
                return None
            if (above := self._look.ops[op.parents[0]]).shape != op.shape:
                return None
            op = above
        # Some models lay their positions along the channels.
        if self._probe.position_dim == 1:
            return None
        return len(op.shape or ()) - int(op.func[-2]) - 1

    def _is_pooled(self, op: OpRecord) -> bool:
        """Whether there is no room for positions beside the rows and the features."""
        return sum(size > 1 for size in op.shape or ()) <= 1 + (self._probe.rows > 1)

    def _least_slice(self, change: torch.Tensor) -> float:
        """With positions of unknown stride, a leak is sure only if every slice of a row moved."""
        rows = self._probe.rows
        if rows > 1 and rows not in change.shape:
            return 0.0
        dim = self._probe.batch_dim or 0
        dim = dim if change.shape[dim:][:1] == (rows,) or rows == 1 else change.shape.index(rows)
        by_row = change.movedim(dim, 0) if rows > 1 else change[None]
        least = [
            by_row.movedim(axis, 1).flatten(2).amax(2).amin(1) for axis in range(1, by_row.dim())
        ]
        return float(torch.stack(least).amin(0).max())

    @cached_property
    def _offsets(self) -> dict[int, int]:
        """For each length to which the model extends the positions, how many it puts in front."""
        length = self._probe.protected.shape[1]
        found: dict[int, int] = {}
        for op in self._look.calling(CONVOLUTIONS | JOINS | {"pad"}):
            shape = op.shape or ()
            before = [self._look.ops[index].shape or () for index in op.parents]
            for axis, size in enumerate(shape[:-1] if op.func in JOINS else shape):
                grown = size > length and any(it[axis:][:1] == (length,) for it in before)
                if not grown or size in found or (op.func in CONVOLUTIONS and axis < 2):
                    continue
                if (change := (self._change(op) or (None,))[0]) is None:
                    continue
                rows = [axes.whole(shape, self._probe.rows)] if 0 in self._dims else []
                ends = [Placement(axis, 1, offset) for offset in (size - length, 0)]
                candidates = axes.layouts(shape, self._protected.shape, [*rows, ends])
                worst, layout = axes.least_change(change, self._protected, candidates, 0)
                if layout and worst == 0:
                    found[size] = layout[-1].offset or 0
        return found
