"""What only the history of a run shows: which layer began to grow, and when."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import QUANTITY_NAMES, History, Quantity

# The factor from which growth before a fault is worth a line. Weights come first among equals,
# since activations and gradients grow because of them.
NOTABLE: dict[Quantity, float] = {"weight_norm": 1.5, "activation": 4, "grad_norm": 10}
FEWEST_POINTS, FEWEST_STEPS = 5, 8
# A layer has left its level once it stays above it by this factor, which is about the first shade
# of the heatmap, and by this many standard deviations of its own noise.
VISIBLE, DEVIATIONS = 1.07, 3


@dataclass(frozen=True)
class Growth:
    layer: str
    layer_type: str
    quantity: Quantity
    # The last step that was measured at the old level, and the first that was measured above it.
    since: int
    risen_by: int
    until: int
    before: float
    after: float
    # Its latest rate of growth over its greatest, or 0 unless it grew all through that time.
    evenness: float

    @property
    def factor(self) -> float:
        return self.after / self.before

    @property
    def doubling_steps(self) -> float:
        return (self.until - self.since) / math.log2(self.factor)

    def describe(self, model: str) -> str:
        when = f"between steps {self.since:,} and {self.risen_by:,}"
        if self.risen_by == self.since + 1:
            when = f"at step {self.since:,}"
        return (
            f"{layer_name(self.layer, self.layer_type) or model} began to grow {when}: its "
            f"{QUANTITY_NAMES[self.quantity]} went from {self.before:.3g} to {self.after:.3g} "
            f"by step {self.until:,}."
        )


def is_numbered(address: str) -> bool:
    """Whether the address ends in a position, as in a `Sequential`, and so says little."""
    return address.rpartition(".")[2].isdigit()


def layer_name(address: str, layer_type: str) -> str:
    """As `head`, or `Linear mlp.0`."""
    return f"{layer_type} {address}" if layer_type and is_numbered(address) else address


def growth_before(history: History, step: int, near: str = "") -> list[Growth]:
    """For each layer that was growing up to this step its first sign, the earliest layer first.

    Of those that began in the same step, the ones in the module `near` come first.
    """
    growing = (each for each in growths(history, step, NOTABLE) if each.until >= step - 10)
    return by_onset(growing, near)


def by_onset(found: Iterable[Growth], near: str = "") -> list[Growth]:
    """The first sign of each layer, in the order in which they were seen."""
    order = list(NOTABLE)

    def rank(growth: Growth) -> tuple[float, ...]:
        is_near = growth.layer.startswith(f"{near}.") or growth.layer == near
        return growth.risen_by, order.index(growth.quantity), not is_near, -growth.factor

    first: dict[str, Growth] = {}
    for growth in sorted(found, key=rank):
        first.setdefault(growth.layer, growth)
    return list(first.values())


def growths(history: History, last: int, factors: Mapping[Quantity, float]) -> Iterable[Growth]:
    """Each quantity of each layer that has grown by its factor, up to the step `last`."""
    for quantity, factor in factors.items():
        # The peak of a shared row stands above the single steps that follow it, and the mean not.
        means = history.mean(quantity)
        table = np.where(np.isnan(means), history[quantity], means)
        for *layer, column in zip(history.layers, history.layer_types, table.T, strict=True):
            known = np.isfinite(column) & (column > 0) & (history.last_steps <= last)
            values, steps = column[known].astype(float), history.last_steps[known]
            if len(values) < 2 or values[-1] < factor * values.min():
                continue
            logs = np.log(values)
            corner = _corner(logs)
            # What starts at zero, as half of a LoRA adapter does, has to grow at first.
            if corner < FEWEST_POINTS and (column[: np.argmax(known)] == 0).any():
                continue
            before = float(np.median(values[max(0, corner - 8) : corner + 1]))
            if (after := float(values[-1])) >= factor * before:
                level = _last_level(logs, math.log(before))
                span = int(steps[level]), int(steps[level + 1]), int(steps[-1])
                evenness = _evenness(steps[corner:], logs[corner:])
                yield Growth(layer[0], layer[1], quantity, *span, before, after, evenness)


def _corner(logs: NDArray[np.float64]) -> int:
    """The corner of the best fit that is level at first and then rises along a straight line."""
    count = len(logs)
    rest = np.arange(count - 1, 0, -1.0)
    # For each corner, sums over the ramp 1, 2, ... that follows it.
    ramp, squares = rest * (rest + 1) / 2, rest * (rest + 1) * (2 * rest + 1) / 6
    products = (logs - logs.mean())[::-1].cumsum().cumsum()[::-1][1:]
    return int(np.argmax(products / np.sqrt(squares - ramp**2 / count)))


def _last_level(logs: NDArray[np.float64], level: float) -> int:
    """The last point that cannot be told from the level. The corner is early if growth slows."""
    # Second differences hold no trend. Those of normal noise have a median size of 1.65 sigma.
    noise = float(np.median(np.abs(np.diff(logs, 2)))) / 1.65 if len(logs) > FEWEST_POINTS else 0
    margin = max(math.log(VISIBLE), DEVIATIONS * noise)
    return int(np.flatnonzero(logs[:-1] <= level + margin)[-1])


def _evenness(steps: NDArray[np.int64], logs: NDArray[np.float64]) -> float:
    if len(steps) < FEWEST_POINTS or steps[-1] - steps[0] < FEWEST_STEPS:
        return 0
    # The medians of four parts, so that one spike does not pass for a trend.
    parts = np.array_split(np.interp(np.linspace(steps[0], steps[-1], 40), steps, logs), 4)
    rises = np.diff([np.median(part) for part in parts])
    if rises.min() <= (logs[-1] - logs[0]) / 12:
        return 0
    return float(rises[-1] / rises.max())


ALARMING: dict[Quantity, float] = {"weight_norm": 4, "activation": 10, "grad_norm": 100}
BEYOND_DOUBT, FAST_DOUBLING = 5, 40
ALIVE, DEAD, DEAD_SAMPLES = 0.6, 0.9, 3


def history_findings(history: History) -> list[FindingRecord]:
    return [*_growing(history), *_dying(history)]


def _is_alarming(growth: Growth) -> bool:
    """A model that learns from small weights also grows a few times over, but not at one rate."""
    if growth.factor >= ALARMING[growth.quantity] * BEYOND_DOUBT:
        return growth.evenness > 0.6
    return growth.evenness > 0.9 and growth.doubling_steps <= FAST_DOUBLING


def _growing(history: History) -> Iterator[FindingRecord]:
    if not len(history):
        return
    order, last = list(ALARMING), int(history.last_steps[-1])
    found = [each for each in growths(history, last, ALARMING) if _is_alarming(each)]
    if not found:
        return
    # What follows a growing layer grows with it, so one finding stands for all.
    growth = min(found, key=lambda each: (order.index(each.quantity), -each.factor))
    others = len({each.layer for each in found}) - 1
    yield FindingRecord(
        "growing",
        f"The {QUANTITY_NAMES[growth.quantity]} of a layer grows steadily and is not slowing",
        "lower the learning rate, add weight decay, or normalise what the layer puts out",
        place=growth.layer,
        evidence=f"It went from {growth.before:.3g} at step {growth.since:,} to {growth.after:.3g} "
        f"at step {growth.until:,}, doubling every {growth.doubling_steps:.3g} steps"
        + (f"; others like it: {others:,}" if others else ""),
        numbers={"since_step": growth.since, "factor": growth.factor},
        module=growth.layer,
    )


def _dying(history: History) -> Iterator[FindingRecord]:
    died: list[tuple[int, int, float, float]] = []
    for position, column in enumerate(history["dead_share"].T):
        shares, steps = column[np.isfinite(column)], history.steps[np.isfinite(column)]
        alive = np.flatnonzero(shares < DEAD)
        outputs = history["activation"][np.isfinite(column), position]
        # Weights that put out nothing but zeros are fed by the layer that died.
        if np.isfinite(history["weight_norm"][:, position]).any() and not outputs[-1:].any():
            continue
        if len(alive) and shares.min() < ALIVE and len(shares) - alive[-1] > DEAD_SAMPLES:
            died.append((int(steps[alive[-1] + 1]), position, shares.min(), shares[-1]))
    if not died:
        return
    # A dead layer passes no gradient, so the layers before it seem dead as well.
    since = min(died)[0]
    _, position, least, latest = max(each for each in died if each[0] == since)
    layer, others = history.layers[position], len(died) - 1
    yield FindingRecord(
        "dead_units",
        "Nearly all units of a layer have died during training",
        "lower the learning rate or warm it up, or use an activation such as LeakyReLU",
        place=layer,
        evidence=f"{latest:.0%} of its units are dead, up from {least:.0%}, and have been since "
        f"step {since:,}" + (f"; others like it: {others:,}" if others else ""),
        numbers={"since_step": since, "dead_share": float(latest)},
        module=layer,
    )
