"""What a run would have computed if some of its values had been others, or its floats wider.

The recorded calls are made again on the kept values, so no code of the user's runs and nothing
outside changes. Python's part of the run stays as recorded: its branches, loops and numbers.

    other = propagate(recording, {op.index: torch.zeros(op.shape)})
    other.slot("op", output.index).get()
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from torchlens_nb.analysis.replay import (
    difference,
    invoke_wider,
    operand_value,
    share_weight_checks,
    widened,
)
from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.ops.table import UNINITIALISED
from torchlens_nb.records.recording import Invocation, Operand, Recording
from torchlens_nb.records.schema import Arg, OpRecord, ParamRecord
from torchlens_nb.records.values import Slot
from torchlens_nb.rerun.invoke import invoke, substitute
from torchlens_nb.tensors.facts import is_dense, name_of


class CannotPropagateError(ValueUnavailableError):
    """An op that had to be computed again could not be. The message names it and says why."""


@dataclass(eq=False)
class Propagated(Recording):
    """The same ops with other values, and without gradients."""

    # The wider float that it was computed in, as is all that is propagated through it.
    dtype: torch.dtype | None = None
    # The ops whose values are not the recorded ones.
    changed: set[int] = field(default_factory=set)
    # The ops that could not be computed, with the reason. What depends on them has no value either.
    blocked: dict[int, str] = field(default_factory=dict)
    # The ops that were wanted in a wider float, but only run in their own precision.
    rounded: set[int] = field(default_factory=set)
    # The changed ops that Python read. Later ops are computed as if it had read the old values.
    misread: set[int] = field(default_factory=set)


def propagate(
    recording: Recording,
    replacements: Mapping[int, torch.Tensor],
    *,
    params: Mapping[int, torch.Tensor] | None = None,
    recompute: Iterable[int] = (),
    until: int | None = None,
    only: Collection[int] | None = None,
    dtype: torch.dtype | None = None,
    strict: bool = True,
) -> Propagated:
    """The recording with these values of ops and `params`, and all that follows from them.

    `recompute` names ops to compute again although no operand has changed, which matters with a
    `dtype`: the float in which everything is then computed. No op after `until` is computed. With
    `only`, just what these ops need is computed, and the other new values are freed on the way.
    An op that cannot be computed raises if `strict`, and is otherwise listed in `blocked`. So does
    a changed value that Python read before the last wanted op, which is listed in `misread`.
    """
    ops = recording.document.ops
    if only is None:
        wanted: Collection[int] = range(len(ops) if until is None else until + 1)
    else:
        wanted = {index for index in only if until is None or index <= until}
    walk = _Walk(recording, dtype, strict)
    with torch.inference_mode(False):
        walk.start(replacements, params or {}, set(recompute))
        walk.run(wanted)
    return walk.result


def recompute_each(
    recording: Recording, substitutes: Mapping[int, Callable[[], torch.Tensor] | None]
) -> Iterator[tuple[int, torch.Tensor]]:
    """What each of these ops gives when those before it hold their substitutes, in one pass.

    None stands for the op's own value. An op that cannot be computed is left out.
    """
    walk = _Walk(recording, None, strict=False)
    for op in recording.document.ops:
        with torch.inference_mode(False):
            walk.downstream.add(op.index)
            walk.visit(op)
            value = None if op.index in walk.unknown else walk.slots[op.index].get()
            if op.index in substitutes:
                walk.substitute(op, substitutes[op.index])
        if value is not None and op.index in substitutes:
            yield op.index, value
        for parent in op.parents:
            if recording.children[parent][-1] == op.index:
                walk.slots.pop(parent, None)


class _Walk:
    def __init__(self, recording: Recording, dtype: torch.dtype | None, strict: bool) -> None:
        if dtype is None and isinstance(recording, Propagated):
            dtype = recording.dtype
        self.recording, self.dtype, self.strict = recording, dtype, strict
        document = recording.document
        self.ops = list(document.ops)
        self.slots = dict(recording.values.get("op", {}))
        self.result = Propagated(
            replace(document, ops=self.ops, backward=None, profile=None, surveyed={}),
            {"op": self.slots, "param": recording.values.get("param", {})},
            dict(recording.initial_params),
            recording.invocations,
            recording.has_values,
            module_classes=recording.module_classes,
            read_by_python=recording.read_by_python,
            dtype=dtype,
        )
        share_weight_checks(recording, self.result)
        self.given: set[int] = set()
        self.params: set[int] = set()
        self.forced: set[int] = set()
        # The ops that the replacements may reach, and those of them that are left without a value.
        self.downstream: set[int] = set()
        self.unknown: set[int] = set()
        # The results of the latest call, which serve all of its ops, and whether they are wide.
        self.latest: tuple[Invocation | None, list[torch.Tensor], bool] = (None, [], True)

    def start(
        self,
        replacements: Mapping[int, torch.Tensor],
        params: Mapping[int, torch.Tensor],
        forced: set[int],
    ) -> None:
        recording = self.recording
        self.given, self.params, self.forced = set(replacements), set(params), forced
        for index, value in params.items():
            record = recording.document.params[index]
            value = self._fitted(value, record, record.address, recording.slot_as_read(index))
            self.result.initial_params[index] = Slot(value)
        for op in recording.document.ops:
            if op.index in self.given:
                slot = recording.slot("op", op.index)
                self._store(op, self._fitted(replacements[op.index], op, op.label, slot))
                self.downstream.add(op.index)
            elif op.index in forced or any(self._reads(arg, self.downstream) for arg in op.args):
                self.downstream.add(op.index)
                self.slots.pop(op.index, None)

    def _fitted(
        self, value: torch.Tensor, record: OpRecord | ParamRecord, name: str, slot: Slot
    ) -> torch.Tensor:
        """The replacement in the layout of the value that it replaces, on which `view` relies."""
        if record.shape is not None and tuple(value.shape) != record.shape:
            raise UsageError(f"{name} has shape {record.shape}, not {tuple(value.shape)}")
        value = value.detach()
        if not is_dense(value) or value.is_quantized:
            return value
        like = value if slot.missing or not is_dense(slot.get()) else slot.get()
        # A weight is widened only while it is read.
        wide = self.dtype if isinstance(record, OpRecord) else None
        dtype = widened(getattr(torch, record.dtype), wide)
        if not dtype.is_floating_point and value.is_floating_point():
            return value
        return torch.empty_like(like, dtype=dtype, device=record.device).copy_(value)

    def _reads(self, arg: Arg, ops: set[int]) -> bool:
        first = arg.param in self.params if arg.op is None else arg.op in ops
        return first or any(write.op in ops for write in arg.writes)

    def run(self, wanted: Collection[int]) -> None:
        ops = self.recording.document.ops
        end = max((index for index in wanted if ops[index].kind != "output"), default=-1)
        read = [index for index, ran in self.recording.read_by_python.items() if ran <= end]
        wanted = {*wanted, *read}
        last_reader = self._plan(wanted)
        for index in sorted(last_reader):
            op = self.recording.document.ops[index]
            self.visit(op)
            for parent in op.parents:
                if last_reader.get(parent) == index and parent not in wanted:
                    self.slots.pop(parent, None)
        for index in filter(self._reads_otherwise, read):
            if self.strict:
                raise CannotPropagateError(
                    f"Python read {ops[index].label}, which has changed, "
                    "so the model might have gone on in another way"
                )
            self.result.misread.add(index)

    def _reads_otherwise(self, index: int) -> bool:
        """In a wider float, a number that Python read may differ by its rounding."""
        if index not in self.result.changed:
            return index in self.unknown
        saved = self.recording.slot("op", index)
        if self.dtype is None or saved.missing:
            return True
        return bool(difference(saved.get(), self.slots[index].get().to(saved.get().dtype)))

    def _plan(self, wanted: Collection[int]) -> dict[int, int]:
        """The ops to compute, each with the last that reads it. Unsaved operands are among them."""
        last_reader = {index: index for index in self.downstream - self.given if index in wanted}
        for op in reversed(self.ops):
            if op.index in last_reader:
                for parent in op.parents:
                    if self.result.slot("op", parent).missing:
                        last_reader.setdefault(parent, op.index)
        return last_reader

    def substitute(self, op: OpRecord, make: Callable[[], torch.Tensor] | None) -> None:
        saved = self.slots[op.index] = self.recording.slot("op", op.index)
        self.unknown.discard(op.index)
        self.result.changed.discard(op.index)
        if make is not None:
            self._store(op, self._fitted(make(), op, op.label, saved))

    def visit(self, op: OpRecord) -> None:
        if not self.unknown.isdisjoint(op.parents):
            self.unknown.add(op.index)
            return
        saved = self.recording.slot("op", op.index)
        stale = [at for at, arg in enumerate(op.args) if self._reads(arg, self.result.changed)]
        is_given = op.kind == "input" or op.func in UNINITIALISED
        if not saved.missing and (is_given or not (stale or op.index in self.forced)):
            self.slots[op.index] = saved
            return
        try:
            value = self._compute(op, stale)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            if not isinstance(error, ValueUnavailableError):
                reason = f"it raised {type(error).__name__} on the new values"
            text = f"{op.label} cannot be computed again: {reason}"
            if self.strict:
                raise CannotPropagateError(text) from error
            self.result.blocked[op.index] = text
            self.unknown.add(op.index)
        else:
            if op.index in self.downstream:
                self._store(op, value)
            else:
                self.slots[op.index] = Slot(value)

    def _compute(self, op: OpRecord, stale: list[int]) -> torch.Tensor:
        invocation = self.recording.invocations.get(op.index)
        if invocation is None or op.intervention:
            raise ValueUnavailableError(self._why_not(op))
        if self.latest[0] is not invocation:
            markers: list[Operand] = []
            substitute((invocation.args, invocation.kwargs), markers.append, Operand)
            if not {marker.position for marker in markers}.issuperset(stale):
                raise ValueUnavailableError("an operand was written where the trace could not see")
            self.latest = (invocation, *self._call(op, invocation))
        _, results, is_wide = self.latest
        value = results[op.result].detach()
        if op.shape is not None and tuple(value.shape) != op.shape:
            raise ValueUnavailableError("its shape depends on the new values")
        if not is_wide:
            self.result.rounded.add(op.index)
        return value

    def _call(self, op: OpRecord, invocation: Invocation) -> tuple[list[torch.Tensor], bool]:
        if self.dtype is not None and op.index in self.downstream:
            with torch.no_grad():
                return invoke_wider(
                    invocation,
                    lambda at: operand_value(self.result, op.args[at]),
                    lambda at: getattr(torch, self.recording.record_of(op.args[at]).dtype),
                    self.dtype,
                )

        # Some kernels are chosen by whether operands require grad, and others round otherwise.
        def operand(at: int) -> torch.Tensor:
            value = operand_value(self.result, op.args[at])
            tracked = (
                invocation.grad_enabled and self.recording.record_of(op.args[at]).requires_grad
            )
            return value.detach().requires_grad_() if tracked else value

        with torch.set_grad_enabled(invocation.grad_enabled):
            return invoke(invocation, operand), True

    def _why_not(self, op: OpRecord) -> str:
        if op.intervention:
            return "an intervention made its value"
        if op.collective or op.placements:
            return "it involves other ranks"
        reasons = {
            "input": "it is an input whose value was not kept",
            "opaque": "it ran where the trace could not see",
            "failed": "it failed",
        }
        if op.kind in reasons:
            return reasons[op.kind]
        if self.recording.invocations:
            return "it read a tensor subclass, or a weight that was loaded for one call"
        return "only a trace that was captured in this process can be"

    def _store(self, op: OpRecord, value: torch.Tensor) -> None:
        """Keep the new value. One that came out as recorded changes nothing further on."""
        saved = self.recording.slot("op", op.index)
        if self.dtype is None and not saved.missing and _is_identical(saved.get(), value):
            self.slots[op.index] = saved
            return
        self.slots[op.index] = Slot(value)
        self.result.changed.add(op.index)
        self.ops[op.index] = replace(
            op,
            dtype=name_of(value.dtype),
            check="unchecked",
            absmax=None,
            nonfinite=None,
            harmed_by=(),
            reason=None,
            grad=None,
        )


def _is_identical(saved: torch.Tensor, value: torch.Tensor) -> bool:
    comparable = is_dense(saved) and is_dense(value) and not value.is_meta
    alike = (saved.dtype, saved.device) == (value.dtype, value.device)
    return comparable and alike and saved.equal(value)
