"""Pairs the ops of two runs by module, source and dataflow.

The two call trees are walked together. Inside a pair of calls, the direct ops and the child calls
are aligned as sequences. What that leaves over is paired only where dataflow proves it: the same
function on operands that are already paired.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from torchlens_nb.analysis.compare.align import Gap, Pair, Stage, align, equally_often
from torchlens_nb.analysis.compare.side import Side, literals, stem
from torchlens_nb.records.schema import OpRecord

# Of the keys in `_Matcher.key`: how many there are, and how many are strict.
_LEVELS, _STRICT_LEVELS = 7, 3


@dataclass
class Matching:
    before: Side
    after: Side
    # For ops and for module calls: the position in `after` -> the position in `before`.
    ops: dict[int, int] = field(default_factory=dict)
    calls: dict[int, int] = field(default_factory=lambda: {0: 0})
    # The items that were not paired, a group for each place.
    gaps: list[Gap] = field(default_factory=list)
    # Ops of `after` that dataflow paired with an op of another module.
    moved: set[int] = field(default_factory=set)
    # The address of a wrapper, such as DistributedDataParallel's "module", on either side.
    wrappers: tuple[str, str] = ("", "")


def match(before: Side, after: Side) -> Matching:
    return _Matcher(before, after).run()


class _Matcher:
    def __init__(self, before: Side, after: Side) -> None:
        self.before, self.after = before, after
        self.found = Matching(before, after)
        self.use_text = before.has_text and after.has_text
        self.use_weights = all(side.recording.values.get("param") for side in (before, after))

    def run(self) -> Matching:
        (old, old_wrapper), (new, new_wrapper) = (
            _root_items(self.before, self.after),
            _root_items(self.after, self.before),
        )
        self.found.wrappers = old_wrapper, new_wrapper
        todo = [(old, new)]
        while todo:
            for a, b in self.pair_items(*todo.pop()):
                if a >= 0:
                    self.found.ops[b] = a
                else:
                    self.found.calls[~b] = ~a
                    todo.append((self.before.items[~a], self.after.items[~b]))
        self.follow_dataflow()
        return self.found

    def pair_items(self, old: list[int], new: list[int]) -> list[Pair]:
        alike = [*map(self.before.sort_of, old)] == [*map(self.after.sort_of, new)]
        if alike and len(old) == 1 and min(old[0], new[0]) >= 0:
            return [(old[0], new[0])]
        turns = _turns(self.before, old), _turns(self.after, new)
        # With the same children on both sides nothing has shifted, and addresses can be trusted.
        steady = {turn[:2] for turn in turns[0].values()} == {t[:2] for t in turns[1].values()}
        stages = [
            Stage(
                partial(self.key, self.before, turns[0] if steady else {}, level),
                partial(self.key, self.after, turns[1] if steady else {}, level),
                level < _STRICT_LEVELS,
            )
            for level in range(_LEVELS)
        ]
        if alike:
            # An op inside torch's own modules has its caller's line as source, which may differ.
            stages.append(Stage(self.before.sort_of, self.after.sort_of, strict=False))
        # Weights go first: in a loop over like layers, the ops between them say nothing of which
        # layer is which, yet would outvote them.
        weights = Stage(
            partial(self.weights, self.before), partial(self.weights, self.after), False
        )
        pairs, gaps = align(old, new, [weights] * (self.use_weights and not steady) + stages)
        # What ran in another order is left in two different gaps.
        for stage in stages[: _STRICT_LEVELS if gaps else 0]:
            old, new = [a for gap in gaps for a in gap[0]], [b for gap in gaps for b in gap[1]]
            crossed = equally_often(map(stage.before, old), map(stage.after, new))
            pairs += [(old[i], new[j]) for i, j in crossed]
            taken = {old[i] for i, _ in crossed}, {new[j] for _, j in crossed}
            gaps = [
                ([a for a in left if a not in taken[0]], [b for b in right if b not in taken[1]])
                for left, right in gaps
            ]
        self.found.gaps += [gap for gap in gaps if any(gap)]
        return pairs

    def weights(self, side: Side, item: int) -> Hashable:
        return self.key(side, {}, 0, item) if item < 0 else object()

    def key(
        self, side: Side, turns: dict[int, tuple[str, str, int]], level: int, item: int
    ) -> Hashable:
        """What must agree for two items to pair, from the surest evidence to the weakest."""
        if item >= 0:
            return self.op_key(side, level, side.ops[item])
        if turns:
            return turns[item]
        call = ~item
        name, kind = side.name(call), side.module(call).type
        keys: tuple[Callable[[], Hashable], ...] = (
            lambda: (stem(name), side.structure(call), side.content(call, self.use_weights)),
            lambda: (stem(name), side.structure(call), side.content(call, False)),
            lambda: (stem(name), side.structure(call)),
            lambda: (stem(name), kind),
            lambda: (name, kind),
            lambda: name,
            lambda: side.structure(call),  # A rename, which `changes` flags.
        )
        return "module", keys[level]()

    def op_key(self, side: Side, level: int, op: OpRecord) -> Hashable:
        if op.kind in ("input", "output"):
            return op.kind, op.name if level < _STRICT_LEVELS else ""
        if level == 0:
            return side.lineage[op.index]
        function = op.source.function if op.source else ""
        text = op.source.text if op.source and self.use_text else ""
        if level == 1:
            params = [min(side.param_names(op, a.param)) for a in op.args if a.param is not None]
            return op.func, op.result, function, text, literals(op), *params
        if level == 2:
            return op.func, op.result, function, text, literals(op)
        if level == 3:
            return op.func, op.result, function, text
        return op.func, op.result, function, literals(op) if level == 4 else ()

    def follow_dataflow(self) -> None:
        """Pairs ops that moved to another function or module, and one op that replaced another."""
        found, before, after = self.found, self.before, self.after
        taken = set(found.ops.values())
        waiting: dict[Hashable, list[int]] = {}
        for op in reversed(before.ops):
            if op.index not in taken:
                waiting.setdefault(_flow(before, op, int), []).append(op.index)
        left = [op for op in after.ops if op.index not in found.ops]
        rivals = Counter(_flow(after, op, int) for op in left)
        for op in left:
            own = _flow(after, op, int)
            candidates = waiting.get(_flow(after, op, lambda index: found.ops.get(index, -1)), [])
            if len(candidates) == rivals[own]:
                rivals[own] -= 1
                a = found.ops[op.index] = candidates.pop()
                taken.add(a)
                if found.calls.get(op.call) != before.ops[a].call:
                    found.moved.add(op.index)
        for old, new in found.gaps:
            if len(old) == len(new) == 1 and min(a := old[0], b := new[0]) >= 0:
                readers = {found.ops.get(child) for child in after.recording.children[b]}
                if (
                    a not in taken
                    and b not in found.ops
                    and {*map(found.ops.get, after.ops[b].parents)} == {*before.ops[a].parents}
                    and readers.intersection(before.recording.children[a])
                ):
                    found.ops[b] = a


def _flow(side: Side, op: OpRecord, translate: Callable[[int], int]) -> Hashable:
    """A function with its operands. With no op among them, its place in the code must agree."""
    operands = [translate(arg.op) for arg in op.args if arg.op is not None]
    shapes = [side.params[arg.param].shape for arg in op.args if arg.param is not None]
    place = op.source.function if op.source and not operands else ""
    return op.func, op.result, op.name, literals(op), place, *operands, *shapes


def _turns(side: Side, items: list[int]) -> dict[int, tuple[str, str, int]]:
    """Each child call as its name, its class, and which call of that module it is here."""
    seen: Counter[str] = Counter()
    turns = {}
    for item in items:
        if item < 0:
            name = side.name(~item)
            seen[name] += 1
            turns[item] = name, side.sort_of(item), seen[name]
    return turns


def _root_items(side: Side, other: Side) -> tuple[list[int], str]:
    """The items of the root, looking through a wrapper around the other side's model."""
    items = side.items[0]
    children = [item for item in items if item < 0]
    if len(children) != 1 or not (
        side.sort_of(children[0]) == other.module(0).type != side.module(0).type
    ):
        return items, ""
    at, inner = items.index(children[0]), ~children[0]
    return [*items[:at], *side.items[inner], *items[at + 1 :]], side.module(inner).address
