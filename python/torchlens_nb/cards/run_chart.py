"""The picture of a run: the loss, and below it a heatmap of layer by step for one quantity.

The card shows one panel. The live view and the report get all of them, with the numbers for hover.
The colours are translucent, so that they suit a light page and a dark one.
"""

import math
from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from torchlens_nb.analysis.trends import growth_before
from torchlens_nb.cards.blocks import clip
from torchlens_nb.cards.plots import BLUE, INK, ORANGE, svg_uri, text
from torchlens_nb.records.history import QUANTITIES, QUANTITY_NAMES, Quantity
from torchlens_nb.records.run import RunState

# Generates TypeScript types.

WIDTH, LEFT, RIGHT = 760, 200, 740
MAX_ROWS, MAX_COLUMNS = 96, 108
# Each side of the colour scale has this many shades.
SHADES = 8
_LOSS_TOP, _LOSS_FLOOR, _MAP_TOP = 16, 100, 116
_LABEL_HEIGHT, _LABEL_LENGTH = 12, 32
RED = "#d8334a"

Floats = NDArray[np.floating]


class Panel(Struct):
    """One quantity. `values` has a little-endian float32 for each row and column."""

    name: str
    caption: str
    picture: str
    height: int
    row_height: float
    labels: list[str]
    # The address that a click on each row opens.
    addresses: list[str]
    values: bytes


class Chart(Struct):
    """`spans` are the first and last step of each column. The last four fields are in pixels."""

    panels: list[Panel]
    shown: int
    spans: list[tuple[int, int]]
    losses: list[str]
    width: int = WIDTH
    left: int = LEFT
    right: int = RIGHT
    top: int = _MAP_TOP


def chart_of(state: RunState, all_panels: bool = True) -> Chart | None:
    history, fault = state.history, state.fault
    measured = [each for each in QUANTITIES if not np.isnan(history[each]).all()]
    if not measured:
        return None
    growing = growth_before(history, fault.step, fault.module) if fault else []
    first = growing[0].quantity if growing else measured[0]
    starts = _starts(len(history), MAX_COLUMNS)
    ends = np.append(starts[1:], len(history)) - 1
    spans = zip(
        history.first_steps[starts].tolist(), history.last_steps[ends].tolist(), strict=True
    )
    losses = np.fmax.reduceat(history.loss, starts).tolist()
    quantities = measured if all_panels else [first]
    marked = growing[0].layer if growing else None
    return Chart(
        [_panel(state, quantity, starts, marked) for quantity in quantities],
        quantities.index(first),
        list(spans),
        ["" if math.isnan(x) else f"{x:.4g}" if x < math.inf else "not finite" for x in losses],
    )


def _starts(count: int, most: int) -> NDArray[np.int64]:
    """Where each of at most `most` nearly equal groups begins."""
    return np.arange(min(count, most)) * count // min(count, most)


