"""Follows non-finite cells through an op, to tell where each began and whether it mattered.

The op where a bad cell began is its origin. Each living value has, for each of its origins, a map
of the cells that are bad because of it. Bad cells of a result that no origin reaches began there.
"""

from collections.abc import Mapping

import torch

from torchlens_nb.capture.dataflow import Binding, OpResult
from torchlens_nb.capture.nonfinite.causes import reason_for_bad_cell
from torchlens_nb.capture.nonfinite.cells import (
    dense_index,
    first_cell,
    looks_like_mask,
    name_of_bad_value,
)
from torchlens_nb.capture.nonfinite.reach import (
    EVERY_CELL,
    Marked,
    own_operands,
    reached,
    spread,
    swallows,
)
from torchlens_nb.ops.arguments import argument_names
from torchlens_nb.ops.table import (
    ADDS_TO_INPUT,
    AFFINE,
    CONVOLUTIONS,
    KEEPS_NAN,
    LOOKUPS,
    LOSSES,
    NORMS,
    PRODUCTS,
    SATURATES,
    SHAPED_LIKE,
    TESTS,
    UNINITIALISED,
    canonical,
    functions,
)
from torchlens_nb.records.schema import Cause, NonFinite, OpRecord
from torchlens_nb.records.values import Slot
from torchlens_nb.rerun.invoke import overlay
from torchlens_nb.tensors.facts import holds_packed_bytes, stored_numbers, value_of

# Stands for the origin of intended infinities. All other origins are ops.
MASK = -1
# Each origin can cost a replay. Where more than this many meet, each is taken to reach every bad
# cell and only the earliest are kept, one more than this, so the cost of an op has a bound.
MAX_ORIGINS = 8

ATTENTION = "scaled_dot_product_attention"

_RANKING = functions("argmax topk sort argsort")
_DIVIDING = functions("div reciprocal")
# Once summed up, an infinity is no longer a mask.
_SUMMING = PRODUCTS | AFFINE | LOSSES | functions("sum mean")
# Every cell of the result is computed from each operand.
_USING_ALL_OPERANDS = (
    KEEPS_NAN
    | PRODUCTS
    | CONVOLUTIONS
    | NORMS
    | functions(f"linear addmm cross_entropy {ATTENTION}")
)


def reads_only_shape(op: OpRecord) -> bool:
    return op.func in SHAPED_LIKE


