"""The losses of two runs on one axis of steps, as an SVG image for a light page or a dark one."""

import math
from collections.abc import Sequence

import numpy as np

from torchlens_nb.cards.plots import BLUE, INK, ORANGE, svg_uri, text
from torchlens_nb.records.history import History

WIDTH, HEIGHT = 640, 190
_LEFT, _RIGHT, _TOP, _FLOOR = 62, 618, 14, 150
# The line of `after` is the thinner, so that both show where they agree.
_STYLES = (f'stroke="{BLUE}" stroke-width="3.5"', f'stroke="{ORANGE}" stroke-width="1.3"')


def loss_plot(histories: Sequence[History], offset: int, first_step: int | None) -> str | None:
    """A data URI, or None when neither run has a loss. Steps are counted in the first run."""
    lines = []
    for history, shift in zip(histories, (0, offset), strict=True):
        # Old steps share a row. Beside the latest steps, their peaks would look like a drop.
        means, middles = history.mean("loss"), (history.first_steps + history.last_steps) / 2
        kept = np.isfinite(means)
        lines.append((middles[kept] + shift, means[kept]))
    steps, losses = (np.concatenate(parts) for parts in zip(*lines, strict=True))
    if not len(steps):
        return None
    start, stop, low, high = steps.min(), steps.max(), losses.min(), losses.max()
    is_log = 0 < 30 * low < high
    scale = math.log10 if is_log else float
    bottom, top = scale(low), scale(high)

    def x_of(step: float) -> int:
        return round(float(_LEFT + (_RIGHT - _LEFT) * (step - start) / max(stop - start, 1)))

    def y_of(level: float) -> int:
        return round(_FLOOR - (_FLOOR - _TOP) * (level - bottom) / ((top - bottom) or 1))

    parts = []
    for level in _ticks(bottom, top, least=1.0 if is_log else 0.0):
        parts.append(f'<path d="M{_LEFT} {y_of(level)}H{_RIGHT}" stroke="{INK}" opacity=".25"/>')
        parts.append(text(_LEFT - 6, y_of(level) + 4, f"{10**level if is_log else level:g}", "end"))
    parts += [text(x_of(step), 167, f"{step:,.0f}") for step in _ticks(start, stop, least=1.0)]
    for (xs, ys), style in zip(lines, _STYLES, strict=True):
        points = [f"{x_of(x)} {y_of(scale(y))}" for x, y in zip(xs, ys, strict=True)]
        ends = 'fill="none" stroke-linejoin="round" stroke-linecap="round"'
        parts += [f'<path d="M{"L".join(points)}h0" {style} {ends}/>'] * bool(points)
    if first_step is not None:
        x = x_of(min(max(first_step, start), stop))
        parts.append(f'<path d="M{x} {_TOP}V{_FLOOR}" stroke="{INK}" stroke-dasharray="3"/>')
        shift, anchor = (5, "start") if x < WIDTH / 2 else (-5, "end")
        parts.append(text(x + shift, 10, f"they part at step {first_step:,}", anchor))
    parts += [
        text(_LEFT, 186, "step, counted in before", "start"),
        text(_RIGHT - 60, 186, "━ before", "end", BLUE),
        text(_RIGHT, 186, "─ after", "end", ORANGE),
        f'<g transform="rotate(-90)">{text(-82, 12, "loss")}</g>',
    ]
    return svg_uri(WIDTH, HEIGHT, parts)


def _ticks(low: float, high: float, least: float) -> list[float]:
    """Up to six round numbers between the two."""
    if low == high:
        return [low]
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(least, next(unit * k for k in (1, 2, 5, 10) if (high - low) / (unit * k) <= 5))
    return [gap * k for k in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
