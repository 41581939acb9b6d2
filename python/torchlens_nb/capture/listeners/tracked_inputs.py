"""With `backward=`, float inputs get gradients although they require none.

That must change nothing else. So this module knows which part of autograd's graph exists only
because of the tracking, and makes a call again without it when the tracking made the call fail.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.graph import Node

from torchlens_nb.observe.observer import Call, Listener
from torchlens_nb.ops.functions import Role
from torchlens_nb.rerun.invoke import results_of, substitute

# torch's refusals that concern tensors which require gradients.
_ABOUT_AUTOGRAD = re.compile("requires?[ _]grad|differentiation|modified inplace|graph leaves")


class _Track(torch.autograd.Function):
    """The same memory, tracked by autograd. It is no leaf, so the model may still write to it."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None]:
        return None, None


class InputTracking(Listener):
    def __init__(self) -> None:
        # The one leaf from which all tracked inputs stem; None until there is one.
        self.anchor: torch.Tensor | None = None
        # Why the gradients of the inputs cannot be had after all, or "".
        self.given_up = ""
        # The nodes of tensors whose gradients the model has asked for itself.
        self._asked_for: set[Node] = set()

    def track(self, tensor: torch.Tensor) -> torch.Tensor:
        """What to hand the model in place of an input."""
        plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if tensor.requires_grad or not (plain and tensor.is_floating_point()):
            return tensor
        if self.anchor is None:
            self.anchor = torch.zeros((), requires_grad=True)
        source = tensor.clone() if tensor.is_inference() else tensor
        tracked: torch.Tensor = _Track.apply(self.anchor, source)  # type: ignore[no-untyped-call]
        return tracked

    def added_nodes(self, roots: Iterable[Node]) -> set[Node]:
        """The nodes behind these that a plain run would not have."""
        added: dict[Node, bool] = {}
        stack = [] if self.anchor is None else list(roots)
        while stack:
            node = stack[-1]
            earlier = [source for source, _ in node.next_functions if source is not None]
            if waiting := [source for source in earlier if source not in added]:
                stack += waiting
            elif earlier:
                added[stack.pop()] = node not in self._asked_for and all(map(added.get, earlier))
            else:
                added[stack.pop()] = getattr(node, "variable", None) is self.anchor
        return {node for node, is_added in added.items() if is_added}

    def call_starting(self, call: Call) -> None:
        if call.function.role is Role.REQUIRE_GRAD and call.args[0].grad_fn is not None:
            wanted = call.args[1] if len(call.args) > 1 else call.kwargs.get("requires_grad", True)
            if wanted:
                self._asked_for.add(call.args[0].grad_fn)

    def call_raised(self, call: Call, error: Exception) -> Callable[[], Any] | None:
        if self.anchor is None or not _ABOUT_AUTOGRAD.search(str(error)):
            return None
        operands = results_of((call.args, tuple(call.kwargs.values())), ())
        spoiled = {id(t): t for t in operands if self.given_up and not _has_usable_node(t)}
        operands = [tensor for tensor in operands if id(tensor) not in spoiled]
        nodes = [tensor.grad_fn for tensor in operands if tensor.grad_fn is not None]
        if call.function.role is Role.REQUIRE_GRAD:
            self._asked_for.difference_update(nodes)
        added = self.added_nodes(nodes)
        originals = {id(t): t for t in operands if t.grad_fn in added} | spoiled
        if not originals:
            return None
        if call.function.role is Role.REQUIRE_GRAD:
            self.call_starting(call)
            return lambda: call.args[0] if call.func is torch.Tensor.requires_grad_ else None
        return lambda: self._call_untracked(call, originals)

    def _call_untracked(self, call: Call, originals: dict[int, torch.Tensor]) -> Any:
        detached = {key: tensor.detach() for key, tensor in originals.items()}
        given = (call.args, call.kwargs)
        args, kwargs = substitute(given, lambda t: detached.get(id(t), t), torch.Tensor)
        returned = call.func(*args, **kwargs)
        self.given_up = self.given_up or f"autograd cannot follow them through {call.function.name}"
        # An in-place call hands back the tensor that it was given.
        back = {id(alias): originals[key] for key, alias in detached.items()}
        return substitute(returned, lambda t: back.get(id(t), t), torch.Tensor)


def _has_usable_node(tensor: torch.Tensor) -> bool:
    """Autograd refuses one result of `split` or `chunk` once we have let it be overwritten."""
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return False
    return True
