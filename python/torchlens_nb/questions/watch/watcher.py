"""Follows a training loop from step to step, and checks each before its update is applied.

A step ends when an optimizer steps. Optimizers of other weights that step right after it, as the
two of a GAN do, belong to the same step. A step that a loss scaler skips calls no optimizer, so it
is noticed when the next begins; so is an update that the loop applies by hand.
"""

import math
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchlens_nb.errors import warn
from torchlens_nb.internals.torch_private import (
    outside_compiler,
    running_ddp,
    scaler_round,
    unobserved,
)
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.questions.watch.check import Among, Checker, Pass, Symptoms
from torchlens_nb.questions.watch.guards import SuspectLoss
from torchlens_nb.questions.watch.interception import Interception, innermost
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.norms import Numbers
from torchlens_nb.questions.watch.peers import Peers
from torchlens_nb.questions.watch.tape import Entry
from torchlens_nb.questions.watch.zeroing import Zeroing
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import Quantity
from torchlens_nb.records.run import RunState

SAMPLE_EVERY = 5
SURVEY_EVERY = 50
# Past the first limit a CPU checks the micro-batches so far, and lets go of them. A device would
# have to wait for that, so it keeps them up to the second.
CHECKED_BYTES, KEPT_BYTES = 1 << 24, 1 << 30
KEPT_PASSES = 1024
# Each skip halves the scale, so by now the usual one is far below 1.
HOPELESS_SKIPS = 24
_BAD_SCALAR = (
    "The loop computed a scalar that is not finite from the model's output. It did not reach "
    "the loss of a backward pass, so it was not taken for a fault."
)


class Reporter(Protocol):
    """Who hears of the run."""

    def fault_seen(self, symptoms: Symptoms) -> BaseException | None:
        """Returns what to raise in the loop."""

    def measured(self, step: int, quantity: Quantity, values: Numbers) -> None: ...
    def step_ended(self, step: int, loss: float | None, is_skipped: bool) -> None: ...


