"""Sees each call that the loop makes of a model, and puts it on the tape as one entry.

Each module of a known model has a wrapper around its call. The first call of any other is noticed
by a global hook, which is too late for a wrapper, so a second hook notes its end.
"""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from torchlens_nb.capture.session import is_capturing
from torchlens_nb.internals.torch_private import (
    CallWrapper,
    call_wrapper_of,
    current_transform,
    forward_hook_installed,
    forward_hooks_of,
    keywords_of_module_call,
    never_compiled,
    outside_compiler,
    own_buffers,
    unobserved,
    unwrapped_call,
)
from torchlens_nb.internals.training import as_compiled, called_module, caller
from torchlens_nb.questions.watch.loss_code import LossCode
from torchlens_nb.questions.watch.models import Model, Models, has_weights, innermost
from torchlens_nb.questions.watch.own_errors import OwnErrors, guarded
from torchlens_nb.questions.watch.phases import Cycle, Phase
from torchlens_nb.questions.watch.sight import Args, Kwargs, Sight
from torchlens_nb.questions.watch.tape import CodePlace, Tape, TapedCall
from torchlens_nb.rerun.snapshots import ModuleState, RandomState
from torchlens_nb.tensors.containers import find_tensors

# Of the calls in a row that no backward pass is expected from, so many go on the tape.
TAPED_EVALUATIONS = 4
# These take a fused path in eval mode, unless a function mode or a hook of theirs is installed.
_FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


@dataclass(slots=True)
class ModelCall:
    module: nn.Module
    model: Model
    args: Args
    kwargs: Kwargs
    site: CodePlace
    # The phase that the loop is in after it.
    phase: Phase
    # Whether DataParallel spreads it over several devices.
    is_spread: bool
    # Whether torch has begun to call its hooks, as in the first call of a model.
    is_under_way: bool
    # Whether a DataLoader has handed out a batch since the call before.
    is_loaded: bool = False
    entry: TapedCall | None = None


class CallEvents(Protocol):
    def model_starting(self, call: ModelCall, frame: FrameType) -> None: ...
    def layer_returned(self, module: nn.Module, output: Any) -> None: ...
    def model_returned(self, call: ModelCall, output: Any) -> None: ...
    def model_raised(self, entry: TapedCall, error: Exception) -> None: ...
    def out_of_checkup(self) -> AbstractContextManager[object]: ...


class _Tree(NamedTuple):
    modules: list[weakref.ref[nn.Module]]
    generators: list[torch.Generator]


class _Wrapper(CallWrapper):
    def __init__(self, module: nn.Module, model: Model, calls: "ModelCalls") -> None:
        super().__init__(module)
        self.model, self.calls = model, calls
        self.may_be_fused = isinstance(module, _FUSED)
        self.may_assert = isinstance(module, nn.Embedding)

    @never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling():
            return as_compiled(self)(*args, **kwargs)
        module, calls = called_module(self), self.calls
        # A shallow copy, as meta-learning makes for each task, has the wrapper of its original.
        is_copy = module is not self.module()
        run = (not is_copy and self.replaced) or unwrapped_call(module)
        if threading.get_ident() != calls.sight.thread or (is_copy and calls.cycle.is_inside):
            return run(*args, **kwargs)
        is_outermost = not calls.cycle.is_inside
        call = calls.begin(module, self.model, args, kwargs, caller()) if is_outermost else None
        try:
            if self.may_assert and calls.asserts.is_needed:
                calls.before_lookup(module, args, caller())
            if self.may_be_fused and not module.training:
                with calls.fused_path(module):
                    output = run(*args, **kwargs)
            else:
                output = run(*args, **kwargs)
        except BaseException as error:
            if is_outermost:
                calls.end(call, None, error)
            raise
        if is_outermost:
            calls.end(call, output, None)
        elif calls.is_sampling or forward_hooks_of(module):
            calls.inner_returned(module, output)
        return output


