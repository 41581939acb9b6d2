"""Gradients of recorded values, read by hooks while autograd does its usual backward pass.

A hook sits on the autograd node that made a value, so a later in-place op does not disturb it.
A few adjoints never exist as one tensor inside autograd: those of a view whose memory is written
later, of an op that hands back its operand, and of the ops in a reentrant checkpoint.
`analysis.adjoints` works those out afterwards.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle, unserializable_hook

from torchlens_nb.capture.gradient_sizes import GradientSizes
from torchlens_nb.capture.listeners.backward import ACCUMULATOR, nodes_behind
from torchlens_nb.capture.listeners.tracked_inputs import InputTracking
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.errors import TorchLensError, UsageError
from torchlens_nb.internals.torch_private import base_of, version_of
from torchlens_nb.observe.observer import Call, Listener
from torchlens_nb.records.schema import Backward, Gradient, OpRecord, ParamRecord
from torchlens_nb.records.values import Slot, ValueKind
from torchlens_nb.tensors.facts import value_of

Keep = Callable[[ValueKind, int, torch.Tensor], Slot | None]
Key = tuple[ValueKind, int]


class GradientListener(Listener, OpListener):
    def __init__(self, recorder: Recorder, keep: Keep) -> None:
        self._recorder = recorder
        self._keep = keep
        self._thread = threading.get_ident()
        self._hooks: dict[Key | tuple[Node, str], RemovableHandle] = {}
        # Each gradient has one size, or one for each backward pass if their sum is not known.
        self._seen: dict[Key, tuple[OpRecord | ParamRecord, Slot | None, list[Gradient]]] = {}
        self._sizes = GradientSizes()
        self._seeds: list[int] | None = None
        self._tracked: tuple[int, ...] = ()
        # Where `run` stops: inputs, parameters and leaves that the model made itself.
        self._ends: list[GradientEdge] = []
        # The node of each hooked op, by the op's position.
        self._nodes: dict[int, Node | None] = {}
        # Results inside a custom function, with the node they had then, by the tensor's id.
        self._pending: dict[int, tuple[OpRecord, weakref.ref[torch.Tensor], Node | None]] = {}
        self._input_views: list[tuple[Key, torch.Tensor, int | None]] = []
        # The trainable parameters that no recorded op has read.
        self._unread: set[int] = set()
        self._made_elsewhere: list[OpRecord | ParamRecord] = []
        self._active = False
        self._by_user = False
        # How many nodes are running that a plain backward pass would never reach.
        self._inside_added = 0
        # A custom function gets hold of gradients, and may write to them or call backward itself.
        self._has_custom_function = False

    def op_returned(self, op: OpRecord, tensor: torch.Tensor) -> None:
        if (op.requires_grad or op.autograd_function) and op.kind != "output":
            self._follow(op, tensor)

    def requires_grad_set(self, op: OpRecord, tensor: torch.Tensor) -> None:
        if not op.requires_grad:
            op.requires_grad = True
            self._follow(op, tensor)

    def _follow(self, op: OpRecord, tensor: torch.Tensor) -> None:
        if op.autograd_function and not torch.is_grad_enabled():
            self._pending[id(tensor)] = (op, weakref.ref(tensor), tensor.grad_fn)
            self._has_custom_function = True
            op.requires_grad = False
        elif tensor.grad_fn is None and op.aliases is not None and _is_untracked_view(op):
            op.requires_grad = False
        elif tensor.requires_grad:
            self._hook_op(op, tensor)

    def param_found(self, index: int, tensor: torch.Tensor, memory: int | None) -> None:
        self._unread.discard(index)
        if tensor.requires_grad:
            self._add_end(tensor)
            self._hook(("param_grad", index), self._recorder.inventory.params[index], tensor)

    def call_starting(self, call: Call) -> None:
        if self._pending:
            self._hook_pending()

    def _hook_pending(self) -> None:
        """Hook what custom functions have returned: it gets its node only once they are over."""
        for key, (op, reference, node) in list(self._pending.items()):
            tensor = reference()
            if tensor is None:
                del self._pending[key]
            elif tensor.grad_fn is not node:
                del self._pending[key]
                op.requires_grad = True
                self._hook(("op_grad", op.index), op, tensor)

    def backward_starting(self, seeds: list[int]) -> None:
        self._prepare(seeds)
        self._active = self._by_user = True

    def backward_ended(self) -> None:
        self._active = False
        # The user's code may go on to write to the gradients that are waiting.
        self._read_sizes()

    def _read_sizes(self) -> None:
        try:
            self._sizes.read()
        except Exception as error:
            self._note_unchecked(error)

    def _note_unchecked(self, error: Exception) -> None:
        self._recorder.notice(
            "check_failed",
            f"Reading a gradient failed with {type(error).__name__}, so it was not checked. The "
            "run went on.",
        )

    def _prepare(self, seeds: list[int]) -> None:
        self._hook_pending()
        self._seeds = [*(self._seeds or ()), *seeds]
        # Code on another thread may have used a parameter, which then does get a gradient.
        inventory = self._recorder.inventory
        for index, tensor in enumerate(inventory.tensors):
            unhooked = ("param_grad", index) not in self._hooks
            if unhooked and type(tensor) is torch.nn.Parameter and tensor.requires_grad:
                self.param_found(index, tensor, None)
                self._unread.add(index)

    def run(self, loss: torch.Tensor, seed: int, tracking: InputTracking) -> None:
        """Differentiate `loss`, and leave every `.grad` as it is."""
        if not loss.requires_grad:
            raise UsageError(
                "backward= needs a scalar that depends on a parameter or a float input, but this "
                "one has no gradient; look for integer inputs, detach, no_grad or frozen "
                "parameters"
            )
        self._prepare([seed])
        roots = [get_gradient_edge(loss).node, *(end.node for end in self._ends)]
        added = tracking.added_nodes(roots)
        ops = self._recorder.ops
        self._tracked = tuple(
            index
            for index, node in self._nodes.items()
            if ops[index].kind == "input" and node in added
        )
        plain_ends = [end for end in self._ends if end.node not in added]
        may_try_again = bool(added and plain_ends) and roots[0] not in added
        self._active = True
        try:
            if not tracking.given_up:
                try:
                    self._differentiate(loss, roots, added, keep_graph=may_try_again)
                    return
                except RuntimeError as error:
                    if not may_try_again or not _succeeds(lambda: self._redo(loss, plain_ends)):
                        raise
                    tracking.given_up = f"autograd raised {type(error).__name__} on the way there"
            elif may_try_again:
                self._differentiate(loss, roots, added, ends=plain_ends)
            else:
                raise UsageError(
                    "backward= has nothing to differentiate: the loss depends on no trainable "
                    f"parameter, and as for the inputs, {tracking.given_up}"
                )
            self._leave_out_inputs(added, tracking.given_up)
        finally:
            self._active = False

    def _differentiate(
        self,
        loss: torch.Tensor,
        roots: list[Node],
        added: set[Node],
        ends: list[GradientEdge] | None = None,
        keep_graph: bool = False,
    ) -> None:
        if not self._has_custom_function:
            ends = ends or self._ends or [get_gradient_edge(loss)]
            torch.autograd.grad(loss, ends, allow_unused=True, retain_graph=keep_graph)
            return
        # A custom function may call backward itself, which `autograd.grad` does not allow.
        for node in accumulators_behind(roots):
            self._hooks[node, "before"] = node.register_prehook(lambda grads: (None,))
        # A reentrant checkpoint gives its weights gradients only if an input of it requires one.
        for node in added:
            if isinstance(node, BackwardCFunction):
                self._hooks[node, "before"] = node.register_prehook(partial(self._count_added, 1))
                self._hooks[node, "after"] = node.register_hook(partial(self._count_added, -1))
        loss.backward(retain_graph=True)

    def _count_added(self, change: int, *gradients: object) -> None:
        self._inside_added += change

    def _redo(self, loss: torch.Tensor, ends: list[GradientEdge]) -> None:
        self._forget(list(self._seen))
        self._inside_added = 0
        torch.autograd.grad(loss, ends, allow_unused=True)

    def _leave_out_inputs(self, added: set[Node], reason: str) -> None:
        """Without the whole way back to the inputs, what arrived on that way may be only a part."""
        tracked = [index for index, node in self._nodes.items() if node in added]
        self._forget([("op_grad", index) for index in tracked])
        for index in tracked:
            self._recorder.ops[index].requires_grad = False
        self._recorder.notice(
            "inputs_untracked",
            f"The inputs have no gradients, because {reason}. Those of the parameters are as in "
            "a plain backward pass.",
        )

    def _forget(self, keys: list[Key]) -> None:
        for key in keys:
            _, slot, _ = self._seen.pop(key, (None, None, None))
            if slot:
                slot.drop("no_flow")
                slot.loader = None

    def finish(self) -> Backward | None:
        for hook in self._hooks.values():
            hook.remove()
        for key, view, version in self._input_views:
            if version_of(view) != version:
                self._seen.pop(key, None)  # Its hook missed the uses since the write.
        self._read_sizes()
        for record, _, sizes in self._seen.values():
            unknown_sum = Gradient(None, max(size.nonfinite for size in sizes))
            record.grad = sizes[0] if len(sizes) == 1 else unknown_sum
        self._report_other_threads()
        seeds, tracked = self._seeds, self._tracked
        vars(self).clear()
        # A hook that another thread has already begun to call finds nothing to do.
        self._active, self._thread, self._made_elsewhere = False, 0, []
        return None if seeds is None else Backward(tuple(dict.fromkeys(seeds)), tracked)

    def _report_other_threads(self) -> None:
        for record in self._made_elsewhere:
            record.grad = record.grad or Gradient()
        if self._made_elsewhere:
            self._recorder.notice(
                "gradients_elsewhere",
                "A backward pass ran on another thread, which is not recorded; the gradients that "
                "it made are unknown.",
            )
        if any(("param_grad", index) in self._seen for index in self._unread):
            self._recorder.notice(
                "other_thread",
                "Parameters that no recorded op read got gradients, so part of the model ran on "
                "another thread or before the capture.",
            )

    def _add_end(self, tensor: torch.Tensor) -> None:
        if self._recorder.open_ended:
            # The user's own code runs the backward pass of a block.
            return
        with torch.inference_mode(False), torch.enable_grad():
            if tensor.layout is torch.strided or not tensor.is_leaf:
                self._ends.append(get_gradient_edge(tensor))
            elif node := get_gradient_edge(tensor.clone()).node.next_functions[0][0]:
                # torch finds the edge of a leaf through a view, which a sparse tensor cannot have.
                self._ends.append(GradientEdge(node, 0))

    def _hook_op(self, op: OpRecord, tensor: torch.Tensor) -> None:
        key: Key = ("op_grad", op.index)
        self._nodes[op.index] = tensor.grad_fn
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
            if grad is None:
                return
            if not self._active:
                if threading.get_ident() != self._thread:
                    self._made_elsewhere.append(record)
            elif not (self._inside_added and key[0] == "param_grad"):
                try:
                    self._receive(key, record, cut(value_of(grad)) if cut else value_of(grad))
                except TorchLensError:
                    raise
                except Exception as error:
                    self._seen[key] = record, None, [Gradient()]
                    self._note_unchecked(error)

        if key in self._hooks:
            self._hooks[key].remove()  # An intervention has replaced the op's result.
        # Unmarked, the hook would make `torch.save` of the tensor warn.
        self._hooks[key] = tensor.register_hook(unserializable_hook(receive))

    def _receive(self, key: Key, record: OpRecord | ParamRecord, grad: torch.Tensor) -> None:
        """Keeps one gradient. Those of several backward passes add up, as `.grad` does."""
        if key not in self._seen:
            kept = self._keep(*key, grad.clone() if self._has_custom_function else grad)
            self._seen[key] = record, kept, [self._measure(grad, kept)]
            # The memory of a leaf's gradient may become its `.grad`, which the user then owns.
            if self._by_user and (key[0] == "param_grad" or self._nodes.get(key[1]) is None):
                self._recorder.expose(grad)
            return
        _, slot, before = self._seen[key]
        if slot and not slot.missing:
            total = slot.get().to(grad.device) + grad
            kept = self._keep(*key, total)
            self._seen[key] = record, kept, [self._measure(total, kept)]
        else:
            self._seen[key] = record, None, [*before, self._measure(grad, None)]

    def _measure(self, grad: torch.Tensor, kept: Slot | None) -> Gradient:
        if kept is None or kept.tensor is None:
            return self._sizes.measure(grad, is_kept=False)
        return self._sizes.measure(kept.tensor, is_kept=True)


def _is_untracked_view(op: OpRecord) -> bool:
    """A view made under `no_grad` claims to require grad, but none passes through it."""
    return not (torch.is_grad_enabled() or op.returns_operand or op.mutates is not None)


def _speaks_for_base(op: OpRecord, view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether the op wrote these cells of the base, or made the base itself, as `linear` does."""
    if op.kind != "op" or base.grad_fn is None or base.dtype != view.dtype or view.is_nested:
        return False
    made_it = op.aliases is None and not op.returns_operand and view.numel() == base.numel()
    return not op.placements and (op.mutates is not None or made_it)


def _succeeds(attempt: Callable[[], None]) -> bool:
    try:
        attempt()
    except RuntimeError:
        return False
    return True


def accumulators_behind(roots: list[Node]) -> list[Node]:
    """The nodes behind these that would add to some tensor's `.grad`."""
    return [node for node in nodes_behind(roots) if node.name() == ACCUMULATOR]