def _panel(
    state: RunState, quantity: Quantity, starts: NDArray[np.int64], marked: str | None
) -> Panel:
    history = state.history
    shown = np.flatnonzero(~np.isnan(history[quantity]).all(0))
    layers = [history.layers[position] for position in shown]
    series = history[quantity][:, shown]
    is_sampled = quantity in ("activation", "dead_share")
    if is_sampled:
        latest = np.where(np.isnan(series), 0, np.arange(len(series))[:, None])
        series = np.take_along_axis(series, np.maximum.accumulate(latest), 0)
    values = np.fmax.reduceat(series, starts).T
    heat, span = (values, 1.0) if quantity == "dead_share" else _relative(values, series)
    # Of layers that share a row, the one that changed most speaks for it.
    groups = np.split(np.arange(len(layers)), _starts(len(layers), MAX_ROWS)[1:])
    change = np.nan_to_num(np.abs(heat), posinf=0).max(1)
    change[[layer == marked for layer in layers]] = np.inf
    rows = [int(group[change[group].argmax()]) for group in groups]
    addresses = [layers[row] for row in rows]
    labels = [address or state.name for address in addresses]

    row_height = min(13.0, max(4.0, 340 / len(rows)))
    floor = round(_MAP_TOP + row_height * len(rows))
    parts = [
        *_loss_curve(history.loss, starts),
        *_heatmap(heat[rows], row_height),
        *_row_labels(labels, row_height, addresses.index(marked) if marked in addresses else None),
        *_step_axis(state, starts, floor),
        *_legend(quantity, span, floor + 24),
    ]
    height = floor + 40
    remarks = [
        f"The loss, and the {QUANTITY_NAMES[quantity]} of each layer",
        "measured on sampled steps and held in between" * is_sampled,
        "estimated from a sample of each large weight" * (quantity == "update_ratio"),
        f"the {len(rows)} rows are chosen from {len(layers):,} layers" * (len(rows) < len(layers)),
        "a column shows the peak of its steps" * (len(starts) < state.steps),
        "old steps are drawn closer together" * (len(history) < state.steps),
    ]
    return Panel(
        QUANTITY_NAMES[quantity],
        "; ".join(filter(None, remarks)) + ".",
        svg_uri(WIDTH, height, parts),
        height,
        row_height,
        labels,
        addresses,
        values[rows].astype("<f4").tobytes(),
    )


def _relative(values: Floats, series: Floats) -> tuple[Floats, float]:
    """Each layer against its own start, from -1 to 1, and the factor that 1 stands for.

    Layers differ by orders of magnitude, which would hide how any one of them changes.
    """
    early = [column[np.isfinite(column) & (column > 0)][:3] for column in series.T]
    start = np.array([np.median(found) if len(found) else 1.0 for found in early])
    with np.errstate(divide="ignore"):
        logs = np.log10(values / start[:, None])
    largest = np.abs(logs[np.isfinite(logs)]).max(initial=0)
    span = next((factor for factor in (2, 4, 10, 100) if largest <= math.log10(factor)), 1000)
    return np.where(values == np.inf, np.inf, (logs / math.log10(span)).clip(-1, 1)), span


def _heatmap(heat: Floats, row_height: float) -> Iterator[str]:
    """One path for each shade, with a stroke for each run of cells that have it."""
    columns = heat.shape[1]
    shades = np.nan_to_num((heat * SHADES).round(), nan=0, posinf=SHADES + 1).astype(int)
    strokes: dict[int, list[str]] = {}
    for row, line in enumerate(shades):
        starts = np.flatnonzero(np.diff(line, prepend=SHADES + 2)).tolist()
        for start, end in zip(starts, [*starts[1:], columns], strict=True):
            if shade := int(line[start]):
                strokes.setdefault(shade, []).append(f"M{start} {row}h{end - start}")
    scale = f"scale({(RIGHT - LEFT) / columns:.4f} {row_height:.4f})"
    yield f'<g transform="translate({LEFT} {_MAP_TOP}) {scale} translate(0 .5)" '
    yield 'shape-rendering="crispEdges">'
    yield f'<path d="M0 -.5h{columns}v{len(heat)}H0z" fill="{INK}" opacity=".08"/>'
    for shade, found in strokes.items():
        yield f'<path d="{"".join(found)}" {_paint("stroke", shade)}/>'
    yield "</g>"


def _paint(part: str, shade: int) -> str:
    colour = RED if shade > SHADES else ORANGE if shade > 0 else BLUE
    return f'{part}="{colour}" opacity="{min(abs(shade) / SHADES, 1):.2f}"'


