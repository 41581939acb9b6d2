"""The effects of a sweep as a table of colours.

It is a table and not a picture, so that each cell says what it is under the pointer, also in a
notebook that is not trusted.
"""

import math
from dataclasses import dataclass
from html import escape

from torchlens_nb.cards.blocks import Figure, Span, clip, inline
from torchlens_nb.questions.sweep.grid import Grid
from torchlens_nb.records.wording import shown

# Each cell takes about 130 bytes of the notebook.
MOST_SITES, MOST_CELLS, MOST_INDICES = 80, 2500, 64
_ORANGE, _BLUE, _GREY = "221,116,54", "79,143,208", "128,136,150"
_ROW = '<tr style="background:transparent">'
_LABEL = "font-weight:400;white-space:nowrap"


@dataclass(frozen=True)
class EffectHeatmap(Figure):
    """A large grid shows the sites and indices with the largest effects, in their own order."""

    grid: Grid
    largest: tuple[int, int]

    def lines(self) -> list[str]:
        return []

    def html(self) -> str:
        grid = self.grid
        effects = grid.values - grid.baseline
        sizes = effects.nan_to_num(0, 0, 0).abs()
        reach = float(sizes.max())
        limits = MOST_SITES, min(MOST_INDICES, MOST_CELLS // min(len(sizes), MOST_SITES))
        sites, indices = (
            sorted(sizes.amax(1 - axis).topk(min(limit, sizes.shape[axis]))[1].tolist())
            for axis, limit in enumerate(limits)
        )
        rows = [] if grid.over is None else [self._header(indices)]
        for site in sites:
            name = escape(clip(grid.sites[site], 200)[-40:])
            cells = (self._cell(site, at, float(effects[site, at]), reach) for at in indices)
            label = f'<th style="{_LABEL};width:1px;padding:0 6px 0 0;text-align:right">{name}</th>'
            rows.append(f"{_ROW}{label}{''.join(cells)}</tr>")

        caption = (
            f"Orange is above the baseline and blue below, in full colour at {reach:.4g} from it. "
            "● marks the largest effect. Point at a cell for its numbers."
        )
        for what, drawn, total in zip(
            ("Sites", "Indices"), (sites, indices), sizes.shape, strict=True
        ):
            if len(drawn) < total:
                caption += f" {what} with the largest effects: {shown(len(drawn), total)}."
        width = 7 * max(len(grid.sites[site][-40:]) for site in sites) + 46 * len(indices)
        style = (
            f"width:{width}px;max-width:100%;margin:6px 0 2px 0;border-collapse:separate;"
            "border-spacing:1px;table-layout:auto;font-size:11px;line-height:16px;color:inherit"
        )
        table = f'<table style="{style}">{"".join(rows)}</table>'
        return (
            f'<div style="overflow-x:auto">{table}</div><div>{inline(Span(caption, "muted"))}</div>'
        )

    def _header(self, indices: list[int]) -> str:
        labels = [self.grid.column(index, 14) for index in indices]
        is_upright = len(indices) > 24 or max(map(len, labels)) > 3
        turned = ' style="writing-mode:vertical-rl;line-height:11px"' * is_upright
        style = f"{_LABEL};padding:0 0 2px 0;text-align:center;vertical-align:bottom"
        cells = (f'<th style="{style}"><span{turned}>{escape(it)}</span></th>' for it in labels)
        return f"{_ROW}<th></th>{''.join(cells)}</tr>"

    def _cell(self, site: int, index: int, effect: float, reach: float) -> str:
        grid = self.grid
        if not grid.done[site, index]:
            return '<td style="padding:0"></td>'
        place = clip(grid.sites[site], 80)
        place += "" if grid.over is None else f", index {grid.column(index)}"
        title = escape(f"{place}: {grid.values[site, index]:.4g}, effect {effect:+.4g}")
        strength = abs(effect) / reach if math.isfinite(effect) else 0
        colour = f"{_ORANGE if effect > 0 else _BLUE},{0.1 + 0.9 * strength:.2f}"
        style = f"padding:0;background:rgba({colour if strength >= 0.005 else _GREY + ',.1'})"
        mark = "●" if (site, index) == self.largest else "" if math.isfinite(effect) else "×"
        centred = ";text-align:center;font-size:9px" * bool(mark)
        return f'<td title="{title}" style="{style}{centred}">{mark}</td>'