class ModelCalls:
    def __init__(
        self,
        cycle: Cycle,
        sight: Sight,
        tape: Tape,
        loss_code: LossCode,
        events: CallEvents,
        errors: OwnErrors,
    ) -> None:
        self.cycle, self.sight, self.errors = cycle, sight, errors
        # Whether the outputs of the layers are wanted: in this step, and in the running call.
        self.wants_samples = self.is_sampling = False
        # The outputs of the submodules that have hooks, through which loss code may get them.
        self.hooked: list[torch.Tensor] | None = None
        self.asserts = loss_code.asserts
        self._tape, self._loss_code, self._events = tape, loss_code, events
        self._trees: weakref.WeakKeyDictionary[nn.Module, _Tree] = weakref.WeakKeyDictionary()
        self._evaluations = 0
        self._had_gradients = False
        self._first_call = ExitStack()

    def wrapper(self, module: nn.Module, model: Model) -> CallWrapper:
        self._trees.pop(module, None)
        return _Wrapper(module, model, self)

    def close(self) -> None:
        """torch calls no hook when Ctrl-C ends a call."""
        self._first_call.close()

    @guarded
    def unknown_called(self, models: Models, module: nn.Module, args: Args, frame: Any) -> None:
        if not self.sight.is_open or current_transform() or not has_weights(module):
            return
        if getattr(call_wrapper_of(module), "calls", None) is self:
            return
        self.cycle.is_inside = True
        try:
            models.adopt(module, frame)
        finally:
            self.cycle.is_inside = False
        if isinstance(module, DistributedDataParallel) or not (model := models.model_of(module)):
            return
        keywords, thread = keywords_of_module_call(frame), self.sight.thread
        call = self.begin(module, model, args, keywords, frame, is_under_way=True)

        @never_compiled
        def ended(called: nn.Module, args: Args, *rest: Any) -> None:
            if not is_compiling() and called is module and threading.get_ident() == thread:
                self.close()
                # torch passes the keyword arguments only when the call has succeeded.
                self.end(call, rest[-1], None if len(rest) == 2 else _raised(rest[-1]))

        if self.asserts.is_needed:
            self.before_lookup(module, args, frame)
        if isinstance(module, _FUSED):
            self._first_call.enter_context(forward_hook_installed(ended))
            self._first_call.enter_context(self.fused_path(module))
        elif isinstance(module, torch.jit.ScriptModule):
            # It refuses hooks of its own.
            self._first_call.enter_context(forward_hook_installed(ended))
        else:
            # The module's own hooks may change its output, so this one has to come after them.
            self._first_call.enter_context(module.register_forward_hook(ended, always_call=True))

    @guarded
    def before_lookup(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        if not (current_transform() or self.cycle.is_capturing_graph()):
            self.asserts.before_layer(module, args, CodePlace.of(frame), type(module).__name__)

    @outside_compiler
    def fused_path(self, module: nn.Module) -> AbstractContextManager[object]:
        needs_graph = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        return nullcontext() if needs_graph else self._events.out_of_checkup()

    @outside_compiler
    def begin(
        self,
        module: nn.Module,
        model: Model,
        args: Args,
        kwargs: Kwargs,
        frame: FrameType,
        is_under_way: bool = False,
    ) -> ModelCall | None:
        __tracebackhide__ = True
        self.sight.lift()
        self.cycle.is_inside = True
        try:
            return self._begin(module, model, args, kwargs, frame, is_under_way)
        except BaseException:
            # A fault of the step before is raised here.
            self.cycle.is_inside = False
            self.sight.restore()
            raise

    @guarded
    def _begin(
        self,
        module: nn.Module,
        model: Model,
        args: Args,
        kwargs: Kwargs,
        frame: FrameType,
        is_under_way: bool,
    ) -> ModelCall | None:
        __tracebackhide__ = True
        cycle = self.cycle
        if current_transform():
            return None
        if cycle.is_capturing_graph():
            self.errors.say("cuda_graph", "Steps that run as a CUDA graph are not watched.", "")
            return None
        if is_capturing() or self._loss_code.is_in_custom_function(frame):
            if torch.is_grad_enabled() or not is_capturing():
                cycle.phase = Phase.LOSS
            return None
        phase, is_spread = self._phase_after(model), isinstance(module, nn.DataParallel)
        call = ModelCall(
            innermost(module),
            model,
            args,
            kwargs,
            CodePlace.of(frame),
            phase,
            is_spread,
            is_under_way,
        )
        self._events.model_starting(call, frame)
        has_gradients = torch.is_grad_enabled()
        if cycle.phase is not Phase.EVALUATION or has_gradients != self._had_gradients:
            self._evaluations = 0
        cycle.phase, self._had_gradients = call.phase, has_gradients
        self._evaluations += call.phase is Phase.EVALUATION
        self._loss_code.is_taping = self._evaluations <= TAPED_EVALUATIONS
        if self._loss_code.is_taping:
            self.put_on_tape(call)
            self.hooked = []
        if self.asserts.is_needed:
            self.asserts.before_model(kwargs, call.site)
        self.is_sampling = self.wants_samples and has_gradients and call.phase is Phase.LOSS
        return call

    def _phase_after(self, model: Model) -> Phase:
        is_training = getattr(model.root(), "training", True)
        if torch.is_grad_enabled() and (is_training or not model.learns_in_train_mode):
            model.was_training = is_training
            return Phase.LOSS
        # As a teacher in the loss code, unlike a validation after a batch that was skipped.
        is_helper = self.cycle.phase is Phase.LOSS and (is_training or not model.was_training)
        is_helper |= self.cycle.phase is Phase.LOSS and not model.learns
        return Phase.LOSS if is_helper else Phase.EVALUATION

    def put_on_tape(self, call: ModelCall) -> TapedCall:
        if call.entry is None:
            call.entry = self._add_entry(call, self._tape.context(call.site))
        return call.entry

    @unobserved
    def _add_entry(self, call: ModelCall, context: Any) -> TapedCall:
        if (tree := self._trees.get(call.module)) is None:
            found = list(call.module.modules())
            tree = _Tree([*map(weakref.ref, found)], [*_generators_of(found)])
            self._trees[call.module] = tree
        modules = [module for alive in tree.modules if (module := alive()) is not None]
        entry = self._tape.add_model_call(call.module, call.args, call.kwargs, context)
        given = [it for it in (*call.args, *call.kwargs.values()) if type(it) is torch.Generator]
        sources = [*self._tape.random_sources, *tree.generators, *given]
        entry.random = RandomState(sources, others=True)
        entry.modules = ModuleState(modules, [*map(own_buffers, modules)])
        if call.is_spread:
            entry.moves_inputs_to = next(call.module.parameters()).device
        return entry

    @unobserved
    def inner_returned(self, module: nn.Module, output: Any) -> None:
        if self.hooked is not None and forward_hooks_of(module):
            self.hooked += [tensor for _, tensor in find_tensors(output) if tensor.grad_fn]
        if self.is_sampling:
            self._events.layer_returned(module, output)

    @outside_compiler
    def end(self, call: ModelCall | None, output: Any, error: BaseException | None) -> None:
        __tracebackhide__ = True
        try:
            if call is not None and isinstance(error, Exception | None):
                self._end(call, output, error)
        finally:
            self.cycle.is_inside = self.is_sampling = False
            self.hooked = None
            self.sight.restore()

    @guarded
    def _end(self, call: ModelCall, output: Any, error: Exception | None) -> None:
        hooked, self.hooked = self.hooked or (), None
        if error is not None:
            self.is_sampling = False
            self._events.model_raised(self.put_on_tape(call), error)
            return
        if call.entry is not None:
            self._tape.note_results(call.entry, ((~at, it) for at, it in enumerate(hooked)))
            self._tape.note_results(call.entry, enumerate(it for _, it in find_tensors(output)))
        if self.is_sampling:
            self.inner_returned(call.module, output)
        self.asserts.model_returned(output)
        self._events.model_returned(call, output)


def _raised(output: Any) -> BaseException | None:
    """From a hook that torch also calls while the module's exception is on its way."""
    return sys.exception() if output is None else None


def _generators_of(modules: list[nn.Module]) -> Iterator[torch.Generator]:
    for module in modules:
        yield from (value for value in vars(module).values() if type(value) is torch.Generator)
