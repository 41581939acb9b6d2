"""The ops of each run between the last agreement and a disagreement."""

from torchlens_nb.questions.compare.pairing import Pairing, ValuePair
from torchlens_nb.records.schema import OpRecord


class Stretch:
    """It ends at the op `index` of `after`, and at that op's partner if it has one."""

    def __init__(self, pairing: Pairing, index: int, pair: ValuePair | None) -> None:
        self.pairing, self.pair = pairing, pair
        self.before, self.after = before, after = pairing.before, pairing.after
        self.op, root = after.ops[index], after.root[index]
        passed, agreed = after.walk([root], after.parents, pairing.agrees)
        # The roots of each run, in order.
        self.new = [*passed, root]
        self.old: list[int] = []
        if pairing.agrees(root):
            self.new, agreed = [], [root]
        # The last op on the way here at which the runs agree.
        self.agreed = max(agreed, key=lambda at: (after.varies[at], at), default=None)
        partners = {*map(pairing.partner, agreed)}
        if pair and (end := before.root[pair.fit.old.op]) not in partners:
            stops = partners | pairing.agreeing
            self.old = [*before.walk([end], before.parents, stops.__contains__)[0], end]

    def ends(self) -> list[OpRecord]:
        """The last op of `after`, and that of `before` if it has any."""
        return [self.op, *(self.before.ops[root] for root in self.old[-1:])]

    def has_unread_values(self) -> bool:
        return bool(self.after.unread.keys() & self.new or self.before.unread.keys() & self.old)
