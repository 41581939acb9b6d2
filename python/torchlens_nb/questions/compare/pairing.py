"""Pairs the ops of two runs by what they computed, whatever their names and functions.

Values that hold the same cells are found anywhere in the run, by their fingerprints. What is left
is looked for only just downstream of pairs: first as a piece of a larger value, then as a
counterpart, which plays the same part but holds other numbers.
"""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice
from math import prod
from typing import NamedTuple

from torchlens_nb.analysis.matching.hints import Hints
from torchlens_nb.analysis.matching.side import literals
from torchlens_nb.questions.compare.arrangement import Fit, Value, fit, pieces
from torchlens_nb.questions.compare.part import Past
from torchlens_nb.questions.compare.value_graph import FORMULA_STEPS, ValueGraph
from torchlens_nb.questions.compare.values import Error, Tolerance

# Of the values that sort next to one by fingerprint: how many are looked at, and how many probed.
_NEIGHBOURS, _PROBED = 32, 6
# How many ops of the right size are tried as a counterpart. A formula seldom has more steps.
_CANDIDATES = 16
# Fewer cells than this agree by chance too often to be paired on their values alone.
_MIN_CELLS = 4
# Values are related when their probes are nearer than this. Unrelated ones are about 1.4 apart.
NEAR = 0.5
# A value is split into at most this many heads, or rows of a batch.
_MAX_PIECES = 128


class ValuePair(NamedTuple):
    fit: Fit
    error: Error

    @property
    def agrees(self) -> bool:
        return not self.error.differing


