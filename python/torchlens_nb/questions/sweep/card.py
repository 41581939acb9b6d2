"""The card of a sweep: its largest effects, and a heatmap of all of them around the baseline."""

import math

from torchlens_nb.cards.blocks import Block, Line, Rows, Sheet, Table, clip
from torchlens_nb.cards.notices import notice_rows
from torchlens_nb.questions.sweep.grid import Grid
from torchlens_nb.questions.sweep.heatmap import EffectHeatmap
from torchlens_nb.records.wording import counted

LARGEST = 5


def sweep_sheet(grid: Grid) -> Sheet:
    effects = grid.values - grid.baseline
    sizes = effects.nan_to_num(0, 0, 0).abs().flatten()
    ranked = [divmod(int(at), effects.shape[1]) for at in sizes.topk(min(LARGEST, len(sizes)))[1]]
    largest = [cell for cell in ranked if 0 < abs(effects[cell]) < math.inf]

    heading = "No try moved the metric" if grid.done.any() and not grid.not_finite else "No result"
    if largest:
        site, index = largest[0]
        where = grid.sites[site] + ("" if grid.over is None else f", index {grid.column(index)}")
        heading = f"Largest effect: {effects[site, index]:+.4g} at {where}"
    axis = "" if grid.over is None else f", each index of axis {grid.over}"
    scope = f"{clip(grid.action, 60)} at {counted(len(grid.sites), 'site')}{axis}"
    blocks: list[Block] = [Line(f"{scope} · baseline {grid.baseline:.4g}")]
    if grid.notices:
        blocks.append(Rows(notice_rows(grid.notices)))
    if largest:
        blocks.append(EffectHeatmap(grid, largest[0]))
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
    return Sheet(heading, blocks, "plain" if grid.complete and not grid.not_finite else "warn")
