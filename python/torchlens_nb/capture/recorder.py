"""Makes the op records and their edges.

The files in `listeners/` tell it what ran. It hands each result on, by way of `backlog.py`, to its
op listeners, which count, keep and check it and follow its gradient.
"""

import weakref
from collections.abc import Callable, Sequence
from types import FrameType

import torch
from msgspec import Struct
from torch import nn

from torchlens_nb.capture.backlog import Backlog
from torchlens_nb.capture.dataflow import Arguments, Binding, Dataflow, OpResult
from torchlens_nb.capture.interventions import Intervention
from torchlens_nb.capture.inventory import Inventory
from torchlens_nb.capture.nonfinite.finite import SMALL_BYTES
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.capture.selection import Selection
from torchlens_nb.capture.sites import NOWHERE, Labeller, Location, Locator
from torchlens_nb.internals.torch_private import (
    is_pending_collective,
    local_part,
    next_node_number,
    version_of,
)
from torchlens_nb.records.recording import Invocation
from torchlens_nb.records.schema import CallRecord, Notice, OpKind, OpRecord
from torchlens_nb.tensors.facts import (
    ORDINARY,
    describe_value,
    geometry_of,
    memory_of,
    name_of,
    placements_of,
    value_of,
)


class OpenCall(Struct):
    """A module call that has not returned yet."""

    index: int
    module: int
    frame: FrameType | None
    autograd_function: str = ""
    # For each op that handed back its operand: the tensor's binding before it, and after.
    rebound: list[tuple[Binding, Binding]] = []


