"""The numbers that the chart of a run is drawn from, by the browser and by `picture.py`.

Old steps share a row of the history and recent ones do not. So whoever draws first gathers the rows
in view into bins of one width, or else the change of width would look like a change in the run.
"""

import math
import re
from collections.abc import Container, Iterator, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from torchlens_nb.analysis.trends import Growth, growth_before, is_numbered
from torchlens_nb.cards.blocks import clip
from torchlens_nb.cards.plots import BLUE, ORANGE
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import QUANTITIES, QUANTITY_NAMES, History, Quantity
from torchlens_nb.records.run import FaultRecord, RunState

# Generates TypeScript types.

MAX_LAYERS = 96
# The cells of one heatmap. A run that goes on sends all of them about twice a second.
CELLS, CELLS_WHILE_RUNNING = 24_000, 10_000
COLOURS = (BLUE, ORANGE, "#2f9468", "#a070d6", "#2aa5b0", "#c9629b")
_LARGEST = float(np.finfo(np.float32).max)

Floats = NDArray[np.floating]
Steps = NDArray[np.int64]


class Series(Struct):
    """Little-endian float32, one for each row. NaN is not measured, and infinity not finite."""

    label: str
    colour: str
    values: bytes
    least: bytes
    peak: bytes
    # Measured now and then, so each measure gets a dot.
    is_sparse: bool


class Plot(Struct):
    name: str
    unit: Literal["", "bytes", "seconds"]
    series: list[Series]
    left_out: int


class ChartLayer(Struct):
    address: str
    label: str
    # Given where the label is only a number.
    type: str
    # Its first values, against which the later ones are coloured.
    start: float


class LayerHeatmap(Struct):
    """`values` has a float32 for each layer and column, and `edges` are as in `Chart`."""

    name: str
    layers: list[ChartLayer]
    edges: list[int]
    values: bytes
    # The factor against a layer's start that gets the full colour, or 0 for a share.
    span: int
    # The rows of the layers whose growth the card names, the earliest first.
    marked: list[int]
    remark: str


class Mark(Struct, omit_defaults=True):
    kind: Literal["fault", "finding", "skipped"]
    step: int
    label: str
    text: str
    # The name of its trace, if it has one.
    opens: str = ""


class Chart(Struct):
    """`edges` has the first step of each row, and then the step after the last."""

    edges: list[int]
    # The loss, and those of which one stands below it.
    loss: Plot
    plots: list[Plot]
    heatmaps: list[LayerHeatmap]
    shown_plot: str
    shown_heatmap: str
    marks: list[Mark]
    # The first release kept no means. Values are then peaks, and a bin takes the greatest.
    peaks_only: bool


def trace_name(record: FaultRecord | FindingRecord) -> str:
    """What a mark calls its trace. Unlike a position, it holds while a run gains more of them."""
    if isinstance(record, FaultRecord):
        return f"fault {record.step} {record.kind}"
    return f"{record.code} {record.step} {record.place}"


def chart_of(
    state: RunState,
    findings: Sequence[FindingRecord] = (),
    traces: Container[str] = (),
    growing: Sequence[Growth] = (),
    *,
    all_heatmaps: bool = True,
) -> Chart | None:
    history = state.history
    measured = [each for each in QUANTITIES if not np.isnan(history[each]).all()]
    if not measured and np.isnan(history.loss).all():
        return None
    edges = np.append(history.first_steps, history.last_steps[-1] + 1)
    peaks_only = any(
        (np.isnan(history.mean(name)) & ~np.isnan(history[name])).any()
        for name in ("loss", *measured[:1])
    )
    codes = {finding.code for finding in findings}
    if not growing and (layers := [it.module for it in findings if it.code == "growing"]):
        growing = [it for it in growth_before(history, int(edges[-1]) - 1) if it.layer in layers]
    shown: Quantity = "dead_share" if "dead_units" in codes else "grad_norm"
    shown = growing[0].quantity if growing else shown
    shown = shown if shown in measured else next(iter(measured), shown)
    marked = [growth.layer for growth in growing]
    loss, *others = _plots(history, peaks_only)
    wanted = "memory" if "memory_growth" in codes else "time" if "slow_data" in codes else ""
    return Chart(
        edges.tolist(),
        loss,
        [plot for plot in others if plot.series],
        [
            _heatmap(state, quantity, edges, peaks_only, marked)
            for quantity in measured
            if all_heatmaps or quantity == shown
        ],
        wanted or "learning rate",
        QUANTITY_NAMES[shown],
        list(_marks(state, findings, traces)),
        peaks_only,
    )


