"""Gradients of recorded values, read by hooks while autograd does its usual backward pass.

A hook sits on the autograd node that made a value, so a later in-place op does not disturb it.
A few adjoints never exist as one tensor inside autograd: those of a view whose memory is written
later, of an op that hands back its operand, and of the ops in a reentrant checkpoint.
`analysis.adjoints` works those out afterwards.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle, unserializable_hook

from torchlens_nb.capture.tensors import value_of
from torchlens_nb.records.errors import UsageError
from torchlens_nb.records.schema import Backward, Gradient, OpRecord, ParamRecord
from torchlens_nb.records.torch_private import base_of, version_of
from torchlens_nb.records.values import Slot, ValueKind

T = TypeVar("T")
Keep = Callable[[ValueKind, int, torch.Tensor], Slot | None]
Key = tuple[ValueKind, int]
# A norm and a count of non-finite cells; they stay on an accelerator until the capture ends.
Size = tuple[float, float] | torch.Tensor


class _Track(torch.autograd.Function):
    """The same memory, tracked by autograd. It is no leaf, so the model may still write to it."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        return None, None


def differentiable(tensor: torch.Tensor) -> torch.Tensor:
    """What to hand the model in place of an input, so that a plain float input gets a gradient."""
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if tensor.requires_grad or not (plain and tensor.is_floating_point()):
        return tensor
    source = tensor.clone() if tensor.is_inference() else tensor
    anchor = torch.zeros((), requires_grad=True)
    tracked: torch.Tensor = _Track.apply(anchor, source)  # type: ignore[no-untyped-call]
    return tracked


