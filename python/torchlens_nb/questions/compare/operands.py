"""Guesses at which op on the way to a disagreement should have held which value of `before`."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice, product
from typing import NamedTuple

from torchlens_nb.ops.table import JOINS, REARRANGES
from torchlens_nb.questions.compare.arrangement import Fit, Value, fit, fit_turned
from torchlens_nb.questions.compare.pairing import NEAR, Pairing
from torchlens_nb.questions.compare.value_graph import ValueGraph, data_parents
from torchlens_nb.tensors.facts import FLOATING

# Bounds on the work: ops that are looked at, computed values in one guess, and options for each.
_MAX_ANCESTORS, _MAX_LIVE, _KEPT = 96, 3, 2
# The rank of a view whose order is one that before reads too.
_MAY_BE_RIGHT = 0.5


class Option(NamedTuple):
    fit: Fit
    # Lower for a likelier one.
    rank: float
    # It has the numbers and the rows of what before reads, in another order.
    is_evident: bool = False


def guesses(pairing: Pairing, end: Fit) -> list[list[Option]]:
    """Sets of values to put in place together, the likeliest first.

    To mend the op, a set has to replace all that is wrong at one moment of the run. So each is made
    of the values that are live at some moment: computed by then, and still to be read.
    """
    before, after = pairing.before, pairing.after
    olds = _ancestors(before, end.old.op, pairing.agreeing.__contains__)
    news = _ancestors(after, end.new.op, pairing.agrees)
    old_read, new_read = _read(before, end.old.op, olds), _read(after, end.new.op, news)
    # From the last op that computes anything, cells are only moved. So it may be the true partner.
    moves = REARRANGES | JOINS
    last = max((at for at in (*news, end.new.op) if after.ops[at].func not in moves), default=None)

    @cache
    def options_at(index: int) -> list[Option]:
        found: list[Option] = []
        for new in after.values(index):
            likes = [old for at in (*olds, end.old.op) for old in before.like(at, new)]
            if not pairing.agrees(after.root[index]):
                likes = [old for old in likes if old.op != end.old.op or index == last]
                found += _other_values(pairing, likes, new)
                continue
            slack = pairing.slack(new)
            likes = [old for old in likes if old.fingerprint.gap(new.fingerprint) <= slack]
            if index in new_read:
                likes = [old for old in likes if old.op in old_read] or likes[-1:]
            found += _other_orders(likes, new, slack, index in new_read)
        # Views of one value give the same option many times.
        distinct = {round(option.fit.distance, 6): option for option in found}
        return sorted(distinct.values(), key=lambda option: option.rank)[:_KEPT]

    views = [at for at in news if pairing.agrees(after.root[at])]
    found = [[option] for at in views for option in options_at(at)]
    misordered = [at for at in views if at in new_read and _is_unlike_any(options_at(at))]
    if len(misordered) > 1:
        found += map(list, islice(product(*map(options_at, misordered)), 2**_MAX_LIVE))
    computed = [at for at in news if after.root[at] == at and not pairing.agrees(at)]
    computed = [at for at in computed if after.ops[at].kind != "input"]
    readers = (*computed, after.root[end.new.op])
    last_reader = {parent: at for at in readers for parent in after.parents[at]}
    for moment in computed:
        live = [at for at in computed if at <= moment < last_reader.get(at, end.new.op)]
        unread = [at for at in misordered if last_reader.get(after.root[at], 0) > moment]
        choices = [[*options_at(at), None] if at < moment else options_at(at) for at in live]
        for chosen in product(*choices) if len(live) <= _MAX_LIVE else ():
            found.append([*filter(None, chosen), *(options_at(at)[0] for at in unread)])
    return sorted(filter(None, found), key=lambda given: max(option.rank for option in given))


def _is_unlike_any(options: list[Option]) -> bool:
    return bool(options) and options[0].rank < _MAY_BE_RIGHT


def _other_values(pairing: Pairing, olds: list[Value], new: Value) -> Iterator[Option]:
    """A wrong value is often near the right one, or has its norm."""
    for old in olds:
        size = abs(new.fingerprint.rms / (old.fingerprint.rms or 1.0) - 1)
        # To put a value that agrees here is to say that the steps since then are too many.
        skips = pairing.before.root[old.op] in pairing.agreeing
        doubt = min(5 * size**0.5, 1.0) + skips
        yield Option(found := fit(old, new), (found.distance + doubt) / 2)
        yield from (Option(f, (f.distance + doubt + 0.25) / 2) for f in _turned(old, new))


def _other_orders(olds: list[Value], new: Value, slack: float, is_read: bool) -> Iterator[Option]:
    """The same numbers as `before` has them. Only an op that is read may have another shape."""
    fits = [fit(old, new, transposing=False) for old in olds if is_read or _same_rows(old, new)]
    fits += [found for old in olds if is_read for found in _turned(old, new)]
    same = min(NEAR / 2, slack)
    equal = (found for found in fits if found.distance <= same)
    may_be_right = any(not found.in_order or _same_rows(found.old, new) for found in equal)
    for found in fits if is_read or not may_be_right else ():
        if found.distance > same:
            has_rows = found.in_order and _same_rows(found.old, new)
            rank = may_be_right * _MAY_BE_RIGHT + (not has_rows) / 4
            yield Option(found, rank, has_rows and not may_be_right)


def _turned(old: Value, new: Value) -> list[Fit]:
    fits = len(old.shape) > 1 and old.shape[-2:] == new.shape[:-3:-1]
    return [fit_turned(old, new)] if fits else []


def _same_rows(old: Value, new: Value) -> bool:
    """Whether two shapes of one size are equal, but for leading axes that one has merged."""
    was, now = (
        v.whole.squeeze().shape if v.size == v.whole.numel() else v.shape for v in (old, new)
    )
    return was == now or (was[-1:] == now[-1:] and len(was) != len(now))


def _ancestors(graph: ValueGraph, end: int, agrees: Callable[[int], bool]) -> list[int]:
    """The floats that an op stems from, back to the roots that agree."""
    found = [end]
    for index in found:
        # A piece may hold the right numbers by chance, though it was cut from a wrong view.
        is_whole = graph.root[index] == index and not graph.is_piece(index)
        stops = index != end and is_whole and agrees(index)
        for at in () if stops else data_parents(graph.ops[index]):
            is_data = graph.varies[at] and graph.ops[at].dtype in FLOATING
            if is_data and at not in found and len(found) < _MAX_ANCESTORS:
                found.append(at)
    return sorted(found[1:])


def _read(graph: ValueGraph, end: int, ops: list[int]) -> list[int]:
    """Those of the ops that something other than a view reads on the way to the end."""
    readers = [at for at in (*ops, end) if graph.root[at] == at or graph.ops[at].kind == "output"]
    return sorted({parent for at in readers for parent in graph.ops[at].parents if parent in ops})
