"""Holds still what depends on other cells by design, so that a probe shows only the rest.

That is the statistics of batch norm in training, and the masks that a model makes from its input,
as `ids != pad_id`: another id in a padded cell would make that cell real.
"""

from collections.abc import Iterator

import torch

from torchlens_nb.analysis.replay import operand_value
from torchlens_nb.ops.arguments import argument, literal
from torchlens_nb.ops.table import COMPARISONS, MOMENTS, PRODUCTS, functions
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rerun.fixed_statistics import Statistics
from torchlens_nb.rules.inspection import Inspection

LOSSES_OF_CLASSES = functions("cross_entropy nll_loss")
_COMPARISONS = COMPARISONS | functions("bool logical_not count_nonzero")
_PAIRS_ROWS = PRODUCTS | functions("linear cdist")
_LIMITS = functions("sign clamp")


def masks(look: Inspection) -> list[OpRecord]:
    return _saved(look, [*_masks(look), *_labels(look)])


def written_out_statistics(look: Inspection) -> list[OpRecord]:
    """Those of a batch norm that is written out in steps."""
    inside = (
        op for op in look.calling(MOMENTS) if "BatchNorm" in look.recording.module_of(op).type
    )
    return _saved(look, [op for op in inside if _in_training(look, op)])


def pairing_rows(look: Inspection, rows: int) -> set[int]:
    """The ops with a cell for each pair of rows, as a matrix of similarities and its softmax."""
    from_input: set[int] = set()
    paired: set[int] = set()
    for op in look.ops:
        if op.kind == "input" or not from_input.isdisjoint(op.parents):
            from_input.add(op.index)
        if (op.shape or ())[:2] != (rows, rows):
            continue
        operands = [look.ops[arg.op] for arg in op.args if arg.op in from_input]
        is_product = op.func in _PAIRS_ROWS and op.shape == (rows, rows)
        is_spread = any((it.shape or ())[:2] == (rows, 1) for it in operands) and not any(
            it.shape == op.shape for it in operands
        )
        if not paired.isdisjoint(op.parents) or (len(operands) > 1 and (is_product or is_spread)):
            paired.add(op.index)
    return paired


def drops_padding_by_id(look: Inspection, op: OpRecord) -> bool:
    """Whether it adds up rows of a table in which the padding's id has a row of zeros."""
    if op.func == "embedding_bag":
        return literal(op, "padding_idx") not in (None, "None")
    table = look.operand(op) if op.func == "sum" else None
    return (
        table is not None
        and table.func == "embedding"
        and literal(table, "padding_idx") not in (None, "None")
    )


def _saved(look: Inspection, ops: list[OpRecord]) -> list[OpRecord]:
    return [op for op in ops if not look.recording.slot("op", op.index).missing]


def _masks(look: Inspection) -> Iterator[OpRecord]:
    """Comparisons of the input, before any weight has touched it, with something fixed."""
    raw: set[int] = set()
    learned: set[int] = set()
    for op in look.ops:
        stored = (look.params[arg.param] for arg in op.args if arg.param is not None)
        if not learned.isdisjoint(op.parents) or any(it.kind == "parameter" for it in stored):
            learned.add(op.index)
        elif op.kind == "input":
            raw.add(op.index)
        elif sources := [look.ops[parent] for parent in op.parents if parent in raw]:
            is_mask = op.func in _COMPARISONS or (op.dtype == "bool" and op.func in ("to", "any"))
            # `ids.sign()` and `ids.clamp(max=1)` are masks too.
            is_mask |= op.func in _LIMITS and _is_zeros_and_ones(look, op)
            if len(sources) == 1 and sources[0].dtype != "bool" and is_mask:
                yield op
            else:
                raw.add(op.index)


def _is_zeros_and_ones(look: Inspection, op: OpRecord) -> bool:
    value = look.value(look.recording.slot("op", op.index))
    return value is not None and bool(((value == 0) | (value == 1)).all())


def _labels(look: Inspection) -> Iterator[OpRecord]:
    """The classes that a loss is given, among which `ignore_index` marks the padding."""
    for loss in look.calling(LOSSES_OF_CLASSES):
        target = look.operand(loss, "target")
        if target and "int" in target.dtype and look.children(target) == [loss]:
            yield target


def _in_training(look: Inspection, op: OpRecord) -> bool:
    spans = look.document.usage.eval_spans if look.document.usage else ()
    return not any(start <= op.index < stop for start, stop in spans)


def batch_statistics(look: Inspection) -> dict[int, Statistics]:
    """For each call of batch norm, the mean and variance that it took from a training batch."""
    found: dict[int, Statistics] = {}
    for op in look.calling({"batch_norm"}):
        operand = argument(op, "input")
        if operand and literal(op, "training") == "True" and _in_training(look, op):
            value = operand_value(look.recording, operand).detach()
            wide = value.to(torch.promote_types(value.dtype, torch.float32))
            variance, mean = torch.var_mean(wide, [0, *range(2, value.dim())], correction=0)
            stored = [look.params[arg.param].dtype for arg in op.args if arg.param is not None]
            dtype = getattr(torch, stored[0]) if stored else value.dtype
            found[op.index] = mean.to(dtype), variance.to(dtype)
        else:
            found[op.index] = None
    return found
