"""The numbers of a watched run, step by step, in a table of bounded size."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self, get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from torchlens_nb.errors import FileFormatError

Quantity = Literal["grad_norm", "weight_norm", "update_ratio", "activation", "dead_share"]
QUANTITIES: tuple[Quantity, ...] = get_args(Quantity)
QUANTITY_NAMES: dict[Quantity, str] = {
    "grad_norm": "gradient norm",
    "weight_norm": "weight norm",
    "update_ratio": "update-to-weight ratio",
    "activation": "activation magnitude",
    "dead_share": "share of dead units",
}

MAX_ROWS = 1024
# So many of the latest steps always have a row each.
RECENT_ROWS = 256
_LARGEST = float(np.finfo(np.float32).max)
# The columns of the table of steps.
_FIRST, _PEAK, _LAST = range(3)
# What a row keeps of each number. A row of one step has only the first until rows are merged.
_GREATEST, _LEAST, _MEAN, _COUNT = range(4)


def series_name(name: str, optimizer: int, group: int = 0) -> str:
    """As `loss`, `loss_2` for a second optimizer, and `learning_rate/1` for a second group."""
    return name + (f"_{optimizer + 1}" if optimizer else "") + (f"/{group}" if group else "")


class PackedHistory(Struct, omit_defaults=True):
    """The arrays of a `History` as little-endian bytes."""

    layers: list[str]
    steps: bytes
    # The greatest loss and quantities of each row, which is all that the first release kept.
    loss: bytes
    values: bytes
    means: bytes = b""
    series: dict[str, bytes] = {}
    layer_types: list[str] = []


class History:
    """The `series` such as the loss, and for each layer each quantity, with a row for each step.

    NaN stands for what was not measured, and infinity for what was not finite. Past 1,024 rows,
    old steps share a row. `history[name]` gives its greatest value, and `mean` and `least` the
    others. `first_steps` and `last_steps` say what a row spans, and `steps` where in it the loss
    was greatest.
    """

    def __init__(self) -> None:
        self.layers: list[str] = []
        self.layer_types: list[str] = []
        self._size = 0
        self._steps = np.zeros((0, 3), np.int64)
        self._columns = {"loss": 0}
        self._series = np.zeros((0, 4, 1), np.float64)
        self._cells = np.zeros((0, 4, len(QUANTITIES), 0), np.float32)
        self._latest = -1

    @property
    def steps(self) -> NDArray[np.int64]:
        return self._steps[: self._size, _PEAK]

    @property
    def first_steps(self) -> NDArray[np.int64]:
        return self._steps[: self._size, _FIRST]

    @property
    def last_steps(self) -> NDArray[np.int64]:
        return self._steps[: self._size, _LAST]

    @property
    def series(self) -> list[str]:
        """The names of the numbers that belong to a step as a whole."""
        return list(self._columns)

    @property
    def loss(self) -> NDArray[Any]:
        return self["loss"]

    def __getitem__(self, name: str) -> NDArray[Any]:
        """A row for each of `steps`, and for a quantity a column for each of `layers`."""
        return self._table(name)[:, _GREATEST]

    def mean(self, name: str) -> NDArray[Any]:
        """NaN in the shared rows of a file that kept only their peaks."""
        return self._summary(name, _MEAN)

    def least(self, name: str) -> NDArray[Any]:
        """Of a series. NaN in the shared rows of a file that kept only their peaks."""
        return self._summary(name, _LEAST)

    def _summary(self, name: str, which: int) -> NDArray[Any]:
        table, single = self._table(name), self.first_steps == self.last_steps
        found = table[:, which].copy()
        found[single] = table[single, _GREATEST]
        return found

    def _table(self, name: str) -> NDArray[Any]:
        if name in self._columns:
            return self._series[: self._size, :, self._columns[name]]
        if name not in QUANTITIES:
            raise KeyError(f"{name!r} is not one of {', '.join((*self._columns, *QUANTITIES))}")
        return self._cells[: self._size, :, QUANTITIES.index(name)]

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<History: {len(self):,} rows of {len(self.layers):,} layers>"

    def add_layers(self, layers: Sequence[str], types: Sequence[str] = ()) -> None:
        self._cells = _widened(self._cells, len(layers))
        self.layers += layers
        self.layer_types += types or [""] * len(layers)

    def set(self, step: int, name: str, value: float) -> None:
        if name not in self._columns:
            self._series = _widened(self._series, 1)
            self._columns[name] = len(self._columns)
        row = self._row(step)
        self._series[row, _GREATEST, self._columns[name]] = value if value == value else np.inf

    def add_to(self, step: int, name: str, value: float) -> None:
        earlier = self[name][self._row(step)] if name in self._columns else math.nan
        self.set(step, name, value if math.isnan(earlier) else earlier + value)

    def set_layers(self, step: int, quantity: Quantity, values: NDArray[np.floating]) -> None:
        """A NaN among the values, which is not equal to itself, leaves its layer as it is."""
        row = self._row(step)
        cells = self._cells[row, _GREATEST, QUANTITIES.index(quantity), : len(values)]
        np.copyto(cells, np.where(values > _LARGEST, np.inf, values), where=values == values)

    def _row(self, step: int) -> int:
        """Steps come in order, but a measure may arrive a few steps late."""
        while self._latest < step:
            if self._size == MAX_ROWS:
                self._thin()
            if self._size == len(self._steps):
                self._grow()
            self._steps[self._size] = self._latest = self._latest + 1
            self._series[self._size] = self._cells[self._size] = np.nan
            self._size += 1
        return self._size - 1 - (self._latest - step)

    def _grow(self) -> None:
        rows = min(MAX_ROWS, max(32, 2 * self._size))
        self._steps, self._series, self._cells = (
            np.resize(array, (rows, *array.shape[1:]))
            for array in (self._steps, self._series, self._cells)
        )

    def _thin(self) -> None:
        """Merge the old rows into at most half of the table, all of one width."""
        old = self._size - RECENT_ROWS
        first, width = self.first_steps[:old], 2
        while first[-1] // width >= MAX_ROWS // 2:
            width *= 2
        groups, starts = np.unique(first // width, return_index=True)
        ends = np.append(starts[1:], old) - 1
        by_loss = np.lexsort((np.nan_to_num(self.loss[:old], nan=-np.inf), first // width))
        steps = np.stack([first[starts], self.steps[by_loss[ends]], self.last_steps[ends]], 1)
        size, single = len(groups) + RECENT_ROWS, first == self.last_steps[:old]
        for array, merged in (
            (self._steps, steps),
            (self._series, _merged(self._series[:old], single, starts)),
            (self._cells, _merged(self._cells[:old], single, starts)),
        ):
            array[:size] = np.concatenate([merged, array[old : self._size]])
        self._size = size

    def pack(self) -> PackedHistory:
        cells = self._cells[: self._size]
        is_merged = bool((self.first_steps != self.last_steps).any())
        return PackedHistory(
            list(self.layers),
            self._steps[: self._size].astype("<i8").tobytes(),
            self.loss.clip(-_LARGEST, _LARGEST, where=np.isfinite(self.loss), out=self.loss.copy())
            .astype("<f4")
            .tobytes(),
            cells[:, _GREATEST].astype("<f4").tobytes(),
            cells[:, _MEAN].astype("<f4").tobytes() if is_merged else b"",
            {name: self._table(name).astype("<f8").tobytes() for name in self._columns},
            list(self.layer_types),
        )

    @classmethod
    def unpack(cls, packed: PackedHistory) -> Self:
        history = cls()
        rows = history._size = len(packed.loss) // 4
        history.layers = list(packed.layers)
        history.layer_types = packed.layer_types or [""] * len(packed.layers)
        history._steps = _unpacked(packed.steps, "<i8", rows, 3)
        history._columns = {name: at for at, name in enumerate({"loss": b""} | packed.series)}
        history._series = np.full((rows, 4, len(history._columns)), np.nan)
        history.loss[:] = _unpacked(packed.loss, "<f4", rows)
        for name, data in packed.series.items():
            history._table(name)[:] = _unpacked(data, "<f8", rows, 4)
        shape = (len(QUANTITIES), len(packed.layers))
        greatest = _unpacked(packed.values, "<f4", rows, *shape)
        history._cells = np.full((rows, 4, *shape), np.nan, np.float32)
        history._cells[:, _GREATEST] = greatest
        if packed.means:
            history._cells[:, _MEAN] = _unpacked(packed.means, "<f4", rows, *shape)
        return history


def _widened(table: NDArray[Any], columns: int) -> NDArray[Any]:
    return np.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, columns)], constant_values=np.nan)


def _merged(rows: NDArray[Any], single: NDArray[np.bool_], starts: NDArray[Any]) -> NDArray[Any]:
    rows[single, _LEAST] = rows[single, _MEAN] = rows[single, _GREATEST]
    rows[single, _COUNT] = ~np.isnan(rows[single, _GREATEST])
    counts = np.add.reduceat(rows[:, _COUNT], starts)
    with np.errstate(invalid="ignore"):
        weighted = np.where(rows[:, _COUNT] > 0, rows[:, _MEAN].astype(float) * rows[:, _COUNT], 0)
        means = np.add.reduceat(weighted, starts) / counts
    greatest = np.fmax.reduceat(rows[:, _GREATEST], starts)
    return np.stack([greatest, np.fmin.reduceat(rows[:, _LEAST], starts), means, counts], 1)


def _unpacked(data: bytes, dtype: str, *shape: int) -> NDArray[Any]:
    if len(data) != np.dtype(dtype).itemsize * math.prod(shape):
        raise FileFormatError("the history of the saved run is damaged")
    return np.frombuffer(data, dtype).reshape(shape)
