"""Finds how the cells of one tensor lie in another: reshaped, transposed, or as a piece of it.

Whole tensors are costly to compare, so two cheap things come first. A fingerprint does not depend
on the order of the cells, and finds candidates. A probe is a few cells at fixed positions, read
under every order of the axes, and finds the arrangement.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens_nb.arrays.layouts import Strided
from torchlens_nb.ops.masks import mask_level
from torchlens_nb.questions.compare.values import Difference, Error
from torchlens_nb.records.schema import Shape

_PROBED_CELLS = 128
# Five axes have 120 orders. A tensor with more is tried only in the order that it has.
_MAX_AXES = 5
_PIECES_TRIED = 4
_LARGE = 1 << 18
# A probe leaves out cells whose squares would overflow.
_TOO_LARGE = 1e150

Probe = NDArray[np.float64]


class Window(NamedTuple):
    """`tensor.reshape(shape)[slices]`."""

    shape: Shape
    slices: tuple[slice, ...] = ()


@dataclass(frozen=True)
class Alignment:
    """How to lay a value of `before` over one of `after`, cell on cell."""

    windows: tuple[Window, ...]
    # The shape in which `after_axes` count.
    shape: Shape
    # The order of axes in which one side's cells follow the other's. At most one is given.
    before_axes: Shape = ()
    after_axes: Shape = ()

    def apply(self, old: Tensor, shape: Shape) -> Tensor:
        old = _through(old, self.windows)
        if self.before_axes:
            old = old.permute(self.before_axes)
        if axes := self.after_axes:
            old = old.reshape([self.shape[axis] for axis in axes])
            old = old.permute([axes.index(axis) for axis in range(len(axes))])
        return old.reshape(shape)


class Fingerprint(NamedTuple):
    """Of the cells that are finite and no mask; the others count as zero."""

    rms: float
    low: float
    high: float

    @property
    def key(self) -> float:
        """One number to sort by. Alone, `rms` is the same after every norm layer."""
        return self.rms + abs(self.low) + abs(self.high)

    def gap(self, other: "Fingerprint") -> float:
        apart = sum(abs(a - b) for a, b in zip(self, other, strict=True))
        return apart / self.key if self.key else math.inf if apart else 0.0


class Value:
    """The result of an op, or a part of it, without its axes of length one."""

    def __init__(self, op: int, whole: Tensor, windows: tuple[Window, ...] = ()) -> None:
        self.op, self.whole, self.windows = op, whole, windows
        self.tensor = _through(whole, windows)
        self.shape, self.size = tuple(self.tensor.shape), self.tensor.numel()
        self.is_float = whole.is_floating_point() or whole.is_complex()

    @cached_property
    def fingerprint(self) -> Fingerprint:
        cells, low, high = self._ordinary()
        # The rows are summed first, because one long float32 sum loses several digits.
        # They are taken as they lie in memory, which is many times quicker for a transpose.
        along = min(range(cells.ndim), key=cells.stride, default=-1)
        rows = torch.linalg.vector_norm(cells, dim=along).cpu().double()
        return Fingerprint(torch.linalg.vector_norm(rows).item() / math.sqrt(self.size), low, high)

    @property
    def is_constant(self) -> bool:
        # A view of a large weight should not be read whole for this alone.
        if self.size > _LARGE and self.probe.min() < self.probe.max():
            return False
        return self.fingerprint.low == self.fingerprint.high

    @cached_property
    def probe(self) -> Probe:
        return self._cells_at(_coordinates(self.shape, False)).ravel()

    @cached_property
    def probes(self) -> Probe:
        """A probe for each order of the axes."""
        return self._cells_at(_coordinates(self.shape, True))

    @cached_property
    def energies(self) -> list[Probe]:
        """For each axis, the running sum of squares along it, from zero."""
        squares = self._ordinary()[0].square()
        sums = (
            squares.movedim(axis, 0).reshape(size, -1).sum(1)
            for axis, size in enumerate(self.shape)
        )
        return [np.cumsum([0.0, *along.tolist()]) for along in sums]

    def _ordinary(self) -> tuple[Tensor, float, float]:
        cells = _real(self.tensor)
        low, high = cells.amin().item(), cells.amax().item()
        if not (low > self._floor and high < math.inf):
            cells = cells.where((cells > self._floor) & (cells < math.inf), 0)
            low, high = cells.amin().item(), cells.amax().item()
        return cells, low, high

    @cached_property
    def _floor(self) -> float:
        return mask_level(self.tensor.dtype)

    def _cells_at(self, coordinates: tuple[Tensor, ...]) -> Probe:
        picked = self.tensor[coordinates] if coordinates else self.tensor.reshape(1, 1)
        cells = _real(picked).cpu().double().numpy()
        return np.where((cells > self._floor) & (cells < _TOO_LARGE), cells, 0.0)


class Fit(NamedTuple):
    """Two values of one size, in the arrangement that their probes like best."""

    # The relative error of the probed cells.
    distance: float
    old: Value
    new: Value
    alignment: Alignment

    @property
    def in_order(self) -> bool:
        return not (self.alignment.before_axes or self.alignment.after_axes)

    def wanted(self) -> Tensor:
        """The cells of `old`, laid out as those of `new`."""
        return self.alignment.apply(self.old.whole, tuple(self.new.whole.shape))

    def measure(self, rtol: float, atol: float | None, new: Tensor | None = None) -> Error:
        """The error of the new value, or of another in its place."""
        new = self.new.whole if new is None else new
        return Difference(Strided(self.wanted()), Strided(new)).measure(rtol, atol)


def fit(old: Value, new: Value, *, transposing: bool = True) -> Fit:
    distance = float(_distances(old.probe, new.probe))
    best = Fit(distance, old, new, Alignment(old.windows, new.shape))
    # Unrelated cells are about 1.4 apart, and among many orders some are a little nearer by chance.
    needed = min(distance, 1.0) / 2
    for side in (old, new) if transposing and distance > 1e-3 else ():
        if 1 < len(side.shape) <= _MAX_AXES:
            probes = (old.probes, new.probe) if side is old else (old.probe, new.probes)
            distances = _distances(*probes)
            if (distance := float(distances.min())) < needed:
                axes = _orders(len(side.shape))[int(distances.argmin())]
                orders = (axes, ()) if side is old else ((), axes)
                best = Fit(distance, old, new, Alignment(old.windows, new.shape, *orders))
                needed = distance
    return best


def fit_turned(old: Value, new: Value) -> Fit:
    """With the last two axes of `old` exchanged, as attention that is written out has its keys."""
    rank = len(old.shape)
    axes = (*range(rank - 2), rank - 1, rank - 2)
    distance = float(_distances(Value(old.op, old.tensor.mT).probe, new.probe))
    return Fit(distance, old, new, Alignment(old.windows, new.shape, axes))


def pieces(large: Value, like: Value, rtol: float) -> Iterator[Value]:
    """The stretches of one axis of `large` that have the size and the norm of `like`."""
    energy = like.fingerprint.rms**2 * like.size
    for axis, length in enumerate(large.shape):
        width, rest = divmod(like.size * length, large.size)
        if rest or not 0 < width < length:
            continue
        running = large.energies[axis]
        gaps = np.abs(running[width:] - running[:-width] - energy)
        # Splits are nearly always even, so those come before other stretches that fit as well.
        starts = np.flatnonzero(gaps <= 4 * max(rtol, 1e-4) * energy).tolist()
        for start in sorted(starts, key=lambda at: (at % width > 0, gaps[at]))[:_PIECES_TRIED]:
            window = Window(large.shape, (*[slice(None)] * axis, slice(start, start + width)))
            yield Value(large.op, large.whole, (*large.windows, window))


def _through(tensor: Tensor, windows: tuple[Window, ...]) -> Tensor:
    for shape, slices in windows:
        tensor = tensor.reshape(shape)[slices]
    return tensor.squeeze()


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = tensor.real + tensor.imag
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _distances(old: Probe, new: Probe) -> Probe:
    gaps = new - old
    apart, size = (gaps * gaps).sum(-1), (old * old).sum(-1)
    # The small terms keep the ratio finite where `old` is all zeros.
    distances: Probe = np.sqrt(apart / (size + 1e-12 * apart + 1e-300))
    return distances


@lru_cache
def _orders(rank: int) -> list[Shape]:
    return [*permutations(range(rank))]


@lru_cache(maxsize=256)
def _coordinates(shape: Shape, every_order: bool) -> tuple[Tensor, ...]:
    """For each axis, where the probed cells lie along it, with a row for each order of the axes."""
    if not shape:
        return ()
    size = math.prod(shape)
    scattered = np.random.default_rng(0).integers(size, size=_PROBED_CELLS)
    positions = scattered if size > _PROBED_CELLS else np.arange(size)
    rows = []
    for axes in _orders(len(shape)) if every_order else [tuple(range(len(shape)))]:
        found = np.unravel_index(positions, [shape[axis] for axis in axes])
        rows.append([found[axes.index(axis)] for axis in range(len(shape))])
    return torch.from_numpy(np.array(rows)).unbind(1)
