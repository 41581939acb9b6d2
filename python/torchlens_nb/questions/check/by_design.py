"""Holds still what depends on other cells by design, so that a probe shows only the rest.

That is the statistics of batch norm in training, and the masks that a model makes from its input,
as `ids != pad_id`: another id in a padded cell would make that cell real.
"""

from collections.abc import Iterator

import torch

from torchlens_nb.analysis.replay import operand_value
from torchlens_nb.capture.actions import replace_with
from torchlens_nb.capture.interventions import Intervention
from torchlens_nb.questions.check.fixed_statistics import Statistics
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.selectors import label
from torchlens_nb.rules.inspection import Inspection, argument, literal, words

_COMPARISONS = words("eq ne gt ge lt le bool isin isnan isfinite logical_not count_nonzero")
_REDUCTIONS = words("mean sum var std var_mean std_mean")


def held_masks(look: Inspection) -> list[Intervention]:
    return _held(look, [*_masks(look), *_labels(look)])


def held_statistics(look: Inspection) -> list[Intervention]:
    """Those of a batch norm that is written out in steps."""
    return _held(look, list(_written_out_statistics(look)))


def drops_padding_by_id(look: Inspection, op: OpRecord) -> bool:
    """Whether it adds up rows of a table in which the padding's id has a row of zeros."""
    if op.func == "embedding_bag":
        return literal(op, 10, "padding_idx") not in (None, "None")
    table = look.operand(op) if op.func == "sum" else None
    return (
        table is not None
        and table.func == "embedding"
        and literal(table, 2, "padding_idx") not in (None, "None")
    )


def _held(look: Inspection, ops: list[OpRecord]) -> list[Intervention]:
    slots = [(op, look.recording.slot("op", op.index)) for op in ops]
    return [
        Intervention(label(op.label), replace_with(slot.get()))
        for op, slot in slots
        if not slot.missing
    ]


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
            is_mask |= op.func in ("sign", "clamp", "clip") and _is_zeros_and_ones(look, op)
            if len(sources) == 1 and sources[0].dtype != "bool" and is_mask:
                yield op
            else:
                raw.add(op.index)


def _is_zeros_and_ones(look: Inspection, op: OpRecord) -> bool:
    value = look.value(look.recording.slot("op", op.index))
    return value is not None and bool(((value == 0) | (value == 1)).all())


def _labels(look: Inspection) -> Iterator[OpRecord]:
    """The classes that a loss is given, among which `ignore_index` marks the padding."""
    for loss in look.calling(("cross_entropy", "nll_loss")):
        target = look.operand(loss, 1, "target")
        if target and "int" in target.dtype and look.children(target) == [loss]:
            yield target


def _written_out_statistics(look: Inspection) -> Iterator[OpRecord]:
    for op in look.calling(_REDUCTIONS):
        if "BatchNorm" in look.recording.module_of(op).type and _in_training(look, op):
            yield op


def _in_training(look: Inspection, op: OpRecord) -> bool:
    spans = look.document.usage.eval_spans if look.document.usage else ()
    return not any(start <= op.index < stop for start, stop in spans)


def batch_statistics(look: Inspection) -> list[Statistics]:
    """For each call of batch norm, the mean and variance that it took from a training batch."""
    found: list[Statistics] = []
    for op in look.calling({"batch_norm"}):
        operand = argument(op, 0, "input")
        if operand and literal(op, 5, "training") == "True" and _in_training(look, op):
            value = operand_value(look.recording, operand).detach()
            wide = value.to(torch.promote_types(value.dtype, torch.float32))
            variance, mean = torch.var_mean(wide, [0, *range(2, value.dim())], correction=0)
            stored = [look.params[arg.param].dtype for arg in op.args if arg.param is not None]
            dtype = getattr(torch, stored[0]) if stored else value.dtype
            found.append((mean.to(dtype), variance.to(dtype)))
        else:
            found.append(None)
    return found