def even_width(edges: Steps, most: int) -> int:
    """The narrowest bins that hold whole rows, of which there are at most about `most`."""
    return 1 << math.ceil(math.log2(max(np.diff(edges).max(), (edges[-1] - edges[0]) / most)))


def bin_starts(edges: Steps, width: int) -> Steps:
    """The first row of each bin."""
    return np.flatnonzero(np.diff(edges[:-1] // width, prepend=-1))


def gathered(values: Floats, edges: Steps, starts: Steps, peaks_only: bool) -> Floats:
    """The mean or the peak of each bin, along the last axis."""
    if peaks_only:
        return np.fmax.reduceat(values, starts, -1)
    weights = np.diff(edges) * ~np.isnan(values)
    totals = np.add.reduceat(np.where(weights > 0, values, 0) * weights, starts, -1)
    with np.errstate(invalid="ignore"):
        return np.asarray(totals / np.add.reduceat(weights, starts, -1))


def heat(values: Floats, starts: Floats, span: int) -> Floats:
    """From -1 to 1. Layers differ by orders of magnitude, so each stands against its own start."""
    if not span:
        return values
    with np.errstate(divide="ignore"):
        logs = np.log(values / starts[:, None]) / math.log(span)
    return np.where(values == np.inf, np.inf, logs.clip(-1, 1))


def loss_labels(history: History) -> dict[str, str]:
    """By series. The validation loss comes second, so that it is never left out."""
    names = _measured(history)
    validation = {name: "validation loss" for name in names if name == "validation_loss"}
    training = _labels(names, "loss", "training loss" if validation else "loss")
    return dict(list(training.items())[:1]) | validation | training


def _measured(history: History) -> list[str]:
    return [name for name in history.series if not np.isnan(history[name]).all()]


def _plots(history: History, peaks_only: bool) -> Iterator[Plot]:
    names = _measured(history)

    def plot(title: str, unit: Literal["", "bytes", "seconds"], labels: dict[str, str]) -> Plot:
        series = [
            Series(
                label,
                colour,
                _packed(history[name] if peaks_only else history.mean(name)),
                _packed(history[name] if peaks_only else history.least(name)),
                _packed(history[name]),
                name == "validation_loss",
            )
            for (name, label), colour in zip(labels.items(), COLOURS, strict=False)
        ]
        return Plot(title, unit, series, len(labels) - len(series))

    yield plot("loss", "", loss_labels(history))
    yield plot("learning rate", "", _labels(names, "learning_rate", "learning rate"))
    parts = {name: name.partition("/")[2] for name in names if name.startswith("seconds/")}
    yield plot("time", "seconds", parts)
    yield plot("memory", "bytes", _labels(names, "memory", "memory"))


def _labels(names: list[str], stem: str, words: str) -> dict[str, str]:
    """For the names that `series_name` makes. Optimizer and group are said if there are several."""
    found = [match for name in names if (match := re.fullmatch(rf"{stem}(_\d+)?(/\d+)?", name))]
    has_optimizers, has_groups = (any(match[part] for match in found) for part in (1, 2))
    return {
        match[0]: words
        + f", optimizer {(match[1] or '_1')[1:]}" * has_optimizers
        + f", group {(match[2] or '/0')[1:]}" * has_groups
        for match in found
    }


def _packed(values: Floats) -> bytes:
    finite = np.where(np.isinf(values), np.inf, values.clip(-_LARGEST, _LARGEST))
    return finite.astype("<f4").tobytes()


def _heatmap(
    state: RunState, quantity: Quantity, edges: Steps, peaks_only: bool, marked: list[str]
) -> LayerHeatmap:
    history = state.history
    table = (history[quantity] if peaks_only else history.mean(quantity)).T.astype(float)
    positions = np.flatnonzero(~np.isnan(table).all(1))
    table = table[positions]
    early = [line[np.isfinite(line) & (line > 0)][:3] for line in table]
    starts = np.array([np.median(found) if len(found) else 1.0 for found in early])

    columns = (CELLS_WHILE_RUNNING if state.is_running else CELLS) // min(len(table), MAX_LAYERS)
    if len(history) > columns:
        # The latest steps stay apart, since a fault is looked for there.
        old = len(history) - columns // 3
        merged = bin_starts(edges[: old + 1], even_width(edges[: old + 1], columns * 2 // 3))
        firsts = np.append(merged, np.arange(old, len(history)))
        table, edges = gathered(table, edges, firsts, peaks_only), edges[[*firsts, -1]]

    span = 0 if quantity == "dead_share" else _span(table / starts[:, None])
    # Of layers that share a row, the one that changed most speaks for it.
    change = np.nan_to_num(np.abs(heat(table, starts, span)), posinf=0).max(1)
    change[[history.layers[position] in marked for position in positions]] = np.inf
    groups = np.array_split(np.arange(len(table)), min(len(table), MAX_LAYERS))
    rows = [int(group[change[group].argmax()]) for group in groups]
    layers = [_layer(state, positions[row], float(starts[row])) for row in rows]
    remarks = [
        "Measured in some steps, and drawn up to the next of them."
        * (quantity in ("activation", "dead_share")),
        "Estimated from a sample of each large weight." * (quantity == "update_ratio"),
        f"Of {len(table):,} layers, these {len(rows)} changed most among their neighbours."
        * (len(rows) < len(table)),
    ]
    return LayerHeatmap(
        QUANTITY_NAMES[quantity],
        layers,
        edges.tolist(),
        _packed(table[rows]),
        span,
        [row for name in marked for row, layer in enumerate(layers) if layer.address == name],
        " ".join(filter(None, remarks)),
    )


def _span(factors: Floats) -> int:
    known = factors[np.isfinite(factors) & (factors > 0)]
    largest = max(known.max(initial=1), 1 / known.min(initial=1))
    return next((factor for factor in (2, 4, 10, 100) if largest <= factor), 1000)


def _layer(state: RunState, position: int, start: float) -> ChartLayer:
    address, kind = state.history.layers[position], state.history.layer_types[position]
    label = clip(address or state.name, 200)
    return ChartLayer(address, label, clip(kind, 40) * is_numbered(address), start)


def _marks(
    state: RunState, findings: Sequence[FindingRecord], traces: Container[str]
) -> Iterator[Mark]:
    def opens(record: FaultRecord | FindingRecord) -> str:
        return name if (name := trace_name(record)) in traces else ""

    for fault in filter(None, (state.fault, *state.later_faults)):
        text = f"Fault: {fault.seen or 'it began on another rank'}"
        yield Mark("fault", fault.step, "fault", clip(text, 200), opens(fault))
    for finding in findings:
        if finding.step is not None:
            text = clip(finding.headline, 200)
            yield Mark("finding", finding.step, clip(finding.code, 40), text, opens(finding))
    of_skipped = next((opens(it) for it in findings if it.code == "skipped_batches"), "")
    for step in dict.fromkeys(state.skipped_batches):
        yield Mark("skipped", step, "", "The loop skipped a bad batch", of_skipped)
