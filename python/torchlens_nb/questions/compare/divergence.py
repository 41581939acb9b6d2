"""Finds where two runs that were paired by values part for good.

Right implementations differ on the way: one scales the query and the other the scores. So a
disagreement counts only if it reaches a result without passing an op at which the runs agree again.

Being within the tolerance is not enough to agree again. A wrong activation is off by a thousandth,
and the large numbers of a residual stream hide that. The error has to fall to that of rounding.
"""

import math

from torchlens_nb.ops.table import JOINS, functions
from torchlens_nb.questions.compare.outputs import Outputs
from torchlens_nb.questions.compare.pairing import Pairing, ValuePair

# An error has gone when it is within this factor of the largest seen so far among agreeing ops,
_ROUNDING_GROWTH = 4
# or is this share of what it was where it began, or this share of the tolerance.
_SHARE_OF_ORIGIN, _SHARE_OF_RTOL = 1e-3, 1e-2
# These hand on the cells of an operand, beside or added to others that may be far larger.
_MERGES = JOINS | functions("add sub masked_fill where")


class Divergence:
    """Ops are roots of `after`."""

    def __init__(self, pairing: Pairing, outputs: Outputs) -> None:
        self.pairing, self.outputs, self.graph = pairing, outputs, pairing.after
        # For each op that carries a disagreement, the relative error that it began with.
        self.carried: dict[int, float] = {}
        # The first agreeing op whose error is far beyond the rounding before it.
        self.onset: int | None = None
        # Ops with some cells beyond the tolerance, but no more error in all than rounding explains.
        self.rounded: set[int] = set()
        self._hidden: list[int] = []
        self._follow_errors()
        # Outputs that differ, such as a cache, from which the runs go on to one that agrees.
        self.cancelled: list[int] = []
        # The ops from which a disagreement or a lack of partners leads on to a result.
        self.unsettled = self._trace_back([*self._hidden, *self._bad_results()])
        self.first = self._first()

    def is_settled(self, root: int) -> bool:
        return self.pairing.agrees(root) and root not in self.carried

    def disagrees(self, root: int) -> bool:
        """Masks and positions are left out: right models write them in many ways."""
        pair = self.pairing.pairs.get(root)
        if pair is None or pair.agrees:
            return False
        old, new = pair.fit.old, pair.fit.new
        if self.graph.ops[root].kind == "input":
            return new.is_float or root == 0
        return new.is_float and not (new.size > 1 and old.is_constant and new.is_constant)

    def passing(self) -> list[int]:
        """The counterparts that disagree to no effect, and so are no true partners."""
        felt = {self.first}
        for root, parents in self.graph.parents.items():
            if not felt.isdisjoint(parents):
                felt.add(root)
        kept = felt | self.unsettled | self.rounded
        return [at for at, pair in self.pairing.pairs.items() if not (pair.agrees or at in kept)]

    def _follow_errors(self) -> None:
        rounding = 0.0
        for root, parents in self.graph.parents.items():
            origin = max((self.carried.get(parent, 0.0) for parent in parents), default=0.0)
            pair = self.pairing.pairs.get(root)
            if pair and self.disagrees(root):
                if pair.error.relative <= min(_ROUNDING_GROWTH * rounding, pair.error.rtol):
                    self.rounded.add(root)
                else:
                    origin = origin or pair.error.relative
            elif root in self.pairing.covered:
                origin = 0.0
            elif pair and pair.agrees and pair.fit.new.is_float and pair.fit.new.fingerprint.rms:
                error = pair.error
                gone = _ROUNDING_GROWTH * rounding, _SHARE_OF_RTOL * error.rtol
                if origin and self._only_hides(root, pair):
                    self._hidden += [parent for parent in parents if parent in self.carried]
                elif not origin or error.relative <= max(*gone, _SHARE_OF_ORIGIN * origin):
                    if self.onset is None and error.relative > 10 * max(gone):
                        self.onset = root
                    origin, rounding = 0.0, max(rounding, error.relative)
            if origin:
                self.carried[root] = origin

    def _only_hides(self, root: int, pair: ValuePair) -> bool:
        """Whether this has all the error of an operand, which is small beside the rest of it."""
        if self.graph.ops[root].func not in _MERGES:
            return False
        terms = self.pairing.before.parents[self.pairing.partner(root)]
        return any(
            parent in self.carried
            and parent in self.pairing.pairs
            and self.pairing.partner(parent) in terms
            and _error_norm(pair) >= _error_norm(self.pairing.pairs[parent]) / 2
            for parent in self.graph.parents[root]
        )

    def _bad_results(self) -> list[int]:
        outputs, root = self.outputs, self.graph.root
        bad = [b for b, pair in outputs.pairs.items() if not pair.agrees or root[b] in self.carried]
        if unmet := {self.pairing.before.root[a] for a in outputs.unchecked(self.pairing.before)}:
            for b in outputs.unchecked(self.graph) if outputs.pairs else outputs.new:
                # To return only a piece of the right result, such as its last row, is no mistake.
                if not (self.is_settled(root[b]) and self.pairing.partner(root[b]) in unmet):
                    bad.append(b)
        reaches_good = {
            root[b]
            for b, pair in outputs.pairs.items()
            if b not in bad and pair.fit.new.is_float and not pair.fit.new.is_constant
        }
        for at in reversed(self.graph.children):
            if not reaches_good.isdisjoint(self.graph.children[at]):
                reaches_good.add(at)
        self.cancelled = [
            b for b in bad if not reaches_good.isdisjoint(self.graph.children[root[b]])
        ]
        return [root[b] for b in bad if b not in self.graph.unread and b not in self.cancelled]

    def _trace_back(self, roots: list[int]) -> set[int]:
        found = {*roots}
        while roots:
            if not self.is_settled(root := roots.pop()):
                fresh = {p for p in self.graph.parents[root] if not self.is_settled(p)} - found
                found |= fresh
                roots += fresh
        return found

    def _first(self) -> int | None:
        graph = self.graph
        # A table that every layer reads is not at fault if an earlier layer agreed in spite of it.
        harmless: set[int] = set()
        for root in reversed(graph.children):
            if any(
                child in harmless or (graph.varies[child] and self.is_settled(child))
                for child in graph.children[root]
            ):
                harmless.add(root)
        suspects = [at for at in sorted(self.unsettled) if graph.varies[at] or at not in harmless]
        paired = iter(sorted(filter(self.disagrees, suspects), key=self.rounded.__contains__))
        # With no counterpart anywhere, the blame falls on the first op that nothing explains.
        alone = (
            at
            for at in suspects
            if graph.varies[at] and graph.ops[at].kind != "input" and not self.pairing.agrees(at)
            if at not in graph.unread
        )
        return next(paired, next(alone, max(self.unsettled, default=None)))


def _error_norm(pair: ValuePair) -> float:
    old = pair.fit.old
    return pair.error.relative * old.fingerprint.rms * math.sqrt(old.size)
