"""Pairs those items of two calls that nothing else competes for. Notes follow only such pairs.

First come the items that have an identity: a module, and an op that belongs to one, to a parameter
or to a branch of its own. They pair wherever they stand. The others are told only by their order,
so like items pair when both runs have equally many and none has passed another item.

js/src/viewer/certain.ts does the same without weights and source text.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import groupby, pairwise
from operator import itemgetter

from torchlens_nb.analysis.matching.align import Gap, Pair, grouped
from torchlens_nb.analysis.matching.identity import Identities
from torchlens_nb.analysis.matching.side import Side, literals, stem
from torchlens_nb.records.schema import OpRecord

# An item has this many keys, from strict to loose. The plain one is the strictest without weights
# and source text.
_LEVELS, _PLAIN = 5, 1
_LONG_STRETCH = 3


def certain_pairs(
    sides: tuple[Side, Side], items: Gap, identities: Identities, *, text: bool, weights: bool
) -> dict[int, int]:
    """For items of `before`, their partners in `after`."""
    outlines = map(_outline, sides, items, identities.tokens)
    if identities.steady and next(outlines) == next(outlines):
        return dict(zip(*items, strict=True))
    old, new = (_Row(sides[s], items[s], identities.tokens[s], text, weights) for s in (0, 1))
    return _Pairing(old, new).partners[0]


def _outline(side: Side, items: list[int], tokens: dict[str, Hashable]) -> list[Hashable]:
    """Equal for two calls that do the same in the same order, as most do. It is quick to make."""

    def of_op(op: OpRecord) -> Hashable:
        read = [arg.param for arg in op.args if arg.param is not None]
        listed = [at for at in read if any(stem(it) != it for it in side.param_names(op, at))]
        return side.lineage[op.index], side.cells_of(listed)

    def of_call(call: int) -> Hashable:
        return tokens[side.name(call)], *(side.lineage[op] for op in side.calls[call].inputs)

    return [of_op(side.ops[item]) if item >= 0 else of_call(~item) for item in items]


class _Row:
    """The items of one call, and what can be said of each without looking at the other run."""

    def __init__(
        self, side: Side, items: list[int], tokens: dict[str, Hashable], text: bool, weights: bool
    ) -> None:
        self.side, self.items, self.use_text = side, items, text
        self.names = {item: side.name(~item) for item in items if item < 0}
        self.tokens = {item: tokens[name] for item, name in self.names.items() if name in tokens}
        self.times_called = Counter(self.names.values())
        self.keys = {item: self._keys(item, weights) for item in items}

    def _keys(self, item: int, weights: bool) -> tuple[Hashable, ...]:
        side, source = self.side, self.side.source(item)
        text = source.text if source and self.use_text else ""
        if item >= 0:
            op = side.ops[item]
            if op.kind in ("input", "output"):
                return *[(op.kind, op.name)] * (_LEVELS - 1), op.kind
            sort: Hashable = op.func, op.result
            place = source.function if source else ""
            details: Hashable = literals(op), *map(stem, self.parameters(item))
            params = [arg.param for arg in op.args if arg.param is not None]
            cells = side.cells_of(params) if weights else ()
        else:
            name = self.names[item]
            sort = "module", self.tokens.get(item, (stem(name), side.sort_of(item)))
            if item in self.tokens and self.times_called[name] == 1 and stem(name) != name:
                return (sort,) * _LEVELS
            place, details = "", side.contents(~item)
            cells = side.weight_cells(~item) if weights and item not in self.tokens else ()
            text = text if item in self.tokens else ""
        return (
            (sort, place, details, text, cells),
            (sort, place, details),
            (sort, place, text),
            (sort, place),
            sort,
        )

    def parameters(self, item: int) -> list[str]:
        op, params = self.side.ops[item], self.side.params
        read = (arg.param for arg in op.args if arg.param is not None)
        return [min(self.side.param_names(op, at)) for at in read if params[at].kind != "constant"]

    def line(self, item: int) -> Hashable:
        source = self.side.source(item)
        return source and (source.file, source.line)

    def is_in_container(self, item: int) -> bool:
        return item < 0 and stem(self.names[item]) != self.names[item]

    def loop_owners(self) -> dict[int, int]:
        """For what a loop over a container does once in each pass, the module of that pass."""
        rows: dict[str, list[int]] = {}
        passes: dict[Hashable, list[int]] = {}
        for at, item in enumerate(self.items):
            if self.is_in_container(item):
                rows.setdefault(stem(self.names[item]), []).append(at)
            elif line := self.line(item):
                passes.setdefault((line, self.keys[item][_PLAIN]), []).append(at)
        owners: dict[int, int] = {}
        for row in (row for row in rows.values() if len(row) > 1):
            for own in (own for own in passes.values() if len(own) == len(row)):
                turns = [*zip(own, row, strict=True)]
                if all(max(first) < min(second) for first, second in pairwise(turns)):
                    owners.update((self.items[at], self.items[owner]) for at, owner in turns)
        return owners

    def identities(self) -> dict[int, Hashable]:
        """For the items that are known by more than their order, by what."""
        once = {
            item: name
            for item, name in self.names.items()
            if self.times_called[name] == 1 and item in self.tokens
        }
        named = {name: item for item, name in once.items() if stem(name) == name}
        # An op inside one of torch's own modules has the line that calls the module as its source.
        on_line: dict[Hashable, list[int]] = {}
        for item in named.values():
            on_line.setdefault(self.line(item), []).append(item)
        found: dict[int, Hashable] = {item: self.keys[item][-1] for item in once}
        for item in self.items:
            if item in found or self.is_in_container(item):
                continue
            if item >= 0 and self.side.ops[item].kind in ("input", "output"):
                found[item] = self.keys[item][0]
            elif source := self.side.source(item):
                words = re.findall(r"\.(\w+)\(", source.text) if self.use_text else ()
                mates = {*on_line.get(self.line(item), ()), *map(named.get, words)}
                start = self.side.span(item).start
                beside = [(once[it], self.side.span(it).start < start) for it in mates if it]
                params = [it for it in self.parameters(item) if stem(it) == it] if item >= 0 else []
                if beside or params:
                    found[item] = self.keys[item][_PLAIN], *sorted(beside)
        return found

    def lineage(self) -> dict[int, int]:
        """For each item, a hash of all that this call computes on the way to it."""
        side = self.side
        running = [item for item in self.items if side.span(item)]
        starts = [side.span(item).start for item in running]
        outer: dict[int, int] = {}
        if running:
            call = side.ops[running[0]].call if running[0] >= 0 else side.calls[~running[0]].parent
            outer = {op: nth for nth, op in enumerate(side.calls[call or 0].inputs)}
        found: dict[int, int] = {}
        for item in self.items:
            operands = side.ops[item].parents if item >= 0 else side.calls[~item].inputs
            owners = ((op, bisect_right(starts, op) - 1) for op in operands)
            read = [found.get(running[at]) if at >= 0 else outer.get(op) for op, at in owners]
            found[item] = hash((self.keys[item][_PLAIN], *read))
        return found


class _Pairing:
    def __init__(self, old: _Row, new: _Row) -> None:
        self.rows = old, new
        self.partners: tuple[dict[int, int], dict[int, int]] = {}, {}
        # What a loop does in each pass says nothing of which it is, and goes with its module.
        owners = old.loop_owners(), new.loop_owners()
        passes = [*filter(all, grouped(([*owners[0]], [*owners[1]]), self._key(_PLAIN)))]
        bound = tuple({item for group in passes for item in group[s]} for s in (0, 1))
        was, now = ([it for it in self.rows[s].items if it not in bound[s]] for s in (0, 1))
        self.items = was, now
        identities = old.identities(), new.identities()
        for was, now in grouped(self.items, lambda s, item: identities[s].get(item)):
            if len(was) == len(now) == 1:
                self._join(was[0], now[0])
        self._pair_branches()
        for level in range(_LEVELS):
            self._pair_in_order(level)
        for gap in self._gaps(self.items):
            self._pair_passes(gap)
        for was, now in passes:
            of_module = {self.partners[1].get(owners[1][b]): b for b in now}
            for a in was:
                if owners[0][a] in of_module:
                    self._join(a, of_module[owners[0][a]])

    def _join(self, a: int, b: int) -> None:
        self.partners[0][a], self.partners[1][b] = b, a

    def _key(self, level: int) -> Callable[[int, int], Hashable]:
        return lambda s, item: None if item in self.partners[s] else self.rows[s].keys[item][level]

    def _pair_branches(self) -> None:
        """Like items that all compute what they did are told by that, in whatever order."""
        lineages = [row.lineage() for row in self.rows]
        for group in [*grouped(self.items, self._key(_PLAIN))]:
            same = [*grouped(group, lambda s, item: lineages[s][item])]
            weighed = any(self.rows[0].is_in_container(item) for item in group[0])
            if not weighed and all(len(was) == len(now) == 1 for was, now in same):
                for (a,), (b,) in same:
                    self._join(a, b)

    def _pair_in_order(self, level: int) -> None:
        left = [
            {
                (stricter, key)
                for item in row.items
                if item not in paired
                for stricter, key in enumerate(row.keys[item][:level])
            }
            for row, paired in zip(self.rows, self.partners, strict=True)
        ]

        def exchanged(a: int, b: int) -> bool:
            """Whether each of them is more like some other item than like its partner."""
            keys = enumerate(zip(self.rows[0].keys[a], self.rows[1].keys[b], strict=True))
            return any(x != y and (at, x) in left[1] and (at, y) in left[0] for at, (x, y) in keys)

        todo = [self.items]
        # Between new pairs there is less competition, so the same key is tried there again.
        for gap in todo:
            pairs = self._even_pairs(gap, level, exchanged)
            for pair in pairs:
                self._join(*pair)
            if pairs or gap is self.items:
                todo += self._gaps(gap)

    def _even_pairs(
        self, gap: Gap, level: int, exchanged: Callable[[int, int], bool]
    ) -> list[Pair]:
        groups = [
            [*zip(was, now, strict=True)]
            for was, now in grouped(gap, self._key(level))
            if len(was) == len(now)
        ]
        offered = {a: self.partners[0][a] for a in gap[0] if a in self.partners[0]}
        offered.update(pair for group in groups if len(group) == 1 for pair in group)
        together = {*self._kept_together(gap, offered)} if level <= _PLAIN else set()
        offered.update(pair for group in groups for pair in group)
        crossing = _crossing(gap, offered) - together
        return [
            pair
            for group in groups
            if not any(a in crossing or exchanged(a, b) for a, b in group)
            for pair in group
        ]

    def _kept_together(self, gap: Gap, offered: dict[int, int]) -> Iterator[int]:
        """The items that may cross others: their stretch is long, or has a sure pair."""
        places = {b: at for at, b in enumerate(gap[1])}
        shifts = (
            (a, places[offered[a]] - at if a in offered else None) for at, a in enumerate(gap[0])
        )
        for shift, run in groupby(shifts, itemgetter(1)):
            stretch = [a for a, _ in run]
            sure = any(a in self.partners[0] for a in stretch)
            if shift is not None and (sure or len(stretch) >= _LONG_STRETCH):
                yield from stretch

    def _gaps(self, items: Gap) -> Iterator[Gap]:
        """The stretches of unpaired items that lie between the same two pairs in both runs."""
        stretches: dict[Hashable, Gap] = {}
        for s in (0, 1):
            last, stretch = None, []
            for item in (*items[s], None):
                if item is not None and item not in self.partners[s]:
                    stretch.append(item)
                    continue
                bound = self.partners[1][item] if s and item is not None else item
                stretches.setdefault((last, bound), ([], []))[s].extend(stretch)
                last, stretch = bound, []
        return filter(all, stretches.values())

    def _pair_passes(self, gap: Gap) -> None:
        """A loop that runs more or fewer times begins with the same passes."""
        lines: dict[Hashable, Hashable] = {}
        for s, row in enumerate(self.rows):
            for item in gap[s]:
                line = row.line(item)
                key = s, row.keys[item][_PLAIN]
                if row.is_in_container(item) or lines.setdefault(key, line) != line:
                    return
        passes = [*zip(*gap, strict=False)]
        if all(self.rows[0].keys[a][_PLAIN] == self.rows[1].keys[b][_PLAIN] for a, b in passes):
            for pair in passes:
                self._join(*pair)


def _crossing(gap: Gap, offered: dict[int, int]) -> set[int]:
    """A pair crosses no other when the same pairs come before it in both runs."""
    wanted = {*offered.values()}
    ranks = {b: rank for rank, b in enumerate(b for b in gap[1] if b in wanted)}
    crossing, highest = set(), -1
    for rank, a in enumerate(a for a in gap[0] if a in offered):
        highest = max(highest, ranks[offered[a]])
        if not highest == ranks[offered[a]] == rank:
            crossing.add(a)
    return crossing
