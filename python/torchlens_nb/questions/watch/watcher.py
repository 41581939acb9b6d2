"""Puts the parts of a watch together, and hands each event of the loop to those that need it."""

import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from torchlens_nb.capture.inventory import type_name
from torchlens_nb.internals.torch_private import has_compiled_anything, running_ddp, unobserved
from torchlens_nb.internals.training import CALLED_MODULE, LOADER_CALLS
from torchlens_nb.observe import process
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.observe.shared_hooks import optimizer_hooks
from torchlens_nb.ops.functions import Function
from torchlens_nb.questions.watch.audit import MemoryAudit
from torchlens_nb.questions.watch.check import Checker, Pass, Symptoms
from torchlens_nb.questions.watch.checkups import Checkups
from torchlens_nb.questions.watch.device_asserts import DeviceAsserts
from torchlens_nb.questions.watch.experiments import Experiments
from torchlens_nb.questions.watch.faults import Faults
from torchlens_nb.questions.watch.knowledge import Knowledge
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.ledger import Ledger
from torchlens_nb.questions.watch.loaders import Loaders
from torchlens_nb.questions.watch.loss_code import LossCode
from torchlens_nb.questions.watch.measures import SAMPLE_EVERY, SKEW_SECONDS, Measures
from torchlens_nb.questions.watch.memory import room_for_values
from torchlens_nb.questions.watch.model_calls import ModelCall, ModelCalls
from torchlens_nb.questions.watch.models import Models
from torchlens_nb.questions.watch.norms import Numbers
from torchlens_nb.questions.watch.optimizers import Optimizers, Update
from torchlens_nb.questions.watch.outlets import Outlets
from torchlens_nb.questions.watch.own_errors import OwnErrors, guarded
from torchlens_nb.questions.watch.peers import Peers
from torchlens_nb.questions.watch.phases import Cycle, Phase
from torchlens_nb.questions.watch.replay import Replayer
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.questions.watch.sight import Sight
from torchlens_nb.questions.watch.steps import Steps
from torchlens_nb.questions.watch.tape import Entry, Result, Tape
from torchlens_nb.questions.watch.validation import Validation
from torchlens_nb.records.history import Quantity
from torchlens_nb.results.trace import Trace
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.devices import is_dead_device
from torchlens_nb.tensors.facts import is_out_of_memory

SURVEY_EVERY = 50
_running: weakref.WeakSet["Watcher"] = weakref.WeakSet()


