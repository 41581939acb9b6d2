"""Hands each event of the loop to the parts that need it."""

import weakref
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchlens_nb.internals.torch_private import has_compiled_anything, running_ddp
from torchlens_nb.ops.functions import Function
from torchlens_nb.questions.watch.measures import SAMPLE_EVERY
from torchlens_nb.questions.watch.model_calls import ModelCall
from torchlens_nb.questions.watch.optimizers import WeightUpdate
from torchlens_nb.questions.watch.own_errors import OwnErrors, guarded
from torchlens_nb.questions.watch.parts import Parts
from torchlens_nb.questions.watch.phases import Phase
from torchlens_nb.questions.watch.symptoms import Pass, Symptoms
from torchlens_nb.questions.watch.tape import TapedCall
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.devices import is_dead_device
from torchlens_nb.tensors.facts import is_out_of_memory

SURVEY_EVERY = 50


class Events:
    def __init__(self, errors: OwnErrors) -> None:
        self.parts: Parts
        self.errors = errors
        self.has_seen_model = False
        # The latest backward pass, for whoever wants to draw the model's graph from it.
        self.latest: TapedCall | None = None
        self._trained_on: weakref.ref[torch.Tensor] | None = None
        # Whether a backward pass has followed an update with no call of a model between them, as
        # that of a critic follows the update of its actor.
        self._goes_on_after_update = False

    def follow_bare_tensors(self, follows: bool) -> None:
        parts = self.parts
        parts.loss_code.starts_passes = follows
        parts.sight.follows_data = follows or parts.audit.is_running

    def module_made(self, module: nn.Module, name: str, weight: object) -> None:
        parts = self.parts
        if parts.loss_code.starts_passes and parts.sight.is_open and not parts.state.steps:
            self.follow_bare_tensors(False)
            parts.sight.lift()
            parts.sight.restore()

    def end_validation(self) -> None:
        parts = self.parts
        if (evaluation := parts.validation.end()) is None:
            return
        if not evaluation.is_scored and not evaluation.is_loaded:
            parts.experiments.acting_calls += evaluation.calls
        if evaluation.loss is not None and parts.state.steps:
            parts.measures.record(evaluation.step, "validation_loss", evaluation.loss)
        if not parts.checker.is_in_fault:
            parts.ledger.tell("evaluated", evaluation)

    def _set_followers(self) -> None:
        parts = self.parts
        followers: list[Any] = [parts.validation.follow] * parts.validation.is_following
        parts.loss_code.followers = followers + [parts.audit.follow] * parts.audit.is_running

    def out_of_checkup(self) -> AbstractContextManager[object]:
        return self.parts.checkups.out_of_sight()

    def model_starting(self, call: ModelCall, frame: FrameType) -> None:
        __tracebackhide__ = True
        parts = self.parts
        cycle, state, has_gradients = parts.cycle, parts.state, torch.is_grad_enabled()
        begins_pass = call.phase is Phase.LOSS and cycle.phase is not Phase.LOSS
        if begins_pass:
            cycle.charge("data")
        if not self.has_seen_model or (running_ddp() and not parts.peers.is_replicated):
            # A trainer moves the model and wraps it between the start of the block and here.
            parts.surveyed_at = None if not state.steps or not self.has_seen_model else 0
            self.has_seen_model = True
            self.follow_bare_tensors(False)
        parts.survey_if_stale()
        parts.optimizers.loop_goes_on()
        call.is_loaded = parts.loaders.model_called(call.phase is Phase.LOSS or has_gradients)
        if call.phase is Phase.LOSS or not parts.validation.continues_with(call, has_gradients):
            self.end_validation()
        parts.validation.is_following = False
        # One rank may evaluate the model by itself.
        if call.phase is Phase.LOSS or not parts.peers.is_parallel:
            parts.steps.end_unannounced_step()
        parts.steps.clear_spent_tape()
        if call.phase is Phase.LOSS and has_gradients:
            self._begin_pass()
            if not parts.checker.is_in_fault:
                parts.checkups.model_starting(
                    state.steps, len(parts.optimizers), frame, call.is_under_way
                )
        self._set_followers()
        if begins_pass:
            cycle.charge(None)

    def _begin_pass(self) -> None:
        parts = self.parts
        audit, step = parts.audit, parts.state.steps
        parts.calls.wants_samples = step % SAMPLE_EVERY == 0 and not parts.steps.passes
        if parts.optimizers.have_all_stepped or step > audit.step + 1:
            audit.end_if_over(step)
        if audit.is_due(step):
            parts.ledger.tell("memory_audited", step, audit.begin(step, parts.loaders.epochs))
        # The first step and each audit show whether the loop goes on after its update. A step is
        # counted once the first of its optimizers is done.
        follows = audit.is_running or self._goes_on_after_update or step <= 1
        # The graph of a loss has begun unseen, maybe in code that runs before the model's call.
        follows |= parts.tape.has_met_gap
        # A mode that is there in some steps only would make compiled code compile again.
        follows = parts.steps.keeps_tape = follows and not has_compiled_anything()
        parts.sight.follows_data = follows or parts.loss_code.starts_passes

    def weights_read(self) -> None:
        parts = self.parts
        parts.cycle.charge("data")
        parts.steps.end_unannounced_step()
        parts.cycle.phase = Phase.LOSS

    def layer_returned(self, module: nn.Module, output: Any) -> None:
        try:
            self.parts.layers.measure_output(module, output)
        except Exception as error:
            self.errors.note(error)

    def model_returned(self, call: ModelCall, output: Any) -> None:
        parts = self.parts
        if parts.audit.is_running and call.phase is Phase.LOSS:
            parts.audit.note([tensor for _, tensor in find_tensors(output)], call.site)
        first = next((it for it in call.args if isinstance(it, torch.Tensor)), None)
        if call.phase is not Phase.EVALUATION:
            self._trained_on = None if first is None else weakref.ref(first)
            return
        # The accuracy on the batch that was just trained on is no validation.
        if (
            call.module.training
            and first is not None
            and self._trained_on
            and self._trained_on() is first
        ):
            return
        root = call.model.root()
        # A part of a model that is in train mode, as an encoder under `no_grad`, is no validation.
        if call.model.learns and (call.module is root or not getattr(root, "training", True)):
            parts.validation.call_returned(call, output, max(parts.state.steps - 1, 0))
            parts.validation.note_modes(call, parts.knowledge.address_of)
            self._set_followers()
            if not torch.is_grad_enabled():
                parts.cycle.charge(None)

    def model_raised(self, entry: TapedCall, error: Exception) -> None:
        parts = self.parts
        # A replay needs more memory than the call that has just run out of it.
        passes = [] if is_out_of_memory(error) else [Pass(entry, None)]
        if parts.state.fault is None and not is_dead_device(error):
            parts.faults.report(Symptoms(parts.state.steps, passes, error=error))
        parts.checkups.stop()

    def read_before_backward(self, tensor: torch.Tensor) -> None:
        __tracebackhide__ = True
        self.parts.steps.read_before_backward(tensor)

    def read_after_backward(self, is_bad: bool) -> None:
        __tracebackhide__ = True
        self.parts.steps.read_after_backward(is_bad)

    @guarded
    def writing_after_backward(self, function: Function, written: list[torch.Tensor]) -> None:
        __tracebackhide__ = True
        self.parts.steps.writing_after_backward(function, written)

    def backward_starting(self, roots: list[torch.Tensor], coming: Pass) -> None:
        __tracebackhide__ = True
        parts = self.parts
        parts.cycle.charge("forward")
        self._goes_on_after_update |= parts.cycle.phase is Phase.DATA and parts.state.steps > 0
        if parts.loss_code.calls_backward:
            parts.measures.backward_starting()
        is_bare = not (self.has_seen_model or len(parts.optimizers))
        if is_bare and parts.knowledge.note_leaves(roots):
            parts.survey()
        if parts.audit.is_running and roots and (made := parts.tape.result_of(roots[0])):
            parts.audit.mark_graph(roots[0], made.entry.context.site)
        parts.steps.backward_starting(coming)

    @guarded
    def backward_done(self, done: Pass) -> None:
        __tracebackhide__ = True
        parts, entry, made_by = self.parts, done.entry, done.made_by
        cycle = parts.cycle
        cycle.charge("backward")
        cycle.phase, parts.calls.wants_samples = Phase.GRADIENTS, False
        parts.validation.discard()
        parts.validation.loss_site = made_by.entry.context.site if made_by else None
        self._set_followers()
        parts.optimizers.loop_goes_on()
        parts.loss_code.end_pass()
        parts.tape.latest_backward = entry
        if parts.outlets.has_view:
            self.latest = entry or self.latest
        try:
            parts.checkups.backward_done(entry, done.loss, made_by)
        except Exception as error:
            self.errors.note(error, "A checkup was cut short")
        parts.survey_if_stale()
        parts.steps.backward_done(done)
        cycle.charge(None)

    def update_starting(self) -> int:
        parts = self.parts
        state = parts.state
        if parts.cycle.phase is Phase.LOSS:
            parts.loss_code.end_pass()
        self.end_validation()
        if parts.surveyed_at is not None and state.steps >= parts.surveyed_at + SURVEY_EVERY:
            parts.models.wrap()
            parts.surveyed_at = None
        parts.survey_if_stale()
        if not self.has_seen_model and not has_compiled_anything():
            self.follow_bare_tensors(True)
        return parts.steps.update_starting()

    @guarded
    def gradients_ready(self, update: WeightUpdate) -> None:
        __tracebackhide__ = True
        self.parts.survey_if_stale()
        self.parts.steps.gradients_ready(update)

    @guarded
    def update_done(self, update: WeightUpdate) -> None:
        __tracebackhide__ = True
        self.parts.steps.update_done(update)
