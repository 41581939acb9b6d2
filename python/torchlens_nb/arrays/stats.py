"""Statistics of a tensor, and the rule for when a card may compute them.

NaN, infinities and the dtype's lowest value, which models use as a mask, are counted apart. The
mean, the deviation and the range describe the remaining, ordinary cells.
"""

import math
import sys

import torch
from msgspec import Struct
from torch import Tensor

from torchlens_nb.arrays.cells import Box, Cells, Convert, magnitude, whole
from torchlens_nb.arrays.layouts import cells_of
from torchlens_nb.internals.torch_private import version_of
from torchlens_nb.records.counts import nonfinite_text
from torchlens_nb.records.values import Slot

# The most cells that a card scans without being asked.
STATS_GATE = 1 << 22


class Stats(Struct):
    """`masked` counts the dtype's lowest value. The last four are None without ordinary cells."""

    count: int = 0
    nan: int = 0
    posinf: int = 0
    neginf: int = 0
    masked: int = 0
    zeros: int = 0
    # Whether the cells are complex, and described by their magnitude.
    complex: bool = False
    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    # With Bessel's correction, as in `torch.std`; 0 for a single cell.
    std: float | None = None

    @property
    def ordinary(self) -> int:
        return self.count - self.nan - self.posinf - self.neginf - self.masked

    def __str__(self) -> str:
        moments = {"mean": self.mean, "std": self.std, "min": self.min, "max": self.max}
        counts = {"masked": self.masked, "zero": self.zeros}
        described = ", ".join(
            f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4g}"
            for name, value in moments.items()
            if value is not None
        )
        if described and self.complex:
            described = f"magnitude: {described}"
        others = (f"{count:,} {name}" for name, count in counts.items() if count)
        counted = ", ".join(filter(None, (nonfinite_text(self), *others)))
        counted = counted and f"{counted} of {self.count:,}"
        return "; ".join(filter(None, (described, counted))) or "no cells"


class Counts(Struct):
    """The cells that are not finite."""

    nan: int = 0
    posinf: int = 0
    neginf: int = 0


class Histogram(Struct):
    # In equal steps from the least ordinary cell to the greatest.
    counts: list[int]
    # The geometric mean of a sample of the magnitudes other than 0. Outliers hardly move it.
    typical: float


def compute_stats(tensor: Tensor | Cells) -> Stats:
    cells = cells_of(tensor)
    return scan(cells, whole(cells.shape))


def stats_of(slot: Slot, what: str = "this record") -> Stats:
    """Statistics on request, at whatever cost. Raises when the slot has no value."""
    tensor = slot.get(what)
    # A write through `.data` leaves a parameter's version as it was, so look again when asked.
    if slot.live or (stats := _cached(slot)) is None:
        stats = compute_stats(tensor)
        slot.cache = (_version(slot), stats)
    return stats


def cheap_stats(slot: Slot) -> Stats | None:
    """What a card may show: a valid cache, or else a scan of a small saved CPU activation."""
    if slot.missing:
        return None
    if stats := _cached(slot):
        return stats
    tensor = slot.tensor
    if tensor is None or slot.live or not tensor.is_cpu or tensor.numel() > STATS_GATE:
        return None
    return stats_of(slot)


def _version(slot: Slot) -> int | None:
    return None if slot.tensor is None else version_of(slot.tensor)


def _cached(slot: Slot) -> Stats | None:
    version, stats = slot.cache or (None, None)
    # A live tensor that keeps no version may have changed at any time.
    return stats if version == _version(slot) and not (slot.live and version is None) else None


