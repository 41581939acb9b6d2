"""Follows each backward pass node by node, so that a failure in it can be laid at an op.

torch says neither which node raised nor, for a checkpoint that it recomputes, on what operands.
"""

import sys
import traceback
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from msgspec import Struct
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.internals.torch_private import next_node_number, number_of_node
from torchlens_nb.ops.functions import Role, describe
from torchlens_nb.records.schema import Arg, OpRecord, Shape, Source
from torchlens_nb.rerun.invoke import results_of
from torchlens_nb.tensors.facts import name_of, value_of

CHECKPOINT_FILE = torch.utils.checkpoint.__file__
ACCUMULATOR = "torch::autograd::AccumulateGrad"


class TensorType(NamedTuple):
    dtype: str
    shape: Shape | None
    device: str


class RecomputedCall(Struct):
    func: str
    source: Source | None
    operands: list[TensorType]
    # The weights among the operands, which tell one layer from its like.
    params: set[int]
    # None when the call raised.
    results: list[TensorType] | None = None


class BackwardPass(Struct):
    # How many ops had run before it, and the line that started it.
    start: int
    source: Source | None
    seeds: list[int]
    # By op, the attribute of a module that held its result when the pass ended.
    holders: dict[int, str] = {}


class RunningNode(Struct):
    """The node of autograd's graph that was started last."""

    name: str
    is_custom: bool
    # The op that made it, or else the tensor from before the capture whose graph it is part of.
    op: int | None
    behind: Arg | None
    recomputed: list[RecomputedCall]


def nodes_behind(roots: Iterable[Node | None]) -> set[Node]:
    """These nodes, and all to which they send gradients."""
    stack = [node for node in roots if node is not None]
    seen = set(stack)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                stack.append(node)
    return seen


def node_of(tensor: torch.Tensor) -> Node | None:
    """Autograd refuses to tell for a view from `no_grad` whose base has been written since."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


class BackwardPasses(OpListener):
    def __init__(self, recorder: Recorder) -> None:
        self.passes: list[BackwardPass] = []
        # What the last of them raised.
        self.error: BaseException | None = None
        self._recorder = recorder
        self._first_node = next_node_number()
        # The tensors that came into the capture with a graph of their own.
        self._outside: dict[Arg, Node] = {}
        self._hooks: list[RemovableHandle] = []
        self._running: Node | None = None
        self._recomputation = _Recomputation(recorder)

    def input_added(self, op: OpRecord, tensor: torch.Tensor) -> None:
        if (node := node_of(tensor)) is not None:
            self._outside[Arg("", op=op.index)] = node

    def param_found(self, index: int, tensor: torch.Tensor, memory: int | None) -> None:
        if (node := node_of(tensor)) is not None:
            self._outside[Arg("", param=index)] = node

    def start(self, losses: list[torch.Tensor], seeds: list[int], source: Source | None) -> None:
        self.passes.append(BackwardPass(len(self._recorder.ops), source, seeds))
        self._running = self.error = None
        for node in nodes_behind(map(node_of, losses)):
            self._hooks.append(node.register_prehook(partial(self._node_starting, node)))

    def _node_starting(self, node: Node, gradients: object) -> None:
        self._running = node
        self._recomputation.calls.clear()
        if node.name() != ACCUMULATOR:
            # Autograd runs each node under a copy of the modes, so this one ends with the node.
            self._recomputation.__enter__()  # type: ignore[no-untyped-call]

    def end(self, error: BaseException | None) -> None:
        self.remove_hooks()
        self.error = error if self.passes else None
        if error is None and self.passes:
            self._running = None
            self.passes[-1].holders = self._holders()

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _holders(self) -> dict[int, str]:
        """The next step often replaces the attribute that it reads, so this cannot wait."""
        inventory, known = self._recorder.inventory, self._recorder.flow.known
        return {
            binding.op: f"{record.address}.{name}".removeprefix(".")
            for record, module in zip(inventory.modules, inventory.objects, strict=True)
            for name, value in getattr(module, "__dict__", {}).items()
            if type(value) is torch.Tensor and (binding := known(value)) and binding.op is not None
        }

    def running_node(self) -> RunningNode | None:
        node, ops = self._running, self._recorder.ops
        if node is None:
            return None
        behind = next(
            (arg for arg, fn in self._outside.items() if node in nodes_behind([fn])), None
        )
        op = bisect_right(self._recorder.node_numbers, number := number_of_node(node))
        made_here = behind is None and number >= self._first_node and op < len(ops)
        return RunningNode(
            node.name(),
            isinstance(node, BackwardCFunction),
            op if made_here and ops[op].kind in ("op", "opaque") else None,
            behind,
            self._recomputation.calls,
        )


class _Recomputation(TorchFunctionMode):
    """Notes the calls that a checkpoint makes again while one node runs."""

    def __init__(self, recorder: Recorder) -> None:
        self.calls: list[RecomputedCall] = []
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        function, frame = describe(func), sys._getframe(1)
        if function.role is Role.BACKWARD:
            # A reentrant checkpoint is past its recomputation.
            self.calls.clear()
        if function.role is not Role.OP or not _is_recomputing(frame):
            return func(*args, **kwargs)
        recorder = self._recorder
        given = args[::-1] if function.reflected else args
        operands = results_of((given, tuple(kwargs.values())), ())
        params = {recorder.inventory.param_index.get(id(each), -1) for each in operands} - {-1}
        source = recorder.locator.locate(frame, frame).source
        call = RecomputedCall(function.name, source, [*map(_type_of, operands)], params)
        self.calls.append(call)
        returned = func(*args, **kwargs)
        call.results = [*map(_type_of, results_of(returned, ()))]
        return returned


def _is_recomputing(frame: FrameType) -> bool:
    """Whether the call comes from the checkpointed function, and not from the checkpoint itself."""
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return next(files) != CHECKPOINT_FILE and CHECKPOINT_FILE in files


def _type_of(tensor: torch.Tensor) -> TensorType:
    value = value_of(tensor) if hasattr(tensor, "placements") else tensor
    shape = None if value.is_nested else tuple(value.shape)
    return TensorType(name_of(value.dtype), shape, name_of(value.device))
