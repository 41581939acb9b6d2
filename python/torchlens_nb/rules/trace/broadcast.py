"""The rule `broadcast`: two values that differ only by an axis of length 1 are paired all with all.

Averaged into a loss, the pairs teach the model to predict the mean of the targets.
"""

from collections.abc import Iterator
from math import prod

from torchlens_nb.ops.table import (
    ARITHMETIC,
    COPIES,
    FLOAT_CASTS,
    LOSSES,
    LOSSES_OF_DISTANCE,
    POINTWISE,
    REARRANGES,
    RESHAPES,
    TOTALS,
    TRANSPOSES,
    canonical,
)
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.schema import Arg, OpRecord, Shape
from torchlens_nb.rules.inspection import Inspection, by_line
from torchlens_nb.rules.registry import define

RULE = define(
    "broadcast",
    "trace",
    "A column meets a row on the way into the loss",
    "give both the same shape, with squeeze or unsqueeze",
    order=25,
)

_CELLWISE = POINTWISE | ARITHMETIC | FLOAT_CASTS | COPIES
# A loss is a few ops long. Looking further would make a long chain of such ops quadratic.
_REACH = 24


@RULE.implement
def broadcast(look: Inspection) -> Iterator[FindingRecord]:
    suspects = [
        op
        for op in look.calling(ARITHMETIC | LOSSES_OF_DISTANCE)
        if _pairs_all_with_all(_shapes(look, op))
        if op.func in LOSSES_OF_DISTANCE or (_is_unasked(look, op) and _ends_in_loss(look, op))
    ]
    for ops in by_line(suspects):
        first, second = _shapes(look, ops[0])
        cells, pairs = prod(first), prod(_broadcast(first, second))
        yield look.finding(
            RULE,
            ops=ops,
            evidence=f"{list(first)} against {list(second)} broadcasts to "
            f"{list(_broadcast(first, second))}: {pairs:,} pairs in place of {cells:,}",
            cells=cells,
            pairs=pairs,
        )


def _shapes(look: Inspection, op: OpRecord) -> list[Shape]:
    return [
        look.params[arg.param].shape if arg.param is not None else look.ops[arg.op or 0].shape or ()
        for arg in op.args
        if arg.is_tensor
    ][:2]


def _broadcast(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    return tuple(map(max, *((1,) * (rank - len(shape)) + shape for shape in (first, second))))


def _pairs_all_with_all(shapes: list[Shape]) -> bool:
    if len(shapes) != 2 or shapes[0] == shapes[1]:
        return False
    first, second = ([size for size in shape if size != 1] for shape in shapes)
    return first == second and prod(_broadcast(*shapes)) > prod(first)


def _is_unasked(look: Inspection, op: OpRecord) -> bool:
    """Code that wants all pairs adds an axis or transposes, or pairs a value with itself."""
    first, second = _shapes(look, op)
    if len(first) == len(second):
        return False
    operands = [None if arg.op is None else look.ops[arg.op] for arg in op.args if arg.is_tensor]
    column, row = operands[:2] if len(first) > len(second) else operands[1::-1]
    lineage = list(_lineage(look, column))
    if {step.index for step in lineage} & {step.index for step in _lineage(look, row)}:
        return False
    cells = prod(first)
    return not any(_adds_axis(look, it) for it in lineage if prod(it.shape or ()) == cells)


def _lineage(look: Inspection, op: OpRecord | None) -> Iterator[OpRecord]:
    """The op, and those above it that have its cells."""
    waiting = [op] if op else []
    for step in waiting:
        yield step
        follows = step.func in _CELLWISE or step.func in REARRANGES
        if follows and len(waiting) < _REACH:
            above = (look.ops[index] for index in step.parents)
            cells = prod(step.shape or ())
            waiting += [
                it for it in above if step.func == "getitem" or prod(it.shape or ()) == cells
            ]


def _adds_axis(look: Inspection, op: OpRecord) -> bool:
    if op.func in TRANSPOSES or canonical(op.func) == "unsqueeze":
        return True
    if op.func == "getitem":
        return any("None" in (arg.text or "") for arg in op.args)
    before = _shapes(look, op)[0] if op.func in RESHAPES else None
    return before is not None and len(before) < len(op.shape or ())


def _ends_in_loss(look: Inspection, op: OpRecord) -> bool:
    """Whether the pairs are only worked on cell by cell and then all added up.

    Deliberate pairs meet a matrix of the same size, or are searched, masked or normalised.
    """
    reached, waiting, totalled = {op.index}, [op], False
    for step in waiting:
        for child in look.children(step):
            if child.index in reached or len(reached) >= _REACH:
                continue
            reached.add(child.index)
            if child.func in LOSSES_OF_DISTANCE or (child.func in TOTALS and child.shape == ()):
                totalled |= _is_last(look, child)
            elif child.func in TOTALS or (child.func in _CELLWISE and child.shape == step.shape):
                waiting.append(child)
            else:
                return False
    others = (
        arg for index in reached - {op.index} for arg in look.ops[index].args if arg.is_tensor
    )
    return totalled and not any(
        _is_own_matrix(look, arg, op.shape) for arg in others if arg.op not in reached
    )


def _is_own_matrix(look: Inspection, arg: Arg, shape: Shape | None) -> bool:
    """Whether the operand has the shape of the pairs, other than by the same mistake."""
    if arg.op is None:
        return look.params[arg.param or 0].shape == shape
    return look.ops[arg.op].shape == shape and not any(
        step.func in ARITHMETIC and _pairs_all_with_all(_shapes(look, step))
        for step in _lineage(look, look.ops[arg.op])
    )


def _is_last(look: Inspection, total: OpRecord) -> bool:
    """A total that goes back into a large value is a statistic, and no loss."""
    return total.func in LOSSES or all(not child.shape for child in look.children(total))
