"""The facts about ops that scopes add up, as arrays.

A box may hold 100,000 ops, and so may each box around it. This way the records are read once.
"""

from collections.abc import Iterable
from math import isfinite, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchlens_nb.records.metrics import Metric, metrics_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document

Column = NDArray[Any]


class Columns(NamedTuple):
    # For each op, by the name of the metric. Unknown is NaN.
    metrics: dict[str, Column]
    # For each use of a parameter, in the order of the ops; and the cells of each parameter.
    user: Column
    param: Column
    sizes: Column
    # For each call, its first op; and what it spent between its ops, by the name of the metric.
    starts: Column
    between_ops: dict[str, Column]

    def total(self, metric: Metric, start: int, stop: int, first_call: int) -> float | None:
        """The metric over `ops[start:stop]` and the calls there, from `first_call` on.

        A box can begin at the same op as the calls around it, whose own costs are not the box's.
        """
        amounts = self.metrics[metric.name][start:stop]
        if metric.between_ops:
            first, last = self.starts.searchsorted([start, stop])
            calls = self.between_ops[metric.name][max(first, first_call) : last]
            amounts = np.concatenate([amounts, calls])
        known = amounts[~np.isnan(amounts)]
        if not len(known):
            return None
        total = float(known.sum() if metric.adds_up_by == "sum" else known.max())
        if not isfinite(total):
            return None
        return int(total) if metric.unit in ("bytes", "flops") else total


def columns_of(recording: Recording) -> Columns:
    return recording.memo(_read)


def _read(recording: Recording) -> Columns:
    document = recording.document
    ops, params, metrics = document.ops, document.params, metrics_of(document)
    uses: list[int] = []
    for op in ops:
        for arg in op.args:
            if arg.param is not None:
                uses += op.index, arg.param
    user, param = np.array(uses, np.int64).reshape(-1, 2).T
    return Columns(
        {metric.name: _column(map(metric.of, ops)) for metric in metrics},
        user.copy(),
        param,
        np.array([prod(it.shape) if it.kind == "parameter" else 0 for it in params], np.int64),
        np.array([call.start for call in document.calls], np.int64),
        {metric.name: _between_ops(document, metric) for metric in metrics if metric.between_ops},
    )


def _column(amounts: Iterable[float | None]) -> Column:
    # Floats, because the sums of a large model on the meta device can overflow 64 bits.
    return np.fromiter(amounts, float)


def _between_ops(document: Document, metric: Metric) -> Column:
    """A call that ran no op has no box, so its cost goes to the call around it."""
    amounts = np.nan_to_num(_column(map(metric.of_call, document.calls)))
    for index, call in reversed(list(enumerate(document.calls))):
        if call.start == call.stop and call.parent is not None:
            amounts[call.parent] += amounts[index]
            amounts[index] = 0
    return amounts
