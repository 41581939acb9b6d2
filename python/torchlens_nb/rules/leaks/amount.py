"""Runs a row without the padding at its ends, which must not change that row's results.

It has less padding and never more, because more might pass the model's greatest length.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from torchlens_nb.ops.table import functions
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.inspection import CannotCheck, Inspection
from torchlens_nb.rules.leaks.effect import results_among
from torchlens_nb.rules.leaks.masks import FOR_DECODER, padding_masks
from torchlens_nb.rules.leaks.padding_leak import RULE
from torchlens_nb.rules.leaks.probes import Plan
from torchlens_nb.tensors.facts import is_dense

# Runs the model in eval mode, with other tensors in place of the inputs that have these ids.
Evaluate = Callable[[Mapping[int, torch.Tensor]], Recording]
# Kernels round otherwise on another shape. These shares of a value's magnitude are far above that,
# in float32 and in a coarser float.
ROUNDING, COARSE_ROUNDING = 1e-3, 0.2
_COUNTS_POSITIONS = functions("arange cumsum getitem narrow embedding")
_GAP = "the amount of padding, since"


class _Moved(NamedTuple):
    by: float
    scale: float


def leak_by_amount(
    look: Inspection, plan: Plan, evaluate: Evaluate, coarse: bool
) -> FindingRecord | None:
    trim = _Trim(plan)
    if not trim.removed:
        return None
    replacements = trim.replacements()
    try:
        is_plain = not (look.document.conditions.training or _draws(look.recording))
        plain = look.recording if is_plain else evaluate({})
        short = evaluate(replacements)
    except CannotCheck:
        raise CannotCheck(f"{_GAP} the model raised with less of it") from None
    if _draws(plain):
        raise CannotCheck(f"{_GAP} the model draws random numbers in eval mode")
    pair = _Pair(plain, short, trim, COARSE_ROUNDING if coarse else ROUNDING)
    outputs = results_among([op for op in plain.document.ops if op.kind == "output"])
    compared = [(op, moved) for op in outputs if (moved := pair.of_output(op))]
    if not compared:
        raise CannotCheck(f"{_GAP} no output could be compared row by row")
    for output, moved in compared:
        if pair.is_large(moved):
            op = pair.entry(output)
            own = _by_key(look.recording).get(pair.keys[op.index])
            advice = "divide by the number of real positions, and not by the padded length"
            if trim.start and op.func in _COUNTS_POSITIONS:
                if trim.may_be_prefix:
                    raise CannotCheck(
                        f"{_GAP} all rows begin with the same; results move without it, which is a "
                        "leak if its length varies"
                    )
                advice = "count positions from the mask (pass position_ids), or pad on the right"
            elif op.func not in functions("mean div mul var std"):
                advice = RULE.advice
            return look.finding(
                RULE,
                "The amount of padding affects real results",
                ops=[own or look.ops[-1]],
                evidence=f"Taking the padding off row {trim.row} moved its results in "
                f"output{output.name} by {moved.by:.2g}, in values of up to {moved.scale:.2g}",
                advice=advice,
                moved=min(moved.by, torch.finfo(torch.float32).max),
                scale=moved.scale,
            )
    return None


def _draws(recording: Recording) -> bool:
    return any(invocation.random for invocation in recording.invocations.values())


class _Trim:
    """Cuts every row to the real positions of the one that has the most padding at its ends."""

    def __init__(self, plan: Plan) -> None:
        assert plan.padding is not None
        self.plan, (self.dim, padded) = plan, plan.padding
        real = (~padded).int()
        self.length = padded.shape[1]
        before, after = real.argmax(1), real.flip(1).argmax(1)
        self.row = int((before + after).argmax())
        self.start, self.removed = int(before[self.row]), int((before + after)[self.row])
        # Slots that all rows leave free in front may be a part of the model's layout.
        is_same = len(before) > 1 and bool((before == self.start).all())
        self.may_be_prefix = is_same and not padding_masks(plan.inputs)
        self.kept = self.length - self.removed
        self.real = ~padded[self.row, self.start : self.start + self.kept]

    def cut(self, tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
        for axis in axes:
            tensor = tensor.narrow(axis, self.start, self.kept)
        return tensor

    def replacements(self) -> dict[int, torch.Tensor]:
        plan, copies = self.plan, {}
        data = {id(tensor) for _, tensor in plan.data}
        padded = set(map(id, plan.padded_inputs))
        for name, tensor in plan.inputs:
            if FOR_DECODER.search(name) or (plan.has_decoder and name == "labels"):
                continue
            axes = [axis for axis, size in enumerate(tensor.shape) if size == self.length]
            if id(tensor) in data:
                axes = [self.dim] * (id(tensor) in padded)
            elif plan.rows == self.length and axes:
                if tensor.dim() != 2 or not any(tensor is it for it in plan.by_row_and_position):
                    raise CannotCheck(f"{_GAP} there are as many rows as positions")
                axes = [1]
            value = tensor.detach()
            if axes:
                value = self.cut(value, axes)
            elif tensor.shape == (plan.rows,) and "len" in name:
                value = value.clamp(max=self.kept)
            else:
                continue
            value = value.clone(memory_format=torch.contiguous_format)
            copies[id(tensor)] = value.requires_grad_(tensor.requires_grad)
        return copies


def _keys(recording: Recording) -> list[object]:
    """Without padding a model may skip the making of a mask, which shifts the later ops."""
    counts: Counter[object] = Counter()
    keys: list[object] = []
    for op in recording.document.ops:
        place = recording.module_of(op).address, op.func, op.name or op.source
        counts[place] += 1
        keys.append((place, counts[place]))
    return keys


def _by_key(recording: Recording) -> dict[object, OpRecord]:
    return dict(zip(_keys(recording), recording.document.ops, strict=True))


class _Pair:
    """The chosen row in the run with all its padding, and in the run without."""

    def __init__(self, plain: Recording, short: Recording, trim: _Trim, rounding: float) -> None:
        self._plain, self._short, self._trim, self._rounding = plain, short, trim, rounding
        self.keys, self._partners = _keys(plain), _by_key(short)
        self._from_input: set[int] = set()
        for op in plain.document.ops:
            if op.kind == "input" or not self._from_input.isdisjoint(op.parents):
                self._from_input.add(op.index)

    def is_large(self, moved: _Moved) -> bool:
        return moved.by > self._rounding * moved.scale

    def of_output(self, op: OpRecord) -> _Moved | None:
        """A result of unchanged shape that has room for positions may have been padded anew."""
        plan, partner = self._trim.plan, self._partners.get(self.keys[op.index])
        is_pooled = sum(size > 1 for size in op.shape or ()) <= 1 + (plan.rows > 1)
        if partner and partner.shape == op.shape and not (is_pooled or plan.has_decoder):
            return None
        # A loss over all rows is another one for the rows that were cut short.
        return self._of(op) if op.shape and op.index in self._from_input else None

    def entry(self, op: OpRecord) -> OpRecord:
        """The earliest operand that has moved is followed, through values that say nothing."""
        ops, waiting, seen = self._plain.document.ops, sorted(op.parents, reverse=True), set()
        while waiting:
            if (parent := ops[waiting.pop()]).index in seen:
                continue
            seen.add(parent.index)
            if (moved := self._of(parent)) is None:
                waiting += sorted(parent.parents, reverse=True)
            elif moved.by > self._rounding / 10 * moved.scale:
                op, waiting = parent, sorted(parent.parents, reverse=True)
        return op

    def _of(self, op: OpRecord) -> _Moved | None:
        trim, partner = self._trim, self._partners.get(self.keys[op.index])
        if not partner or op.shape is None or len(op.shape) != len(partner.shape or ()):
            return None
        slots = self._plain.slot("op", op.index), self._short.slot("op", partner.index)
        if any(slot.missing or not is_dense(slot.get()) for slot in slots):
            return None
        values = [slot.get().detach() for slot in slots]
        axes = [axis for axis, size in enumerate(op.shape) if size != values[1].shape[axis]]
        if any((op.shape[at], values[1].shape[at]) != (trim.length, trim.kept) for at in axes):
            return None
        values[0] = trim.cut(values[0], axes)
        real = trim.real.nonzero().flatten().to(values[0].device)
        for axis in axes:
            values = [value.index_select(axis, real) for value in values]
        plan = trim.plan
        if plan.rows > 1 and op.index in self._from_input:
            rows = [at for at, size in enumerate(op.shape) if size == plan.rows and at not in axes]
            if not rows:
                return None
            # A second such axis holds other rows, as in a matrix of similarities, or is as long
            # by chance. Either way the cells where both are this row are its own.
            for axis in reversed(rows):
                values = [value.select(axis, trim.row) for value in values]
        if not values[0].numel():
            return None
        plain, short = (it.to(torch.promote_types(it.dtype, torch.float32)) for it in values)
        change = (plain - short).abs().nan_to_num(0, 0, 0)
        return _Moved(float(change.max()), float(plain.abs().nan_to_num(0, 0, 0).max()))