class Watcher:
    def __init__(
        self,
        run: Run,
        models: Sequence[nn.Module] | None,
        optimizers: Sequence[Optimizer] | None,
        raises: bool,
        outlets: Outlets,
        errors: OwnErrors,
    ) -> None:
        self.errors, self._outlets = errors, outlets
        state = self._state = run.state
        cycle, tape = self._cycle, self._tape = Cycle(), Tape()
        sight = self._sight = Sight(cycle)
        self._peers, self._audit = Peers(), MemoryAudit()
        self._layers = Layers(state.history)
        self._checker = Checker(self._layers, self._record)
        self._asserts = DeviceAsserts(lambda: state.steps)
        self._checker.readings.on_fetch = self._asserts.device_was_read
        self._loss_code = LossCode(cycle, tape, self._asserts, self, errors)
        self._calls = ModelCalls(cycle, sight, tape, self._loss_code, self, errors)
        self._models = Models(models, self._calls.wrapper, self._invalidate)
        self._optimizers = Optimizers(
            optimizers, self._models, cycle, sight, self, self._invalidate, errors
        )
        self._validation = Validation(self._checker.readings, self._calls.put_on_tape)
        self._knowledge = Knowledge(self._models, self._optimizers, self._layers, self._checker)
        self._ledger = Ledger(run, outlets.finding_found, self._knowledge.bears_out)
        self._checkups = Checkups(
            self._models,
            sight,
            self._ledger,
            lambda: self._layers.devices,
            self._knowledge.updated_weights,
        )
        self._loaders = Loaders(cycle, sight, self.out_of_checkup)
        replayer = self._replayer = self._checkups.replayer = Replayer(
            self._models, self._calls, self._peers, self._checkups.stop, lambda: self._steps.passes
        )
        self._experiments = Experiments(
            state, self._ledger, self._loaders, replayer, self._has_room, errors
        )
        self._measures = Measures(
            *(state, cycle, self._layers, self._checker, self._loaders, self._peers),
            *(self._ledger, outlets, self._experiments, self._learnt_from),
        )
        self._faults = Faults(
            run, self._checker, self._peers, replayer, raises, outlets.fault_found
        )
        self._steps: Steps = Steps(
            *(state, cycle, tape, self._loss_code, self._checker, self._optimizers),
            *(self._measures, self._checkups, self._faults, self._waiting_is_free),
        )
        self._installed = ExitStack()
        self._surveyed_at: int | None = None
        self._has_seen_model = False
        self._trained_on: weakref.ref[torch.Tensor] | None = None
        # The latest backward pass, for whoever wants to draw the model's graph from it.
        self._latest: Entry | None = None
        # A run that is shown in a notebook keeps the models that the user has named.
        self._shown = list(models or ()) if outlets.may_show else []

    def start(self) -> None:
        CALLED_MODULE.require()
        sight, models = self._sight, self._models
        with ExitStack() as undo:
            undo.callback(self._peers.withdraw)
            undo.callback(models.unwrap)
            undo.callback(self._calls.close)
            undo.callback(sight.disconnect)
            undo.callback(self._checkups.stop)
            sight.connect(self._loss_code.make_call, partial(self._calls.unknown_called, models))
            undo.enter_context(process.no_warning_of_global_hooks)
            if LOADER_CALLS.holds():
                undo.enter_context(self._loaders.installed())
            self.errors.left_out(LOADER_CALLS, "DataLoaders were not watched")
            optimizers = self._optimizers
            undo.enter_context(optimizer_hooks(optimizers.before_step, optimizers.after_step))
            models.wrap()
            self._survey()
            if not models.are_named and not has_compiled_anything():
                # A loop on bare tensors calls no module. The first that is made shows that it will.
                self._follow_bare_tensors(True)
                undo.enter_context(register_module_parameter_registration_hook(self._module_made))
            self._calls.wants_samples = True
            sight.restore()
            _running.add(self)
            undo.callback(_running.discard, self)
            self._installed = undo.pop_all()
        if not self._ledger.has_rules:
            self._ledger.start_rules(self._experiments)
        self._cycle.charge(None)

    def pause(self) -> None:
        """Put everything back, until `start` is called again."""
        with interrupts.deferred():
            self._installed.close()

    def finish(self, error: BaseException | None) -> None:
        """Check what the last step has left, and put everything back."""
        __tracebackhide__ = True
        try:
            self._calls.close()
            self._sight.disconnect()
            self._cycle.is_inside, self._faults.leaving = False, error
            self._checkups.stop()
            if isinstance(error, Exception | None) and not is_dead_device(error):
                self._check_remains(error)
            dead = error if is_dead_device(error) else self.errors.dead_device
            if dead is not None:
                self._faults.report_dead_device(self._asserts.fault(dead))
        finally:
            self.pause()
            self._faults.leaving = None
            self._add_notices()
            self._ledger.refresh()
            self._ledger.stop_rules()
            self._steps.passes = []
            for part in (self._measures, self._checker, self._layers):
                part.let_go()
            self._loss_code.end_pass()
            self._tape.clear()

    @guarded
    def _check_remains(self, error: Exception | None) -> None:
        __tracebackhide__ = True
        state, latest = self._state, self._tape.latest
        raised = error if error is self._loss_code.raised else None
        if raised is None:
            self._end_validation()
        self._survey_if_stale()
        self._faults.finish_with_peers(self._steps.finish(error))
        if error is not None and state.fault is None and latest is not None:
            # The loss code has raised, or the loop has because of what it saw in the loss.
            if raised is not None:
                self._tape.add_earlier_backward(latest)
            last = [] if is_out_of_memory(error) else [Pass(latest, None)]
            self._faults.report(Symptoms(state.steps, last, error=raised))
        self._checkups.step_ended(state.steps, None)
        self._ledger.release_waiting(None)
        if error is None and state.fault is None:
            self._measures.read_reports(SKEW_SECONDS)
            self._ledger.tell("ended")

    def _add_notices(self) -> None:
        state, steps = self._state, self._steps
        if self._checker.has_hidden_weights:
            state.notice(
                "Some weights hide their values, so they and their gradients were not checked."
            )
        if steps.has_seen_bad_scalar and state.fault is None:
            state.notice(
                "The loop computed a scalar that is not finite from the model's output. It did not "
                "reach the loss of a backward pass, so it was not taken for a fault."
            )
        if not state.steps:
            if state.fault is None and not steps.backward_passes:
                state.notice("No step was seen: no backward pass ran and no optimizer stepped.")
        elif not self._has_seen_model and not steps.has_seen_loss:
            state.notice(
                "No call of the model was seen, as when a whole step is compiled. Gradients, "
                "weights and buffers were checked, but not the loss."
            )
        elif not steps.has_seen_loss and state.fault is None:
            state.notice("No backward pass from a scalar was seen, so the loss was not checked.")

    def trace_latest(self) -> Trace | None:
        """For the graph of a run that has no fault."""
        if self._latest is None or self._peers.model_communicates:
            return None
        return self._replayer.trace(self._latest)[0]

    def _invalidate(self) -> None:
        """A model or an optimizer has come or gone. What has gone must not be kept alive."""
        self._surveyed_at = None
        self._layers.let_go()
        self._checker.let_go()
        self._ledger.tell("let_go")

    def _survey_if_stale(self) -> None:
        if self._surveyed_at is None:
            self._survey()

    @unobserved
    def _survey(self) -> None:
        models, state = self._models, self._state
        self._peers.announce()
        self._layers.survey(roots := models.roots, self._knowledge.loose_weights())
        self._surveyed_at = state.steps
        self._tape.use_devices(self._layers.devices)
        self._asserts.is_needed = any(it.type not in ("cpu", "meta") for it in self._layers.devices)
        modules = [module for outer in models.outers for module in outer.modules()]
        self._peers.note_model(modules, running_ddp())
        if placeholders := self._checker.meet_new_tensors():
            state.notice(f"The buffer {placeholders[0]} was NaN at the start and is not checked.")
        if models.has_compiled_parts:
            state.notice("Activations and dead units are not measured inside compiled code.")
        state.name = ", ".join(map(type_name, roots)) or state.name

    def _record(self, step: int, quantity: Quantity, values: Numbers) -> None:
        self._state.history.set_layers(step, quantity, values)
        self._outlets.measured(step, quantity, values)

    def _waiting_is_free(self) -> bool:
        on_cpu = all(device.type in ("cpu", "meta") for device in self._layers.devices)
        return on_cpu and not self._peers.is_parallel

    def _has_room(self) -> bool:
        return room_for_values(self._layers.devices) is not None

    def _follow_bare_tensors(self, follows: bool) -> None:
        self._loss_code.starts_passes = follows
        self._sight.follows_data = follows or self._audit.is_running

    def _module_made(self, module: nn.Module, name: str, weight: object) -> None:
        if self._loss_code.starts_passes and self._sight.is_open and not self._state.steps:
            self._follow_bare_tensors(False)
            self._sight.lift()
            self._sight.restore()

    def _learnt_from(self, entries: list[Entry]) -> bool:
        if self._knowledge.has_targets_from_a_model(entries):
            self._experiments.note_moving_target()
        self._validation.note_training(entries)
        return self._knowledge.learn_from(entries)

    def _end_validation(self) -> None:
        if (evaluation := self._validation.end()) is None:
            return
        if not evaluation.is_scored and not evaluation.is_loaded:
            self._experiments.acting_calls += evaluation.calls
        if evaluation.loss is not None and self._state.steps:
            self._measures.record(evaluation.step, "validation_loss", evaluation.loss)
        if not self._checker.is_in_fault:
            self._ledger.tell("evaluated", evaluation)

    def _set_followers(self) -> None:
        followers: list[Any] = [self._validation.follow] * self._validation.is_following
        self._loss_code.followers = followers + [self._audit.follow] * self._audit.is_running

    def out_of_checkup(self) -> AbstractContextManager[object]:
        return self._checkups.out_of_sight()

    def model_starting(self, call: ModelCall, frame: FrameType) -> None:
        __tracebackhide__ = True
        cycle, state, has_gradients = self._cycle, self._state, torch.is_grad_enabled()
        begins_pass = call.phase is Phase.LOSS and cycle.phase is not Phase.LOSS
        if begins_pass:
            cycle.charge("data")
        if not self._has_seen_model or (running_ddp() and not self._peers.is_replicated):
            # A trainer moves the model and wraps it between the start of the block and here.
            self._surveyed_at = None if not state.steps or not self._has_seen_model else 0
            self._has_seen_model = True
            self._follow_bare_tensors(False)
        self._survey_if_stale()
        self._optimizers.loop_goes_on()
        call.is_loaded = self._loaders.model_called(call.phase is Phase.LOSS or has_gradients)
        if call.phase is Phase.LOSS or not self._validation.continues_with(has_gradients):
            self._end_validation()
        self._validation.is_following = False
        # One rank may evaluate the model by itself.
        if call.phase is Phase.LOSS or not self._peers.is_parallel:
            self._steps.end_unannounced_step()
        if call.phase is Phase.LOSS and has_gradients:
            self._begin_pass()
            if not self._checker.is_in_fault:
                self._checkups.model_starting(state.steps, len(self._optimizers), frame)
        self._set_followers()
        if begins_pass:
            cycle.charge(None)

    def _begin_pass(self) -> None:
        audit, step = self._audit, self._state.steps
        self._calls.wants_samples = step % SAMPLE_EVERY == 0 and not self._steps.passes
        if self._optimizers.have_all_stepped or step > audit.step + 1:
            audit.end_if_over(step)
        if audit.is_due(step):
            self._ledger.tell("memory_audited", step, audit.begin(step, self._loaders.epochs))
        # A mode that is there in some steps only would make compiled code compile again.
        follows = audit.is_running and not has_compiled_anything()
        self._sight.follows_data = follows or self._loss_code.starts_passes

    def weights_read(self) -> None:
        self._cycle.charge("data")
        self._steps.end_unannounced_step()
        self._cycle.phase = Phase.LOSS

    def layer_returned(self, module: nn.Module, output: Any) -> None:
        try:
            self._layers.measure_output(module, output)
        except Exception as error:
            self.errors.note(error)

    def model_returned(self, call: ModelCall, output: Any) -> None:
        if self._audit.is_running and call.phase is Phase.LOSS:
            self._audit.note([tensor for _, tensor in find_tensors(output)], call.site)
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
            self._validation.call_returned(call, output, max(self._state.steps - 1, 0))
            self._validation.note_modes(call, self._knowledge.address_of)
            self._set_followers()
            if not torch.is_grad_enabled():
                self._cycle.charge(None)

    def model_raised(self, entry: Entry, error: Exception) -> None:
        # A replay needs more memory than the call that has just run out of it.
        passes = [] if is_out_of_memory(error) else [Pass(entry, None)]
        if self._state.fault is None and not is_dead_device(error):
            self._faults.report(Symptoms(self._state.steps, passes, error=error))
        self._checkups.stop()

    def read_before_backward(self, tensor: torch.Tensor) -> None:
        __tracebackhide__ = True
        self._steps.read_before_backward(tensor)

    def read_after_backward(self, is_bad: bool) -> None:
        __tracebackhide__ = True
        self._steps.read_after_backward(is_bad)

    @guarded
    def writing_after_backward(self, function: Function, written: list[torch.Tensor]) -> None:
        __tracebackhide__ = True
        self._steps.writing_after_backward(function, written)

    def backward_starting(self, roots: list[torch.Tensor]) -> None:
        self._cycle.charge("forward")
        self._measures.backward_starting()
        is_bare = not (self._has_seen_model or len(self._optimizers))
        if is_bare and self._knowledge.note_leaves(roots):
            self._survey()
        if self._audit.is_running and roots and (made := self._tape.result_of(roots[0])):
            self._audit.backward_starting(roots[0], made.entry.context.site)

    @guarded
    def backward_done(
        self, entry: Entry | None, loss: torch.Tensor | None, made_by: Result | None
    ) -> None:
        __tracebackhide__ = True
        cycle = self._cycle
        cycle.charge("backward")
        cycle.phase, self._calls.wants_samples = Phase.GRADIENTS, False
        self._validation.discard()
        self._validation.loss_site = made_by.entry.context.site if made_by else None
        self._set_followers()
        self._optimizers.loop_goes_on()
        self._loss_code.end_pass()
        self._tape.latest_backward = entry
        if self._outlets.has_view:
            self._latest = entry or self._latest
        self._end_checkup(entry, loss)
        self._survey_if_stale()
        self._steps.backward_done(Pass(entry, loss, made_by=made_by))
        cycle.charge(None)

    def _end_checkup(self, entry: Entry | None, loss: torch.Tensor | None) -> None:
        try:
            self._checkups.backward_done(entry, loss)
        except Exception as error:
            self.errors.note(error, "A checkup was cut short")

    def update_starting(self) -> int:
        state = self._state
        if self._cycle.phase is Phase.LOSS:
            self._loss_code.end_pass()
        self._end_validation()
        if self._surveyed_at is not None and state.steps >= self._surveyed_at + SURVEY_EVERY:
            self._models.wrap()
            self._surveyed_at = None
        self._survey_if_stale()
        if not self._has_seen_model and not has_compiled_anything():
            self._follow_bare_tensors(True)
        return self._steps.update_starting()

    @guarded
    def gradients_ready(self, update: Update) -> None:
        __tracebackhide__ = True
        self._survey_if_stale()
        self._steps.gradients_ready(update)

    @guarded
    def update_done(self, update: Update) -> None:
        __tracebackhide__ = True
        self._steps.update_done(update)


def _detach_in_child() -> None:
    """A forked worker, as of a DataLoader, inherits the watch and would watch for nobody."""
    for watcher in list(_running):
        watcher._sight.disconnect()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_detach_in_child)
