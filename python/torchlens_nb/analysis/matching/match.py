"""Pairs the ops of two runs by module, source and dataflow.

The two call trees are walked together. Inside a pair of calls, the direct ops and the child calls
are paired where that is certain, and the rest are aligned as sequences. What that leaves over is
paired only where dataflow proves it: the same function on operands that are already paired.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from torchlens_nb.analysis.matching.align import Gap, Pair, Stage, align, equally_often, grouped
from torchlens_nb.analysis.matching.certain import certain_pairs
from torchlens_nb.analysis.matching.identity import Identities, identify
from torchlens_nb.analysis.matching.side import Side, is_quantized, literals, stem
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
    # Calls of `after` that are a layer in one run and hold that layer in the other, as LoRA's do.
    # With each, the side that has the adapter and the call of the layer inside it.
    adapters: dict[int, tuple[Side, int]] = field(default_factory=dict)
    # Calls of `after` that are quantized in one run only, and call no other module in that run.
    quantized: set[int] = field(default_factory=set)
    # The results of paired calls that end in different ways, as with an adapter or another class.
    # Their values are compared with each other, whatever the partners of their ops.
    results: dict[int, int] = field(default_factory=dict)
    # Calls of `before`, and of `after`, in a row of like modules that is longer in one run, where
    # no weights tell which is which. They are paired in order, and so is everything in them.
    guessed: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))
    # Items of `before` whose partner is only likely, and those that may or may not have one. The
    # same then holds for everything in them.
    uncertain: set[int] = field(default_factory=set)
    doubtful: set[int] = field(default_factory=set)

    def guessed_ops(self) -> tuple[set[int], set[int]]:
        """The ops of `before`, and of `after`, whose partner or lack of one is only a guess."""
        old, new = (
            {index for call in calls for index in side.span(~call)}
            for side, calls in zip((self.before, self.after), self.guessed, strict=True)
        )
        return old, new


def match(before: Side, after: Side) -> Matching:
    return _Matcher(before, after).run()


class _Matcher:
    def __init__(self, before: Side, after: Side) -> None:
        self.before, self.after = before, after
        self.found = Matching(before, after)
        self.use_text = before.has_text and after.has_text
        self.use_weights = all(side.recording.values.get("param") for side in (before, after))

    def run(self) -> Matching:
        before, after = self.before, self.after
        wrappers = _wrapper(before, after), _wrapper(after, before)
        before.wrapper, after.wrapper = self.found.wrappers = wrappers
        todo = [(_root_items(before), _root_items(after))]
        while todo:
            for a, b in self.pair_items(*todo.pop()):
                if a >= 0:
                    self.found.ops[b] = a
                else:
                    self.found.calls[~b] = ~a
                    todo.append(self.open_calls(~a, ~b))
        self.follow_dataflow()
        self.pair_results()
        return self.found

    def open_calls(self, a: int, b: int) -> Gap:
        """The items to pair inside two paired calls, looking through an adapter."""
        before, after = self.before, self.after
        if (inner := _adapted(after, b, before, a)) is not None:
            self.found.adapters[b] = after, inner
            return before.items[a], after.items[inner]
        if (inner := _adapted(before, a, after, b)) is not None:
            self.found.adapters[b] = before, inner
            return before.items[inner], after.items[b]
        if _quantized(after, b, before, a) or _quantized(before, a, after, b):
            self.found.quantized.add(b)
            old, new = _main_op(before, a), _main_op(after, b)
            if old is not None and new is not None:
                self.found.ops[new] = old
            return [], []
        return before.items[a], after.items[b]

    def pair_results(self) -> None:
        found = self.found
        for b, a in found.calls.items():
            old, new = self.before.calls[a].outputs, self.after.calls[b].outputs
            span = self.after.span(~b)
            if (
                b
                and len(old) == len(new)
                and (b in found.adapters or not any(index in found.ops for index in span))
            ):
                for was, now in zip(old, new, strict=True):
                    if (index := _computed_by(self.after, now, span)) in span:
                        found.results[index] = was

    def pair_items(self, old: list[int], new: list[int]) -> list[Pair]:
        alike = [*map(self.before.sort_of, old)] == [*map(self.after.sort_of, new)]
        if alike and len(old) == 1 and min(old[0], new[0]) >= 0:
            return [(old[0], new[0])]
        sides, items = (self.before, self.after), (old, new)
        identities = identify(sides, items, self.use_weights)
        sure = certain_pairs(sides, items, identities, text=self.use_text, weights=self.use_weights)
        pairs = [*sure.items()]
        if not len(sure) == len(old) == len(new):
            likely = self.align_rest(items, sure, identities, alike)
            self.mark_doubts(items, sure, likely, identities)
            pairs += likely
        return pairs

    def align_rest(
        self, items: Gap, sure: dict[int, int], identities: Identities, alike: bool
    ) -> list[Pair]:
        """The likeliest partners of the items that have no sure one."""
        stages = [
            Stage(
                partial(self.key, self.before, identities.steady, level),
                partial(self.key, self.after, identities.steady, level),
                level < _STRICT_LEVELS,
            )
            for level in range(_LEVELS)
        ]
        if alike:
            # An op inside torch's own modules has its caller's line as source, which may differ.
            stages.append(Stage(self.before.sort_of, self.after.sort_of, strict=False))
        taken = {*sure}, {*sure.values()}
        pairs: list[Pair] = []
        gaps: list[Gap] = []
        for gap in align(*items, [Stage(sure.get, lambda b: b, strict=False)])[1]:
            old, new = ([item for item in gap[s] if item not in taken[s]] for s in (0, 1))
            paired, left = align(old, new, stages)
            pairs += paired
            gaps += left
        # What ran in another order is left in two different gaps.
        for stage in stages[: _STRICT_LEVELS if gaps else 0]:
            old, new = (
                [
                    item
                    for gap in gaps
                    for item in gap[s]
                    if item >= 0 or side.name(~item) not in identities.strangers[s]
                ]
                for s, side in enumerate((self.before, self.after))
            )
            crossed = equally_often(map(stage.before, old), map(stage.after, new))
            pairs += [(old[i], new[j]) for i, j in crossed]
            taken = {old[i] for i, _ in crossed}, {new[j] for _, j in crossed}
            gaps = [
                ([a for a in left if a not in taken[0]], [b for b in right if b not in taken[1]])
                for left, right in gaps
            ]
        self.found.gaps += [gap for gap in gaps if any(gap)]
        return pairs

    def mark_doubts(
        self, items: Gap, sure: dict[int, int], likely: list[Pair], identities: Identities
    ) -> None:
        """An item is in doubt while the other run has a like one with no sure partner."""
        sides, found = (self.before, self.after), self.found
        paired = {a for a, _ in likely}, {b for _, b in likely}
        bounds = {a: a for a in sure}, {b: a for a, b in sure.items()}
        found.uncertain.update(paired[0])

        def likeness(s: int, item: int) -> Hashable:
            name = sides[s].name(~item) if item < 0 else ""
            gone = name in identities.strangers[s] and item not in paired[s]
            return None if item in bounds[s] or gone else (stem(name), sides[s].sort_of(item))

        for was, now in grouped(items, likeness):
            found.doubtful.update(was if now else ())

        rows: dict[Hashable, list[tuple[int, int]]] = {}
        for s in (0, 1):
            last_sure = None
            for call in (item for item in items[s] if item < 0):
                last_sure = bounds[s].get(call, last_sure)
                if like := likeness(s, call):
                    rows.setdefault((last_sure, like), []).append((s, call))
        for row in rows.values():
            # One module that is called more often in one run is no row of modules.
            names = {sides[s].name(~call) for s, call in row}
            if len(names) > 1 and len({call in paired[s] for s, call in row}) > 1:
                for s, call in row:
                    found.guessed[s].add(~call)

    def key(self, side: Side, steady: bool, level: int, item: int) -> Hashable:
        """What must agree for two items to pair, from the surest evidence to the weakest."""
        if item >= 0:
            return self.op_key(side, level, side.ops[item])
        call = ~item
        name, kind = side.name(call), side.module(call).type
        row = name if steady else stem(name)
        keys: tuple[Callable[[], Hashable], ...] = (
            lambda: (row, side.contents(call), self.use_weights and side.weight_cells(call)),
            lambda: (row, side.contents(call)),
            lambda: (row, side.structure(call)),
            lambda: (row, kind),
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
                found.uncertain.add(a)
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
                    found.uncertain.add(a)


def _flow(side: Side, op: OpRecord, translate: Callable[[int], int]) -> Hashable:
    """A function with its operands. With no op among them, its place in the code must agree."""
    operands = [translate(arg.op) for arg in op.args if arg.op is not None]
    shapes = [side.params[arg.param].shape for arg in op.args if arg.param is not None]
    place = op.source.function if op.source and not operands else ""
    return op.func, op.result, op.name, literals(op), place, *operands, *shapes


def _wrapper(side: Side, other: Side) -> str:
    """The address at which this side holds the other's model. PEFT never calls that module."""
    kind = other.module(0).type
    if side.module(0).type == kind:
        return ""
    called = side.children(0)
    if len(called) == 1 and side.module(called[0]).type == kind:
        return side.module(called[0]).address
    modules = side.recording.document.modules
    addresses = {module.address for module in modules}
    wanted = [other.module(call).address for call in other.children(0)]
    for module in modules if wanted else ():
        if module.type == kind and all(f"{module.address}.{name}" in addresses for name in wanted):
            return module.address
    return ""


