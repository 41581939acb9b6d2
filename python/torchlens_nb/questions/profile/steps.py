"""Follows a run and knows, at each moment, which module call or torch call is at work.

Those calls are the run's steps. A profile runs the model several times and records only the first
run, so each later run keeps just the names of its steps, by which they are matched to the records.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from torchlens_nb.capture.inventory import type_name
from torchlens_nb.internals.torch_private import next_node_number, number_of_node
from torchlens_nb.observe.observer import Args, Call, Kwargs, Listener
from torchlens_nb.ops.functions import Role
from torchlens_nb.questions.profile.matching import MODULE_MARK
from torchlens_nb.rerun.invoke import results_of

ROOT = 0


class StepListener(Listener):
    """A subclass learns from `switched` that another step is at work.

    root: the module that the recorded run takes for its root, if any.
    stored: the parameters, buffers and constants that the recorded run found.
    """

    def __init__(self, root: object, stored: Iterable[torch.Tensor]) -> None:
        # The name is "" for the root, and for a torch call that would not be recorded as an op.
        self.names = [""]
        # The module call around each step.
        self.parents = [ROOT]
        self.current = ROOT
        self.in_backward = False
        self._root = root
        self._stored = set(map(id, stored))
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

    def leaf_found(self, tensor: torch.Tensor) -> None:
        """The coming backward pass may add to this tensor's `.grad`."""

    def backward_ended(self) -> None:
        """A backward pass has returned or raised."""

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        is_root = module is self._root and self._open[-1] == ROOT
        self._open.append(ROOT if is_root else self._add(type_name(module) + MODULE_MARK))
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
            if not self._is_an_op(call, returned):
                self.names[step] = ""
        return returned

    def call_raised(self, call: Call, error: Exception) -> None:
        if self.in_backward:
            self._end_backward()
        else:
            self._switch(self._open[-1])

    def is_module(self, step: int) -> bool:
        return step == ROOT or self.names[step].endswith(MODULE_MARK)

    def inside_custom_function(self, node_number: int) -> int | None:
        """The step that stands for a custom autograd function, whose node precedes its work.

        That is its last op, or its only module, as in a reentrant checkpoint.
        """
        inside = [step for step in self._without_grad.get(node_number, ()) if self.names[step]]
        outermost = [step for step in inside if self.parents[step] == self.parents[inside[0]]]
        if len(outermost) > 1 and any(map(self.is_module, outermost)):
            return None
        return outermost[-1] if outermost else None

    def _is_an_op(self, call: Call, returned: object) -> bool:
        if call.function.role is not Role.OP:
            return False
        if call.function.written(call.args, call.kwargs):
            return True
        # As in `weight.to(weight.dtype)`, a weight that is only handed back is no op.
        return id(returned) not in self._stored and bool(results_of(returned, ()))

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
                if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                    self.leaf_found(leaf)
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
