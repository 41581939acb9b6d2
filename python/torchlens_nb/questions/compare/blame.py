"""Names the op at which two runs part for good, after testing it.

Pairing guesses which ops play the same part, and a wrong guess would blame a right op. So the guess
is put to the run: with the partner's value in the op's place, the error further on has to shrink.
Then the same test goes back through the ops that have no partner, views among them, for as long as
some value of `before` mends the later op. A saved trace cannot be run, so there the guess stands.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from torchlens_nb.analysis.propagate import propagate
from torchlens_nb.arrays.layouts import Strided
from torchlens_nb.ops.table import JOINS, REARRANGES
from torchlens_nb.questions.compare.arrangement import Fit, fit
from torchlens_nb.questions.compare.divergence import Divergence
from torchlens_nb.questions.compare.operands import guesses
from torchlens_nb.questions.compare.outputs import Outputs
from torchlens_nb.questions.compare.pairing import Pairing, ValuePair
from torchlens_nb.questions.compare.stretch import Stretch
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.questions.compare.values import Difference
from torchlens_nb.records.recording import Recording

# A right partner leaves at most this share of the next error, and a mended op this of its own.
_SHRUNK, _MENDED = 0.5, 0.05
# Bounds on the work: guesses taken back, replays for one question, and pairs or operands in one.
_GUESSES, _TRIALS, _OPTIONS = 12, 40, 4


class Blame:
    """`stretch` ends at the op to blame, and is None when the runs do not part."""

    def __init__(self, pairing: Pairing, outputs: Outputs) -> None:
        self.pairing, self.outputs = pairing, outputs
        self.before, self.after = pairing.before, pairing.after
        # Why a test could not be made.
        self.untested = ""
        self.divergence = Divergence(pairing, outputs)
        for _ in range(_GUESSES):
            if (root := self.divergence.first) is None or self._stands(root):
                break
            self.divergence = Divergence(pairing, outputs)
        root = self.divergence.first
        self.stretch = None if root is None else self._earliest(self._stretch_to(root))

    def without_idle_table(self) -> Recording | None:
        """The run with the partner's table in place, if that leaves a wrong output as it is.

        Rotary positions that are shifted cancel in attention. The runs are not seen to agree again
        if attention has a mistake of its own, and so the shift would take the blame for that.
        """
        pairing, after = self.pairing, self.after
        tables = [
            pairing.pairs[at].fit
            for at in (self.stretch.new if self.stretch else ())
            if not after.varies[at] and at in pairing.pairs and not pairing.agrees(at)
        ]
        recording = after.side.recording
        wrong = next((pair for pair in self.outputs.pairs.values() if not pair.agrees), None)
        if wrong is None or not recording.invocations:
            return None
        for table in tables[:_OPTIONS]:
            run = propagate(recording, {table.new.op: table.wanted()}, strict=False)
            if not (run.blocked or run.misread):
                now = run.slot("op", wrong.fit.new.op).get()
                cells = Difference(Strided(wrong.fit.new.whole), Strided(now))
                if not cells.measure(wrong.error.rtol, None).differing:
                    return run
        return None

    def _stretch_to(self, root: int) -> Stretch:
        graph, pairing, outputs = self.after, self.pairing, self.outputs
        if root in pairing.pairs and not pairing.agrees(root):
            return Stretch(pairing, root, pairing.pairs[root])
        returned = [b for b in graph.members[root] if b in outputs.pairs or b in outputs.new]
        wrong = [b for b in returned if b in outputs.pairs and not outputs.pairs[b].agrees]
        # A value that agrees is to blame only for not being what `before` returns.
        index = [*wrong, *returned, root][0] if pairing.agrees(root) else root
        return Stretch(pairing, index, outputs.pairs[wrong[0]] if wrong else None)

    def _stands(self, root: int) -> bool:
        """Whether the root keeps its partner. If not, a later op gets it, or nobody does."""
        pairing, after = self.pairing, self.after
        if not self.divergence.disagrees(root) or after.ops[root].kind == "input":
            return True
        guess = pairing.pairs[root].fit
        passed, reached = after.walk([root], after.children, pairing.is_paired)
        later = [pairing.pairs[at] for at in reached if at in pairing.pairs]
        later += [p for b, p in self.outputs.pairs.items() if after.root[b] in (root, *passed)]
        later = [pair for pair in later if pair.error.max_abs][:_OPTIONS]
        # One mistake may be made for the queries and again for the keys, so those are put right.
        sources = after.walk(reached, after.parents, pairing.is_paired)[1]
        others = [
            pairing.pairs[at].fit
            for at in sources
            if at != root and at not in reached and at in pairing.pairs and not pairing.agrees(at)
        ]
        if not later:
            return True
        errors, tried = self._errors(others, later), self._errors([*others, guess], later)
        if errors is None or tried is None:
            return True

        def share_left(now: list[float] | None) -> float:
            return min(
                (b / a for a, b in zip(errors, now or errors, strict=True) if a), default=1.0
            )

        best, left = guess, share_left(tried)
        for option in self._rivals(guess, passed):
            if left <= _MENDED:
                break
            share = share_left(self._errors([*others, option], later))
            if share < min(left, 1.0) * _SHRUNK:
                best, left = option, share
        stretch = Stretch(pairing, root, pairing.pairs[root])
        # The next op may have a mistake of its own, which is no reason to doubt a plain likeness.
        is_plain = self._steps(self.before, stretch.old) == self._steps(after, stretch.new)
        if best is guess and (left <= _SHRUNK or is_plain):
            return True
        pairing.unpair(root)
        if left <= _SHRUNK:
            pairing.add(pairing.measure(best))
        return False

    def _rivals(self, guess: Fit, passed: list[int]) -> list[Fit]:
        """Either run may take further ops to get there, as when it adds a bias or an adapter."""
        before, taken = self.before, self.pairing.taken
        onward = before.walk([before.root[guess.old.op]], before.children, taken.__contains__)[0]
        options = [
            *(fit(guess.old, new) for at in passed for new in self.after.like(at, guess.old)),
            *(fit(old, guess.new) for at in onward for old in before.like(at, guess.new)),
        ]
        return sorted(options, key=lambda option: option.distance)[:_GUESSES]

    def _steps(self, graph: ValueGraph, roots: list[int]) -> list[str]:
        return [graph.family(at) for at in roots if graph.varies[at] or at == roots[-1]]

    def _errors(self, given: Sequence[Fit], pairs: Sequence[ValuePair]) -> list[float] | None:
        """The errors of the pairs with the given partners in place, or None if that cannot run."""
        if not self.after.side.recording.invocations:
            self.untested = "a saved trace cannot be run again"
            return None
        if not given:
            return [pair.error.relative for pair in pairs]
        values: dict[int, Tensor] = {found.new.op: found.wanted() for found in given}
        ends = [pair.fit.new.op for pair in pairs]
        run = propagate(self.after.side.recording, values, only=ends, strict=False)
        if any(run.slot("op", end).missing for end in ends):
            self.untested = next(iter(run.blocked.values()), "values were not kept")
            return None
        return [
            pair.fit.measure(pair.error.rtol, math.inf, run.slot("op", end).get()).relative
            for pair, end in zip(pairs, ends, strict=True)
        ]

    def _earliest(self, stretch: Stretch) -> Stretch:
        """Goes back from an op to an operand, for as long as that operand explains its error."""
        pair, pairing = stretch.pair, self.pairing
        for _ in range(_TRIALS):
            if pair is None or (found := self._mending(pair)) is None:
                break
            pair, op = pairing.measure(found), self.after.ops[found.new.op]
            # A layer that treats all rows alike only hands on their wrong order.
            if op.func in REARRANGES | JOINS or not pairing.agrees(self.after.root[op.index]):
                stretch = Stretch(pairing, op.index, pair)
        return stretch

    def _mending(self, pair: ValuePair) -> Fit | None:
        """The earliest of the operands with whose partners in place the pair agrees."""
        for given in guesses(self.pairing, pair.fit)[:_TRIALS]:
            errors = self._errors([option.fit for option in given], [pair])
            if errors is None:
                is_mended = all(option.is_evident for option in given)
            else:
                is_mended = errors[0] <= _MENDED * min(pair.error.relative, 1.0)
            if is_mended:
                return min((option.fit for option in given), key=lambda found: found.new.op)
        return None