class GradientCapture:
    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._hooks: dict[Key | Node, RemovableHandle] = {}
        self._seen: dict[Key, tuple[OpRecord | ParamRecord, Slot | None, Size]] = {}
        self._seeds: list[int] | None = None
        # Where `run` stops: inputs, parameters and leaves that the model made itself.
        self._ends: list[GradientEdge] = []
        # Results inside a custom function, with the node they had then, by the tensor's id.
        self._pending: dict[int, tuple[OpRecord, weakref.ref[torch.Tensor], Node | None]] = {}
        self._input_views: list[tuple[Key, torch.Tensor, int | None]] = []
        self._active = False
        # Whether code other than torch's gets hold of the gradients, and so may write to them.
        self._shared = False

    def watch(self, op: OpRecord, tensor: torch.Tensor) -> None:
        if op.autograd_function and not torch.is_grad_enabled():
            self._pending[id(tensor)] = (op, weakref.ref(tensor), tensor.grad_fn)
            self._shared = True
            op.requires_grad = False
        elif tensor.grad_fn is None and op.aliases is not None and _is_untracked_view(op):
            op.requires_grad = False
        elif tensor.requires_grad:
            self._hook_op(op, tensor)

    def watch_param(self, index: int, record: ParamRecord, tensor: torch.Tensor) -> None:
        if tensor.requires_grad:
            self._add_end(tensor)
            self._hook(("param_grad", index), record, tensor)

    def poll(self) -> None:
        """Hooks what custom functions have returned: it gets its node only once they are over."""
        for key, (op, reference, node) in list(self._pending.items()) if self._pending else ():
            tensor = reference()
            if tensor is None:
                del self._pending[key]
            elif tensor.grad_fn is not node:
                del self._pending[key]
                op.requires_grad = True
                self._hook(("op_grad", op.index), op, tensor)

    def run(self, loss: torch.Tensor, seed: int) -> None:
        """Differentiates `loss` and leaves every `.grad` as it is."""
        if not loss.requires_grad:
            raise UsageError(
                "backward= needs a scalar that depends on a parameter or a float input, but this "
                "one has no gradient; look for integer inputs, detach, no_grad or frozen "
                "parameters"
            )
        if self._shared:
            # A custom function may call backward itself, which `autograd.grad` does not allow.
            for node in _accumulators([get_gradient_edge(loss), *self._ends]):
                self._hooks[node] = node.register_prehook(lambda grads: (None,))
            self._during(lambda: loss.backward(retain_graph=True), [seed])
        else:
            ends = self._ends or [get_gradient_edge(loss)]
            self._during(lambda: torch.autograd.grad(loss, ends, allow_unused=True), [seed])

    def observe(self, call: Callable[[], T], seeds: list[int]) -> T:
        """Makes the user's own call to `backward` or `autograd.grad`."""
        self._shared = True
        return self._during(call, seeds)

    def finish(self) -> Backward | None:
        for hook in self._hooks.values():
            hook.remove()
        for key, view, version in self._input_views:
            if version_of(view) != version:
                self._seen.pop(key, None)  # Its hook missed the uses since the write.
        on_device = [size for _, _, size in self._seen.values() if isinstance(size, torch.Tensor)]
        fetched = iter(
            torch.stack([size.to(on_device[0].device) for size in on_device]).tolist()
            if on_device
            else ()
        )
        for record, _, size in self._seen.values():
            record.grad = as_gradient(next(fetched) if isinstance(size, torch.Tensor) else size)
        for held in (self._hooks, self._seen, self._ends, self._pending, self._input_views):
            held.clear()
        return None if self._seeds is None else Backward(tuple(dict.fromkeys(self._seeds)))

    def _during(self, call: Callable[[], T], seeds: list[int]) -> T:
        self.poll()
        self._seeds = [*(self._seeds or ()), *seeds]
        self._active = True
        try:
            return call()
        finally:
            self._active = False

    def _add_end(self, tensor: torch.Tensor) -> None:
        with torch.enable_grad():
            self._ends.append(get_gradient_edge(tensor))

    def _hook_op(self, op: OpRecord, tensor: torch.Tensor) -> None:
        key: Key = ("op_grad", op.index)
        base = base_of(tensor)
        if op.kind == "input" or tensor.is_leaf:
            self._add_end(tensor)
            if base is not None and base.requires_grad:
                self._add_end(base)
                self._input_views.append((key, tensor, version_of(tensor)))
        if base is None or not _speaks_for_base(op, tensor, base):
            self._hook(key, op, tensor)
            return
        # A write to a view is a write to its base for autograd, which then bypasses the view.
        strides = base.stride()
        window = tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset()

        def cut(grad: torch.Tensor) -> torch.Tensor:
            if grad.stride() != strides:
                grad = grad.new_empty_strided(grad.shape, strides).copy_(grad)
            return grad.as_strided(window[0], window[1], window[2] + grad.storage_offset())

        self._hook(key, op, base, cut)

    def _hook(
        self,
        key: Key,
        record: OpRecord | ParamRecord,
        tensor: torch.Tensor,
        cut: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        def receive(grad: torch.Tensor | None) -> None:
            if self._active and grad is not None:
                self._receive(key, record, cut(value_of(grad)) if cut else value_of(grad))

        if key in self._hooks:
            self._hooks[key].remove()  # An intervention has replaced the op's result.
        # Unmarked, the hook would make `torch.save` of the tensor warn.
        self._hooks[key] = tensor.register_hook(unserializable_hook(receive))

    def _receive(self, key: Key, record: OpRecord | ParamRecord, grad: torch.Tensor) -> None:
        """Keeps one gradient. Those of several backward passes add up, as `.grad` does."""
        if key not in self._seen:
            kept = self._keep(*key, grad.clone() if self._shared else grad)
            self._seen[key] = record, kept, measure(grad)
            return
        _, slot, before = self._seen[key]
        if slot and not slot.missing:
            total = slot.get().to(grad.device) + grad
            self._seen[key] = record, self._keep(*key, total), measure(total)
        else:
            # Without the earlier value, the norm of the sum is unknown.
            size = torch.maximum(torch.as_tensor(before), torch.as_tensor(measure(grad)))
            size[0] = math.nan
            self._seen[key] = record, None, size


def measure(grad: torch.Tensor) -> Size:
    """The norm of the finite cells and the number of others, without waiting for a device."""
    if grad.is_meta:
        return math.nan, 0
    if grad.layout != torch.strided or grad.is_nested:
        grad = (grad.coalesce() if grad.is_sparse else grad).values()
    if grad.is_complex():
        grad = grad.abs()
    if grad.is_cpu and grad.dtype in (torch.float32, torch.float64):
        # Row by row, because one running sum over millions of cells loses digits.
        rows = torch.linalg.vector_norm(grad, dim=-1) if grad.numel() > 1 << 16 else grad
        if 1e-15 < (quick := float(torch.linalg.vector_norm(rows))) < math.inf:
            return quick, 0
    finite = grad.isfinite()
    wide = torch.float64 if grad.is_cpu or grad.dtype == torch.float64 else torch.float32
    norm = torch.linalg.vector_norm(grad.where(finite, 0), dtype=wide)
    others = grad.numel() - finite.sum()
    return (float(norm), int(others)) if grad.is_cpu else torch.stack([norm, others]).float()


def as_gradient(size: Size) -> Gradient:
    norm = float(size[0])
    return Gradient(norm if math.isfinite(norm) else None, int(size[1]))


def _is_untracked_view(op: OpRecord) -> bool:
    """A view made under `no_grad` claims to require grad, but none passes through it."""
    return not (torch.is_grad_enabled() or op.returns_operand or op.mutates is not None)


def _speaks_for_base(op: OpRecord, view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether the op wrote these cells of the base, or made the base itself, as `linear` does."""
    if op.kind != "op" or base.grad_fn is None or base.dtype != view.dtype or view.is_nested:
        return False
    made_it = op.aliases is None and not op.returns_operand and view.numel() == base.numel()
    return not op.placements and (op.mutates is not None or made_it)


def _accumulators(edges: list[GradientEdge]) -> list[Node]:
    """The nodes behind these edges that would add to some tensor's `.grad`."""
    seen = {edge.node for edge in edges}
    stack = list(seen)
    while stack:
        fresh = {node for node, _ in stack.pop().next_functions if node is not None} - seen
        seen |= fresh
        stack += fresh
    return [node for node in seen if node.name() == "torch::autograd::AccumulateGrad"]
