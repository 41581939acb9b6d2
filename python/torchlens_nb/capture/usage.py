"""Notes what ops do not show: who owns each weight, and which modules are in eval mode."""

from collections.abc import Sequence, Sized
from types import FrameType
from typing import Any

from torch import nn

from torchlens_nb.capture.inventory import Inventory
from torchlens_nb.capture.steps import OptimizerSteps
from torchlens_nb.observe.observer import Args, Kwargs, Listener
from torchlens_nb.records.findings import Usage
from torchlens_nb.records.schema import OpRecord

Spans = list[tuple[int, int]]


class ModuleUsage(Listener):
    """`runs_root` says that the run is a method of the only model, which no hook may announce."""

    def __init__(
        self, models: Sequence[nn.Module], inventory: Inventory, ops: Sized, runs_root: bool
    ) -> None:
        self._ops = ops
        self._models = {id(model): model for model in models}
        self._known = set(inventory.module_index)
        # For running modules, whether each is in eval mode, and whether it runs inside a model.
        # Most modules are in the state of the one that calls them, and get no entry.
        self._stack: list[tuple[nn.Module | None, bool, bool]] = [(None, False, False)]
        # The unknown modules that ran inside a model. The inventory keeps them alive.
        self._strangers: set[int] = set()
        self._in_eval: Spans = []
        self._in_model: Spans = []
        self._since = 0
        if runs_root and models:
            self._stack.append((None, not models[0].training, True))

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        outer, outer_eval, inside = self._stack[-1]
        in_eval = not module.training
        is_unknown = id(module) not in self._known
        if is_unknown and inside:
            self._strangers.add(id(module))
            # `eval()` does not reach a module that no model lists, so it follows its caller.
            in_eval = in_eval or outer_eval
        elif is_unknown:
            self._models[id(module)] = module
            self._known.update(map(id, module.modules()))
        if in_eval != outer_eval or not inside or module is outer:
            self._close_span()
            self._stack.append((module, in_eval, True))

    def module_returned(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        if self._stack[-1][0] is module:
            self._close_span()
            self._stack.pop()

    def module_raised(self, module: nn.Module, args: Args, error: BaseException | None) -> None:
        self.module_returned(module, args, {}, None)

    def leave_root(self) -> None:
        """The traced call has returned, and what follows is the loss."""
        self._close_span()
        del self._stack[1:]

    def _close_span(self) -> None:
        """Ends the range of ops that ran in the present state."""
        start, self._since = self._since, len(self._ops)
        for spans, applies in zip(
            (self._in_eval, self._in_model), self._stack[-1][1:], strict=True
        ):
            if applies and spans and spans[-1][1] == start:
                spans[-1] = (spans[-1][0], self._since)
            elif applies and start < self._since:
                spans.append((start, self._since))

    def finish(self, inventory: Inventory, ops: Sequence[OpRecord], steps: OptimizerSteps) -> Usage:
        self.leave_root()
        # FSDP and `functional_call` put other tensors in the place of a module's own for a while.
        listed = {
            index
            for module, record in zip(inventory.objects, inventory.modules, strict=True)
            if id(module) in self._known
            for index in record.params
        }
        strays = {
            index
            for index, param in enumerate(inventory.params)
            if index not in listed and param.kind == "parameter" and param.requires_grad
        }
        if strays:
            owned = {id(param) for model in self._models.values() for param in model.parameters()}
            strays = {index for index in strays if id(inventory.tensors[index]) not in owned}
        spans = self._in_model if strays else ()
        used = {arg.param for start, stop in spans for op in ops[start:stop] for arg in op.args}
        # No op reads the weights of a layer that `forward` makes, only the ops that filled them.
        for module, record in zip(inventory.objects, inventory.modules, strict=True):
            used.update(record.params if id(module) in self._strangers else ())
        self._models.clear()
        return Usage(tuple(sorted(strays & used)), tuple(self._in_eval), *steps.finish())
