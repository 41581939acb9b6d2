"""Pairs the results of two runs whose ops were paired by values.

One model may return more than the other, such as its cache. A result that is left over is harmless
when the other run computed it too, and otherwise it was not checked.
"""

from torchlens_nb.questions.compare.arrangement import Fit, fit
from torchlens_nb.questions.compare.pairing import NEAR, Pairing, ValuePair
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.records.schema import Document


def results_of(document: Document, with_loss: bool) -> list[int]:
    """The outputs, and the loss that a backward pass began at. Without any, the last op."""
    found = [op.index for op in document.ops if op.kind == "output"]
    if with_loss and document.backward:
        returned = {parent for index in found for parent in document.ops[index].parents}
        found += [seed for seed in document.backward.seeds if seed not in returned]
    return found or [op.index for op in document.ops[-1:]]


def _with_cells(graph: ValueGraph, results: list[int]) -> list[int]:
    return [at for at in results if 0 not in (graph.ops[at].shape or ())]


class Outputs:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        before, after = pairing.before, pairing.after
        documents = [graph.side.recording.document for graph in (before, after)]
        with_loss = all(document.backward for document in documents)
        self.old, self.new = (results_of(document, with_loss) for document in documents)
        # By op of `after`.
        self.pairs: dict[int, ValuePair] = {}
        # Under `part=`: results without axes, such as a loss, which sum over more in `before`.
        self.totals = []
        if before.part and any(before.ops[at].shape == () for at in self.old):
            self.totals = [at for at in self.new if after.ops[at].shape == ()]
            self.new = [at for at in self.new if after.ops[at].shape != ()]
            self.old = [at for at in self.old if before.ops[at].shape != ()]
        # Empty results have no cells to be paired by.
        old, new = _with_cells(before, self.old), _with_cells(after, self.new)
        if len(self.old) - len(old) == len(self.new) - len(new):
            self.old, self.new = old, new
        names = {(before.ops[a].name, before.ops[a].shape): a for a in self.old}
        for b in [*self.new]:
            if (a := names.get((after.ops[b].name, after.ops[b].shape))) in self.old:
                self._pair_nearest([a], [b])
        self._pair_nearest(self.old, self.new, NEAR)
        if self.pairs:
            self._pair_nearest(self.unchecked(before), self.new)
            self._pair_nearest(self.old, self.unchecked(after))
        else:
            self._pair_nearest(self.old, self.new)

    def unchecked(self, graph: ValueGraph) -> list[int]:
        """The left-over results of one run that the other did not compute."""
        if graph is self.pairing.after:
            return [b for b in self.new if not self._computed_in_before(graph.root[b])]
        return [a for a in self.old if graph.root[a] not in self.pairing.agreeing]

    def _computed_in_before(self, root: int) -> bool:
        after, agrees = self.pairing.after, self.pairing.agrees
        return agrees(root) or (after.is_piece(root) and agrees(after.parents[root][0]))

    def _pair_nearest(self, old: list[int], new: list[int], limit: float = float("inf")) -> None:
        fits = [found for b in new for a in old for found in self._fits(a, b)]
        for found in sorted(fits, key=lambda found: found.distance):
            if found.distance < limit and found.old.op in self.old and found.new.op in self.new:
                self.pairs[found.new.op] = self.pairing.measure(found)
                self.old.remove(found.old.op)
                self.new.remove(found.new.op)

    def _fits(self, a: int, b: int) -> list[Fit]:
        """A result with the right shape has to be in the right order, too."""
        return [
            fit(old, new, transposing=old.shape != new.shape)
            for new in self.pairing.after.values(b)
            for old in self.pairing.before.values(a)
            if self.pairing.may_hold(old, new)
        ]