class Pairing:
    def __init__(
        self,
        before: ValueGraph,
        after: ValueGraph,
        tolerance: Tolerance,
        hints: Hints,
        by_structure: dict[int, int],
    ) -> None:
        self.before, self.after, self.tolerance, self.hints = before, after, tolerance, hints
        self.by_structure = by_structure
        # By root of `after`.
        self.pairs: dict[int, ValuePair] = {}
        # Roots of `after` that several smaller values of `before` make up between them.
        self.covered: dict[int, list[int]] = {}
        # Roots of `before` that have a partner, with it; and those whose every cell agrees.
        self.taken: dict[int, int] = {}
        self.agreeing: set[int] = set()
        self._pieces: dict[int, dict[str, int]] = {}
        self._by_size: dict[int, list[Value]] = {}
        for root in before.members:
            for value in before.values(root):
                self._by_size.setdefault(value.size, []).append(value)
        self._sorted: dict[int, tuple[list[float], list[Value]]] = {}
        self._coarsest = max(before.rtols, default=0.0)

    def find_equals(self) -> None:
        values = [value for root in self.after.members for value in self.after.values(root)]
        for value in values:
            if value.size >= _MIN_CELLS and value.size in self._by_size and not value.is_constant:
                self._find_equal(value)
        self._pair_inputs()
        # Under `part=`, a piece could be some other stretch than the one that was named.
        for value in () if self.before.part else values:
            if not self.is_paired(value.op) and value.is_float and not value.is_constant:
                self._find_pieces(value)

    def find_counterparts(self) -> None:
        before, after = self.before, self.after
        for a, b in self.hints.calls():
            outputs = before.side.calls[a].outputs, after.side.calls[b].outputs
            for old, new in zip(*outputs, strict=False):
                if not self.is_paired(after.root[new]) and before.root[old] not in self.taken:
                    self._pair_best(self._fits([before.root[old]], after.root[new]))
        # Likeness comes first, so that no guess takes a partner that a later op resembles.
        for find in (self._like_counterparts, self._unlike_counterparts):
            for root in after.members:
                if not self.is_paired(root) and after.ops[root].kind not in ("input", "output"):
                    self._pair_best(find(root))

    def is_paired(self, root: int) -> bool:
        return root in self.pairs or root in self.covered

    def agrees(self, root: int) -> bool:
        return root in self.covered or (root in self.pairs and self.pairs[root].agrees)

    def partner(self, root: int) -> int:
        """The root in `before` of the partner of a paired root."""
        at = self.pairs[root].fit.old.op if root in self.pairs else self.covered[root][0]
        return self.before.root[at]

    def may_hold(self, old: Value, new: Value) -> bool:
        """Whether `new` may have the cells of `old`. A step that repeats the past is not right."""
        if old.size != new.size:
            return False
        is_cache = new.op > 0 and self.after.ops[self.after.root[new.op]].kind == "input"
        return is_cache or not isinstance(old.windows[0], Past)

    def measure(self, found: Fit) -> ValuePair:
        default = max(self.before.rtols[found.old.op], self.after.rtols[found.new.op])
        return ValuePair(found, found.measure(*self.tolerance.given(default)))

    def unpair(self, root: int) -> None:
        """Takes back a counterpart, which disagrees."""
        old = self.partner(root)
        del self.pairs[root]
        if self.taken.get(old) == root:
            del self.taken[old]

    def add(self, pair: ValuePair) -> None:
        old = self.before.root[pair.fit.old.op]
        self.pairs[pair.fit.new.op] = pair
        self.taken.setdefault(old, pair.fit.new.op)
        if pair.agrees:
            self.agreeing.add(old)

    def _pair_piece(self, pair: ValuePair) -> None:
        old = pair.fit.old
        self.pairs[pair.fit.new.op] = pair
        found = self._pieces.setdefault(old.op, {})
        found[repr(old.windows)] = old.size
        if sum(found.values()) >= min(whole.size for whole in self.before.values(old.op)):
            splits = filter(self.before.is_piece, self.before.children[old.op])
            self.agreeing.update((old.op, *splits))

    def _pair_best(self, fits: list[Fit]) -> None:
        if fits:
            self.add(self.measure(min(fits, key=lambda found: found.distance)))

    def slack(self, new: Value) -> float:
        """How far a fingerprint or a probe may be off when every cell is within the tolerance."""
        rtol, atol = self.tolerance.given(max(self._coarsest, self.after.rtols[new.op]))
        return 4 * (max(rtol, 1e-5) + (atol / (new.fingerprint.rms or 1.0) if atol else 0.0))

    def _find_equal(self, new: Value) -> None:
        if new.size not in self._sorted:
            values = sorted(self._by_size[new.size], key=lambda value: value.fingerprint.key)
            self._sorted[new.size] = [value.fingerprint.key for value in values], values
        keys, values = self._sorted[new.size]
        at, slack = bisect_left(keys, new.fingerprint.key), self.slack(new)
        expected = self.by_structure.get(new.op)
        expected = None if expected is None else self.before.root[expected]
        near = sorted(
            (gap, old.op != expected, old.op in self.taken, old.op, position)
            for position in range(max(0, at - _NEIGHBOURS), min(len(keys), at + _NEIGHBOURS))
            if (gap := (old := values[position]).fingerprint.gap(new.fingerprint)) <= slack
            if old.is_float == new.is_float and self.may_hold(old, new)
            # An op that wrongly changes nothing is no equal of its operand's partner.
            if expected in (None, old.op) or old.op not in self.taken
        )
        fits = [fit(values[position], new) for *_, position in near[:_PROBED]]
        # The sort is stable, so of equal values the expected or untaken one stays first.
        fits.sort(key=lambda found: (not self.hints.allow(found.old.op, new.op), found.distance))
        for found in [found for found in fits if found.distance <= slack][:2]:
            if (pair := self.measure(found)).agrees:
                self.add(pair)
                return

    def _pair_inputs(self) -> None:
        """Inputs that differ are partners by name, or else by position."""
        old, new = (
            [op for op in graph.ops if op.kind == "input"] for graph in (self.before, self.after)
        )
        names = {op.name: op.index for op in old}
        own_names = {op.name for op in new}
        for position, op in enumerate(new):
            at = names.get(op.name)
            if at is None and position < len(old) and old[position].name not in own_names:
                at = old[position].index
            if at is not None and at not in self.taken and op.index not in self.pairs:
                self._pair_best(self._fits([at], op.index))

    def _find_pieces(self, new: Value) -> None:
        sources = self._sources(self.after, new.op)
        if not all(map(self.agrees, sources)):
            return
        slack = self.slack(new)
        inside: dict[object, Value] = {}
        for root in self._downstream(sources):
            for old in self.before.values(root):
                if old.size == new.size or not old.is_float or old.is_constant:
                    continue
                if new.size < old.size <= _MAX_PIECES * new.size:
                    for piece in pieces(old, new, slack):
                        found = fit(piece, new)
                        if found.distance <= slack and (pair := self.measure(found)).agrees:
                            self._pair_piece(pair)
                            return
                elif old.size < new.size <= _MAX_PIECES * old.size:
                    for piece in pieces(new, old, slack):
                        found = fit(old, Value(new.op, piece.tensor))
                        if found.distance <= slack and self.measure(found).agrees:
                            self.agreeing.add(root)
                            inside[repr(piece.windows)] = old
                            break
        if sum(old.size for old in inside.values()) == new.size:
            self.covered[new.op] = [old.op for old in inside.values()]

    def _sources(self, graph: ValueGraph, root: int) -> list[int]:
        """The nearest paired ops upstream. Masks count only where there is nothing else."""
        paired = self.is_paired if graph is self.after else self.taken.__contains__
        found = graph.walk([root], graph.parents, paired)[1]
        return [at for at in found if graph.varies[at] and "float" in graph.ops[at].dtype] or found

    def _is_weighted(self, graph: ValueGraph, root: int) -> bool:
        """Whether a weight matrix is applied between the nearest paired ops and this one."""
        paired = self.is_paired if graph is self.after else self.taken.__contains__
        passed = graph.walk([root], graph.parents, paired)[0]
        return any(graph.family(at) == "weighted" for at in (*passed, root))

    def _downstream(self, sources: list[int]) -> list[int]:
        """The roots of `before` without a partner that follow the partners of these."""
        starts = {*map(self.partner, sources)}
        starts.update(at for root in sources for at in self.covered.get(root, ()))
        return self.before.walk(sorted(starts), self.before.children, self.taken.__contains__)[0]

    def _fits(self, ops: Iterable[int], root: int) -> list[Fit]:
        fits = (
            fit(old, new)
            for new in self.after.values(root)
            for at in ops
            for old in self.before.values(at)
            if old.is_float == new.is_float and self.may_hold(old, new)
        )
        return [*islice(fits, _CANDIDATES)]

    def _nearby(self, root: int, sources: list[int]) -> list[Fit]:
        before, after = self.before, self.after
        nearby = self._downstream(sources)
        if not after.varies[root] or not sources:
            like = self._by_size.get(prod(after.ops[root].shape or ()), [])[: 4 * _NEIGHBOURS]
            nearby += [v.op for v in like if not before.varies[v.op] and v.op not in self.taken]
        return self._fits((at for at in dict.fromkeys(nearby) if self.hints.allow(at, root)), root)

    def _like_counterparts(self, root: int) -> list[Fit]:
        """The same line of code, or else the nearest value that is near."""
        expected = self.by_structure.get(root)
        if expected is not None and self.hints.allow(expected, root):
            free = self.before.root[expected] not in self.taken
            if free and (fits := self._fits([expected], root)):
                return fits
        fits = self._nearby(root, self._sources(self.after, root))
        best = min(fits, key=lambda found: found.distance * self._handicap(found), default=None)
        if best is None or best.distance >= NEAR or best.new.size < _MIN_CELLS:
            return []
        return [] if self._has_better_rival(best) else [best]

    def _unlike_counterparts(self, root: int) -> list[Fit]:
        """An op on the same operands that has the same function, or else the same readers."""
        before, after = self.before, self.after
        sources = self._sources(after, root)
        fits = self._nearby(root, sources)
        partners = {*map(self.partner, sources)}
        weighted = self._is_weighted(after, root)
        fits = [
            found
            for found in fits
            if {*self._sources(before, found.old.op)} == partners
            and self._is_weighted(before, found.old.op) == weighted
        ]
        for same_part in (self._same_function, self._same_readers):
            for found in fits:
                if same_part(found.old.op, root) and not self._has_better_rival(found):
                    return [other for other in fits if other.old.op == found.old.op]
        return []

    def _handicap(self, found: Fit) -> float:
        return 1.0 if self.before.family(found.old.op) == self.after.family(found.new.op) else 1.5

    def _has_better_rival(self, found: Fit) -> bool:
        """The steps of a norm written by hand all resemble the fused one. The last is its match."""
        later = self.after.walk([found.new.op], self.after.children, self.is_paired)[0]
        to_beat = min(NEAR, 0.8 * found.distance * self._handicap(found))
        rivals = (
            fit(found.old, new)
            for root in later
            for new in self.after.values(root)
            if new.size == found.old.size
        )
        return any(
            rival.distance * self._handicap(rival) < to_beat
            for rival in islice(rivals, _CANDIDATES)
        )

    def _same_function(self, a: int, b: int) -> bool:
        family = self.after.family(b)
        if self.before.family(a) != family:
            return False
        # A formula has many products with a number, and one is not like another.
        old, new = (
            (literals(graph.ops[at]), sum(graph.varies[parent] for parent in graph.parents[at]))
            for graph, at in ((self.before, a), (self.after, b))
        )
        return family not in FORMULA_STEPS or old == new

    def _same_readers(self, a: int, b: int) -> bool:
        """Whether both end a formula, such as an activation, whose result is used in one way."""
        return not self._readers(self.before, a).isdisjoint(self._readers(self.after, b))

    def _readers(self, graph: ValueGraph, root: int) -> set[str]:
        own = self._sources(graph, root)
        readers = {
            graph.family(child)
            for child in graph.children[root]
            if graph.family(child) not in FORMULA_STEPS or self._sources(graph, child) != own
        }
        return readers | {graph.ops[at].kind for at in graph.members[root]} & {"output"}
