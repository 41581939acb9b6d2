"""What only the history of a run shows: which layer began to grow, and when."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.records.history import QUANTITY_NAMES, History, Quantity
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import FaultRecord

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
    # The label of the op that went bad, if this is the first to grow of the layers that feed it.
    feeds: str = ""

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
        when += f", and feeds {self.feeds}" * bool(self.feeds)
        return (
            f"{layer_name(self.layer, self.layer_type) or model} began to grow {when}: its "
            f"{QUANTITY_NAMES[self.quantity]} went from {self.before:.3g} to {self.after:.3g} "
            f"by step {self.until:,}."
        )


def is_numbered(address: str) -> bool:
    """Whether the address ends in a position, as in a `Sequential`, and so says little."""
    return address.rpartition(".")[2].isdigit()


def typical_updates(history: History, since: int = 0) -> NDArray[np.floating]:
    """The update ratio of the median layer, in each row from that step on that has any."""
    ratios = history["update_ratio"][history.steps >= since]
    rows = ratios[np.isfinite(ratios).any(1)]
    return np.nanmedian(rows, 1) if len(rows) else np.empty(0)


def layer_name(address: str, layer_type: str) -> str:
    """As `head`, or `Linear mlp.0`."""
    return f"{layer_type} {address}" if layer_type and is_numbered(address) else address


def growth_before(history: History, step: int, near: str = "") -> list[Growth]:
    """For each layer that was growing up to this step its first sign, the earliest layer first.

    Of those that began in the same step, the ones in the module `near` come first.
    """
    growing = (each for each in growths(history, step, NOTABLE) if each.until >= step - 10)
    return by_onset(growing, near)


def named_growth(
    history: History, fault: FaultRecord, trace: Recording | None, most: int
) -> list[Growth]:
    """The few layers that a verdict names, the earliest first.

    What grew first may lie after the op that went bad, and so cannot have made its operands large.
    The first layer that can is always among them.
    """
    found = growth_before(history, fault.step, fault.module)
    if trace is not None and (bad := verdict_of(trace).first_bad) is not None:
        feeding = _layers_that_feed(trace, bad)
        for at, growth in enumerate(found):
            if growth.layer in feeding and growth.quantity != "grad_norm":
                found[at] = replace(growth, feeds=trace.document.ops[bad].label)
                del found[most - 1 : at]
                break
    return found[:most]


def _layers_that_feed(trace: Recording, index: int) -> set[str]:
    upstream, layers = {index}, set()
    for op in reversed(trace.document.ops[: index + 1]):
        if op.index in upstream:
            upstream.update(op.parents)
            layers.add(trace.module_of(op).address)
    return layers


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
