"""Finds where two runs that were paired by values part for good.

Right implementations differ on the way: one scales the query and the other the scores. So a
disagreement counts only if it reaches a result without passing an op at which the runs agree again.

Being within the tolerance is not enough to agree again. A wrong activation is off by a thousandth,
and the large numbers of a residual stream hide that. The error has to fall to that of rounding.
"""

import math

from torchlens_nb.questions.compare.outputs import Outputs
from torchlens_nb.questions.compare.twins import Twin, Twins

# An error has gone when it is within this factor of the largest seen so far among agreeing ops,
_ROUNDING_GROWTH = 4
# or is this share of what it was where it began, or this share of the tolerance.
_SHARE_OF_ORIGIN, _SHARE_OF_RTOL = 1e-3, 1e-2
# These hand on the cells of an operand, beside or added to others that may be far larger.
_MERGES = frozenset({"add", "sub", "cat", "concat", "stack", "masked_fill", "where"})


class Divergence:
    """Ops are roots of `after`."""

    def __init__(self, twins: Twins, outputs: Outputs) -> None:
        self.twins, self.outputs, self.flow = twins, outputs, twins.after
        # For each op that carries a disagreement, the relative error that it began with.
        self.carried: dict[int, float] = {}
        # The first agreeing op whose error is far beyond the rounding before it.
        self.onset: int | None = None
        # Ops with some cells beyond the tolerance, but no more error in all than rounding explains.
        self.rounded: set[int] = set()
        self._hidden: list[int] = []
        self._follow_errors()
        # The ops from which a disagreement or a lack of twins leads on to a result.
        self.unsettled = self._trace_back([*self._hidden, *self._bad_results()])
        self.first = self._first()

    def is_settled(self, root: int) -> bool:
        return self.twins.agrees(root) and root not in self.carried

    def disagrees(self, root: int) -> bool:
        """Masks and positions are left out: right models write them in many ways."""
        twin = self.twins.pairs.get(root)
        if twin is None or twin.agrees:
            return False
        old, new = twin.fit.old, twin.fit.new
        if self.flow.ops[root].kind == "input":
            return new.is_float or root == 0
        return new.is_float and not (new.size > 1 and old.is_constant and new.is_constant)

    def passing(self) -> list[int]:
        """The counterparts that disagree to no effect, and so are no true partners."""
        felt = {self.first}
        for root, parents in self.flow.parents.items():
            if not felt.isdisjoint(parents):
                felt.add(root)
        kept = felt | self.unsettled | self.rounded
        return [at for at, twin in self.twins.pairs.items() if not (twin.agrees or at in kept)]

    def _follow_errors(self) -> None:
        rounding = 0.0
        for root, parents in self.flow.parents.items():
            origin = max((self.carried.get(parent, 0.0) for parent in parents), default=0.0)
            twin = self.twins.pairs.get(root)
            if twin and self.disagrees(root):
                if twin.error.relative <= min(_ROUNDING_GROWTH * rounding, twin.error.rtol):
                    self.rounded.add(root)
                else:
                    origin = origin or twin.error.relative
            elif root in self.twins.covered:
                origin = 0.0
            elif twin and twin.agrees and twin.fit.new.is_float and twin.fit.new.fingerprint.rms:
                error = twin.error
                gone = _ROUNDING_GROWTH * rounding, _SHARE_OF_RTOL * error.rtol
                if origin and self._only_hides(root, twin):
                    self._hidden += [parent for parent in parents if parent in self.carried]
                elif not origin or error.relative <= max(*gone, _SHARE_OF_ORIGIN * origin):
                    if self.onset is None and error.relative > 10 * max(gone):
                        self.onset = root
                    origin, rounding = 0.0, max(rounding, error.relative)
            if origin:
                self.carried[root] = origin

    def _only_hides(self, root: int, twin: Twin) -> bool:
        """Whether this has all the error of an operand, which is small beside the rest of it."""
        if self.flow.ops[root].func not in _MERGES:
            return False
        terms = self.twins.before.parents[self.twins.partner(root)]
        return any(
            parent in self.carried
            and parent in self.twins.pairs
            and self.twins.partner(parent) in terms
            and _error_norm(twin) >= _error_norm(self.twins.pairs[parent]) / 2
            for parent in self.flow.parents[root]
        )

    def _bad_results(self) -> list[int]:
        outputs, root = self.outputs, self.flow.root
        bad = [b for b, twin in outputs.pairs.items() if not twin.agrees or root[b] in self.carried]
        if unmet := {self.twins.before.root[a] for a in outputs.unchecked(self.twins.before)}:
            for b in outputs.unchecked(self.flow) if outputs.pairs else outputs.new:
                # To return only a piece of the right result, such as its last row, is no mistake.
                if not (self.is_settled(root[b]) and self.twins.partner(root[b]) in unmet):
                    bad.append(b)
        return [root[b] for b in bad if b not in self.flow.unread]

    def _trace_back(self, roots: list[int]) -> set[int]:
        found = {*roots}
        while roots:
            if not self.is_settled(root := roots.pop()):
                fresh = {p for p in self.flow.parents[root] if not self.is_settled(p)} - found
                found |= fresh
                roots += fresh
        return found

    def _first(self) -> int | None:
        flow = self.flow
        # A table that every layer reads is not at fault if an earlier layer agreed in spite of it.
        harmless: set[int] = set()
        for root in reversed(flow.children):
            if any(
                child in harmless or (flow.varies[child] and self.is_settled(child))
                for child in flow.children[root]
            ):
                harmless.add(root)
        suspects = [at for at in sorted(self.unsettled) if flow.varies[at] or at not in harmless]
        paired = iter(sorted(filter(self.disagrees, suspects), key=self.rounded.__contains__))
        # With no counterpart anywhere, the blame falls on the first op that nothing explains.
        alone = (
            at
            for at in suspects
            if flow.varies[at] and flow.ops[at].kind != "input" and not self.twins.agrees(at)
            if at not in flow.unread
        )
        return next(paired, next(alone, max(self.unsettled, default=None)))


def _error_norm(twin: Twin) -> float:
    old = twin.fit.old
    return twin.error.relative * old.fingerprint.rms * math.sqrt(old.size)
