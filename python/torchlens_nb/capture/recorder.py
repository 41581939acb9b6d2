"""Turns calls and their results into op records. The tracer and the module hooks feed it."""

import weakref
from collections.abc import Callable, Sequence
from types import FrameType

import torch
from msgspec import Struct
from torch import nn

from torchlens_nb.capture.check.finite import FiniteCheck
from torchlens_nb.capture.dataflow import Arguments, Binding, Dataflow, OpResult
from torchlens_nb.capture.flops import FORMULAS, MOVES_DATA, count_flops
from torchlens_nb.capture.gradients import GradientCapture
from torchlens_nb.capture.in_flight import InFlight
from torchlens_nb.capture.interventions import Intervention
from torchlens_nb.capture.inventory import Inventory
from torchlens_nb.capture.saving import SavePolicy, Saver
from torchlens_nb.capture.sites import NOWHERE, Labeller, Location, Locator
from torchlens_nb.capture.tensors import (
    FLOATING,
    ORDINARY,
    describe_value,
    geometry_of,
    memory_of,
    name_of,
    placements_of,
    value_of,
)
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.recording import Invocation
from torchlens_nb.records.schema import CallRecord, Notice, OpKind, OpRecord
from torchlens_nb.records.selectors import Site, site_of
from torchlens_nb.records.torch_private import is_pending_collective, local_part, spare_saved_result
from torchlens_nb.records.values import Slot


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
        save: SavePolicy,
        rules: list[Intervention],
        options: CaptureOptions,
        open_ended: bool,
    ) -> None:
        self.inventory = inventory
        self.rules = rules
        self.open_ended = open_ended
        self.ops: list[OpRecord] = []
        self.calls = [CallRecord(0, None, 1, 0, 0)]
        self.stack = [OpenCall(0, 0, None)]
        self.invocations: dict[int, Invocation] = {}
        self.notices: dict[Notice, None] = {}
        self.flow = Dataflow(self._introduce)
        self.saver = Saver(save, options, self.flow, self.site)
        self.watch = FiniteCheck(self.ops, self.flow.writers, self.saver.keep_around_fault)
        self.in_flight = InFlight(self.watch)
        self.locator = Locator()
        self.labeller = Labeller(self.ops)
        self.gradients: GradientCapture | None = None
        # True while our own code, or the inside of one recorded call, is running.
        self.busy = False
        # The ops whose values left the graph for Python or for the model's state.
        self.escaped: set[int] = set()
        self.applied: dict[Intervention, set[int]] = {rule: set() for rule in rules}
        # Addresses for tensors that are not records yet, by id.
        self.names: dict[int, str] = {}
        # Gives the binding of a tensor that unseen code made, if it made it.
        self.claim_unseen: Callable[[torch.Tensor], Binding | None] = lambda tensor: None
        self.first_python_read: Location | None = None
        # Whether a module worked for this run on another thread.
        self.ran_elsewhere = False
        # The sharded parameters that ops have read whole, with the memory that FSDP will free.
        self.lent: dict[int, int | None] = {}
        self.distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._output_of: dict[int, frozenset[str]] = {}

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
        if kind == "input" or kind == "output":
            label = self.labeller.next_end(kind)
        else:
            place = (call.module, location.place, func, result, arguments.param)
            label = self.labeller.next_op(func, place)
        op = OpRecord(
            len(self.ops),
            label,
            func,
            call.index,
            tuple(arguments.records),
            tuple(arguments.parents),
        )
        # Keywords are slow to match against so many fields.
        op.kind, op.result, op.source = kind, result, location.source
        op.autograd_function = location.autograd_function or call.autograd_function
        self.ops.append(op)
        return op

    def fill(
        self,
        op: OpRecord,
        tensor: torch.Tensor,
        arguments: Arguments,
        invocation: Invocation | None = None,
        written: Sequence[torch.Tensor] = (),
        settled: bool = True,
        rules: Sequence[Intervention] | None = None,
    ) -> torch.Tensor:
        """Give the op its result, and return the tensor that the model is to go on with.

        `rules` are the interventions to apply; by default, those that match.
        """
        ordinary = type(tensor) in ORDINARY
        value = tensor.detach() if ordinary else value_of(tensor)
        memory = describe_value(op, value)
        if op.dtype not in FLOATING:
            op.check = "not_float"
        if memory is None:
            op.layout = name_of(value.layout)
        if not ordinary:
            op.placements = placements_of(tensor)
            if is_pending_collective(tensor):
                # One that came from before the capture is not known to be on its way yet.
                settled, invocation = memory in self.in_flight.blocks, None
        if op.func in MOVES_DATA:
            op.flops = 0
        elif op.func in FORMULAS:
            op.flops = count_flops(op, arguments)
        if op.placements or (self.lent and any(arg.param in self.lent for arg in op.args)):
            invocation = None
        elif invocation is not None:
            self.invocations[op.index] = invocation
        in_place = bool(written) and any(tensor is target for target in written)
        if rules is None:
            rules = self.rules and self.rules_for(op)
        for rule in rules:
            changed = rule.apply(tensor, op.label)
            if in_place:
                spare_saved_result(tensor)
            tensor = tensor.copy_(changed) if in_place else changed
            value, invocation = value_of(tensor), None
            memory = memory_of(value)
            self.applied[rule].add(op.index)
            op.intervention = ", ".join(filter(None, (op.intervention, rule.name)))

        binding = Binding(weakref.ref(tensor), op.index, None, memory, op.index)
        for position, operand, before in arguments.operands:
            if operand is tensor or (before.memory == memory and memory is not None):
                self._relate(op, binding, position, before, operand is tensor, in_place)
        if op.mutates is not None:
            self.flow.note_write(value, binding)
        op.requires_grad = tensor.requires_grad
        if self.lent and op.aliases is not None and memory in self.lent.values():
            self.saver.slots[op.index] = Slot(reason="gathered")
        else:
            self.saver.save(op, value, memory)
        result = OpResult(op, binding, arguments, invocation, value)
        if self.in_flight.blocks or not settled:
            self.in_flight.check(result, settled)
        else:
            self.watch.check(result)
        if op.kind != "output":
            if not ordinary and (local := local_part(tensor)) is not tensor:
                self.flow.share(local, binding)
            self.flow.bindings[id(tensor)] = binding
            (self.flow.filled if op.aliases is None else self.flow.viewed)[memory] = binding
            if self.gradients is not None and (op.requires_grad or op.autograd_function):
                self.gradients.watch(op, tensor)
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

    def site(self, op: OpRecord) -> Site:
        modules = self.inventory.modules
        inside: set[str] = set()
        call: int | None = op.call
        while call is not None:
            module = modules[self.calls[call].module]
            inside.update((module.address, *module.aliases))
            call = self.calls[call].parent
        address = modules[self.calls[op.call].module].address
        return site_of(op, address, frozenset(inside), self._output_of.get(op.index, frozenset()))

    def mark_output(self, index: int, module: int) -> None:
        record = self.inventory.modules[module]
        names = frozenset((record.address, *record.aliases))
        self._output_of[index] = names | self._output_of.get(index, names)

    def rules_for(self, op: OpRecord) -> list[Intervention]:
        site = self.site(op)
        return [
            rule
            for rule in self.rules
            if op.index not in self.applied[rule] and rule.selector.matches(site)
        ]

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
        return self.fill(op, tensor, arguments, rules=rules)

    def add_output(self, name: str, tensor: torch.Tensor, location: Location) -> None:
        arguments = self.flow.encode((tensor,), {})
        op = self.new_op("output", arguments, location, kind="output")
        op.name = name
        self.fill(
            op, tensor, arguments, Invocation(torch.ops.aten.alias, arguments.args, {}), rules=()
        )
        source = op.args[0]
        parent = self.saver.slots.get(source.op) if source.op is not None else None
        unchanged = not source.writes and not arguments.operands[0][2].untracked
        if parent and unchanged and op.index in self.saver.slots and not parent.missing:
            self.saver.slots[op.index].drop("unsaved")
            self.saver.slots[op.index] = parent

    def before_write(self, tensor: torch.Tensor) -> Binding:
        binding = self.flow.lookup(tensor)
        if isinstance(tensor, nn.Parameter):
            # A waiting op may yet have to look at the parameter for the cause of its NaN.
            self.watch.flush()
        self.watch.protect(binding.memory)
        self.saver.before_write(tensor, binding)
        return binding

    def expose(self, tensor: torch.Tensor) -> None:
        """Code that we cannot see may write to this tensor's memory, or free it."""
        memory = memory_of(value_of(tensor))
        if self.lent:
            self.watch.flush()
        self.watch.protect(memory)
        self.saver.keeper.protect(memory)

    def escape(self, tensor: torch.Tensor) -> list[int]:
        """Note that the tensor's value left the graph, and return the ops that made it."""
        ops = self.flow.encode((tensor,), {}).parents if self.flow.known(tensor) else []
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
            name = self.names.pop(id(tensor), "")
            if self.open_ended and not name and not isinstance(tensor, nn.Parameter):
                self.add_input("tensor", tensor, NOWHERE, rules=())
                return self.flow.bindings[id(tensor)]
            index = inventory.add_constant(tensor, name)
        memory = memory_of(tensor if type(tensor) in ORDINARY else value_of(tensor))
        binding = Binding(weakref.ref(tensor), None, index, memory, len(self.ops) - 1)
        self.flow.bindings[id(tensor)] = binding
        # FSDP lends a module its whole weight for one call; only the shard is there to keep.
        if inventory.params[index].placements and type(tensor) is nn.Parameter:
            self.lent[index] = memory
        else:
            self.saver.save_param(index, tensor, memory)
        if self.gradients:
            self.gradients.watch_param(index, inventory.params[index], tensor)
        return binding

    def _rewrapped(self, tensor: torch.Tensor) -> Binding | None:
        """No mode sees `nn.Parameter(x)` or `x.as_subclass(...)`, but they keep the memory."""
        value = value_of(tensor)
        memory = memory_of(value)
        filled, viewed = self.flow.filled.get(memory), self.flow.viewed.get(memory)
        if memory is None or filled is None:
            return None
        for binding in (viewed, filled) if viewed and viewed.since > filled.since else (filled,):
            assert binding.op is not None
            op, source = self.ops[binding.op], binding.ref()
            if (op.shape, op.dtype) == (value.shape, name_of(value.dtype)) and (
                source is None or geometry_of(value_of(source)) == geometry_of(value)
            ):
                return self.flow.share(tensor, binding)
        return None
