"""Follows non-finite cells through an op, to tell where each began and whether it mattered.

No table says how each function moves cells. The op is made again with NaN in the cells of one
origin and a harmless number everywhere else: where NaN comes out, that origin has reached. Bad
cells that no origin reaches began here.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch

from torchlens_nb.capture.dataflow import Binding, OpResult, Taint
from torchlens_nb.capture.invoke import invoke, overlay
from torchlens_nb.capture.tensors import cells_of, is_dense, value_of
from torchlens_nb.records.schema import Cause, NonFinite, OpRecord, Shape

# The key of intended infinities in a taint; the other keys are ops.
MASK = -1
# Inside the domain of log, sqrt, logit, acos and division.
_HARMLESS = 0.5
# Each origin costs one replay. Past this many, all are taken to reach every bad cell.
_MAX_PROBES = 8

_TESTS = frozenset("isnan isinf isfinite isneginf isposinf isreal isclose eq ne".split())
_BUILDERS = frozenset("new_zeros new_ones new_full new_empty new_tensor".split())
# These give the right limit for an infinite operand.
_SATURATING = frozenset(
    "softmax log_softmax softmin logsumexp logaddexp logcumsumexp scaled_dot_product_attention "
    "cross_entropy exp exp2 expm1 sigmoid logsigmoid log_sigmoid tanh atan erf softplus relu "
    "relu6 hardtanh clamp clamp_min clamp_max clip max min amax amin maximum minimum cummax "
    "cummin argmin lt le gt ge sign".split()
)
_RANKING = frozenset("argmax topk sort argsort".split())
_DIVIDING = frozenset("div reciprocal".split())
# Once summed up, an infinity is no longer a mask.
_SUMMING = frozenset("sum mean linear matmul mm bmm addmm cross_entropy kl_div".split())


def reads_only_shape(op: OpRecord) -> bool:
    return op.func in _BUILDERS or op.func.endswith("_like")


def first_cell(bad: torch.Tensor) -> Shape:
    flat = int(bad.flatten().to(torch.uint8).argmax())
    index = []
    for size in reversed(bad.shape):
        flat, place = divmod(flat, size)
        index.append(place)
    return tuple(index[::-1])


def _rows_read(result: OpResult, bad: torch.Tensor) -> torch.Tensor:
    """A table may have bad rows that a lookup never touched, and those are no cause."""
    if result.op.func in ("embedding", "embedding_bag"):
        for _, rows, _ in result.arguments.operands:
            if not rows.is_floating_point():
                read = torch.zeros_like(bad[:, :1])
                read[value_of(rows).flatten().clamp(0, len(bad) - 1).long()] = True
                return bad & read
    return bad


def _looks_like_mask(cells: torch.Tensor) -> bool:
    return bool(((cells == 0) | (cells == -math.inf)).all())


class OriginFinder:
    def __init__(self, ops: list[OpRecord], writers: dict[int, Binding]) -> None:
        self._ops = ops
        self._writers = writers

    def follow(self, result: OpResult, cells: torch.Tensor | None) -> None:
        """Fill in the op's record. `cells` is its value when that is not finite, else None."""
        op = result.op
        incoming = self._incoming(result)
        cause = None if cells is None else self._add_params(result, incoming)
        origins = sorted({origin for taint in incoming.values() for origin in taint})
        if cells is None:
            real = [origin for origin in origins if origin != MASK]
            op.harmed_by = tuple(o for o in real if self._decides(result, incoming, o))
            return
        bad = ~cells.isfinite()
        taint = self._carry(result, incoming, origins, bad)
        masked = taint.pop(MASK, None)
        born = bad
        for reached in taint.values():
            born = born & ~reached
        if op.index not in taint or not bool((taint[op.index] & bad).any()):
            cause = None
        intended = self._intended(result, cells, masked)
        for origin, new in ((MASK, born & intended), (op.index, born & ~intended)):
            if bool(new.any()):
                taint[origin] = new | taint[origin] if origin in taint else new
        # A value that is bad throughout needs no map.
        result.binding.taint = {
            origin: found.new_ones(()).expand(found.shape) if bool(found.all()) else found
            for origin, found in taint.items()
        }
        nan = int(cells.isnan().sum())
        neginf = 0 if cells.is_complex() else int(cells.isneginf().sum())
        first_of = taint.get(op.index, bad)
        op.nonfinite = NonFinite(
            nan,
            int(bad.sum()) - nan - neginf,
            neginf,
            first_cell(first_of),
            tuple(sorted(origin for origin in taint if origin != MASK)),
            self._mask_source(op) if masked is not None or MASK in taint else None,
            cause,
        )

    def _incoming(self, result: OpResult) -> dict[int, Taint]:
        """The taint of each operand, by its position."""
        incoming = {}
        for position, _, binding in result.arguments.operands:
            taint = dict((binding.twin or binding).taint or {})
            for write in () if binding.untracked else result.op.args[position].writes:
                written = self._writers[write.op].taint or {}
                for origin in {*taint, *written}:
                    clean = torch.zeros((), dtype=torch.bool, device=result.op.device)
                    taint[origin] = overlay(
                        taint.get(origin, clean.expand(write.reader.shape)),
                        write,
                        written.get(origin, clean.expand(write.target.shape)),
                    )
            if taint := {origin: cells for origin, cells in taint.items() if bool(cells.any())}:
                incoming[position] = taint
        return incoming

    def _add_params(self, result: OpResult, incoming: dict[int, Taint]) -> Cause | None:
        """A parameter is no op, so its bad cells count as beginning at the op that reads it."""
        cause = None
        for position, tensor, binding in result.arguments.operands:
            if binding.op is not None or binding.param is None or position == result.op.mutates:
                continue
            cells = cells_of(value_of(tensor))
            bad = ~cells.isfinite()
            if not bool(bad.any()):
                continue
            is_mask = not isinstance(tensor, torch.nn.Parameter) and _looks_like_mask(cells)
            incoming[position] = {MASK if is_mask else result.op.index: bad}
            if cause is None and not is_mask:
                index = first_cell(_rows_read(result, bad))
                value: Literal["nan", "inf", "-inf"] = "nan"
                if not cells[index].isnan():
                    value = "-inf" if cells[index] == -math.inf else "inf"
                cause = Cause(binding.param, index, value)
        return cause

    def _carry(
        self,
        result: OpResult,
        incoming: dict[int, Taint],
        origins: Sequence[int],
        bad: torch.Tensor,
    ) -> Taint:
        """The bad cells of the result that each origin reaches."""
        taint = {}
        saturated = all(bool(cells.all()) for t in incoming.values() for cells in t.values())
        obvious = len(origins) == 1 and (
            result.op.aliases is not None or (saturated and bool(bad.all()))
        )
        for origin in origins:
            reach = None
            if not obvious and len(origins) <= _MAX_PROBES:
                reach = self._probe(result, incoming, origin)
            if reach is None or reach.shape != bad.shape:
                taint[origin] = bad
            elif bool((reach & bad).any()):
                taint[origin] = reach & bad
            elif origin not in (MASK, result.op.index) and self._decides(result, incoming, origin):
                result.op.harmed_by += (origin,)
        return taint

    def _probe(
        self, result: OpResult, incoming: dict[int, Taint], origin: int
    ) -> torch.Tensor | None:
        operands = {}
        for position, tensor, _ in result.arguments.operands:
            value = value_of(tensor)
            if result.invocation is None or not is_dense(value):
                return None
            if value.is_floating_point() or value.is_complex():
                value = torch.full_like(value, _HARMLESS)
                cells = incoming.get(position, {}).get(origin)
                if cells is not None and cells.shape == value.shape:
                    value.masked_fill_(cells, math.nan)
            operands[position] = value
        if result.invocation is None:
            return None
        try:
            return invoke(result.invocation, operands.__getitem__)[result.op.result].isnan()
        except Exception:
            # Some functions refuse the stand-in values, as a Cholesky factorisation does.
            return None

    def _decides(self, result: OpResult, incoming: dict[int, Taint], origin: int) -> bool:
        """Whether cells of this origin shaped a result that does not show them."""
        op = result.op
        if op.func in _TESTS or reads_only_shape(op):
            return False
        if op.intervention or op.aliases is not None:
            return False
        held = [
            found
            for parent in op.parents
            if (found := self._ops[parent].nonfinite) and origin in found.origins
        ]
        if not any(found.nan for found in held) and (
            op.func in _SATURATING
            or (op.func in _RANKING and not any(found.posinf for found in held))
            # The logistic function, written out.
            or (op.func in _DIVIDING and self._ops[origin].func == "exp")
        ):
            return False
        if op.check == "not_float":
            return bool(held)
        reach = self._probe(result, incoming, origin)
        return reach is None or bool(reach.any())

    def _intended(
        self, result: OpResult, cells: torch.Tensor, masked: torch.Tensor | None
    ) -> torch.Tensor:
        """The cells that hold an infinity on purpose."""
        op = result.op
        nothing = cells.new_zeros((), dtype=torch.bool)
        if result.arguments.has_infinite_literal():
            return cells.isinf()
        if op.kind == "input" or result.arguments.has_array:
            return cells.isinf() if _looks_like_mask(cells) else nothing
        if masked is None or op.func in _SUMMING or op.func.endswith("loss"):
            return nothing
        return masked & cells.isinf()

    def _mask_source(self, op: OpRecord) -> int:
        for parent in op.parents:
            found = self._ops[parent].nonfinite
            if found and found.mask is not None:
                return found.mask
        return op.index
