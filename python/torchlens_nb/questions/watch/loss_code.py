"""Sees the torch calls of the loop's own code, and tapes those that may lead to a loss."""

from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchlens_nb.capture.devices.asserts import can_assert
from torchlens_nb.capture.session import is_capturing
from torchlens_nb.internals.torch_private import (
    current_transform,
    may_be_in_custom_function,
    outside_compiler,
    unobserved,
)
from torchlens_nb.internals.training import (
    CUSTOM_CALL,
    SCALER_CALL,
    custom_call_around,
    is_our_call,
    is_within,
    scaler_at_work,
)
from torchlens_nb.ops.functions import Function, Role, describe
from torchlens_nb.ops.table import VIEWS, functions
from torchlens_nb.questions.watch.device_asserts import DeviceAsserts
from torchlens_nb.questions.watch.norms import cells
from torchlens_nb.questions.watch.own_errors import OwnErrors, guarded
from torchlens_nb.questions.watch.phases import Cycle, Phase
from torchlens_nb.questions.watch.sight import Args, Kwargs
from torchlens_nb.questions.watch.skipping import BAD_ANSWERS, is_alarming
from torchlens_nb.questions.watch.symptoms import Pass
from torchlens_nb.questions.watch.tape import CodePlace, Context, Tape, TapedCall
from torchlens_nb.questions.watch.zeroing import ZEROING
from torchlens_nb.rerun.invoke import results_of
from torchlens_nb.rerun.snapshots import RandomState
from torchlens_nb.tensors.facts import bytes_of

# An operand from outside that is larger than this is not copied for the sake of a small part.
SMALL_BYTES = 1 << 16

_TAKES_PART = VIEWS | functions("getitem index_select data detach")
_CUTS = functions("data detach")
_MAY_REMOVE_NAN = functions("nan_to_num where masked_fill setitem clamp* foreach_clamp* *sign")
_OP, _OPEN, _BACKWARD = Role.OP, Role.OPEN, Role.BACKWARD
_READS = (Role.READ, Role.EXPOSE)
_LOSS, _EVALUATION, _GRADIENTS = Phase.LOSS, Phase.EVALUATION, Phase.GRADIENTS

# Hears of a call that has been made: its function, its arguments, its result and its frame.
Follower = Callable[[Function, Args, Kwargs, Any, FrameType], None]


class LossEvents(Protocol):
    def weights_read(self) -> None: ...
    def read_before_backward(self, tensor: torch.Tensor) -> None: ...
    def read_after_backward(self, is_bad: bool) -> None: ...
    def backward_starting(self, roots: list[torch.Tensor], coming: Pass) -> None: ...
    def backward_done(self, done: Pass) -> None: ...
    def writing_after_backward(self, function: Function, written: list[torch.Tensor]) -> None: ...


