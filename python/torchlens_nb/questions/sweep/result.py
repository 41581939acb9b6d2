"""The result of `tl.sweep`."""

from pathlib import Path
from typing import Any

import torch

from torchlens_nb.cards.blocks import Sheet
from torchlens_nb.export.files import PathLike
from torchlens_nb.export.saved import read_record, save_record
from torchlens_nb.questions.sweep.card import sweep_sheet
from torchlens_nb.questions.sweep.grid import Grid
from torchlens_nb.records.frames import data_frame
from torchlens_nb.results.base import Result


class Sweep(Result):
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
        return self._grid.complete

    @property
    def notices(self) -> tuple[str, ...]:
        return self._grid.notices

    @property
    def ok(self) -> bool | None:
        """Whether every result is finite. None when tries are missing and the rest are finite."""
        return False if self._grid.not_finite else self.complete or None

    def save(self, path: PathLike) -> Path:
        """Write a file that `tl.load` opens, and return where it went."""
        return save_record("sweep", self._grid, path)

    def _facts(self) -> dict[str, Any]:
        grid = self._grid
        rows = zip(grid.values.tolist(), grid.done.tolist(), strict=True)
        made = [[it if done else None for it, done in zip(*row, strict=True)] for row in rows]
        return {
            "action": grid.action,
            "sites": self.sites,
            "over": grid.over,
            "tokens": grid.tokens,
            "baseline": self.baseline,
            "values": [row[0] for row in made] if grid.over is None else made,
            "complete": self.complete,
        }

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


def load_saved(path: Path) -> Sweep:
    return Sweep(read_record(path, Grid))
