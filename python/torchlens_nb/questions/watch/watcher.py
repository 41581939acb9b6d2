"""Begins a watch, and ends it with a check of what the last step has left."""

import os
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer

from torchlens_nb.internals.torch_private import has_compiled_anything
from torchlens_nb.internals.training import CALLED_MODULE, LOADER_CALLS
from torchlens_nb.observe import process
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.observe.shared_hooks import optimizer_hooks
from torchlens_nb.questions.watch.events import Events
from torchlens_nb.questions.watch.measures import SKEW_SECONDS
from torchlens_nb.questions.watch.outlets import Outlets
from torchlens_nb.questions.watch.own_errors import OwnErrors, guarded
from torchlens_nb.questions.watch.parts import Parts
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.questions.watch.symptoms import Pass, Symptoms
from torchlens_nb.results.trace import Trace
from torchlens_nb.tensors.devices import is_dead_device
from torchlens_nb.tensors.facts import is_out_of_memory

# A loop may well end with a few updates that have no backward pass, as to flush its gradients.
UNSEEN_STEPS = 8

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
        self.errors, self._events, self._installed = errors, Events(errors), ExitStack()
        self.parts = Parts(run, models, optimizers, raises, outlets, errors, self._events)
        self._events.parts = self.parts
        # A run that is shown in a notebook keeps the models that the user has named.
        self._shown = list(models or ()) if outlets.may_show else []

    def start(self) -> None:
        parts = self.parts
        CALLED_MODULE.require()
        sight, models = parts.sight, parts.models
        with ExitStack() as undo:
            undo.callback(parts.peers.withdraw)
            undo.callback(models.unwrap)
            undo.callback(parts.calls.close)
            undo.callback(sight.disconnect)
            undo.callback(parts.checkups.stop)
            sight.connect(parts.loss_code.make_call, partial(parts.calls.unknown_called, models))
            undo.enter_context(process.no_warning_of_global_hooks)
            if LOADER_CALLS.holds():
                undo.enter_context(parts.loaders.installed())
            self.errors.left_out(LOADER_CALLS, "DataLoaders were not watched")
            optimizers = parts.optimizers
            undo.enter_context(optimizer_hooks(optimizers.before_step, optimizers.after_step))
            models.wrap()
            parts.survey()
            if not models.are_named and not has_compiled_anything():
                # A loop on bare tensors calls no module. The first that is made shows that it will.
                self._events.follow_bare_tensors(True)
                undo.enter_context(
                    register_module_parameter_registration_hook(self._events.module_made)
                )
            parts.calls.wants_samples = True
            sight.restore()
            _running.add(self)
            undo.callback(_running.discard, self)
            self._installed = undo.pop_all()
        if not parts.ledger.has_rules:
            parts.ledger.start_rules(parts.experiments)
        parts.cycle.charge(None)

    def pause(self) -> None:
        """Put everything back, until `start` is called again."""
        with interrupts.deferred():
            self._installed.close()

    def finish(self, error: BaseException | None) -> None:
        """Check what the last step has left, and put everything back."""
        __tracebackhide__ = True
        parts = self.parts
        try:
            parts.calls.close()
            parts.sight.disconnect()
            parts.cycle.is_inside, parts.faults.leaving = False, error
            parts.checkups.stop()
            if isinstance(error, Exception | None) and not is_dead_device(error):
                self._check_remains(error)
            dead = error if is_dead_device(error) else self.errors.dead_device
            if dead is not None:
                parts.faults.report_dead_device(parts.asserts.fault(dead))
        finally:
            self.pause()
            parts.faults.leaving = None
            parts.history.catch_up()
            self._add_notices()
            parts.ledger.refresh()
            parts.ledger.stop_rules()
            parts.steps.passes, parts.loss_code.returned = [], {}
            for part in (parts.measures, parts.checker, parts.layers):
                part.let_go()
            parts.loss_code.end_pass()
            parts.tape.clear()

    @guarded
    def _check_remains(self, error: Exception | None) -> None:
        __tracebackhide__ = True
        parts = self.parts
        state, latest = parts.state, parts.tape.latest
        raised = error if error is parts.loss_code.raised else None
        if raised is None:
            self._events.end_validation()
        parts.survey_if_stale()
        parts.faults.finish_with_peers(parts.steps.finish(error))
        if error is not None and state.fault is None and latest is not None:
            # The loss code has raised, or the loop has because of what it saw in the loss.
            if raised is not None:
                parts.tape.add_earlier_backward(latest)
            last = [] if is_out_of_memory(error) else [Pass(latest, None)]
            parts.faults.report(Symptoms(state.steps, last, error=raised))
        parts.checkups.step_ended(state.steps, None)
        parts.ledger.release_waiting(None)
        if error is None and state.fault is None:
            parts.measures.read_reports(SKEW_SECONDS)
            parts.ledger.tell("ended")

    def _add_notices(self) -> None:
        parts = self.parts
        state, steps, latest = parts.state, parts.steps, parts.steps.latest_with_loss
        if parts.checker.has_hidden_weights:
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
                state.notice(
                    "No step was seen: no backward pass ran and no optimizer stepped on the thread "
                    "that began the watch. Another thread or process needs a tl.watch of its own."
                )
        elif not self._events.has_seen_model and latest is None:
            state.notice(
                "No call of the model was seen, as when a whole step is compiled. Gradients, "
                "weights and buffers were checked, but not the loss."
            )
        elif latest is None and state.fault is None:
            state.notice("No backward pass from a scalar was seen, so the loss was not checked.")
        elif latest is not None and state.steps > latest + UNSEEN_STEPS:
            state.notice(f"The loss was not seen after step {latest:,}.")

    def trace_latest(self) -> Trace | None:
        """For the graph of a run that has no fault."""
        if self._events.latest is None or self.parts.peers.model_communicates:
            return None
        return self.parts.replayer.trace(self._events.latest)[0]


def _detach_in_child() -> None:
    """A forked worker, as of a DataLoader, inherits the watch and would watch for nobody."""
    for watcher in list(_running):
        watcher.parts.sight.disconnect()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_detach_in_child)
