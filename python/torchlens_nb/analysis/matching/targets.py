"""Describes what a note is about without labels, which shift whenever an op is inserted.

Descriptions are stored with the notes, so js/src/viewer/targets.ts must word them alike.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import prod
from zlib import adler32

from torchlens_nb.analysis.matching.side import Side, stem
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg
from torchlens_nb.records.wording import counted

# The position of an op, a call or a parameter; for an edge, those of its reader and its source.
Positions = tuple[int, ...]

# An anchor keeps this many lines about its original target, and as many about what changed.
MAX_LINES = 12
_MORE = "and more, which is not listed"


def checksum(context: list[str]) -> int:
    return adler32("\n".join(context).encode(errors="replace"))


def changes_between(was: Iterable[str], now: Iterable[str], earlier: Iterable[str]) -> list[str]:
    """The lines that went or came, added to the `earlier` ones. What was changed back drops out."""
    gone, new = Counter(was), Counter(now)
    more = False
    for line in earlier:
        word, _, text = line.partition(": ")
        (gone if word == "was" else new).update([text] if text else [])
        more |= line == _MORE
    lines = [[*(gone - new).elements()], [*(new - gone).elements()]]
    more |= max(map(len, lines)) > MAX_LINES // 2
    was, now = (own[: MAX_LINES // 2] for own in lines)
    return [*(f"was: {it}" for it in was), *(f"now: {it}" for it in now), *[_MORE] * more]


class Descriptions:
    """Words that fit one target of a graph, and that can fit only the same one in another graph.

    A name is such a word. A place in an order is one only together with a checksum of that order.
    """

    def __init__(self, recording: Recording) -> None:
        self._side = side = Side(recording)
        self._items: dict[int, list[str]] = {~0: ["the model"]}
        for call, items in enumerate(side.items):
            path = self._items[~call][0]
            for item, steps in zip(items, self._steps(items), strict=True):
                self._items[item] = [f"{path} > {step}" for step in steps]

    def _steps(self, items: list[int]) -> Iterator[list[str]]:
        side = self._side
        ops = side.ops
        names = [side.name(~it) if it < 0 else ops[it].name or ops[it].func for it in items]
        places: dict[int | None, int] = {item: at for at, item in enumerate(items)}
        counts = Counter(names)
        lines, contained = [], []
        for item, name in zip(items, names, strict=True):
            if item >= 0:
                args = side.ops[item].args
                lines += [name, *(it.text or str(places.get(it.op, "")) for it in args)]
                continue
            lines.append(name)
            if stem(name) != name:
                shapes = (str([*side.params[param].shape]) for param in side.params_of(~item))
                contained += [name, side.sort_of(item), *shapes]
        order, row = checksum(lines + contained), checksum(contained)
        neighbours = ["nothing", *map(stem, names), "nothing"]
        for at, (item, name) in enumerate(zip(items, names, strict=True)):
            exact = f"{name}, part {at + 1} in the order {order}"
            if counts[name] > 1:
                yield [exact]
            elif item >= 0:
                yield [f"{name} after {neighbours[at]}", f"{name} before {neighbours[at + 2]}"]
            else:
                yield [name if stem(name) == name else f"{name} in the row {row}"]

    def of(self, kind: str, target: Positions) -> list[str]:
        if kind == "edge":
            return [f"{a} → {b}" for a in self._items[target[1]] for b in self._items[target[0]]]
        if kind != "param":
            return self._items[~target[0] if kind == "call" else target[0]]
        address = self._side.params[target[0]].address
        if stem(address) == address:
            return [address]
        readers = self._side.recording.users_of[target[0]][:1]
        return [f"{address} for {words}" for op in readers for words in self._items[op]]

    def fitting(self, kind: str, words: Iterable[str]) -> list[Positions]:
        """The targets that any of these words fit."""
        side, wanted = self._side, {*words}
        targets: Iterable[Positions]
        if kind == "edge":
            targets = ((op.index, parent) for op in side.ops for parent in op.parents)
        else:
            targets = zip(range(len(getattr(side, f"{kind}s"))))
        return [target for target in targets if not wanted.isdisjoint(self.of(kind, target))]


def ops_of(recording: Recording, kind: str, index: int) -> range | list[int]:
    if kind == "call":
        return range(recording.document.calls[index].start, recording.document.calls[index].stop)
    return recording.users_of[index] if kind == "param" else [index]


def context_of(recording: Recording, kind: str, targets: Positions) -> list[str]:
    """What a target is and what surrounds it, in lines that people can read."""
    document = recording.document

    def place(index: int) -> str:
        op = document.ops[index]
        module = recording.module_of(op).address
        return f"{op.name or op.func} in {module}" if module else op.name or op.func

    def value(index: int) -> str:
        op = document.ops[index]
        return f"{place(index)}: {op.dtype}{list(op.shape or ())}"

    def parameter(index: int) -> str:
        param = document.params[index]
        return f"{param.address}: {param.dtype}{list(param.shape)}"

    def argument(arg: Arg) -> str:
        if arg.param is not None:
            return parameter(arg.param)
        return str(arg.text) if arg.op is None else value(arg.op)

    def surroundings(index: int) -> list[str]:
        op = document.ops[index]
        return [
            value(index) + " (in place)" * (op.mutates is not None),
            *(f"argument {arg.name} is {argument(arg)}" for arg in op.args),
            *(f"feeds {place(child)}" for child in recording.children[index]),
        ]

    index = targets[0]
    if kind == "edge":
        operands = [arg.name for arg in document.ops[index].args if arg.op == targets[1]]
        return [
            f"from {value(targets[1])}",
            f"to {value(index)}",
            *(f"as argument {name}" for name in operands),
        ]
    if kind == "op":
        return surroundings(index)
    ops = ops_of(recording, kind, index)
    if kind == "param":
        return [parameter(index), *(f"read by {place(op)}" for op in ops)]
    module = document.modules[document.calls[index].module]
    used = {arg.param for op in ops for arg in document.ops[op].args if arg.param is not None}
    size = sum(prod(document.params[param].shape) for param in used)
    funcs = Counter(document.ops[op].func for op in ops)
    return [
        f"{module.type} at {module.address}, reading {counted(size, 'weight')}",
        "runs " + ", ".join(f"{func} ×{count}" for func, count in funcs.items()),
        *(line for op in ops for line in surroundings(op)),
    ]