class LossCode:
    def __init__(
        self,
        cycle: Cycle,
        tape: Tape,
        asserts: DeviceAsserts,
        events: LossEvents,
        errors: OwnErrors,
    ) -> None:
        self.errors, self.asserts = errors, asserts
        self.scaler: torch.amp.GradScaler | None = None
        # False after a call of a model that is not on the tape.
        self.is_taping = True
        # Whether any op on a trained tensor begins a pass, since no module is ever called.
        self.starts_passes = False
        self.followers: list[Follower] = []
        # The exception that the latest call raised.
        self.raised: BaseException | None = None
        # Whether the loop has called `backward`. Until then, `autograd.grad` stands for that.
        self.calls_backward = False
        # The gradients that `autograd.grad` has returned in this step, by the ids of the weights.
        self.returned: dict[int, torch.Tensor] = {}
        self._cycle, self._tape, self._events = cycle, tape, events
        self._custom_frame: FrameType | None = None
        # The latest result of the scaler, and the loss that it was made from.
        self._scaled: tuple[torch.Tensor, torch.Tensor] | None = None
        # What the loop's latest test for finite numbers answers when they are not.
        self._bad_answer: bool | None = None

    def end_pass(self) -> None:
        self.raised = self._scaled = self._custom_frame = None
        self._tape.end_pass()

    @outside_compiler
    def make_call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs, frame: Any) -> Any:
        __tracebackhide__ = True
        cycle = self._cycle
        if cycle.is_inside:
            return func(*args, **kwargs)
        function = describe(func)
        role = function.role
        if not (role is _OP or role is _OPEN or role is _BACKWARD):
            if role in _READS:
                return self._read(func, args, kwargs, frame)
            if role is Role.REQUIRE_GRAD or role is Role.SET_DATA:
                self._tape.forget(args[:1])
            if role is Role.SET_DATA and cycle.phase is _GRADIENTS:
                self._events.writing_after_backward(function, [args[0]])
            return func(*args, **kwargs)
        if current_transform() or cycle.is_capturing_graph():
            return func(*args, **kwargs)
        if role is _BACKWARD and (function.name == "backward" or self._trains_by(args, kwargs)):
            return self._backward(func, args, kwargs, frame)
        entry = self._before_call(func, function, args, kwargs, frame)
        returned = self._call(func, args, kwargs)
        if entry is not None or self.followers or function.name == "mul":
            self._after_call(entry, function, args, kwargs, returned, frame)
        return returned

    def _call(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """`autograd.grad` and `backward` may run checkpointed modules again."""
        __tracebackhide__ = True
        self._cycle.is_inside = True
        try:
            return func(*args, **kwargs)
        except Exception as error:
            self.raised = error
            raise
        finally:
            self._cycle.is_inside = False

    @guarded
    def _before_call(
        self, func: Any, function: Function, args: Args, kwargs: Kwargs, frame: FrameType
    ) -> TapedCall | None:
        __tracebackhide__ = True
        phase = self._cycle.phase
        if self.asserts.is_needed and can_assert(function.name) and not is_our_call(frame):
            self.asserts.before_call(function.name, args, kwargs, CodePlace.of(frame))
        if not (phase is _LOSS or (phase is _EVALUATION and self.is_taping)):
            if self.starts_passes and _reads_weight(function, args):
                self._events.weights_read()
            elif not self._may_lead_to_loss(function, args):
                self._bad_answer = BAD_ANSWERS.get(function.name, self._bad_answer)
                if self.returned and function.name in _MAY_REMOVE_NAN:
                    self.returned = {}
                if phase is _GRADIENTS and (written := function.written(args, kwargs)):
                    self._events.writing_after_backward(function, written)
                return None
        if function.name in ZEROING and not any(map(self._tape.knows, results_of(args, ()))):
            self._tape.forget(results_of(args, ()))
            return None
        if is_our_call(frame) or self.is_in_custom_function(frame):
            return None
        return self._add_call(func, function, args, kwargs, self._tape.context(CodePlace.of(frame)))

    def _may_lead_to_loss(self, function: Function, args: Args) -> bool:
        """Whether a call outside the loss code adds to a graph that a later loss may use.

        That may be a second loss from the same outputs. Once a graph has begun unseen, it may also
        be a soft prompt, a learnt pose or a penalty that is computed before the model's call.
        """
        if torch.is_grad_enabled() and any(it.grad_fn for it in results_of(args, ())):
            return True
        return self._tape.has_met_gap and not function.writes and _reads_weight(function, args)

    @guarded
    def _after_call(
        self,
        entry: TapedCall | None,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        returned: Any,
        frame: FrameType,
    ) -> None:
        if entry is not None:
            results = [returned] if type(returned) is torch.Tensor else results_of(returned, ())
            self._tape.note_results(entry, enumerate(results))
        is_product = function.name == "mul" and getattr(returned, "requires_grad", False)
        if is_product and (scaler := scaler_at_work(frame)) is not None:
            self.scaler, self._scaled = scaler, (returned, args[0])
        for follower in self.followers:
            follower(function, args, kwargs, returned, frame)

    def _read(self, func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        """The loop hands a value to Python, and may skip the rest of its step because of it."""
        __tracebackhide__ = True
        read = func(*args, **kwargs)
        if args and not (is_capturing() or current_transform() or is_our_call(frame)):
            self._after_read(args[0], read, frame)
        return read

    @guarded
    def _after_read(self, tensor: torch.Tensor, read: Any, frame: FrameType) -> None:
        __tracebackhide__ = True
        bad_answer, self._bad_answer = self._bad_answer, None
        if self._cycle.phase is _LOSS:
            if not self.is_in_custom_function(frame):
                self._events.read_before_backward(tensor)
        elif self._cycle.phase is _GRADIENTS:
            self._events.read_after_backward(is_alarming(read, bad_answer))

    @unobserved
    def _add_call(
        self, func: Any, function: Function, args: Args, kwargs: Kwargs, context: Context
    ) -> TapedCall | None:
        tape, written = self._tape, []
        if function.needs_preparing or kwargs:
            written = function.written(args, kwargs) + function.side_written(args, kwargs)
        # A replay must not wait for other ranks, so it starts from what they have sent.
        if function.collective or self._is_on_large_outsider(function, args, written):
            tape.forget(written)
            return None
        entry = tape.add(func, args, kwargs, context, written)
        if function.random:
            given = kwargs.get("generator")
            entry.random = RandomState([given] if given else tape.random_sources, False)
        if written:
            tape.note_results(entry, ((~at, tensor) for at, tensor in enumerate(written)))
        return entry

    def _is_on_large_outsider(
        self, function: Function, args: Args, written: list[torch.Tensor]
    ) -> bool:
        """As `labels[rows]` is. A result is copied if a loss uses it."""
        if not (written or function.name in _TAKES_PART or self._cycle.phase is _EVALUATION):
            return False
        if not written and args and self._tape.knows(args[0]):
            return False
        whole = written or results_of(args[:1], ())
        return (
            sum(map(bytes_of, whole)) > SMALL_BYTES
            and not any(map(self._tape.knows, whole))
            and not any(tensor.requires_grad for tensor in results_of(args, ()))
        )

    @unobserved
    def _trains_by(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call of `autograd.grad` gives the gradients for an update."""
        # One that keeps the graph is loss code, as for a penalty or the weight of a term.
        if self.calls_backward or kwargs.get("retain_graph") or kwargs.get("is_grads_batched"):
            return False
        inputs = results_of(args[1:2], ())
        are_weights = self.starts_passes or any(isinstance(it, nn.Parameter) for it in inputs)
        return are_weights and all(it.is_leaf for it in inputs) and not is_capturing()

    def _backward(self, func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        __tracebackhide__ = True
        if is_our_call(frame) and not is_capturing():
            # `tl.trace` has a backward pass of its own, which is no part of the training.
            return func(*args, **kwargs)
        if not self.calls_backward and describe(func).name == "backward":
            self.calls_backward, self.returned = True, {}
        coming = self._before_backward(func, args, kwargs, frame)
        returned = self._call(func, args, kwargs)
        if not self.calls_backward:
            self.returned |= zip(map(id, args[1]), returned, strict=True)
        self._events.backward_done(coming or Pass(None, None, accumulates=self.calls_backward))
        return returned

    @guarded
    def _before_backward(self, func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> Pass:
        __tracebackhide__ = True
        entry, roots = None, results_of(args[0], ())
        if not is_capturing():
            context = self._tape.context(CodePlace.of(frame))
            entry = self._add_call(func, describe(func), args, kwargs, context)
        if self.scaler is None and not SCALER_CALL.holds():
            self.errors.left_out(SCALER_CALL, "The overflows of a loss scaler count as faults")
        scaled, loss = self._scaled or (None, None)
        losses = [loss if root is scaled and loss is not None else root for root in roots]
        made_by = self._tape.result_of(losses[0]) if len(losses) == 1 else None
        coming = Pass(entry, _sum_of_scalars(losses), made_by=made_by)
        coming.accumulates = self.calls_backward
        self._events.backward_starting(losses, coming)
        return coming

    def is_in_custom_function(self, frame: FrameType) -> bool:
        """If so, the function's call is on the tape as a whole, since it has its own derivative."""
        if not may_be_in_custom_function() or torch.is_inference_mode_enabled():
            return False
        if self._custom_frame is not None and is_within(frame, self._custom_frame):
            return True
        if not CUSTOM_CALL.holds():
            self.errors.left_out(CUSTOM_CALL, "Custom autograd functions are not replayed")
        elif (call := custom_call_around(frame)) is not None:
            self._custom_frame = call.frame
            site = CodePlace.of(call.frame.f_back or call.frame)
            context = Context(site, True, self._tape.context(site).autocast)
            self._add_custom(call.kind, call.args, context)
        return True

    @unobserved
    def _add_custom(self, kind: Any, args: Args, context: Context) -> None:
        if kind.__module__ == DistributedDataParallel.__module__:
            # DDP passes the outputs through a function of its own, after a reference to itself.
            kind, args = _stand_in_for(kind), args[1:]
        self._tape.add_custom(kind, args, context)


@unobserved
def _sum_of_scalars(losses: list[torch.Tensor]) -> torch.Tensor | None:
    values = [cells(loss) for loss in losses if loss.numel() == 1]
    scalars = [value.sum() for value in values if value is not None]
    return sum(scalars[1:], scalars[0]) if scalars else None


def _stand_in_for(kind: type) -> type:
    """A class of the same name whose `apply` hands on its arguments."""
    return type(kind.__name__, (), {"apply": staticmethod(lambda *outputs: outputs)})


def _reads_weight(function: Function, args: Args) -> bool:
    is_tracked = torch.is_grad_enabled() and function.name not in _CUTS
    return is_tracked and any(it.is_leaf and it.requires_grad for it in results_of(args, ()))