class OriginFinder:
    def __init__(
        self, ops: list[OpRecord], writers: dict[int, Binding], saved: Mapping[int, Slot]
    ) -> None:
        self._ops = ops
        self._writers = writers
        self._saved = saved

    def follow(self, result: OpResult, cells: torch.Tensor | None) -> None:
        """Fill in the op's record. `cells` is its value when that is not finite, else None."""
        op = result.op
        incoming = self._incoming(result)
        if cells is None:
            incoming.pop(MASK, None)
            op.harmed_by = tuple(
                origin
                for origin in sorted(incoming)
                if self._decides(result, origin, incoming[origin])
            )
            return
        nan = int(cells.isnan().count_nonzero())
        if nan == cells.numel() and (origins := _origins_of_every_cell(result, incoming)):
            # After a bad step nearly every op is of this kind, so it is spared all maps.
            result.binding.bad_cells = dict.fromkeys(origins, EVERY_CELL)
            first = dense_index(result.value, (0,) * cells.dim())
            op.nonfinite = NonFinite(nan, 0, 0, first, origins)
        else:
            self._follow_each_cell(result, cells, incoming, nan)

    def _follow_each_cell(
        self, result: OpResult, cells: torch.Tensor, incoming: dict[int, Marked], nan: int
    ) -> None:
        op = result.op
        cause = _add_params(result, incoming)
        bad = ~cells.isfinite()
        count = int(bad.count_nonzero())
        maps = self._carry(result, incoming, bad, count == bad.numel())
        masked = maps.pop(MASK, None)
        if op.index not in maps:
            cause = None
        new = bad
        for known in maps.values():
            new = new & ~known
        if bool(new.any()):
            intended = _intended(result, cells, masked, incoming.get(MASK, {}))
            if intended is not None:
                if bool((new & intended).any()):
                    maps[MASK] = new & intended
                new = new & ~intended
            if intended is None or bool(new.any()):
                maps[op.index] = new | maps[op.index] if op.index in maps else new
                if cause is None and op.kind == "op" and not op.intervention:
                    cell = first_cell(new)
                    from_mask = masked is not None and bool(masked[cell])
                    op.reason = reason_for_bad_cell(self._ops, self._saved, result, cell, from_mask)
        result.binding.bad_cells = {
            origin: EVERY_CELL if count == bad.numel() and bool(found.all()) else found
            for origin, found in maps.items()
        }
        neginf = 0 if cells.is_complex() or nan == count else int(cells.isneginf().count_nonzero())
        op.nonfinite = NonFinite(
            nan,
            count - nan - neginf,
            neginf,
            dense_index(result.value, first_cell(maps.get(op.index, bad))),
            tuple(sorted(origin for origin in maps if origin != MASK)),
            self._mask_source(op) if masked is not None or MASK in maps else None,
            cause,
        )

    def _incoming(self, result: OpResult) -> dict[int, Marked]:
        """For each origin, its cells in the operands."""
        incoming: dict[int, dict[int, torch.Tensor]] = {}
        for position, tensor, binding in own_operands(result):
            maps = (binding.twin or binding).bad_cells or {}
            # An extension or NumPy may have filled uninitialised memory unseen.
            if position != result.op.mutates and any(map(self._is_uninitialised, maps)):
                maps = {} if stored_numbers(value_of(tensor)).isfinite().all() else maps
            for write in () if binding.untracked else result.op.args[position].writes:
                written = self._writers[write.op].bad_cells or {}
                clean = torch.zeros((), dtype=torch.bool, device=result.op.device)
                base, target = clean.expand(write.reader.shape), clean.expand(write.target.shape)
                maps = {
                    origin: overlay(
                        spread(maps.get(origin, base), base),
                        write,
                        spread(written.get(origin, target), target),
                    )
                    for origin in {*maps, *written}
                }
                maps = {origin: cells for origin, cells in maps.items() if bool(cells.any())}
            for origin, cells in maps.items():
                incoming.setdefault(origin, {})[position] = cells
        return dict(incoming)

    def _is_uninitialised(self, origin: int) -> bool:
        return origin != MASK and self._ops[origin].func in UNINITIALISED

    def _carry(
        self, result: OpResult, incoming: dict[int, Marked], bad: torch.Tensor, all_bad: bool
    ) -> dict[int, torch.Tensor]:
        """The bad cells of the result that each origin reaches."""
        op = result.op
        real = sorted(incoming.keys() - {MASK})
        if len(real) > MAX_ORIGINS:
            return dict.fromkeys(real[: MAX_ORIGINS + 1], bad)
        if len(incoming) == 1:
            [(origin, marked)] = incoming.items()
            if op.aliases is not None or (all_bad and _is_whole(marked)):
                return {origin: bad}
        maps = {}
        for origin, marked in sorted(incoming.items()):
            reach = reached(result, marked)
            shown = bad if reach is None or reach.shape != bad.shape else reach & bad
            is_shown = shown is bad or bool(shown.any())
            if is_shown:
                maps[origin] = shown
            if origin in (MASK, op.index):
                continue
            if not is_shown:
                hidden = self._decides(result, origin, marked)
            else:
                hidden = not all_bad and self._is_swallowed(result, origin, marked)
            if hidden:
                op.harmed_by += (origin,)
        return maps

    def _decides(self, result: OpResult, origin: int, marked: Marked) -> bool:
        """Whether cells of this origin shaped a result that does not show them."""
        op = result.op
        if op.func in TESTS or op.func in SHAPED_LIKE:
            return False
        if op.intervention or op.aliases is not None:
            return False
        if self._absorbs_infinity(op, origin, marked):
            return False
        if op.check == "not_float":
            return True
        reach = reached(result, marked)
        return reach is None or bool(reach.any()) or self._is_swallowed(result, origin, marked)

    def _is_swallowed(self, result: OpResult, origin: int, marked: Marked) -> bool:
        return (
            self._ops[origin].func not in UNINITIALISED
            and not self._absorbs_infinity(result.op, origin, marked)
            and swallows(result, marked)
        )

    def _absorbs_infinity(self, op: OpRecord, origin: int, marked: Marked) -> bool:
        """Whether these cells are all infinite, and the op has a meaningful result for that."""
        args = [op.args[position] for position in marked]
        sources = [at for arg in args for at in (arg.op, *(write.op for write in arg.writes))]
        held = [found for at in sources if at is not None and (found := self._ops[at].nonfinite)]
        if any(found.nan for found in held if origin in found.origins):
            return False
        if op.func == ATTENTION:
            return all(arg.name in ("3", "attn_mask") for arg in args)
        return (
            op.func in SATURATES
            or (op.func in _RANKING and not any(found.posinf for found in held))
            # The logistic function, written out.
            or (op.func in _DIVIDING and canonical(self._ops[origin].func) == "exp")
        )

    def _mask_source(self, op: OpRecord) -> int:
        for parent in op.parents:
            found = self._ops[parent].nonfinite
            if found and found.mask is not None:
                return found.mask
        return op.index


