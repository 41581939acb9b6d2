"""The chart of a run as a still picture, for where no script runs. js/src/run draws the same.

The colours are translucent or of middle tone, so that they suit a light page and a dark one.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape

import numpy as np

from torchlens_nb.cards import plots
from torchlens_nb.cards.blocks import Picture, clip
from torchlens_nb.cards.numbers import byte_size, duration
from torchlens_nb.cards.plots import BLUE, INK, ORANGE, svg_uri
from torchlens_nb.questions.watch.view.chart import (
    Chart,
    Floats,
    LayerHeatmap,
    Mark,
    Plot,
    Steps,
    bin_starts,
    even_width,
    gathered,
    heat,
)
from torchlens_nb.records.wording import and_more

WIDTH, RIGHT = 880, 862
POINTS, COLUMNS = 220, 160
# Each side of the colour scale has this many shades.
SHADES = 8
RED, AMBER = "#d8334a", "#c28313"
_LINE, _LETTER, _LABEL_LENGTH, _FLAG_LINES = 13, 6.2, 34, 6


@dataclass(frozen=True)
class _Axis:
    left: int
    end: int

    def x(self, step: float | Floats) -> Floats:
        """A step is as wide as any other, with its number in the middle."""
        return np.asarray(self.left + (step + 0.5) * (RIGHT - self.left) / self.end)


def picture_of(chart: Chart) -> Picture:
    edges = np.array(chart.edges)
    heatmap = next((it for it in chart.heatmaps if it.name == chart.shown_heatmap), None)
    labels = [_label(it.label, it.type) for it in heatmap.layers] if heatmap else []
    left = max(64, round(max(map(len, labels), default=0) * _LETTER) + 10)
    axis = _Axis(left, max([chart.edges[-1], *(mark.step + 1 for mark in chart.marks)]))
    width = even_width(edges, POINTS)
    below = next((it for it in chart.plots if it.name == chart.shown_plot), None)

    flags = list(_flags(chart.marks, axis))
    top = 24 + _LINE * max((line + 1 for _, line, _ in flags), default=0)
    floor = top + 130
    parts = [*_legend(chart.loss, left, 12), *_plot(chart, chart.loss, axis, width, top, floor)]
    ticks = [f"M{axis.x(it.step):.0f} {floor}v-8" for it in chart.marks if it.kind == "skipped"]
    if ticks:
        parts.append(f'<path d="{"".join(dict.fromkeys(ticks))}" stroke="{AMBER}"/>')
        parts.append(_text(RIGHT, 12, "| skipped batch", "end", AMBER))
    if below:
        parts += _legend(below, left, floor + 22)
        parts += _plot(chart, below, axis, width, floor + 30, floor + 70)
        floor += 70
    if heatmap:
        row_height = min(13.0, max(4.0, 340 / len(labels)))
        parts.append(_text(left, floor + 22, heatmap.name, "start"))
        parts += _scale(heatmap.span, floor + 14)
        parts += _heatmap(heatmap, chart.peaks_only, axis, floor + 30, row_height)
        parts += _row_labels(labels, heatmap.marked, left, floor + 30, row_height)
        floor = round(floor + 30 + row_height * len(labels))
    parts.append(_text(left - 18, floor + 14, "step", "end"))
    for step in _round_values(0, axis.end - 1, 8, least=1):
        parts.append(_text(float(axis.x(step)), floor + 14, f"{step:,.0f}"))
    tops = {id(mark): top - _LINE * (line + 1) for mark, line, _ in flags}
    for mark in chart.marks:
        if mark.kind != "skipped":
            path = f"M{axis.x(mark.step):.0f} {tops.get(id(mark), top)}V{floor}"
            parts.append(f'<path d="{path}" stroke="{_colour(mark)}" stroke-dasharray="3"/>')
    for mark, line, x in flags:
        parts.append(_text(x + 4, top - 4 - _LINE * line, _flag(mark), "start", _colour(mark)))
    return Picture(svg_uri(WIDTH, floor + 20, parts), _caption(chart, width, heatmap))


def picture_html(chart: Chart) -> str:
    """For a picture that stands outside a card."""
    picture = picture_of(chart)
    caption = escape(picture.caption)
    image = f'<img src="{picture.uri}" alt="{caption}" style="max-width:100%;outline:0">'
    return f'{image}<div style="font-size:13px;opacity:0.72">{caption}</div>'


def _caption(chart: Chart, width: int, heatmap: LayerHeatmap | None) -> str:
    points = "A point is one step."
    if chart.peaks_only:
        points = f"A point is the peak of {width:,} steps, since this file has no means."
    elif width > 1:
        points = f"A point is the mean of {width:,} steps, and the band their range."
    if heatmap is None:
        return points
    return f"{points} Below is the {heatmap.name} of each layer. {heatmap.remark}".rstrip()


def _round_gap(least: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least))
    return next((power * factor for factor in (1, 2, 5) if power * factor >= least), power * 10)


def _round_values(low: float, high: float, most: int, least: float = 0) -> list[float]:
    gap = _round_gap(max((high - low) / most, least))
    return [n * gap for n in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]


def _floats(data: bytes) -> Floats:
    return np.frombuffer(data, "<f4").astype(float)


def _finite(data: bytes) -> Floats:
    return np.nan_to_num(_floats(data), nan=np.nan, posinf=np.nan)


def _plot(chart: Chart, plot: Plot, axis: _Axis, width: int, top: int, floor: int) -> Iterator[str]:
    edges = np.array(chart.edges)
    starts = bin_starts(edges, width)
    xs = axis.x((edges[starts] + edges[[*starts[1:], -1]] - 1) / 2)
    curves = []
    for series in plot.series:
        values = gathered(_finite(series.values), edges, starts, chart.peaks_only)
        least = np.fmin.reduceat(_finite(series.least), starts)
        peak = np.fmax.reduceat(_finite(series.peak), starts)
        known = ~np.isnan(values)
        curves.append(np.stack([xs, values, values if chart.peaks_only else least, peak])[:, known])
        bad = np.logical_or.reduceat(np.isinf(_floats(series.values)), starts)
        yield _dots([f"{x:.1f} {top}" for x in xs[bad]], RED, 6)
    drawn = np.concatenate([np.zeros(0), *(curve[2:].ravel() for curve in curves)])
    if not len(drawn):
        yield _text(axis.left, (top + floor) / 2, "No finite value was seen.", "start")
        return
    is_loss = plot is chart.loss
    low, high = float(drawn.min()) if is_loss else 0.0, float(drawn.max())
    if high == low:
        low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
    is_log = low > 0 and high > 30 * low
    if is_loss and not is_log:
        gap = _round_gap((high - low) / 5)
        low, high = math.floor(low / gap) * gap, math.ceil(high / gap) * gap
    scale = np.log10 if is_log else np.asarray

    def y(value: float | Floats) -> Floats:
        share = (scale(value) - scale(low)) / (scale(high) - scale(low))
        return np.asarray(floor - share * (floor - top))

    levels = _round_values(low, high, 7) if is_loss else [low, high]
    if is_log:
        levels = [10**power for power in _round_values(math.log10(low), math.log10(high), 5, 1)]
        yield _text(axis.left - 6, 12, "log scale", "end")
    form = {"bytes": byte_size, "seconds": duration}.get(plot.unit)
    for level in levels:
        yield f'<path d="M{axis.left} {y(level):.1f}H{RIGHT}" stroke="{INK}" opacity=".2"/>'
        words = form(level) if form else f"{level:.{6 if is_loss else 3}g}"
        yield _text(axis.left - 6, float(y(level)) + 4, words, "end")
    for series, (at, *heights) in zip(plot.series, curves, strict=True):
        line, lower, upper = (
            [f"{x:.1f} {height:.1f}" for x, height in zip(at, y(each), strict=True)]
            for each in heights
        )
        if line and lower != upper:
            band = " ".join(upper + lower[::-1])
            yield f'<path d="M{band}z" fill="{series.colour}" opacity=".2"/>'
        if line:
            style = f'fill="none" stroke="{series.colour}" stroke-width="1.5"'
            yield f'<path d="M{" ".join(line)}" {style} stroke-linejoin="round"/>'
        if series.is_sparse or len(line) == 1:
            yield _dots(line, series.colour, 5)


def _dots(points: list[str], colour: str, size: int) -> str:
    path = "".join(f"M{point}h0" for point in points)
    style = f'stroke="{colour}" stroke-width="{size}" stroke-linecap="round"'
    return f'<path d="{path}" {style}/>' if points else ""


def _legend(plot: Plot, left: float, y: int) -> Iterator[str]:
    for at, series in enumerate(plot.series):
        if left + (len(series.label) + 14) * _LETTER > RIGHT:
            yield _text(left, y, and_more(len(plot.series) - at + plot.left_out), "start")
            return
        yield _text(left, y, f"— {series.label}", "start", series.colour)
        left += (len(series.label) + 4) * _LETTER
    yield _text(left, y, and_more(plot.left_out), "start")


def _flag(mark: Mark) -> str:
    return f"{mark.label} at step {mark.step:,}"


def _colour(mark: Mark) -> str:
    return RED if mark.kind == "fault" else AMBER


def _flags(marks: list[Mark], axis: _Axis) -> Iterator[tuple[Mark, int, float]]:
    """The marks that have room for their words, each with its line and its left end."""
    lines: list[list[tuple[float, float]]] = [[] for _ in range(_FLAG_LINES)]
    for mark in (mark for mark in marks if mark.label):
        x, size = float(axis.x(mark.step)), len(_flag(mark)) * 5.6 + 8
        x -= size * (x + size > WIDTH)
        for line, taken in enumerate(lines):
            if all(x + size < start or end < x for start, end in taken):
                taken.append((x, x + size))
                yield mark, line, x
                break


def _heatmap(
    heatmap: LayerHeatmap, peaks_only: bool, axis: _Axis, top: int, row_height: float
) -> Iterator[str]:
    """One path for each shade, with a stroke for each run of cells that have it."""
    edges: Steps = np.array(heatmap.edges)
    starts = bin_starts(edges, even_width(edges, COLUMNS))
    table = _floats(heatmap.values).reshape(len(heatmap.layers), -1)
    values = gathered(table, edges, starts, peaks_only)
    # A column in which nothing was measured continues the one before it.
    measured = ~np.isnan(values).all(0)
    values, bounds = values[:, measured], edges[[*starts[measured], -1]]
    levels = heat(values, np.array([layer.start for layer in heatmap.layers]), heatmap.span)
    shades = np.nan_to_num((levels * SHADES).round(), nan=0, posinf=SHADES + 1).astype(int)
    strokes: dict[int, list[str]] = {}
    for row, line in enumerate(shades):
        firsts = np.flatnonzero(np.diff(line, prepend=SHADES + 2)).tolist()
        for first, end in zip(firsts, [*firsts[1:], len(line)], strict=True):
            if shade := int(line[first]):
                strokes.setdefault(shade, []).append(f"M{bounds[first]} {row}H{bounds[end]}")
    scale = f"scale({(RIGHT - axis.left) / axis.end:.6g} {row_height:.4f})"
    yield f'<g transform="translate({axis.left} {top}) {scale} translate(0 .5)" '
    yield 'shape-rendering="crispEdges">'
    yield f'<path d="M0 -.5H{axis.end}v{len(shades)}H0z" fill="{INK}" opacity=".08"/>'
    for shade, found in strokes.items():
        yield f'<path d="{"".join(found)}" {_paint("stroke", shade)}/>'
    yield "</g>"


def _paint(part: str, shade: int) -> str:
    colour = RED if shade > SHADES else ORANGE if shade > 0 else BLUE
    return f'{part}="{colour}" opacity="{min(abs(shade) / SHADES, 1):.2f}"'


def _scale(span: int, y: int) -> Iterator[str]:
    shades = range(-SHADES if span else 0, SHADES + 1)
    right = RIGHT - 120
    left = right - 6 * len(shades)
    for position, shade in enumerate(shades):
        yield f'<path d="M{left + 6 * position} {y}h6v9h-6z" {_paint("fill", shade)}/>'
    low = f"against its first values: ÷{span:,}" if span else "0"
    yield _text(left - 5, y + 8, low, "end")
    yield _text(right + 5, y + 8, f"×{span:,}" if span else "100%", "start")
    yield f'<path d="M{RIGHT - 62} {y}h9v9h-9z" fill="{RED}"/>'
    yield _text(RIGHT, y + 8, "not finite", "end")


def _label(name: str, kind: str) -> str:
    label = f"{name} {kind}".rstrip()
    if len(label) <= _LABEL_LENGTH:
        return label
    # What stands before the number of a block is the same in most names, so it goes first.
    start = len(re.split(r"\b\d", label)[0])
    return clip("…" + label[min(start, len(label) + 1 - _LABEL_LENGTH) :], _LABEL_LENGTH)


def _row_labels(
    labels: list[str], marked: list[int], left: int, top: int, row_height: float
) -> Iterator[str]:
    every = math.ceil(12 / row_height)
    for row in range(next(iter(marked), 0) % every, len(labels), every):
        y = top + (row + 0.5) * row_height + 3.5
        yield _text(left - 6, y, labels[row], "end", ORANGE if row in marked else INK)


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = INK) -> str:
    return plots.text(round(x), round(y), words, anchor, colour) if words else ""
