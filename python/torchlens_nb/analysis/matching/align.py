"""Aligns two sequences in near-linear time, under keys that run from strict to loose.

Each key pairs what it can and leaves gaps between its pairs. The next key is tried only inside
those gaps, so a loose key never reaches across a sure match.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

_MAX_DISTANCES = 1 << 20
# Distances below this are rounding, as between a vector and itself.
_SAME = 1e-6

Pair = tuple[int, int]
Gap = tuple[list[int], list[int]]
T = TypeVar("T")


class Stage(NamedTuple):
    """One key for each side. A `strict` key is trusted even where its counts differ."""

    before: Callable[[int], Hashable]
    after: Callable[[int], Hashable]
    strict: bool


def align(
    before: list[int], after: list[int], stages: Sequence[Stage]
) -> tuple[list[Pair], list[Gap]]:
    """The paired items, and the stretches of unpaired ones that face each other."""
    pairs: list[Pair] = []
    gaps = [(before, after)]
    for stage in stages:
        gaps = [rest for gap in gaps for rest in _narrow(*gap, stage, pairs)]
    return pairs, gaps


def grouped(
    rows: tuple[list[T], list[T]], key: Callable[[int, T], Hashable]
) -> Iterable[tuple[list[T], list[T]]]:
    """The items of both sides that share a `key(side, item)`, without those whose key is None."""
    groups: dict[Hashable, tuple[list[T], list[T]]] = {}
    for side, items in enumerate(rows):
        for item in items:
            if (found := key(side, item)) is not None:
                groups.setdefault(found, ([], []))[side].append(item)
    return groups.values()


def equally_often(before: Iterable[Hashable], after: Iterable[Hashable]) -> list[Pair]:
    """The positions of keys that both sides have equally often, the nth with the nth."""
    places: dict[Hashable, Gap] = {}
    for side, keys in enumerate((before, after)):
        for position, key in enumerate(keys):
            places.setdefault(key, ([], []))[side].append(position)
    even = (zip(old, new, strict=True) for old, new in places.values() if len(old) == len(new))
    return sorted(pair for pairs in even for pair in pairs)


def nearest(before: Sequence[Sequence[float]], after: Sequence[Sequence[float]]) -> list[Pair]:
    """The positions of vectors that are several times nearer to each other than to any other."""
    lengths = {len(vector) for vector in (*before, *after)}
    if len(lengths) != 1 or not 1 < len(before) * len(after) <= _MAX_DISTANCES:
        return []
    old, new = (torch.tensor(v, dtype=torch.float64, device="cpu") for v in (before, after))
    distances = torch.cdist(old, new)
    near = distances <= 3 * distances.amin(1, keepdim=True) + _SAME
    near_too = distances <= 3 * distances.amin(0, keepdim=True) + _SAME
    alone = near & near_too & (near.sum(1, keepdim=True) == 1) & (near_too.sum(0) == 1)
    return [(i, j) for i, j in alone.nonzero().tolist()]


def _narrow(before: list[int], after: list[int], stage: Stage, pairs: list[Pair]) -> Iterator[Gap]:
    if not (before and after):
        yield before, after
        return
    old, new = [*map(stage.before, before)], [*map(stage.after, after)]
    head = tail = 0
    shorter = min(len(old), len(new)) if stage.strict else 0
    while head < shorter and old[head] == new[head]:
        head += 1
    while head + tail < shorter and old[-1 - tail] == new[-1 - tail]:
        tail += 1
    middle = equally_often(old[head : len(old) - tail], new[head : len(new) - tail])
    next_old = next_new = 0
    for i, j in (
        *((k, k) for k in range(head)),
        *((head + i, head + j) for i, j in _longest_in_order(middle)),
        *((len(old) - k, len(new) - k) for k in range(tail, -1, -1)),
    ):
        if i > next_old or j > next_new:
            yield before[next_old:i], after[next_new:j]
        # The last pair lies one past both ends, to close the last gap.
        if i < len(old):
            pairs.append((before[i], after[j]))
        next_old, next_new = i + 1, j + 1


def _longest_in_order(pairs: list[Pair]) -> list[Pair]:
    """The most pairs that do not cross each other, by patience sorting."""
    tops: list[int] = []
    piles: list[int] = []
    for _, j in pairs:
        pile = bisect_left(tops, j)
        tops[pile : pile + 1] = [j]
        piles.append(pile)
    kept: list[Pair] = []
    for pair, pile in zip(reversed(pairs), reversed(piles), strict=True):
        if pile == len(tops) - 1 - len(kept):
            kept.append(pair)
    return kept[::-1]