class Recorder:
    def __init__(
        self,
        inventory: Inventory,
        rules: list[Intervention],
        open_ended: bool,
        on_error: Callable[[Exception], None],
    ) -> None:
        self.inventory = inventory
        self.open_ended = open_ended
        self.ops: list[OpRecord] = []
        # For each op, how many nodes autograd had made on this thread when it returned.
        self.node_numbers: list[int] = []
        self.calls = [CallRecord(0, None, 1, 0, 0)]
        self.stack = [OpenCall(0, 0, None)]
        self.invocations: dict[int, Invocation] = {}
        self.notices: dict[Notice, None] = {}
        self.flow = Dataflow(self._introduce)
        self.locator = Locator(inventory.objects)
        self.labeller = Labeller(self.ops, self.calls)
        self.selection = Selection(inventory, self.calls, rules, self.labeller.label_ops)
        self.backlog = Backlog(on_error)
        # The ops whose values left the graph for Python or for the model's state.
        self.escaped: set[int] = set()
        # For each weight that Python read, as with `item`, how many ops had run before it did.
        self.python_reads: dict[int, int] = {}
        # Gives the binding of a tensor that unseen code made, if it made it.
        self.claim_unseen: Callable[[torch.Tensor], Binding | None] = lambda tensor: None
        self._listeners: list[OpListener] = []
        # These run for every op and weight, so only the listeners that override them are called.
        self._on_return: list[Callable[[OpRecord, torch.Tensor], None]] = []
        self._on_param: list[Callable[[int, torch.Tensor, int | None], None]] = []

    def add_listener(self, listener: OpListener) -> None:
        self._listeners.append(listener)
        if type(listener).op_returned is not OpListener.op_returned:
            self._on_return.append(listener.op_returned)
        if type(listener).op_recorded is not OpListener.op_recorded:
            self.backlog.listeners.append(listener.op_recorded)
        if type(listener).param_found is not OpListener.param_found:
            self._on_param.append(listener.param_found)

    def listeners(self) -> list[OpListener]:
        """They have heard of every op so far, and are ready for another event."""
        self.backlog.work_off()
        return self._listeners

    def notice(self, code: str, text: str) -> None:
        self.notices[Notice(code, text)] = None

    def locate(self, frame: FrameType | None) -> Location:
        return self.locator.locate(frame, self.stack[-1].frame)

    def new_op(
        self,
        func: str,
        arguments: Arguments,
        location: Location,
        result: int = 0,
        kind: OpKind = "op",
    ) -> OpRecord:
        call = self.stack[-1]
        op = OpRecord(len(self.ops), "", func, call.index, arguments.records, arguments.parents)
        # Keywords are slow to match against so many fields.
        op.kind, op.result, op.source = kind, result, location.source
        op.autograd_function = location.autograd_function or call.autograd_function
        self.ops.append(op)
        self.labeller.places.append(location.place)
        self.node_numbers.append(next_node_number())
        return op

    def add_result(
        self,
        op: OpRecord,
        tensor: torch.Tensor,
        arguments: Arguments,
        invocation: Invocation | None = None,
        written: Sequence[torch.Tensor] = (),
        arrived: bool | None = True,
        rules: Sequence[Intervention] | None = None,
    ) -> torch.Tensor:
        """Give the op its result, and return the tensor that the model is to go on with.

        `rules` are the interventions to apply; by default, those that match.
        """
        flow = self.flow
        ordinary = type(tensor) in ORDINARY
        value = tensor.detach() if ordinary else value_of(tensor)
        memory = describe_value(op, value)
        if memory is None:
            op.layout = name_of(value.layout)
        if not ordinary:
            op.placements = placements_of(tensor)
            if is_pending_collective(tensor):
                arrived, invocation = None, None
            elif op.placements:
                invocation = None
        if flow.temporary_weights and any(a.param in flow.temporary_weights for a in op.args):
            invocation = None
        elif invocation is not None:
            self.invocations[op.index] = invocation
        in_place = bool(written) and any(tensor is target for target in written)
        if rules is None:
            rules = self.selection.rules and self.selection.rules_for(op)
        if rules:
            tensor = self.selection.intervene(op, tensor, rules, in_place)
            value, invocation = value_of(tensor), None
            memory = memory_of(value)

        binding = Binding(weakref.ref(tensor), op.index, None, memory, op.index)
        for position, operand, before in arguments.operands:
            if operand is tensor or (before.memory == memory and memory is not None):
                self._relate(op, binding, position, before, operand is tensor, in_place)
        if op.mutates is not None:
            flow.note_write(value, binding)
        op.requires_grad = tensor.requires_grad
        self.backlog.tell_now(OpResult(op, binding, arguments, invocation, value, arrived))
        for op_returned in self._on_return:
            op_returned(op, tensor)
        if op.kind != "output":
            if not ordinary and (local := local_part(tensor)) is not tensor:
                flow.share(local, binding)
            flow.bindings[id(tensor)] = binding
            (flow.filled if op.aliases is None else flow.viewed)[memory] = binding
        return tensor

    def add_plain_result(
        self, op: OpRecord, tensor: torch.Tensor, arguments: Arguments, invocation: Invocation
    ) -> torch.Tensor:
        """As `add_result`, for a call that wrote nothing and gave one tensor of torch's own class.

        It notes only what would otherwise be lost, and leaves the rest to the backlog.
        """
        flow = self.flow
        # The check reads a larger value at once, and on an accelerator it must know the stream.
        is_small = tensor.is_cpu and tensor.numel() * tensor.itemsize <= SMALL_BYTES
        may_wait = is_small and not (self.selection.rules or flow.temporary_weights)
        if not may_wait or (memory := memory_of(tensor)) is None:
            return self.add_result(op, tensor, arguments, invocation)
        index, value = op.index, tensor.detach()
        self.invocations[index] = invocation
        binding = flow.bindings[id(tensor)] = Binding(
            weakref.ref(tensor), index, None, memory, index
        )
        for position, operand, before in arguments.operands:
            if before.memory == memory or operand is tensor:
                self._relate(op, binding, position, before, operand is tensor, False)
        (flow.filled if op.aliases is None else flow.viewed)[memory] = binding
        op.requires_grad = tensor.requires_grad
        for op_returned in self._on_return:
            op_returned(op, tensor)
        self.backlog.add(
            OpResult(op, binding, arguments, invocation, value, True, version_of(value))
        )
        return tensor

    def _relate(
        self,
        op: OpRecord,
        binding: Binding,
        position: int,
        before: Binding,
        same: bool,
        in_place: bool,
    ) -> None:
        """Note how the result stands to an operand in the same memory, maybe the same object."""
        if same:
            binding.param = before.param
        if in_place:
            if same and op.mutates is None:
                op.mutates = position
                if before.param is not None:
                    self.escaped.add(op.index)
        elif op.aliases is None:
            op.aliases = position
            if same and op.kind == "op":
                op.returns_operand = True
                self.stack[-1].rebound.append((before, binding))

    def add_input(
        self,
        name: str,
        tensor: torch.Tensor,
        location: Location,
        rules: Sequence[Intervention] | None = None,
    ) -> torch.Tensor:
        if self.flow.known(tensor) or id(tensor) in self.inventory.param_index:
            return tensor
        arguments = Arguments()
        op = self.new_op("input", arguments, location, kind="input")
        op.name = name
        self.flow.reserve(tensor)
        for listener in self.listeners():
            listener.input_added(op, tensor)
        return self.add_result(op, tensor, arguments, rules=rules)

    def add_alias(
        self, tensor: torch.Tensor, location: Location, output_path: str | None = None
    ) -> None:
        """Give the tensor an op of its own, which holds the value that it has now."""
        arguments = self.flow.encode((tensor,), {})
        if output_path is None:
            op = self.new_op("alias", arguments, location)
        else:
            op = self.new_op("output", arguments, location, kind="output")
            op.name = output_path
        invocation = Invocation(torch.ops.aten.alias, arguments.args, {})
        self.add_result(op, tensor, arguments, invocation, rules=())

    def before_write(self, tensor: torch.Tensor) -> Binding:
        binding = self.flow.lookup(tensor)
        self.flow.reserve(tensor)
        for listener in self.listeners():
            listener.before_write(tensor, binding)
        return binding

    def expose(self, tensor: torch.Tensor) -> None:
        memory = self.flow.reserve(tensor)
        for listener in self.listeners():
            listener.memory_exposed(memory)

    def escape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """Note that the tensor's value left the graph, and return the ops that made it."""
        param = self.inventory.param_index.get(id(tensor))
        if param is not None and self.flow.lookup(tensor).op is None:
            self.python_reads.setdefault(param, len(self.ops))
        ops = self.flow.encode((tensor,), {}).parents if self.flow.known(tensor) else ()
        self.escaped.update(ops)
        return ops

    def _introduce(self, tensor: torch.Tensor) -> Binding:
        """Bind a tensor that no recorded op has made."""
        inventory = self.inventory
        index = inventory.param_index.get(id(tensor))
        if index is None:
            if binding := self.claim_unseen(tensor):
                return binding
            holders = [call.module for call in reversed(self.stack)]
            index = inventory.find_attribute(tensor, holders)
        if index is None:
            if type(tensor) is not torch.Tensor and (binding := self._rewrapped(tensor)):
                return binding
            name = inventory.names.pop(id(tensor), "")
            if self.open_ended and not name and not isinstance(tensor, nn.Parameter):
                self.add_input("tensor", tensor, NOWHERE, rules=())
                return self.flow.bindings[id(tensor)]
            index = inventory.add_constant(tensor, name)
        memory = memory_of(tensor if type(tensor) in ORDINARY else value_of(tensor))
        binding = Binding(weakref.ref(tensor), None, index, memory, len(self.ops) - 1)
        self.flow.bindings[id(tensor)] = binding
        if inventory.is_temporary(index, tensor):
            self.flow.temporary_weights[index] = self.flow.reserve(tensor)
        for param_found in self._on_param:
            param_found(index, tensor, memory)
        return binding

    def _rewrapped(self, tensor: torch.Tensor) -> Binding | None:
        """No mode sees `nn.Parameter(x)` or `x.as_subclass(...)`, but they keep the memory."""
        value = value_of(tensor)
        memory = memory_of(value)
        filled, viewed = self.flow.filled.get(memory), self.flow.viewed.get(memory)
        if memory is None or filled is None:
            return None
        self.backlog.work_off()
        for binding in (viewed, filled) if viewed and viewed.since > filled.since else (filled,):
            assert binding.op is not None
            op, source = self.ops[binding.op], binding.ref()
            if (op.shape, op.dtype) == (value.shape, name_of(value.dtype)) and (
                source is None or geometry_of(value_of(source)) == geometry_of(value)
            ):
                return self.flow.share(tensor, binding)
        return None
