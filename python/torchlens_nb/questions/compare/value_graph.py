"""One run as a graph of values, for pairing by values.

A view or a copy holds the same cells as its operand, so it joins that op's group. The first op of
a group is its root, and the graph has only roots.
"""

from collections import deque
from collections.abc import Callable, Iterable
from math import prod

from torchlens_nb.analysis.matching.side import Side
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.table import (
    AFFINE,
    ARITHMETIC,
    ATTENTION,
    CONVOLUTIONS,
    COPIES,
    JOINS,
    PRODUCTS,
    RESHAPES,
    SHAPED_AS,
    SHAPED_LIKE,
    canonical,
    functions,
)
from torchlens_nb.questions.compare.arrangement import Value, Window
from torchlens_nb.questions.compare.part import InputPart
from torchlens_nb.questions.compare.values import default_rtols, read_plain, uninitialised
from torchlens_nb.records.schema import Arg, OpRecord

# These keep the cells and their order, whether or not they share memory.
_KEEPS_ORDER = RESHAPES | COPIES | JOINS | functions("to")
_PRODUCTS = PRODUCTS | AFFINE | CONVOLUTIONS
# A formula has many of these, so that one says little about the part that it plays.
FORMULA_STEPS = ARITHMETIC | functions("pow neg")
# A walk through the graph stops after this many ops, which keeps pairing linear.
_REACH = 48


class ValueGraph:
    def __init__(self, side: Side, part: InputPart | None = None) -> None:
        self.side, self.ops, self.part = side, side.ops, part
        self.rtols = default_rtols(side)
        self.root: list[int] = []
        self.members: dict[int, list[int]] = {}
        self.parents: dict[int, list[int]] = {}
        self.children: dict[int, list[int]] = {}
        # Whether each op depends on an input. Masks and tables of positions mostly do not.
        self.varies: list[bool] = []
        # For each root, the most detailed shape that a mere reshape gave its cells.
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._values: dict[int, list[Value]] = {}
        self._garbage = uninitialised(side)
        # Why ops have no value.
        self.unread: dict[int, str] = {}
        has_inputs = any(op.kind == "input" for op in self.ops)
        in_order: set[int] = set()
        for op in self.ops:
            index, source = op.index, self._same_cells(op)
            if source is None:
                parents = [*dict.fromkeys(self.root[parent] for parent in data_parents(op))]
                self.root.append(index)
                self.members[index], self.parents[index], self.children[index] = [], parents, []
                for parent in parents:
                    self.children[parent].append(index)
                varies = any(self.varies[parent] for parent in parents)
                self.varies.append(varies or op.kind == "input" or not has_inputs)
                self._shapes[index] = op.shape or ()
                in_order.add(index)
            else:
                root = self.root[source]
                self.root.append(root)
                self.varies.append(self.varies[root])
                if source in in_order and (op.func in _KEEPS_ORDER or op.returns_operand):
                    in_order.add(index)
                    self._shapes[root] = max(self._shapes[root], op.shape or (), key=_long_axes)
            self.members[self.root[index]].append(index)

    def values(self, index: int) -> list[Value]:
        """The op's value if it has one, or under `part=` each part of it that `after` may have."""
        if index not in self._values:
            self._values[index] = self._read(self.ops[index])
        return self._values[index]

    def like(self, index: int, other: Value) -> list[Value]:
        """Those of the op's values that could stand in for the other."""
        alike = other.size, other.is_float
        return [value for value in self.values(index) if (value.size, value.is_float) == alike]

    def family(self, index: int) -> str:
        """The op's function, with all the ways to write a product under one name."""
        op = self.ops[index]
        if op.func in ATTENTION:
            return "product"
        if op.func in _PRODUCTS:
            operands = (arg.op for arg in op.args if arg.is_tensor)
            fixed = any(at is None or not self.varies[at] for at in operands)
            return "weighted" if fixed else "product"
        # A piece of a fused projection plays the part of a projection.
        if self.is_piece(index) and self.family(self.parents[index][0]) == "weighted":
            return "weighted"
        return canonical(op.func)

    def is_piece(self, root: int) -> bool:
        """Whether this is a view of some of its operand's cells, as a split or a slice gives."""
        op, parents = self.ops[root], self.parents.get(root, [])
        is_view = op.aliases is not None and op.mutates is None and len(parents) == 1
        return is_view and self.ops[parents[0]].dtype == op.dtype

    def dead_ends(self) -> list[int]:
        """Floats that no op reads and that are not returned. They may be stored, or logged."""
        returned = {self.root[op.index] for op in self.ops if op.kind == "output"}
        # A call such as `topk` is often made for one of its results.
        several = {at for op in self.ops if op.result for at in (op.index - 1, op.index)}
        return [
            root
            for root, readers in self.children.items()
            if not (readers or root in returned or root in several or self.is_piece(root))
            if self.varies[root] and self.ops[root].kind == "op"
            if any(value.is_float for value in self.values(root))
        ]

    def walk(
        self, starts: Iterable[int], edges: dict[int, list[int]], stops: Callable[[int], bool]
    ) -> tuple[list[int], list[int]]:
        """The nearest roots along `edges` from `starts`: those passed, and those that stop it."""
        passed: list[int] = []
        stopped: list[int] = []
        todo, seen = deque(starts), set()
        while todo and len(passed) < _REACH:
            for root in edges[todo.popleft()][: 4 * _REACH]:
                if root not in seen:
                    seen.add(root)
                    if stops(root):
                        stopped.append(root)
                    else:
                        passed.append(root)
                        todo.append(root)
        return sorted(passed), sorted(stopped)

    def _same_cells(self, op: OpRecord) -> int | None:
        """The operand whose cells this op only rearranges."""
        if op.mutates is not None or op.intervention or not op.shape or "complex" in op.dtype:
            return op.parents[0] if op.kind == "output" and len(op.parents) == 1 else None
        if op.aliases is not None:
            operands = [op.args[op.aliases]]
        elif op.func in _KEEPS_ORDER or op.kind == "output":
            operands = [arg for arg in op.args if arg.is_tensor and self._size(arg)]
        else:
            return None
        if not operands or (at := operands[0].op) is None or operands[0].writes:
            return None
        same = self._size(operands[0]) == prod(op.shape) and self.ops[at].dtype == op.dtype
        return at if same else None

    def _size(self, arg: Arg) -> int:
        return prod(self.side.recording.record_of(arg).shape or ())

    def _read(self, op: OpRecord) -> list[Value]:
        if op.shape is None and op.dtype:
            self.unread[op.index] = "ragged tensors are not compared"
        if op.shape is None or not prod(op.shape):
            return []
        if op.index in self._garbage and op.kind != "output":
            return []
        try:
            tensor = read_plain(self.side.recording.slot("op", op.index), "the run")
        except ValueUnavailableError as reason:
            self.unread[op.index] = str(reason)
            return []
        if self.part and op.index == self.part.input:
            return [Value(op.index, tensor, (self.part.window,))]
        shape = self._shapes.get(op.index, op.shape)
        windows = self.part.windows(shape) if self.part else [Window(shape)]
        return [Value(op.index, tensor, (window,)) for window in windows]


def data_parents(op: OpRecord) -> Iterable[int]:
    """Without the operands of which only the shape or dtype is read."""
    if op.func in SHAPED_LIKE:
        return ()
    if op.func in SHAPED_AS and op.args:
        source = op.args[0]
        return () if source.op is None else (source.op, *(write.op for write in source.writes))
    return op.parents


def _long_axes(shape: tuple[int, ...]) -> int:
    return sum(size > 1 for size in shape)