class Watcher:
    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer] | None,
        state: RunState,
        reporter: Reporter,
    ) -> None:
        self.roots = [innermost(model) for model in models]
        self.interception = Interception(models, self)
        self.peers = Peers()
        self._state, self._reporter = state, reporter
        self._layers = Layers(self.roots, state.history)
        self.checker = Checker(self._layers, self.peers, self._record)
        # The latest backward pass, for whoever wants to draw the model's graph from it.
        self.keeps_latest = False
        self.latest: Entry | None = None
        self._is_choosy = optimizers is not None
        self._optimizers = list(optimizers or ())
        self._installed = ExitStack()
        self._passes: list[Pass] = []
        # The losses of the running step that earlier checks have read.
        self._loss: float | None = None
        # The ids of the weights whose optimizers have stepped in the latest step.
        self._updated: set[int] = set()
        # The optimizer that is stepping, the frame of its call, and its step.
        self._stepping: tuple[Optimizer, FrameType, int] | None = None
        self._recorded: Among = None
        self._is_skipping = False
        self._skipped_in_a_row = 0
        self._scaler_round: object = None
        self._has_seen_model = self._has_seen_loss = self._has_seen_bad_scalar = False
        self._zeroing = Zeroing(state)
        self._suspect = SuspectLoss()

    def start(self) -> None:
        with ExitStack() as undo:
            undo.callback(self.peers.withdraw)
            undo.callback(self.interception.unwrap_modules)
            undo.callback(self.interception.remove_mode)
            self._survey(search=True)
            self.checker.tolerate_initial_infinities()
            undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
            undo.enter_context(register_optimizer_step_post_hook(self._after_step))
            self._installed = undo.pop_all()
        self.interception.wants_samples = True

    def finish(self, error: BaseException | None) -> None:
        """Check what the last step has left, and put everything back."""
        __tracebackhide__ = True
        try:
            self.interception.remove_mode()
            self.interception.is_inside = False
            if isinstance(error, Exception | None):
                self._check_remains(error)
        finally:
            with interrupts.deferred():
                self._installed.close()
            # An interrupt inside torch can put the mode back later, and then it must do nothing.
            self.interception.is_inside = True
            self._add_notices()
            self._passes, self._optimizers, self._zeroing = [], [], Zeroing(self._state)
            self._suspect = SuspectLoss()
            self.interception.end_pass()
            self.interception.tape.clear()

    def _check_remains(self, error: Exception | None) -> None:
        __tracebackhide__ = True
        state, interception = self._state, self.interception
        symptoms = self.checker.check_updates()
        self._end_unannounced_step(together=False, symptoms=symptoms)
        if error is None or error is not interception.raised:
            self._add_dropped_loss()
        if self._passes and not symptoms:
            self._report(self._check(state.steps, () if self._is_scaled else None))
        if error is not None and state.fault is None and interception.latest is not None:
            # The loss code has raised, or the loop has because of what it saw in the loss.
            raised = error if error is interception.raised else None
            last = (
                []
                if isinstance(error, torch.OutOfMemoryError)
                else [Pass(interception.latest, None)]
            )
            self._report(Symptoms(state.steps, last, error=raised))
        if error is None and state.fault is None and state.steps:
            self._report(self.checker.check_at_end(state.steps - 1))

    def stop_looking(self) -> None:
        """The loop goes on after its fault, so from now on only the history is kept."""
        self.checker.confirms = False

    def _add_notices(self) -> None:
        state = self._state
        if self.checker.has_hidden_weights:
            state.notice(
                "Some weights hide their values, so they and their gradients were not checked."
            )
        if self._has_seen_bad_scalar and state.fault is None:
            state.notice(_BAD_SCALAR)
        if not state.steps and state.fault is None:
            state.notice("No step was seen: no optimizer stepped on the model's weights.")
        elif not self._has_seen_model:
            state.notice(
                "No call of the model was seen, as when a whole step is compiled or `forward` is "
                "called directly. Gradients, weights and buffers were checked, but not the loss."
            )
        elif state.steps and not self._has_seen_loss and state.fault is None:
            state.notice("No backward pass from a scalar was seen, so the loss was not checked.")

    def _survey(self, search: bool) -> None:
        with interrupts.deferred():
            self.interception.wrap_modules(search)
        self._survey_layers()
        if self.interception.has_compiled_parts:
            self._state.notice("Activations and dead units are not measured inside compiled code.")

    @unobserved
    def _survey_layers(self) -> None:
        self.peers.announce()
        self._layers.survey()
        self.interception.use_devices(self._layers.devices)
        outermost = self.interception.outermost_wrappers
        modules = [module for model in outermost for module in model.modules()]
        self.peers.note_model(modules, running_ddp())

    def _record(self, step: int, quantity: Quantity, values: Numbers) -> None:
        self._state.history.set_layers(step, quantity, values)
        self._reporter.measured(step, quantity, values)

    @property
    def _is_scaled(self) -> bool:
        return self.interception.scaler is not None and self._scaler_round is not None

    @property
    def _waits_for_free(self) -> bool:
        on_cpu = all(device.type in ("cpu", "meta") for device in self._layers.devices)
        return on_cpu and not self.peers.is_parallel

    def model_starting(self) -> None:
        __tracebackhide__ = True
        if not self._has_seen_model or (running_ddp() and not self.peers.is_parallel):
            # A trainer moves the model and wraps it between the start of the block and here.
            self._has_seen_model = True
            self._survey_layers()
        # One rank may evaluate the model by itself.
        if not self.peers.is_parallel or any(root.training for root in self.roots):
            self._end_unannounced_step(together=True)

    def layer_returned(self, module: nn.Module, output: Any) -> None:
        try:
            self._layers.measure_output(module, output)
        except Exception as error:
            self.own_error(error)

    def model_raised(self, entry: Entry, error: Exception) -> None:
        if self._state.fault is None:
            # A replay needs more memory than the call that has just run out of it.
            passes = [] if isinstance(error, torch.OutOfMemoryError) else [Pass(entry, None)]
            self._report(Symptoms(self._state.steps, passes, error=error))

    def own_error(self, error: Exception) -> None:
        text = (
            f"Part of the run was not watched, because of a {type(error).__name__} in the watcher."
        )
        if text not in self._state.notices:
            self._state.notice(text)
            warn("watch_incomplete", f"{text} {error}")

    def read_before_backward(self, tensor: torch.Tensor) -> None:
        __tracebackhide__ = True
        try:
            self._suspect.look(self.interception.tape, tensor)
        except Exception as error:
            self.own_error(error)
        if self._suspect.is_hopeless and self.checker.confirms and not self.peers.is_parallel:
            self._add_dropped_loss()
            self._report(self._check(self._state.steps, (), recorded=()))

    def bad_number_read(self) -> None:
        """The loop may be about to zero its gradients and skip the update, so check them now."""
        __tracebackhide__ = True
        if not self._passes or self._passes[-1].value is not None or self._is_scaled:
            return
        if self.peers.is_parallel:
            # The other ranks may not have read it, and they must all make the same checks.
            self._state.notice(
                "The loop found a number that is not finite after a backward pass. If it then "
                "skipped the update, those gradients were not checked."
            )
        else:
            self._report(self._check(self._state.steps, None, recorded=()))

    def _add_dropped_loss(self, backward: Entry | None = None) -> None:
        """A bad loss that got no backward pass is checked with the passes of its step."""
        if not self._suspect:
            return
        if dropped := self._suspect.take(backward):
            self._passes.append(Pass(*dropped, is_dropped=True))
        else:
            self._has_seen_bad_scalar = True

    @unobserved
    def backward_starting(self) -> None:
        self._zeroing.backward_starting(self.checker.readings)

    def backward_done(self, entry: Entry | None, loss: torch.Tensor | None) -> None:
        __tracebackhide__ = True
        interception, step = self.interception, self._state.steps
        interception.end_pass()
        interception.wants_samples = False
        self._has_seen_loss |= loss is not None
        self._add_dropped_loss(entry)
        self._passes.append(Pass(entry, loss))
        if self.keeps_latest:
            self.latest = entry or self.latest
        if interception.scaler is not None:
            self._scaler_round = scaler_round(interception.scaler)
        # With several optimizers, only the one that steps tells which step this is.
        is_cheap = self._waits_for_free and len(self._optimizers) < 2
        by_hand = not (self._optimizers or self._is_scaled or self.peers.is_parallel)
        is_full = interception.tape.copied_bytes > CHECKED_BYTES and not self._is_scaled
        if by_hand or (is_cheap and (is_full or _is_bad(loss))):
            self._report(self._check(step, () if self._is_scaled else None))
            self._forget_passes(keep=1)
            if by_hand:
                self.checker.before_update(is_just_checked=True)
        elif interception.tape.copied_bytes > KEPT_BYTES:
            self._forget_passes(keep=len(self._passes) // 2)
        if len(self._passes) > KEPT_PASSES:
            self._report(self._check(step, ()))
            del self._passes[: KEPT_PASSES // 2]

    def _forget_passes(self, keep: int) -> None:
        for each in self._passes[: -keep or None]:
            each.entry = None
        self.interception.tape.copied_bytes = 0

    def _end_unannounced_step(self, together: bool, symptoms: Symptoms | None = None) -> None:
        """End a step that a scaler has skipped, or whose update the loop has applied itself."""
        __tracebackhide__ = True
        step, scaler = self._state.steps, self.interception.scaler
        self._report(symptoms)
        if not self._passes or self._stepping is not None:
            return
        if scaler is not None and self._is_scaled:
            if scaler_round(scaler) is not self._scaler_round:
                self._report(self._check(step, (), together=together))
                self._end_step(step, is_skipped=True)
        elif not self._optimizers and self.checker.has_update():
            self.checker.after_update(step, None)
            self._end_step(step, is_skipped=False)
            self._report(self.checker.check_updates())

    @outside_compiler
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if not self._is_watched(optimizer):
            return None
        self.interception.remove_mode()
        if self.interception.awaits_backward:
            self.interception.end_pass()
        state = self._state
        if state.steps % SURVEY_EVERY == 0:
            self._survey(search=not (self._has_seen_model or state.steps))
        ids = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        joins = bool(self._updated) and self._updated.isdisjoint(ids)
        step = state.steps - joins
        self._updated = self._updated | ids if joins else ids
        self._stepping = optimizer, _step_frame(), step
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_update(optimizer, step, ids, True)
            return None
        calls = 0

        @outside_compiler
        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            """Lightning and L-BFGS run the forward and backward passes inside the step."""
            __tracebackhide__ = True
            nonlocal calls
            loss = closure(*args, **kwargs)
            calls += 1
            self.interception.remove_mode()
            self._before_update(optimizer, step, ids, calls == 1)
            return loss

        if len(args) > 1:
            return (args[0], checked_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": checked_closure}

    def _is_watched(self, optimizer: Optimizer) -> bool:
        if threading.get_ident() != self.interception.thread or self.interception.is_inside:
            return False
        if self._stepping is not None:
            # An optimizer may call its base class or one that it wraps. Or it may have raised.
            if self._stepping[1] in _frames_above(sys._getframe()):
                return False
            self._stepping = None
        if optimizer not in self._optimizers and not self._is_choosy:
            ours = {id(weight) for root in self.roots for weight in root.parameters()}
            groups = optimizer.param_groups
            if any(id(weight) in ours for group in groups for weight in group["params"]):
                self._optimizers.append(optimizer)
        return optimizer in self._optimizers

    def _before_update(
        self, optimizer: Optimizer, step: int, own: set[int], is_first: bool
    ) -> None:
        __tracebackhide__ = True
        joins = step < self._state.steps
        self._is_skipping = False
        self._add_dropped_loss()
        # An optimizer that joins a step must leave the history of the other weights as it is.
        self._recorded = own if joins else None
        if is_due := bool(self._passes or self._is_scaled or not joins):
            loss = self._loss
            symptoms = self._check(
                step,
                # A scaler has unscaled the gradients of this optimizer alone.
                own if self._is_scaled else None,
                recorded=self._recorded if is_first else (),
                overflow=getattr(optimizer, "found_inf", None),
                scale=getattr(optimizer, "grad_scale", None),
                together=True,
            )
            self._loss = self._loss if is_first else loss
            self._report(symptoms)
            self._passes = []
        if is_first:
            self._zeroing.judge(optimizer, step)
            self.checker.before_update(is_just_checked=is_due)

    @outside_compiler
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        if self._stepping is None or self._stepping[1] is not _step_frame():
            return
        step, self._stepping = self._stepping[2], None
        self.checker.after_update(step, optimizer, self._recorded)
        self._zeroing.choose_probe(optimizer, self._layers.weights)
        symptoms = self.checker.check_updates() if self._waits_for_free else None
        self._end_step(step, self._is_skipping)
        self._report(symptoms)

    def _check(self, step: int, gradients: Among, **options: Any) -> Symptoms | None:
        unread = [each for each in self._passes if each.value is None]
        symptoms, self._is_skipping = self.checker.check(
            step, self._passes, gradients=gradients, is_sampled=step % SAMPLE_EVERY == 0, **options
        )
        if values := [each.value for each in unread if each.value is not None]:
            self._loss = sum(values, self._loss or 0.0)
        return symptoms

    def _end_step(self, step: int, is_skipped: bool) -> None:
        state, interception = self._state, self.interception
        loss, self._loss, self._passes = self._loss, None, []
        if step < state.steps:
            earlier = float(state.history.loss[-1])
            loss = loss if loss is None or math.isnan(earlier) else loss + earlier
        else:
            state.steps += 1
            state.skipped += is_skipped
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if is_skipped else 0
            if self._skipped_in_a_row == HOPELESS_SKIPS:
                state.findings.append(_endless_skipping(step + 1 - HOPELESS_SKIPS))
        if loss is not None:
            state.history.set(step, "loss", loss)
        interception.wants_samples = state.steps % SAMPLE_EVERY == 0
        interception.tape.copied_bytes = 0
        # A generator's output may yet lead to the loss of an optimizer that steps after this one.
        if len(self._optimizers) < 2 or self._have_all_stepped():
            interception.tape.clear()
        self._reporter.step_ended(step, loss, is_skipped)

    def _have_all_stepped(self) -> bool:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return all(
            id(weight) in self._updated for group in groups for weight in group["params"][:1]
        )

    def _report(self, symptoms: Symptoms | None) -> None:
        __tracebackhide__ = True
        if symptoms is None or not self.checker.confirms:
            return
        with self._replaying():
            error = self._reporter.fault_seen(symptoms)
        if error is not None:
            self._stepping = None
            self.interception.end_pass()
            if symptoms.step == self._state.steps:
                self._end_step(symptoms.step, is_skipped=False)
            raise error

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        interception = self.interception
        before = interception.is_inside, interception.hooked
        interception.is_inside, interception.hooked = True, None
        try:
            yield
        finally:
            interception.is_inside, interception.hooked = before


def _endless_skipping(since: int) -> FindingRecord:
    return FindingRecord(
        "steps_skipped",
        "The loss scaler skips every step, so the gradients are not finite at any scale",
        "run one step without the scaler, and the watcher will trace where they begin",
        evidence=f"It skipped {HOPELESS_SKIPS} steps in a row from step {since:,} on",
        numbers={"since_step": since},
    )


@unobserved
def _is_bad(loss: torch.Tensor | None) -> bool:
    return loss is not None and not math.isfinite(loss.item())


def _frames_above(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _step_frame() -> FrameType:
    """From a hook: the frame in which torch calls the hooks around the optimizer's own step."""
    return sys._getframe(3)
