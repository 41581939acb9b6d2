"""A document together with its tensors: what every layer below the handles works on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, cast

from msgspec import Struct

from torchlens_nb.records.notes import Notes
from torchlens_nb.records.run import RunRecord
from torchlens_nb.records.schema import Arg, Document, ModuleRecord, OpRecord, ParamRecord
from torchlens_nb.records.values import Slot, ValueKind

T = TypeVar("T")


class Operand(Struct, frozen=True, gc=False):
    """Stands for the tensor at this position of `OpRecord.args` in an `Invocation`."""

    position: int


class Invocation(Struct, frozen=True, gc=False):
    """What is needed to make an op's call again. It exists only in the capturing process."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The device type and dtype of the autocast that was on.
    autocast: tuple[str, Any] | None = None
    # The generator that a random op drew from, and its state before the draw.
    random: tuple[Any, Any] | None = None
    grad_enabled: bool = False


@dataclass(eq=False)
class Recording:
    document: Document
    # By position in `document.ops` for "op" and "op_grad", in `document.params` for the others.
    values: dict[ValueKind, dict[int, Slot]] = field(default_factory=dict)
    # Copies of the parameters and buffers as the run found them, where they may have changed.
    initial_params: dict[int, Slot] = field(default_factory=dict)
    invocations: dict[int, Invocation] = field(default_factory=dict)
    # False for a snapshot, which holds the architecture alone.
    has_values: bool = True
    notes: Notes = field(default_factory=Notes)
    # By position in `document.modules`. Like `invocations`, they are not saved.
    module_classes: dict[int, type] = field(default_factory=dict)
    # Set in the file of a watched run, whose document is that of its fault.
    run: RunRecord | None = None
    # The other traces in that file, which the run's findings point at by position.
    further: "list[Recording]" = field(default_factory=list)
    # For each op whose value Python read, how many ops had run before it first did. Not saved.
    read_by_python: dict[int, int] = field(default_factory=dict)
    _memo: dict[Callable[..., Any], Any] = field(default_factory=dict, repr=False)

    def slot(self, kind: ValueKind, index: int) -> Slot:
        """The slot of a value; an empty one, which knows why, when nothing was kept."""
        if found := self.values.get(kind, {}).get(index):
            return found
        if not self.has_values:
            return Slot(reason="not_in_file")
        if kind in ("op", "param"):
            return Slot(reason="unsaved")
        if self.document.backward is None:
            return Slot(reason="no_grad")
        record = self.document.ops[index] if kind == "op_grad" else self.document.params[index]
        return Slot(reason="unsaved" if record.grad else "no_flow")

    def slot_as_read(self, param: int) -> Slot:
        """The copy of a parameter from before the run wrote to it, or else the live one."""
        return self.initial_params.get(param) or self.slot("param", param)

    def memo(self, compute: "Callable[[Recording], T]") -> T:
        """`compute(self)`, worked out once. The result must not refer back to the recording."""
        if compute not in self._memo:
            self._memo[compute] = compute(self)
        return cast(T, self._memo[compute])

    def record_of(self, arg: Arg) -> OpRecord | ParamRecord:
        """Where a tensor argument comes from."""
        return self.document.params[arg.param or 0] if arg.op is None else self.document.ops[arg.op]

    def has_notice(self, code: str) -> bool:
        return any(notice.code == code for notice in self.document.notices)

    def module_of(self, op: OpRecord) -> ModuleRecord:
        return self.document.modules[self.document.calls[op.call].module]

    def call_chain(self, call: int) -> list[int]:
        """The calls around this one and then itself, outermost first."""
        chain = [call]
        while (parent := self.document.calls[chain[-1]].parent) is not None:
            chain.append(parent)
        return chain[::-1]

    def call_key(self, call: int) -> str:
        """The module's address, with the call's number when the module ran several times."""
        record = self.document.calls[call]
        address = self.document.modules[record.module].address
        return f"{address}:{record.number}" if record.module in self._called_again else address

    @cached_property
    def _called_again(self) -> set[int]:
        return {call.module for call in self.document.calls if call.number > 1}

    @cached_property
    def children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.document.ops]
        for op in self.document.ops:
            for parent in op.parents:
                children[parent].append(op.index)
        return children

    @cached_property
    def calls_of(self) -> list[list[int]]:
        """The calls of each module."""
        calls: list[list[int]] = [[] for _ in self.document.modules]
        for index, call in enumerate(self.document.calls):
            calls[call.module].append(index)
        return calls

    @cached_property
    def users_of(self) -> list[list[int]]:
        """The ops that read each parameter."""
        users: list[list[int]] = [[] for _ in self.document.params]
        for op in self.document.ops:
            for param in {arg.param for arg in op.args if arg.param is not None}:
                users[param].append(op.index)
        return users

    @cached_property
    def by_label(self) -> dict[str, int]:
        return {op.label: op.index for op in self.document.ops}
