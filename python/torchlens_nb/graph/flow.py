"""The little that must be read of every op before any picture can be drawn: edges and checks."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Check


class Flow(NamedTuple):
    # The two ends of each edge, in the order of the ops that read.
    parent: NDArray[np.int64]
    child: NDArray[np.int64]
    # The ops that are not finite, and those that were not checked, in order.
    by_check: dict[Check, list[int]]

    def has(self, check: Check, start: int, stop: int) -> bool:
        ops = self.by_check[check]
        return bisect_left(ops, start) < bisect_left(ops, stop)


def flow_of(recording: Recording) -> Flow:
    return recording.memo(_read)


def _read(recording: Recording) -> Flow:
    by_check: dict[Check, list[int]] = {"nonfinite": [], "unchecked": []}
    parents: list[int] = []
    ends = [0]
    # One loop, because most of the time goes to fetching each record from memory.
    for op in recording.document.ops:
        parents += op.parents
        ends.append(len(parents))
        if op.check in by_check:
            by_check[op.check].append(op.index)
    bounds = np.fromiter(ends, np.int64, len(ends))
    counts = bounds[1:] - bounds[:-1]
    children = np.repeat(np.arange(len(counts)), counts)
    return Flow(np.fromiter(parents, np.int64, len(parents)), children, by_check)