def _is_whole(marked: Marked) -> bool:
    return all(cells is EVERY_CELL for cells in marked.values())


def _origins_of_every_cell(result: OpResult, incoming: dict[int, Marked]) -> tuple[int, ...]:
    """The origins of a result that is all NaN, if each plainly reaches all of it, or else none."""
    real = {origin: marked for origin, marked in incoming.items() if origin != MASK}
    if not all(map(_is_whole, real.values())):
        return ()
    if result.op.func not in _USING_ALL_OPERANDS:
        floating = sum(tensor.is_floating_point() for _, tensor, _ in own_operands(result))
        if any(len(marked) < floating for marked in real.values()):
            return ()
    return tuple(sorted(real)[: MAX_ORIGINS + 1])


def _add_params(result: OpResult, incoming: dict[int, Marked]) -> Cause | None:
    """A parameter is no op, so its bad cells count as beginning at the op that reads it."""
    cause = None
    for position, tensor, binding in own_operands(result):
        if binding.op is not None or binding.param is None or position == result.op.mutates:
            continue
        if holds_packed_bytes(tensor):
            continue
        cells = stored_numbers(value_of(tensor))
        # A sum is much the quickest way to see that a weight is finite, as most are.
        if bool(cells.sum().isfinite()) or not bool((bad := ~cells.isfinite()).any()):
            continue
        is_trainable = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
        origin = MASK if not is_trainable and looks_like_mask(cells) else result.op.index
        whole = bool(bad.all())
        incoming[origin] = {**incoming.get(origin, {}), position: EVERY_CELL if whole else bad}
        if cause is None and origin != MASK:
            index = first_cell(_rows_read(result, bad))
            if bad[index]:
                value = name_of_bad_value(cells[index])
                cause = Cause(binding.param, dense_index(value_of(tensor), index), value)
    return cause


def _rows_read(result: OpResult, bad: torch.Tensor) -> torch.Tensor:
    """Of a table with several bad rows, the cause is one that the lookup has touched."""
    if result.op.func in LOOKUPS:
        for _, rows, _ in result.arguments.operands:
            if not rows.is_floating_point():
                read = torch.zeros_like(bad[:, :1])
                read[value_of(rows).flatten().clamp(0, len(bad) - 1).long()] = True
                return bad & read
    return bad


def _intended(
    result: OpResult, cells: torch.Tensor, masked: torch.Tensor | None, masks: Marked
) -> torch.Tensor | None:
    """The cells that hold an infinity on purpose, if there can be any."""
    op = result.op
    if result.arguments.has_infinite_literal():
        return cells.isinf()
    if op.kind == "input" or result.arguments.has_array:
        return cells.isinf() if looks_like_mask(cells) else None
    if masked is None or any(_is_summed(op, position) for position in masks):
        return None
    return masked & cells.isinf()


def _is_summed(op: OpRecord, position: int) -> bool:
    """Attention adds its mask to the scores in one call with their product, as `baddbmm`."""
    is_added = op.func in ADDS_TO_INPUT and argument_names(op)[position] == "input"
    return op.func in _SUMMING and not is_added