def scan(cells: Cells, box: Box, convert: Convert = magnitude) -> Stats:
    stats = Stats(complex=cells.dtype.is_complex)
    seen, mean, spread = 0, 0.0, 0.0
    for batch, repeats in cells.batches(box):
        if not batch.numel():
            continue
        values = convert(batch).reshape(-1)
        stats.count += len(values) * repeats
        low, high = _bounds(values)
        if not _all_ordinary(low, high, cells.lowest):
            _add_nonfinite(stats, values, repeats)
            if cells.lowest is not None:
                stats.masked += int((values == cells.lowest).sum()) * repeats
            values = _ordinary(values, cells.lowest)
            if not len(values):
                continue
            low, high = _bounds(values)
        stats.zeros += (len(values) - int(values.bool().count_nonzero())) * repeats
        stats.min = low if stats.min is None else min(stats.min, low)
        stats.max = high if stats.max is None else max(stats.max, high)
        # Chan's merge of two samples, arranged so that nothing is squared and can overflow.
        own_mean, own_spread = _moments(values, max(-low, high))
        total = seen + len(values) * repeats
        old, new = seen / total, len(values) * repeats / total
        between = math.sqrt(old * new) * own_mean - math.sqrt(old * new) * mean
        spread = math.hypot(spread * math.sqrt(old), own_spread * math.sqrt(new), between)
        seen, mean = total, mean * old + own_mean * new
    if seen:
        constant = stats.min == stats.max
        spread = 0.0 if constant else spread * math.sqrt(seen / (seen - 1))
        stats.mean, stats.std = mean, min(spread, sys.float_info.max)
    return stats


def count_nonfinite(cells: Cells) -> Counts:
    """Several times cheaper than `scan`: a chunk whose sum is finite is read only once."""
    counts = Counts()
    for batch, repeats in cells.batches(whole(cells.shape)):
        values = magnitude(batch)
        if not values.sum().isfinite():
            _add_nonfinite(counts, values, repeats)
    return counts


def _add_nonfinite(counts: Counts | Stats, values: Tensor, repeats: int) -> None:
    counts.nan += int(values.isnan().sum()) * repeats
    counts.posinf += int(values.isposinf().sum()) * repeats
    counts.neginf += int(values.isneginf().sum()) * repeats


def _bounds(values: Tensor) -> tuple[float, float]:
    low, high = values.aminmax()
    return low.item(), high.item()


def _all_ordinary(low: float, high: float, lowest: float | None) -> bool:
    return math.isfinite(low) and math.isfinite(high) and low != lowest


def _ordinary(values: Tensor, lowest: float | None) -> Tensor:
    """Ten times the cost of `_bounds`, so it is kept for the chunks that need it."""
    return values[(values > (-math.inf if lowest is None else lowest)) & (values < math.inf)]


def _moments(values: Tensor, size: float) -> tuple[float, float]:
    """The mean and the population deviation of cells no larger than `size`."""
    values = _floating(values)
    scale = 1.0 if size == 0 or 1e-12 < size < 1e12 else float(size)
    if scale != 1:
        values = values / scale
    mean = values.mean()
    return mean.item() * scale, (values - mean).square_().mean().sqrt().item() * scale


def histogram(cells: Cells, box: Box, convert: Convert, stats: Stats, bins: int) -> Histogram:
    """The spread of the ordinary cells, given the box's statistics. At most 255 bins."""
    if stats.min is None or stats.max is None:
        return Histogram([], 0)
    if stats.min == stats.max:
        return Histogram([stats.ordinary], abs(stats.max))
    # The whole range of a float can be too large for it, so count in units of the largest cell.
    unit = float(max(-stats.min, stats.max))
    start, width = stats.min / unit, stats.max / unit - stats.min / unit
    counts, logs, sampled = [0] * bins, 0.0, 0
    for batch, repeats in cells.batches(box):
        values = convert(batch).reshape(-1)
        if len(values) and not _all_ordinary(*_bounds(values), cells.lowest):
            values = _ordinary(values, cells.lowest)
        values = _floating(values) / unit
        sample = values[:: len(values) // 4096 | 1]
        logs += sample[sample != 0].abs().log().sum().item() * repeats
        sampled += int(sample.count_nonzero()) * repeats
        places = values.sub_(start).mul_(bins / (width or 1)).byte().clamp_(max=bins - 1)
        for place, count in enumerate(torch.bincount(places).tolist()):
            counts[place] += count * repeats
    return Histogram(counts, unit * math.exp(logs / max(sampled, 1)))


def _floating(values: Tensor) -> Tensor:
    if values.is_floating_point():
        return values
    return values.float() if values.is_mps else values.double()