def _loss_curve(loss: Floats, starts: NDArray[np.int64]) -> Iterator[str]:
    finite = loss[np.isfinite(loss)].astype(float)
    yield _text(LEFT, _LOSS_TOP - 6, "loss" if len(finite) else "no finite loss was seen", "start")
    if not len(finite):
        return
    low, high = float(finite.min()), float(finite.max())
    scale = np.log if low > 0 and high > 30 * low else np.asarray
    shares = (scale(finite) - scale(low)) / (float(scale(high) - scale(low)) or 1)
    for y, value in ((_LOSS_TOP, high), (_LOSS_FLOOR, low)):
        yield f'<path d="M{LEFT} {y}H{RIGHT}" stroke="{INK}" opacity=".25"/>'
        yield _text(LEFT - 6, y + 4, f"{value:.3g}", "end")
    if scale is np.log:
        yield _text(LEFT - 6, (_LOSS_TOP + _LOSS_FLOOR) / 2 + 4, "log scale", "end")
    xs = _x_of(np.flatnonzero(np.isfinite(loss)), starts, len(loss))
    ys = _LOSS_FLOOR - shares * (_LOSS_FLOOR - _LOSS_TOP)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    line = f'fill="none" stroke="{BLUE}" stroke-width="1.5" stroke-linecap="round"'
    yield f'<path d="M{points}h0" {line} stroke-linejoin="round"/>'
    bad = np.unique(_x_of(np.flatnonzero(np.isinf(loss)), starts, len(loss)).round())
    dots = "".join(f"M{x:.0f} {_LOSS_TOP}h0" for x in bad)
    yield f'<path d="{dots}" stroke="{RED}" stroke-width="5" stroke-linecap="round"/>'


def _x_of(rows: NDArray[np.integer], starts: NDArray[np.int64], count: int) -> Floats:
    """The middle of each row of the history, within the column that holds it."""
    edges = np.linspace(LEFT, RIGHT, len(starts) + 1)
    return np.asarray(np.interp(rows + 0.5, [*starts, count], edges))


def _row_labels(labels: list[str], row_height: float, marked: int | None) -> Iterator[str]:
    every = math.ceil(_LABEL_HEIGHT / row_height)
    for row in range((marked or 0) % every, len(labels), every):
        label = labels[row]
        short = label if len(label) <= _LABEL_LENGTH else "…" + label[1 - _LABEL_LENGTH :]
        y = _MAP_TOP + (row + 0.5) * row_height + 3.5
        yield _text(LEFT - 6, y, short, "end", ORANGE if row == marked else INK)


def _step_axis(state: RunState, starts: NDArray[np.int64], floor: int) -> Iterator[str]:
    history = state.history
    rows = np.unique(np.linspace(0, len(history) - 1, 6).round().astype(int))
    yield _text(LEFT - 24, floor + 13, "step", "end")
    for row, x in zip(rows, _x_of(rows, starts, len(history)), strict=True):
        yield _text(x, floor + 13, f"{history.first_steps[row]:,}")
    if state.fault and state.fault.step <= history.last_steps[-1]:
        row = history.last_steps.searchsorted([state.fault.step])
        x = float(_x_of(row, starts, len(history))[0])
        yield f'<path d="M{x:.0f} {_LOSS_TOP}V{floor}" stroke="{RED}" stroke-dasharray="3"/>'
        anchor = "end" if x > (LEFT + RIGHT) / 2 else "start"
        x = x if anchor == "end" else max(x, LEFT + 34)
        yield _text(x, _LOSS_TOP - 6, f"fault at step {state.fault.step:,}", anchor, RED)


def _legend(quantity: Quantity, span: float, y: int) -> Iterator[str]:
    is_share = quantity == "dead_share"
    shades = range(0 if is_share else -SHADES, SHADES + 1)
    left, right = LEFT + 40, LEFT + 40 + 8 * len(shades)
    for position, shade in enumerate(shades):
        yield f'<path d="M{left + 8 * position} {y}h8v9h-8z" {_paint("fill", shade)}/>'
    yield _text(left - 5, y + 8, "0" if is_share else f"÷{span:,}", "end")
    high = "100% dead" if is_share else f"×{span:,}, against the layer's own start"
    yield _text(right + 5, y + 8, high, "start")
    yield f'<path d="M{RIGHT - 62} {y}h9v9h-9z" fill="{RED}"/>'
    yield _text(RIGHT, y + 8, "not finite", "end")


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = INK) -> str:
    return text(round(x), round(y), clip(words, 200), anchor, colour)
