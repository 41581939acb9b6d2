"""The result of `tl.sweep`."""

from typing import Any

import torch

from torchlens_nb.cards.blocks import Sheet
from torchlens_nb.questions.sweep.card import Grid, sweep_sheet
from torchlens_nb.records.frames import data_frame
from torchlens_nb.results.base import Shown


class Sweep(Shown):
    """The metric after each try, beside `baseline`, which is the metric with no change."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.sites = grid.sites
        self.baseline = grid.baseline

    @property
    def values(self) -> torch.Tensor:
        """By site and, with `over`, by index. A try that was not made is NaN."""
        return self._grid.values if self._grid.over is not None else self._grid.values[:, 0]

    @property
    def complete(self) -> bool:
        """False after an interrupt."""
        return not self._grid.interruption

    def to_pandas(self) -> Any:
        """A row for each try that was made. `effect` is its value less the baseline."""
        grid = self._grid
        rows, indices = (axis.tolist() for axis in grid.done.nonzero(as_tuple=True))
        columns: dict[str, Any] = {"site": [self.sites[row] for row in rows]}
        if grid.over is not None:
            columns["index"] = indices
        if grid.tokens is not None:
            columns["token"] = [grid.tokens[index] for index in indices]
        values = grid.values[grid.done].double().numpy()
        return data_frame(columns | {"value": values, "effect": values - self.baseline})

    def _sheet(self, root: str | None) -> Sheet:
        return sweep_sheet(self._grid)

    def __repr__(self) -> str:
        return f"<Sweep of {self._grid.action}, values of shape {list(self.values.shape)}>"
