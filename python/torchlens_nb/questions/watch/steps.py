"""Follows a training loop from step to step, and checks each before its update is applied.

A step ends when an optimizer steps. One that a loss scaler skips calls no optimizer, so it is
noticed when the next begins. So is the end of an update that the loop applies by hand.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch

from torchlens_nb.internals.torch_private import local_part, scaler_round, unobserved
from torchlens_nb.ops.functions import Function
from torchlens_nb.questions.watch.check import Checked, Checker
from torchlens_nb.questions.watch.checkups import Checkups
from torchlens_nb.questions.watch.faults import Faults
from torchlens_nb.questions.watch.loss_code import LossCode
from torchlens_nb.questions.watch.measures import SAMPLE_EVERY, Measures
from torchlens_nb.questions.watch.norms import Among
from torchlens_nb.questions.watch.optimizers import Optimizers, WeightUpdate
from torchlens_nb.questions.watch.phases import Cycle
from torchlens_nb.questions.watch.skipping import HOPELESS_SKIPS, SuspectLoss
from torchlens_nb.questions.watch.symptoms import Pass, Symptoms
from torchlens_nb.questions.watch.tape import Tape, TapedCall
from torchlens_nb.questions.watch.zeroing import CLIPPING, LeftGradient
from torchlens_nb.records.run import RunState
from torchlens_nb.tensors.facts import memory_of

# Past the first limit a CPU checks the micro-batches so far, and lets go of them. A device would
# have to wait for that, so it keeps them up to the second.
CHECKED_BYTES, KEPT_BYTES = 1 << 24, 1 << 30
KEPT_PASSES = 1024


class Steps:
    def __init__(
        self,
        state: RunState,
        cycle: Cycle,
        tape: Tape,
        loss_code: LossCode,
        checker: Checker,
        optimizers: Optimizers,
        measures: Measures,
        checkups: Checkups,
        faults: Faults,
        waiting_is_free: Callable[[], bool],
    ) -> None:
        # The backward passes since the latest update, and how many the run has had.
        self.passes: list[Pass] = []
        self.backward_passes = 0
        self.has_seen_bad_scalar = False
        # Whether the tape outlasts an update, for a backward pass before the next call of a model.
        self.keeps_tape = self._is_tape_spent = False
        # The step of the latest backward pass from a scalar.
        self.latest_with_loss: int | None = None
        self._state, self._cycle, self._tape, self._loss_code = state, cycle, tape, loss_code
        self._checker, self._optimizers, self._measures = checker, optimizers, measures
        self._checkups, self._faults, self._waiting_is_free = checkups, faults, waiting_is_free
        self._suspect = SuspectLoss()
        # The first bad batch that the loop has skipped since the latest update, and their number.
        self._first_skipped: Pass | None = None
        self._skips_in_a_row = 0
        self._scaler_round: object = None
        # How a loop without an optimizer writes its weights: by torch calls that we see, by others,
        # or from hooks inside the backward pass, where we hear of no optimizer either.
        self._writes: Literal["unknown", "seen", "unseen", "in_backward"] = "unknown"
        self._by_hand: WeightUpdate | None = None
        self._passes_since_update = self._passes_before_write = 0
        # One that the latest pass left in `.grad`. Sharded optimizers move theirs elsewhere.
        self._left_gradient: LeftGradient | None = None

    @property
    def is_scaled(self) -> bool:
        return self._loss_code.scaler is not None and self._scaler_round is not None

    def read_before_backward(self, tensor: torch.Tensor) -> None:
        __tracebackhide__ = True
        self._suspect.look(self._tape, tensor)
        if self._suspect.count + self._skips_in_a_row >= HOPELESS_SKIPS:
            self._note_dropped_loss(None)

    def _note_dropped_loss(self, backward: TapedCall | None) -> None:
        __tracebackhide__ = True
        if not self._suspect:
            return
        if dropped := self._suspect.take(backward):
            entry, loss, count = dropped
            self._note_skipped(Pass(entry, None, unobserved(float)(loss), is_dropped=True), count)
        else:
            self.has_seen_bad_scalar = True

    def read_after_backward(self, is_bad: bool) -> None:
        """The loop may be about to zero its gradients and skip the update, so check them now."""
        __tracebackhide__ = True
        if not self.passes:
            return
        self.passes[-1].was_read = True
        if not is_bad or self.passes[-1].is_noticed or self._checker.is_in_fault:
            return
        symptoms = self._check(self._state.steps, () if self.is_scaled else None).symptoms
        if symptoms and (symptoms.gradients or any(each.is_bad for each in self.passes)):
            unseen = [each for each in self.passes if not each.is_noticed]
            for each in self.passes:
                each.is_noticed = True
            blamed = next((each for each in unseen if each.is_bad), unseen[-1])
            self._first_skipped = self._first_skipped or blamed
            self._skips_in_a_row += 1
            self._measures.may_skip(blamed)
            self._fail_if_hopeless(symptoms)

    def _note_skipped(self, first: Pass, count: int) -> None:
        __tracebackhide__ = True
        if self._checker.is_in_fault:
            return
        self._first_skipped = self._first_skipped or first
        self._skips_in_a_row += count
        self._fail_if_hopeless(Symptoms(self._state.steps, []))
        self._measures.may_skip(first, count)
        self._measures.confirm_skips(self._state.steps)

    def _fail_if_hopeless(self, symptoms: Symptoms) -> None:
        __tracebackhide__ = True
        if self._skips_in_a_row >= HOPELESS_SKIPS and self._first_skipped is not None:
            first, self._first_skipped, self._skips_in_a_row = self._first_skipped, None, 0
            self.passes = [first]
            found = self._check(symptoms.step, () if self.is_scaled else None).symptoms
            self.passes = []
            self._measures.forget_skips()
            if found is not None:
                found.skips = HOPELESS_SKIPS
            self._faults.report(found)

    def backward_starting(self, coming: Pass) -> None:
        __tracebackhide__ = True
        left = self._left_gradient
        if self.passes and left and left.is_discarded(self._checker.first_gradient()):
            for each in self.passes:
                each.batch.is_discarded = True
        if self._updates_in_backward:
            self._add_pass(coming)
            self.gradients_ready(WeightUpdate(None, self._state.steps))

    @property
    def _updates_in_backward(self) -> bool:
        return self._writes == "in_backward" and not len(self._optimizers)

    def _add_pass(self, done: Pass) -> None:
        __tracebackhide__ = True
        if done.loss is not None:
            self.latest_with_loss = self._state.steps
        self.backward_passes += 1
        if done.accumulates and self.passes and not self.passes[0].accumulates:
            # The calls of `autograd.grad` were loss code after all, as in an inner loop.
            self.passes, self._passes_since_update = [], 0
        self._passes_since_update += 1
        self._checker.gradients_changed()
        self._note_dropped_loss(done.entry)
        self.passes.append(done)
        left = self._checker.first_gradient() if done.accumulates else None
        self._left_gradient = None if left is None else LeftGradient(left)
        self._measures.backward_done(done, self._passes_since_update)
        if (scaler := self._loss_code.scaler) is not None:
            self._scaler_round = scaler_round(scaler)

    def backward_done(self, done: Pass) -> None:
        __tracebackhide__ = True
        step, tape = self._state.steps, self._tape
        if self._updates_in_backward:
            self.update_done(WeightUpdate(None, step))
            return
        self._add_pass(done)
        if not (len(self._optimizers) or self.is_scaled or self._writes == "seen"):
            has_moved = len(self.passes) == 2 and self._checker.updates.has_come()
            # This may be the last moment before an update that we cannot see coming.
            checked = self._check(step, None, takes_sample=True)
            if self._writes == "unseen":
                self._raise_before_update(WeightUpdate(None, step), checked.symptoms)
            elif has_moved and not checked.norms[0].any():
                self._end_first_updates_in_backward(checked)
        is_full = tape.copied_bytes > CHECKED_BYTES and not self.is_scaled and len(self.passes) > 1
        if is_full and self._waiting_is_free() and not self._check(step, None).symptoms:
            self._forget_passes(keep=1)
        if tape.copied_bytes > KEPT_BYTES:
            self._forget_passes(keep=len(self.passes) // 2)
        if len(self.passes) > KEPT_PASSES:
            self._faults.report(self._check(step, ()).symptoms)
            del self.passes[: KEPT_PASSES // 2]

    def _end_first_updates_in_backward(self, checked: Checked) -> None:
        """The second pass has moved the weights and left no gradient, so each pass is a step."""
        __tracebackhide__ = True
        self._writes, self._checker.updates.sees_gradients = "in_backward", False
        self._state.notice(
            "The weights are updated inside the backward pass, so their gradients were not checked."
        )
        self._checker.updates.let_go()
        for each in self.passes:
            update = WeightUpdate(None, self._state.steps)
            self._measures.before_update(update, [each], checked, can_replay=False)
            self.update_done(update)

    def _forget_passes(self, keep: int) -> None:
        for each in self.passes[: -keep or None]:
            each.forget()
        self._tape.copied_bytes = 0

    def writing_after_backward(self, function: Function, written: list[torch.Tensor]) -> None:
        __tracebackhide__ = True
        if not self.passes or self._by_hand:
            return
        if self._left_gradient:
            self._left_gradient.writing(function.name, written)
        if function.name in CLIPPING:
            self._checker.before_clipping(written)
        elif "unscale" in function.name:
            self._checker.gradients_changed()
        if not len(self._optimizers) and self._is_weight(written[0]):
            update = WeightUpdate(None, self._state.steps)
            self.gradients_ready(update, is_certain=self._writes == "seen")
            self._by_hand, self._passes_before_write = update, len(self.passes)

    @unobserved
    def _is_weight(self, tensor: torch.Tensor) -> bool:
        memory, weights = memory_of(local_part(tensor)), self._checker.trained_now().objects
        return memory is not None and any(memory_of(local_part(it)) == memory for it in weights)

    def end_unannounced_step(self, is_last: bool = False) -> None:
        """End a step that a scaler has skipped, or whose update the loop has applied itself."""
        __tracebackhide__ = True
        step, scaler = self._state.steps, self._loss_code.scaler
        if (update := self._by_hand) is not None:
            self._end_update_by_hand(update, is_last)
        elif not self.passes:
            pass
        elif scaler is not None and self.is_scaled:
            if scaler_round(scaler) is not self._scaler_round:
                update = WeightUpdate(None, step, weights=set(), is_skipped_by_scaler=True)
                self.gradients_ready(update)
                self.update_done(update)
        elif not len(self._optimizers) and self._checker.updates.has_come():
            self._writes, update = "unseen", WeightUpdate(None, step)
            checked = self._check(step, None)
            self._raise_before_update(update, checked.symptoms)
            self._measures.before_update(update, self.passes, checked, can_replay=False)
            self.update_done(update)

    def _end_update_by_hand(self, update: WeightUpdate, is_last: bool) -> None:
        """SAM moves the weights for a second pass, and only after that does its optimizer step."""
        __tracebackhide__ = True
        later = self.passes[self._passes_before_write :]
        may_be_undone = self._writes == "unknown" and not (later or is_last)
        if may_be_undone and self._optimizers.any_holds(self._checker.trained_now().objects):
            return
        self._by_hand, self._writes = None, "seen"
        self.update_done(update)
        if later:
            # No optimizer has stepped after all, so those passes were a step of their own.
            self.passes, update = later, WeightUpdate(None, update.step + 1)
            self.gradients_ready(update)
            self.update_done(update)

    def update_starting(self) -> int:
        """An optimizer is about to step, so a write to the weights before it was no update."""
        self._by_hand = None
        return self._state.steps

    def gradients_ready(self, update: WeightUpdate, is_certain: bool = True) -> None:
        """is_certain: False when an optimizer may yet turn out to make this step's update."""
        __tracebackhide__ = True
        optimizer, is_first = update.optimizer, not update.checks
        update.checks += 1
        self._cycle.charge("update")
        self._note_dropped_loss(None)
        if is_first:
            self._count_combined_passes()
            self._checkups.before_update(optimizer)
            self._measures.before_check(update)
        checked = self._check(
            update.step,
            # A scaler has unscaled the gradients of this optimizer alone.
            update.weights if self.is_scaled else None,
            takes_sample=is_first,
            overflow=getattr(optimizer, "found_inf", None),
            scale=getattr(optimizer, "grad_scale", None),
        )
        update.is_skipped_by_scaler |= checked.is_skipped_by_scaler
        self._leave_out_skipped(checked, update)
        # An accelerator was still at the backward pass while the check waited for it.
        self._cycle.charge(None if self._waiting_is_free() else "backward")
        try:
            self._faults.check_with_peers(checked, f"{self.backward_passes}.{update.position}")
        except BaseException:
            self._end_failed_step(update, checked)
            raise
        if is_first:
            self._measures.before_update(update, self.passes, checked, can_replay=True)
        if is_certain:
            self.passes = []
        self._cycle.charge(None)

    def _count_combined_passes(self) -> None:
        """A loop that sets `.grad` itself has kept the gradients that it seemed to discard."""
        if self.passes and self.passes[0].batch.is_discarded:
            left = self._left_gradient
            if left is None or left.is_replaced(self._checker.first_gradient()):
                for each in self.passes:
                    each.batch.is_discarded = False

    def _leave_out_skipped(self, checked: Checked, update: WeightUpdate) -> None:
        """A loop that has seen a bad number and has finite gradients now has thrown those away."""
        symptoms = checked.symptoms
        if symptoms and not (symptoms.gradients or update.is_skipped_by_scaler):
            self._notice_those_read(self.passes[:-1])
        if symptoms and symptoms.gradients:
            self._measures.forget_skips()
        elif any(each.is_noticed for each in self.passes):
            self._measures.confirm_skips(update.step)
            self.passes = [each for each in self.passes if not each.is_noticed]
            if symptoms is not None and not symptoms.ruined:
                symptoms.passes = self.passes
                checked.symptoms = symptoms or None
        if checked.symptoms and checked.symptoms.buffers and self._first_skipped:
            # The forward pass of a batch that was skipped has written running statistics too.
            checked.symptoms.passes = [self._first_skipped, *self.passes]
        self._first_skipped, self._skips_in_a_row = None, 0

    def _notice_those_read(self, passes: list[Pass]) -> None:
        for each in passes:
            if each.is_bad and each.was_read and not each.is_noticed:
                each.is_noticed, self._first_skipped = True, self._first_skipped or each
                self._measures.may_skip(each)

    def _raise_before_update(self, update: WeightUpdate, symptoms: Symptoms | None) -> None:
        __tracebackhide__ = True
        try:
            self._faults.report(symptoms)
        except BaseException:
            self._end_failed_step(update, None)
            raise

    def _end_failed_step(self, update: WeightUpdate, checked: Checked | None) -> None:
        """It counts as a step, unless the fault was one of the update before."""
        self._checkups.step_ended(update.step, None)
        self._loss_code.end_pass()
        if not (checked and checked.symptoms and checked.symptoms.ruined):
            if checked is not None:
                self._checker.record_norms(update.step, checked, None)
            self._measures.record_loss(update, self.passes)
            update.is_skipped_by_scaler &= update.optimizer is None
            self._end_step(update)
        self.passes = []

    def update_done(self, update: WeightUpdate) -> None:
        __tracebackhide__ = True
        if not update.is_skipped_by_scaler or update.optimizer is not None:
            recorded = update.weights if update.position else None
            self._checker.updates.after_update(update.step, update.optimizer, recorded)
        self._cycle.charge("update")
        symptoms = self._checker.updates.check() if self._waiting_is_free() else None
        applied = None if update.is_skipped_by_scaler else update.optimizer
        self._checkups.step_ended(update.step, applied)
        self._end_step(update)
        self._faults.report(symptoms)
        self._cycle.charge(None)

    def _end_step(self, update: WeightUpdate) -> None:
        self.passes, self._passes_since_update, self._loss_code.returned = [], 0, {}
        self._checker.gradients_changed()
        self._tape.copied_bytes = 0
        # A generator's output may yet lead to the loss of an optimizer that steps after this one.
        self._is_tape_spent = self._optimizers.have_all_stepped
        if self._is_tape_spent:
            self._tape.end_step()
        if not self.keeps_tape:
            self.clear_spent_tape()
        self._measures.step_ended(update)

    def clear_spent_tape(self) -> None:
        if self._is_tape_spent:
            self._is_tape_spent = False
            self._tape.forget_earlier_steps()

    def _check(self, step: int, gradients: Among, **options: Any) -> Checked:
        is_sampled = step % SAMPLE_EVERY == 0
        # An optimizer reads `.grad` alone.
        options["returned"] = {} if len(self._optimizers) else self._loss_code.returned
        return self._checker.check(
            step, self.passes, gradients=gradients, is_sampled=is_sampled, **options
        )

    def finish(self, error: Exception | None) -> Symptoms | None:
        """What the last step has left."""
        __tracebackhide__ = True
        state = self._state
        if symptoms := self._checker.updates.check():
            return symptoms
        self.end_unannounced_step(is_last=True)
        if error is None:
            self._note_dropped_loss(None)
        elif error is not self._loss_code.raised and (dropped := self._suspect.take(None)):
            # The loop has raised because of what it saw in the loss.
            self.passes.append(Pass(*dropped[:2], is_dropped=True))
        if self.passes:
            checked = self._check(state.steps, () if self.is_scaled else None)
            if error is None and len(self.passes) < HOPELESS_SKIPS:
                self._notice_those_read(self.passes)
            if error is None and all(each.is_noticed for each in self.passes):
                self._measures.confirm_skips(state.steps)
            elif checked.symptoms:
                return checked.symptoms
        if error is not None or not state.steps or self._checker.is_in_fault or state.fault:
            return None
        for optimizer in self._optimizers.all:
            if symptoms := self._checker.updates.check_state(state.steps - 1, optimizer):
                return symptoms
        return self._checker.check_at_end(state.steps - 1)
