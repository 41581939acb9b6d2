"""Follows a run and knows, at each moment, which module call or torch call is at work.

Those calls are the run's steps. A profile runs the model several times and records only the first
run, so each later run keeps just the names of its steps, by which they are matched to the records.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from difflib import SequenceMatcher
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from torchlens_nb.capture.functions import Role
from torchlens_nb.capture.inventory import type_name
from torchlens_nb.capture.invoke import results_of
from torchlens_nb.capture.observer import Args, Call, Kwargs, Listener
from torchlens_nb.records.schema import CallRecord, Document, OpRecord
from torchlens_nb.records.torch_private import next_node_number, number_of_node

Record = OpRecord | CallRecord
ROOT = 0
# The name of a module's step ends in this, which no function's name does.
_MODULE = "()"


class Steps(Listener):
    """A subclass learns from `switched` that another step is at work."""

    def __init__(self, root: object) -> None:
        # The name is "" for the root, and for a torch call that would not be recorded as an op.
        self.names = [""]
        # The module call around each step.
        self.parents = [ROOT]
        self.current = ROOT
        self.in_backward = False
        self._root = root
        self._open = [ROOT]
        # Autograd numbers its nodes as it makes them. These are the next number and the step at
        # each switch of the forward pass, which tell the step that made any node.
        self._node_numbers = [next_node_number()]
        self._makers = [ROOT]
        # The steps that ran with gradients off, by the number of the last node before them.
        self._without_grad: dict[int, list[int]] = defaultdict(list)
        self._node_hooks = ExitStack()

    def switched(self) -> None:
        """`current` or `in_backward` has just been set."""

    def backward_starting(self) -> None:
        """A backward pass is about to be prepared. The work until the next switch is ours."""

    def backward_ended(self) -> None:
        """A backward pass has returned or raised."""

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        is_root = module is self._root and self._open[-1] == ROOT
        self._open.append(ROOT if is_root else self._add(type_name(module) + _MODULE))
        self._switch(self._open[-1])

    def module_returned(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        self._leave_module()

    def module_raised(self, module: nn.Module, args: Args, error: BaseException | None) -> None:
        self._leave_module()

    def call_starting(self, call: Call) -> None:
        if call.function.role is Role.BACKWARD:
            self.backward_starting()
            self._hook_nodes(results_of(call.args[:1], ()))
            self._switch_in_backward(self._open[-1])
        else:
            self._switch(self._add(call.function.name))

    def call_returned(self, call: Call, returned: Any) -> Any:
        step = self.current
        if self.in_backward:
            self._end_backward()
        else:
            self._switch(self._open[-1])
            if not _is_an_op(call, returned):
                self.names[step] = ""
        return returned

    def call_raised(self, call: Call, error: Exception) -> None:
        if self.in_backward:
            self._end_backward()
        else:
            self._switch(self._open[-1])

    def is_module(self, step: int) -> bool:
        return step == ROOT or self.names[step].endswith(_MODULE)

    def inside_custom_function(self, node_number: int) -> int | None:
        """The step that stands for a custom autograd function, whose node precedes its work.

        That is its last op, or its only module, as in a reentrant checkpoint.
        """
        inside = [step for step in self._without_grad.get(node_number, ()) if self.names[step]]
        outermost = [step for step in inside if self.parents[step] == self.parents[inside[0]]]
        if len(outermost) > 1 and any(map(self.is_module, outermost)):
            return None
        return outermost[-1] if outermost else None

    def records_in(self, document: Document) -> list[Record]:
        """The record of each step. One that was not recorded counts for the call around it."""
        recorded = _recorded_steps(document)
        named = [step for step, name in enumerate(self.names) if name]
        pairs = _pair_up([self.names[step] for step in named], [name for name, _ in recorded])
        matched = {named[ours]: recorded[theirs][1] for ours, theirs in pairs}
        records: list[Record] = [document.calls[0]]
        for step in range(1, len(self.names)):
            records.append(matched.get(step) or records[self.parents[step]])
        return records

    def _add(self, name: str) -> int:
        step = len(self.names)
        self.names.append(name)
        self.parents.append(self._open[-1])
        if not torch.is_grad_enabled():
            self._without_grad[next_node_number() - 1].append(step)
        return step

    def _leave_module(self) -> None:
        if len(self._open) > 1:
            self._open.pop()
        self._switch(self._open[-1])

    def _switch(self, step: int) -> None:
        self._node_numbers.append(next_node_number())
        self._makers.append(step)
        self.current = step
        self.switched()

    def _switch_in_backward(self, step: int) -> None:
        self.current, self.in_backward = step, True
        self.switched()

    def _end_backward(self) -> None:
        self.in_backward = False
        self.backward_ended()
        self._node_hooks.close()
        self._switch(self._open[-1])

    def _hook_nodes(self, seeds: list[torch.Tensor]) -> None:
        """Have each node of the backward pass switch to the forward step that made it."""
        pending = [(seed.grad_fn, self._open[-1]) for seed in seeds]
        seen: set[Node | None] = {None}
        while pending:
            node, reader = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                step = self._maker_of(node, reader)
                self._node_hooks.enter_context(node.register_prehook(self._hook_for(step)))
                pending += [(earlier, step) for earlier, _ in node.next_functions]

    def _hook_for(self, step: int) -> Callable[[object], None]:
        return lambda gradients: self._switch_in_backward(step)

    def _maker_of(self, node: Node, reader: int) -> int:
        number = number_of_node(node)
        # A node that adds to a `.grad`, or one from before the run, counts for the op that read it.
        if not self._node_numbers[0] <= number < next_node_number():
            return reader
        step = self._makers[bisect_right(self._node_numbers, number) - 1]
        return (self.is_module(step) and self.inside_custom_function(number)) or step


def _is_an_op(call: Call, returned: object) -> bool:
    if call.function.role is not Role.OP:
        return False
    if type(returned) is torch.Tensor or call.function.written(call.args, call.kwargs):
        return True
    # As in `weight.to(weight.dtype)`, a parameter that is handed back is no op.
    return not isinstance(returned, nn.Parameter) and bool(results_of(returned, ()))


def _recorded_steps(document: Document) -> list[tuple[str, Record]]:
    """The module calls and the torch calls of the recorded run, in the order of their start."""
    calls: list[tuple[int, str, Record]] = [
        (call.start, document.modules[call.module].type + _MODULE, call)
        for call in document.calls[1:]
    ]
    ops: list[tuple[int, str, Record]] = [
        (op.index, op.func, op)
        for op in document.ops
        if op.kind not in ("input", "output") and not op.result
    ]
    # The sort is stable, so a call stays before its first op.
    return [(name, record) for _, name, record in sorted([*calls, *ops], key=lambda it: it[0])]


def _pair_up(ours: list[str], theirs: list[str]) -> list[tuple[int, int]]:
    """The positions of the names that match, in order. Most runs have the very same names."""
    if ours == theirs:
        return [(position, position) for position in range(len(ours))]
    # The exact search is quadratic, so in a long run it starts from the rare names alone.
    matcher = SequenceMatcher(None, ours, theirs, autojunk=len(theirs) > 5_000)
    blocks = matcher.get_matching_blocks()
    return [(block.a + at, block.b + at) for block in blocks for at in range(block.size)]
