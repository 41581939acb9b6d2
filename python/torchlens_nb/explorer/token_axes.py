"""Follows the tokens and the samples of the inputs through a trace, axis by axis.

Sizes alone cannot tell twelve tokens from twelve heads, but the ops that made a value can.
"""

import re
from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

from torchlens_nb.ops.table import (
    AFFINE,
    ATTENTION,
    LOOKUPS,
    PRODUCTS,
    RESHAPES,
    TRANSPOSES,
    canonical,
)
from torchlens_nb.records.schema import OpRecord, Shape

_REARRANGES = RESHAPES | TRANSPOSES


class Track(NamedTuple):
    """Along `axis`, position `at` belongs to token or sample number `at // step % total`."""

    of: Literal["tokens", "samples"]
    axis: int
    step: int
    total: int


Tracks = frozenset[Track]


def guess_tracks(
    shape: Shape, length: int, order: Sequence[int] = (), whole: bool = False
) -> Tracks:
    """By sizes alone. `order` has the axes from innermost in memory; `whole` numbers are ids."""
    rank = len(shape)
    axes = [axis for axis, size in enumerate(shape) if size == length][-2:]
    if len(axes) == 2 and (axes[0] == 0 < rank - 2 or (whole and rank == 2)):
        del axes[0]
    elif len(axes) == 2 and axes[0] < rank - 2:
        # Heads are cut from the features, so the sequence lies further out in memory.
        axes = [max(axes, key=order.index) if order else axes[1]]
    tracks = {Track("tokens", axis, 1, length) for axis in axes}
    if axes and axes[0] and (rank, len(axes)) != (3, 2):
        tracks.add(Track("samples", 0, 1, shape[0]))
    elif axes == [0] and rank > 2 - whole:
        tracks.add(Track("samples", 1, 1, shape[1]))
    return frozenset(tracks)


class AxisFlow:
    """The tracks of each op. They are None where an op on the way was not understood."""

    def __init__(self, ops: list[OpRecord], length: int) -> None:
        self._ops, self._length = ops, length
        self._found: list[Tracks | None] = []
        inputs = (self._follow(op) or () for op in ops if op.kind == "input")
        # How many samples the inputs hold, if they tell.
        self.samples = next((it.total for own in inputs for it in own if it.of == "samples"), None)

    def tracks(self, index: int) -> Tracks | None:
        for op in self._ops[len(self._found) : index + 1]:
            self._found.append(self._follow(op))
        return self._found[index]

    def _follow(self, op: OpRecord) -> Tracks | None:
        shape = op.shape or ()
        if op.kind == "input":
            whole = "float" not in op.dtype
            # As many features as tokens are likelier in an input than a batch of square matrices.
            cut = shape[:2] if len(shape) == 3 and shape[1] == self._length else shape
            return guess_tracks(cut, self._length, whole=whole or cut != shape) or None
        operands = [arg.op for arg in op.args if arg.op is not None]
        if op.func in ATTENTION or op.func in RESHAPES:
            del operands[1:]
        known = [(at, own) for at in operands if (own := self._found[at]) is not None]
        moved = [self._moved(op, at, own) for at, own in known]
        if not known or None in moved:
            return None
        tracks = {track for own in moved for track in own or ()}
        # A mask gets its queries by broadcasting, from no input.
        for axis in range(-min(2, len(shape)), 0) if op.func not in _REARRANGES else ():
            sizes = {(1, 1, *(self._ops[at].shape or ()))[axis] for at, _ in known}
            if tracks and shape[axis] == self._length and sizes == {1}:
                tracks.add(Track("tokens", axis + len(shape), 1, self._length))
        return frozenset(tracks)

    def _moved(self, op: OpRecord, operand: int, tracks: Tracks) -> list[Track] | None:
        old, new = self._ops[operand].shape or (), op.shape or ()
        inserts_axes = len(old) != len(new) and op.aliases is not None
        if prod(old) == prod(new) != 0 and (op.func in RESHAPES or inserts_axes):
            return [it for track in tracks for it in _reshaped(track, old, new)]
        places = _places(op, operand, old, new)
        if places is None:
            return None
        kept = [it for it in tracks if it.axis in places]
        moved = [
            it._replace(axis=places[it.axis]) for it in kept if new[places[it.axis]] == old[it.axis]
        ]
        # An axis that has changed its size was cut, or else has gone to a place that is not known.
        return None if len(moved) < len(kept) and op.aliases is None else moved


def _reshaped(track: Track, old: Shape, new: Shape) -> list[Track]:
    stride = track.step * prod(old[track.axis + 1 :])
    for axis, size in enumerate(new):
        step, rest = divmod(stride, prod(new[axis + 1 :]))
        if step and not rest and size % (step * track.total) == 0:
            return [track._replace(axis=axis, step=step)]
    return []


def _places(op: OpRecord, operand: int, old: Shape, new: Shape) -> dict[int, int] | None:
    """For those axes of an operand that last, their places in the result."""
    rank, name = len(old), canonical(op.func)
    if op.func in TRANSPOSES:
        return {axis: at for at, axis in enumerate(_permutation(op, rank))}
    if op.func in LOOKUPS:
        return {axis: axis for axis in range(min(rank, len(new) - 1))}
    if name == "matmul" or (op.func in AFFINE and name != "linear"):
        if not 2 <= rank <= len(new):
            return None
        left, right = [arg.op for arg in op.args if arg.is_tensor][-2:]
        summed = {rank - 1} if operand != right else {rank - 2} if operand != left else set()
        return {axis: axis + len(new) - rank for axis in range(rank) if axis not in summed}
    if op.func in PRODUCTS or op.kind == "opaque":
        return None
    if rank <= len(new):
        return {axis: axis + len(new) - rank for axis in range(rank)}
    dropped = [axis for axis in range(rank) if (*old[:axis], *old[axis + 1 :]) == new]
    if len(dropped) != 1:
        return None
    return {axis: axis - (axis > dropped[0]) for axis in range(rank) if axis != dropped[0]}


def _permutation(op: OpRecord, rank: int) -> list[int]:
    """For each axis of a transposed value, which axis of its operand that is."""
    texts = " ".join(arg.text or "" for arg in op.args)
    given = [int(number) % max(rank, 1) for number in re.findall(r"-?\d+", texts)]
    axes, name = [*range(rank)], canonical(op.func)
    if name == "permute":
        return given
    if name == "movedim":
        sources, targets = given[: len(given) // 2], given[len(given) // 2 :]
        axes = [axis for axis in axes if axis not in sources]
        for target, source in sorted(zip(targets, sources, strict=False)):
            axes.insert(target, source)
    elif not given and name in ("t", "T", "H"):
        axes.reverse()
    elif rank > 1:
        first, second = given if len(given) == 2 else (-2, -1)
        axes[first], axes[second] = axes[second], axes[first]
    return axes
