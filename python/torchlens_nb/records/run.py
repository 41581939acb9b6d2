"""A watched training run: its history, and what is known of its fault beside the fault's trace."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self, get_args

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from torchlens_nb.errors import FileFormatError
from torchlens_nb.records.findings import FindingRecord

Quantity = Literal["grad_norm", "weight_norm", "update_ratio", "activation", "dead_share"]
QUANTITIES: tuple[Quantity, ...] = get_args(Quantity)
QUANTITY_NAMES: dict[Quantity, str] = {
    "grad_norm": "gradient norm",
    "weight_norm": "weight norm",
    "update_ratio": "update-to-weight ratio",
    "activation": "activation magnitude",
    "dead_share": "share of dead units",
}
FaultKind = Literal["loss", "gradient", "weight", "buffer", "optimizer", "exception"]

MAX_ROWS = 1024
# So many of the latest steps always have a row each.
RECENT_ROWS = 256
_LARGEST = float(np.finfo(np.float32).max)
# The columns of a history's table of steps.
_FIRST, _PEAK, _LAST = range(3)


class FaultRecord(Struct, omit_defaults=True):
    step: int
    kind: FaultKind
    # What the check of the step found, as "the loss is nan". It is empty on an innocent rank.
    seen: str
    # Why the trace does not show the fault, or why there is none. Empty when it does.
    unexplained: str = ""
    # Why the optimizer ruined a weight.
    cause: str = ""
    parameter: str | None = None
    # The address of the module in which the trace shows it begin.
    module: str = ""
    # Which backward pass of the step was traced, from 0, and how many had run.
    micro_batch: int | None = None
    micro_batches: int = 0
    # Whether the loop left out the backward pass of the traced loss.
    is_dropped: bool = False
    # The ranks on which it began, and the verdict of the first if that is another rank.
    began_on: tuple[int, ...] = ()
    verdict_there: str = ""


class PackedHistory(Struct):
    """The arrays of a `History` as little-endian bytes."""

    layers: list[str]
    steps: bytes
    loss: bytes
    values: bytes


class RunRecord(Struct, omit_defaults=True):
    """What a file holds of a run. The document beside it is that of the fault's trace, if any."""

    name: str
    steps: int
    history: PackedHistory
    skipped: int = 0
    fault: FaultRecord | None = None
    # Those that the watcher saw itself. The others are worked out from the history.
    findings: list[FindingRecord] = []
    notices: list[str] = []
    is_running: bool = False
    rank: int | None = None


class History:
    """The loss, and for each layer each quantity, as arrays with one row for each step.

    NaN stands for what was not measured, and infinity for what was not finite. Past 1,024 rows,
    old steps share a row, which holds the greatest value of each column. `first_steps` and
    `last_steps` say what a row spans, and `steps` where in it the loss was greatest.
    """

    def __init__(self) -> None:
        self.layers: list[str] = []
        self._size = 0
        self._steps = np.zeros((0, 3), np.int64)
        self._loss = np.zeros(0, np.float32)
        self._cells = np.zeros((0, len(QUANTITIES), 0), np.float32)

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
    def loss(self) -> NDArray[np.float32]:
        return self._loss[: self._size]

    def __getitem__(self, quantity: Quantity | Literal["loss"]) -> NDArray[np.float32]:
        """A row for each of `steps` and a column for each of `layers`."""
        if quantity == "loss":
            return self.loss
        if quantity not in QUANTITIES:
            raise KeyError(f"{quantity!r} is not one of loss, {', '.join(QUANTITIES)}")
        return self._cells[: self._size, QUANTITIES.index(quantity)]

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<History: {self._size:,} rows of {len(self.layers):,} layers>"

    def add_layers(self, layers: Sequence[str]) -> None:
        widths = ((0, 0), (0, 0), (0, len(layers)))
        self._cells = np.pad(self._cells, widths, constant_values=np.nan)
        self.layers += layers

    def set_loss(self, step: int, loss: float) -> None:
        row = self._row(step)
        self._loss[row] = loss if abs(loss) <= _LARGEST else np.inf

    def set_layers(self, step: int, quantity: Quantity, values: NDArray[np.floating]) -> None:
        """A NaN among the values, which is not equal to itself, leaves its layer as it is."""
        row = self._row(step)
        cells = self._cells[row, QUANTITIES.index(quantity), : len(values)]
        np.copyto(cells, np.where(values > _LARGEST, np.inf, values), where=values == values)

    def _row(self, step: int) -> int:
        """Steps come in order, but a measure may arrive a step late."""
        latest = int(self._steps[self._size - 1, _LAST]) if self._size else -1
        for new in range(latest + 1, step + 1):
            if self._size == MAX_ROWS:
                self._thin()
            if self._size == len(self._loss):
                self._grow()
            self._steps[self._size] = new
            self._loss[self._size] = self._cells[self._size] = np.nan
            self._size += 1
        return self._size - 1 - max(latest - step, 0)

    def _grow(self) -> None:
        rows = min(MAX_ROWS, max(32, 2 * self._size))
        self._steps, self._loss, self._cells = (
            np.resize(array, (rows, *array.shape[1:]))
            for array in (self._steps, self._loss, self._cells)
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
        size = len(groups) + RECENT_ROWS
        for array, merged in (
            (self._steps, steps),
            (self._loss, np.fmax.reduceat(self._loss[:old], starts)),
            (self._cells, np.fmax.reduceat(self._cells[:old], starts)),
        ):
            array[:size] = np.concatenate([merged, array[old : self._size]])
        self._size = size

    def pack(self) -> PackedHistory:
        arrays = ((self._steps, "<i8"), (self._loss, "<f4"), (self._cells, "<f4"))
        packed = (array[: self._size].astype(dtype).tobytes() for array, dtype in arrays)
        return PackedHistory(list(self.layers), *packed)

    @classmethod
    def unpack(cls, packed: PackedHistory) -> Self:
        history = cls()
        history.layers = list(packed.layers)
        rows = history._size = len(packed.loss) // 4
        shape = (rows, len(QUANTITIES), len(packed.layers))
        lengths = (len(packed.steps), len(packed.loss), len(packed.values))
        if lengths != (24 * rows, 4 * rows, 4 * math.prod(shape)):
            raise FileFormatError("the history of the saved run is damaged")
        history._steps = np.frombuffer(packed.steps, "<i8").reshape(rows, 3)
        history._loss = np.frombuffer(packed.loss, "<f4")
        history._cells = np.frombuffer(packed.values, "<f4").reshape(shape)
        return history


class RunState:
    """A run as it goes on, and as cards and files read it."""

    def __init__(self, name: str, rank: int | None = None) -> None:
        self.name, self.rank = name, rank
        self.steps = self.skipped = 0
        self.history = History()
        self.fault: FaultRecord | None = None
        self.findings: list[FindingRecord] = []
        self.notices: list[str] = []
        self.is_running = False

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def pack(self) -> RunRecord:
        fields: dict[str, Any] = {name: getattr(self, name) for name in RunRecord.__struct_fields__}
        fields["history"] = self.history.pack()
        return RunRecord(**fields)

    @classmethod
    def unpack(cls, record: RunRecord) -> Self:
        state = cls(record.name)
        vars(state).update({name: getattr(record, name) for name in record.__struct_fields__})
        state.history = History.unpack(record.history)
        return state
