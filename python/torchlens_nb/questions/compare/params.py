"""Pairs the parameters of two runs by their values, so that their gradients can be compared."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.questions.compare.arrangement import Alignment, Fit, Value, fit
from torchlens_nb.questions.compare.outcome import Diff
from torchlens_nb.questions.compare.pairing import Pairing
from torchlens_nb.questions.compare.values import read_plain
from torchlens_nb.records.recording import Recording

# How many parameters of its size are tried for one that is left over. They are met in run order.
_CANDIDATES = 16


class ParamPair(NamedTuple):
    before: int
    after: int
    # The first op of `after` that reads it.
    reader: int
    alignment: Alignment | None = None


def params_of_pairs(found: Diff, pairing: Pairing) -> list[ParamPair]:
    """The parameters of paired ops that hold the same numbers."""
    pairs: dict[int, ParamPair] = {}
    # Buffers are paired among themselves, since a fresh running variance equals a fresh gain.
    for (root, pair), buffers in product(pairing.pairs.items(), (False, True)):
        olds = _values(found.before, _read_by(found.before, pair.fit.old.op, buffers))
        news = _values(found.after, _read_by(found.after, root, buffers)) if olds else []
        for new in news:
            if new.op not in pairs and (best := _take_equal(olds, new, pair.error.rtol)):
                pairs[new.op] = ParamPair(best.old.op, new.op, root, best.alignment)
                address = found.after.document.params[new.op].address
                found.keys[address] = found.before.document.params[best.old.op].address
    return [*pairs.values()]


def pair_unpaired(found: Diff, pairs: list[ParamPair], rtol: float) -> list[ParamPair]:
    """More pairs, for parameters that are read through a view, a cast or another function."""
    old, new = unpaired(found, pairs)
    by_size: dict[int, list[Value]] = {}
    for value in _values(found.before, old):
        by_size.setdefault(value.size, []).append(value)
    more = []
    for value in _values(found.after, new):
        # Gains of ones and biases of zeros are all alike.
        if value.is_constant:
            continue
        if best := _take_equal(by_size.get(value.size, []), value, rtol):
            more.append(ParamPair(best.old.op, value.op, new[value.op], best.alignment))
    return more


def unpaired(found: Diff, pairs: list[ParamPair]) -> tuple[dict[int, int], dict[int, int]]:
    """For each run, the parameters without a partner, and the first op that reads each."""
    return (
        _first_readers(found.before, {pair.before for pair in pairs}),
        _first_readers(found.after, {pair.after for pair in pairs}),
    )


def _read_by(recording: Recording, op: int, buffers: bool) -> list[int]:
    document = recording.document
    read = (arg.param for arg in document.ops[op].args if arg.param is not None)
    return [param for param in read if (document.params[param].kind == "buffer") == buffers]


def _first_readers(recording: Recording, paired: set[int]) -> dict[int, int]:
    readers: dict[int, int] = {}
    for op in recording.document.ops:
        for param in (arg.param for arg in op.args if arg.param is not None):
            record = recording.document.params[param]
            is_weight = record.kind == "parameter" or record.grad
            if is_weight and param not in paired and not record.placements:
                readers.setdefault(param, op.index)
    return readers


def _take_equal(olds: list[Value], new: Value, rtol: float) -> Fit | None:
    fits = (fit(old, new) for old in olds[:_CANDIDATES] if old.size == new.size)
    best = min(fits, key=lambda option: option.distance, default=None)
    if best is None or best.distance > rtol:
        return None
    olds.remove(best.old)
    return best


def _values(recording: Recording, params: Iterable[int]) -> list[Value]:
    values = []
    for param in params:
        with suppress(ValueUnavailableError):
            values.append(Value(param, read_plain(recording.slot_as_read(param), "")))
    return [value for value in values if value.size]
