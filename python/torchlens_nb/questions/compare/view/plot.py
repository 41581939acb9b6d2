"""The plot of error by depth, as an SVG image whose colours suit a light page and a dark one."""

import math
from collections.abc import Iterator

from torchlens_nb.cards.blocks import clip
from torchlens_nb.cards.plots import BLUE, INK, ORANGE, svg_uri, text
from torchlens_nb.questions.compare.outcome import Diff
from torchlens_nb.records.recording import Recording

WIDTH, HEIGHT = 640, 190
_LEFT, _RIGHT, _TOP, _FLOOR = 62, 628, 14, 136
# Exact agreement has no place on a logarithmic axis, so it gets a row of its own.
_ZERO_ROW = 152
_WITHIN, _BEYOND = BLUE, ORANGE


def error_plot(diff: Diff) -> str | None:
    """A data URI, or None when no values differ. Its size does not grow with the trace."""
    sizes = [error.relative for error in diff.errors.values() if error.relative]
    if not sizes:
        return None
    finite = [size for size in sizes if size < math.inf] or [1.0]
    top = math.floor(math.log10(max(finite))) + 1
    bottom = max(top - 16, min(top - 2, math.floor(math.log10(min(finite)))))
    depths: list[int] = []
    for op in diff.after.document.ops:
        depths.append(max((depths[parent] + 1 for parent in op.parents), default=0))
    deepest = max(1, *depths)

    def x_of(depth: int) -> int:
        return round(_LEFT + 6 + (_RIGHT - _LEFT - 12) * depth / deepest)

    def y_of(size: float) -> int:
        share = (min(top, max(bottom, math.log10(size))) - bottom) / (top - bottom) if size else 0
        return round(_FLOOR - (_FLOOR - _TOP) * share) if size else _ZERO_ROW

    parts = []
    for power in (*range(top, bottom - 1, -math.ceil((top - bottom) / 5)), None):
        y, name = (_ZERO_ROW, "0") if power is None else (y_of(10.0**power), f"1e{power}")
        parts.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="{INK}" opacity=".25"/>')
        parts.append(text(_LEFT - 6, y + 4, name, "end"))
    parts += [text(x_of(d), 168, f"{d:,}") for d in {deepest * k // 4 for k in range(5)}]
    free = 0
    for name, first, last in _blocks(diff.after, depths):
        left, right = x_of(first), x_of(last)
        # Of many narrow blocks, only some are named.
        if (middle := (left + right) // 2) - 3 * len(name) >= free:
            band = f"M{left} {_TOP}H{right}V{_ZERO_ROW}H{left}z"
            parts += [f'<path d="{band}" fill="{INK}" opacity=".08"/>', text(middle, 10, name)]
            free = max(right, middle + 3 * len(name) + 10)
    # One dot for each small patch of the picture, with those beyond the tolerance on top.
    dots: dict[str, dict[tuple[int, int], str]] = {_WITHIN: {}, _BEYOND: {}}
    for index, error in diff.errors.items():
        x, y = x_of(depths[index]), y_of(error.relative)
        dots[_BEYOND if error.differing else _WITHIN][x // 3, y // 3] = f"M{x} {y}h0"
    for colour, found in dots.items():
        style = f'stroke="{colour}" stroke-width="4.5" stroke-linecap="round"'
        parts.append(f'<path d="{"".join(found.values())}" {style}/>')
    if diff.named is not None:
        x, name = x_of(depths[diff.named]), "adds most" if diff.most_added else "first divergence"
        parts.append(f'<path d="M{x} {_TOP}V{_ZERO_ROW}" stroke="{_BEYOND}" stroke-dasharray="3"/>')
        shift, anchor = (5, "start") if x < WIDTH / 2 else (-5, "end")
        parts.append(text(x + shift, _ZERO_ROW - 4, name, anchor, _BEYOND))
    parts += [
        text(_LEFT, 186, "depth: ops on the longest path from an input", "start"),
        text(_RIGHT - 130, 186, "● within tolerance", "end", _WITHIN),
        text(_RIGHT, 186, "● some cells beyond", "end", _BEYOND),
        f'<g transform="rotate(-90)">{text(-83, 12, "relative error")}</g>',
    ]
    return svg_uri(WIDTH, HEIGHT, parts)


def _blocks(recording: Recording, depths: list[int]) -> Iterator[tuple[str, int, int]]:
    """The outermost numbered modules, such as `h.3`, each with the depths that it spans."""
    document, done = recording.document, 0
    for call in document.calls:
        name = document.modules[call.module].address.split(".")[-2:]
        if name[-1].isdigit() and done <= call.start < call.stop:
            done = call.stop
            yield clip(".".join(name), 16), depths[call.start], max(depths[call.start : call.stop])
