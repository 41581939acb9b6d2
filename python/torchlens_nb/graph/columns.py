"""The facts about ops that scopes add up, as arrays.

A box may hold 100,000 ops, and so may each box around it. This way the records are read once.
"""

from itertools import chain
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Check

Column = NDArray[Any]


class Columns(NamedTuple):
    # For each op. Unknown FLOPs and magnitudes are -1.
    nbytes: Column
    flops: Column
    absmax: Column
    checks: list[Check]
    # For each edge, in the order of the ops that read.
    parent: Column
    child: Column
    # For each use of a parameter, in the same order; and the cells of each parameter.
    user: Column
    param: Column
    sizes: Column


def columns_of(recording: Recording) -> Columns:
    return recording.memo(_read)


def _read(recording: Recording) -> Columns:
    ops, params = recording.document.ops, recording.document.params
    nbytes, flops, absmax, checks, parents = [], [], [], [], []
    uses: list[int] = []
    for op in ops:
        ran = op.kind in ("op", "opaque")
        nbytes.append(op.nbytes if ran and (op.aliases is None or op.mutates is not None) else 0)
        flops.append((-1 if op.flops is None else op.flops) if ran else 0)
        absmax.append(-1 if op.absmax is None else op.absmax)
        checks.append(op.check)
        parents.append(op.parents)
        for arg in op.args:
            if arg.param is not None:
                uses += op.index, arg.param
    user, param = np.array(uses, np.int64).reshape(-1, 2).T
    return Columns(
        # Floats, because the sums of a large model on the meta device can overflow 64 bits.
        np.array(nbytes, float),
        np.array(flops, float),
        np.array(absmax, float),
        checks,
        np.fromiter(chain.from_iterable(parents), np.int64),
        np.repeat(np.arange(len(ops)), np.fromiter(map(len, parents), np.int64)),
        user.copy(),
        param,
        np.array([prod(it.shape) if it.kind == "parameter" else 0 for it in params], np.int64),
    )
