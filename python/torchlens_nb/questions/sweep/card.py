"""The card of a sweep: its largest effects, and a heatmap of all of them around the baseline."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchlens_nb.cards.blocks import Block, Line, Picture, Sheet, Span, Table, clip
from torchlens_nb.cards.numbers import counted, shown
from torchlens_nb.cards.plots import BLUE, INK, ORANGE, svg_uri, text

if TYPE_CHECKING:
    from torch import Tensor

LARGEST = 5
MAX_SITES, MAX_INDICES = 80, 128
WIDTH, ROW, LETTER = 880, 18, 6.5


@dataclass(frozen=True)
class Grid:
    action: str
    sites: list[str]
    over: int | None
    tokens: list[str] | None
    # Both are by site and index, with one column when there is no `over`.
    values: "Tensor"
    done: "Tensor"
    baseline: float
    planned: int
    # How many tries ran one at a time, and why if they were meant to be stacked.
    alone: int
    obstacle: str

    @property
    def interruption(self) -> str:
        done = int(self.done.sum())
        return (
            "" if done == self.planned else f"Interrupted after {done:,} of {self.planned:,} tries"
        )

    @property
    def stacking(self) -> str:
        alone = counted(self.alone, "try", "tries")
        return f"{alone} ran one at a time, because {self.obstacle}"

    def column(self, index: int, width: int = 40) -> str:
        return f"{index} {clip(self.tokens[index], width)!r}" if self.tokens else f"{index}"


def sweep_sheet(grid: Grid) -> Sheet:
    effects = grid.values - grid.baseline
    sizes = effects.nan_to_num(0, 0, 0).abs().flatten()
    ranked = [divmod(int(at), effects.shape[1]) for at in sizes.topk(min(LARGEST, len(sizes)))[1]]
    largest = [cell for cell in ranked if 0 < abs(effects[cell]) < math.inf]
    not_finite = int((grid.done & ~effects.isfinite()).sum())

    heading = "No try moved the metric" if grid.done.any() and not not_finite else "No result"
    if largest:
        site, index = largest[0]
        where = grid.sites[site] + ("" if grid.over is None else f", index {grid.column(index)}")
        heading = f"Largest effect: {effects[site, index]:+.4g} at {where}"
    axis = "" if grid.over is None else f", each index of axis {grid.over}"
    scope = f"{clip(grid.action, 60)} at {counted(len(grid.sites), 'site')}{axis}"
    blocks: list[Block] = [Line(f"{scope} · baseline {grid.baseline:.4g}")]
    cautions = [grid.interruption] if grid.interruption else []
    if not_finite:
        cautions.append(f"The effect is not finite in {counted(not_finite, 'try', 'tries')}")
    blocks += [Line(Span(caution, "warn")) for caution in cautions]
    if grid.obstacle:
        blocks.append(Line(Span(clip(grid.stacking, 400), "muted")))
    if largest:
        blocks.append(_heatmap(grid, effects, float(sizes.max())))
        places = ["Site"] if grid.over is None else ["Site", "Index"]
        rows = [
            [
                *(clip(grid.sites[site], 80), grid.column(index))[: len(places)],
                f"{grid.values[site, index]:.4g}",
                f"{effects[site, index]:+.4g}",
            ]
            for site, index in largest
        ]
        blocks.append(Table([*places, "Value", "Effect"], rows, len(places)))
    return Sheet(heading, blocks, "warn" if cautions else "plain")


def _heatmap(grid: Grid, effects: "Tensor", reach: float) -> Picture:
    """A large grid shows the sites and indices with the largest effects, in their own order."""
    sizes = effects.nan_to_num(0, 0, 0).abs()
    sites, indices = (
        sorted(sizes.amax(1 - axis).topk(min(limit, sizes.shape[axis]))[1].tolist())
        for axis, limit in enumerate((MAX_SITES, MAX_INDICES))
    )
    names = [clip(grid.sites[site], 200)[-40:] for site in sites]
    labels = [] if grid.over is None else [grid.column(index, 14) for index in indices]
    left = round(LETTER * max(map(len, names))) + 10
    cell = min(46, (WIDTH - left - 60) // len(indices))
    slanted = any(LETTER * len(label) > cell for label in labels)
    top = round(0.75 * LETTER * max(map(len, labels))) + 16 if slanted else ROW

    elements = []
    for column in range(0, len(labels), math.ceil(16 / cell)):
        x, y = left + column * cell + cell // 2, top - 5
        label = text(x, y, labels[column], "start" if slanted else "middle")
        elements.append(f'<g transform="rotate({-45 * slanted} {x} {y})">{label}</g>')
    for row, (site, name) in enumerate(zip(sites, names, strict=True)):
        y = top + row * ROW
        elements.append(text(left - 6, y + 13, name, "end"))
        for column, index in enumerate(indices):
            x, effect = left + column * cell, float(effects[site, index])
            if not grid.done[site, index]:
                continue
            box = f'<rect x="{x}" y="{y}" width="{cell - 1}" height="{ROW - 1}"'
            elements.append(f'{box} fill="{INK}" opacity=".1"/>')
            if not math.isfinite(effect):
                elements.append(text(x + cell // 2, y + 13, "×"))
            elif strength := round(abs(effect) / reach, 2):
                colour = ORANGE if effect > 0 else BLUE
                elements.append(f'{box} fill="{colour}" opacity="{strength}"/>')

    caption = f"Orange is above the baseline and blue below, in full colour at {reach:.4g} from it."
    for what, drawn, total in zip(("Sites", "Indices"), (sites, indices), sizes.shape, strict=True):
        if len(drawn) < total:
            caption += f" {what} with the largest effects: {shown(len(drawn), total)}."
    size = left + cell * len(indices) + 60, top + ROW * len(sites)
    return Picture(svg_uri(*size, elements), caption)