def _root_items(side: Side, call: int = 0) -> list[int]:
    """The items of the root, with those of each call on the way to a wrapped model in its place."""
    items = []
    for item in side.items[call]:
        on_the_way = item < 0 and f"{side.wrapper}.".startswith(f"{side.module(~item).address}.")
        items += _root_items(side, ~item) if on_the_way and side.wrapper else [item]
    return items


def _adapted(side: Side, call: int, other: Side, layer: int) -> int | None:
    """The child of `call` that is the other run's `layer`, when `call` does more around it."""
    children = side.children(call)
    if not children or other.children(layer) or not other.params_of(layer):
        return None
    like = [child for child in children if side.structure(child) == other.structure(layer)]
    same = [child for child in like if side.weight_cells(child) == other.weight_cells(layer)]
    return (same or like)[0] if like and len(side.items[call]) > 1 else None


def _quantized(side: Side, call: int, other: Side, partner: int) -> bool:
    """Whether `call` is a quantized layer and its partner a float one."""
    if side.children(call) or not any(is_quantized(side.ops[i]) for i in side.span(~call)):
        return False
    changed = other.params_of(partner) or side.module(call).type != other.module(partner).type
    return bool(changed) and not any(is_quantized(other.ops[i]) for i in other.span(~partner))


def _main_op(side: Side, call: int) -> int | None:
    """The op of a call that computes its first output."""
    span = side.span(~call)
    found = [_computed_by(side, index, span) for index in side.calls[call].outputs[:1]]
    return found[0] if found and found[0] in span else None


def _computed_by(side: Side, index: int, span: range) -> int:
    """The op within `span` whose result this one only hands on, or else this one."""
    while (op := side.ops[index]).returns_operand and op.parents and op.parents[0] in span:
        index = op.parents[0]
    return index
