"""What is measured of each step beside its check, for the history and for the rules."""

import struct
import time
from collections import deque
from collections.abc import Callable

from torch import nn

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.batched_history import BatchedHistory
from torchlens_nb.questions.watch.check import Checked, Checker
from torchlens_nb.questions.watch.experiments import Experiments
from torchlens_nb.questions.watch.fingerprints import (
    DeferredChecksum,
    ScaleReading,
    checksum_of,
    state_checksum,
)
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.ledger import Ledger
from torchlens_nb.questions.watch.loaders import Loaders
from torchlens_nb.questions.watch.memory import memory_in_use
from torchlens_nb.questions.watch.optimizers import WeightUpdate
from torchlens_nb.questions.watch.outlets import Outlets
from torchlens_nb.questions.watch.peers import Peers
from torchlens_nb.questions.watch.phases import Cycle
from torchlens_nb.questions.watch.symptoms import Pass
from torchlens_nb.questions.watch.tape import TapedCall, entries_behind
from torchlens_nb.questions.watch.zeroing import Zeroing
from torchlens_nb.records.history import series_name
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import RunState
from torchlens_nb.records.step_prints import StepPrint
from torchlens_nb.rules.compiled.recompiling import Recompilations
from torchlens_nb.rules.training.observed import RankReport, Step
from torchlens_nb.rules.training.skipped_batches import skipped_batches

SAMPLE_EVERY = 5
# The tensors of one pass that its checksum covers, and the series that the history has room for.
CHECKED_TENSORS, OPTIMIZERS, GROUPS = 64, 4, 16
LISTED_SKIPS = 1000
# A rank waits so long for the reports of the others, once at the start and once at the end.
SKEW_SECONDS = 3.0


class Measures:
    def __init__(
        self,
        state: RunState,
        history: BatchedHistory,
        cycle: Cycle,
        layers: Layers,
        checker: Checker,
        loaders: Loaders,
        peers: Peers,
        ledger: Ledger,
        outlets: Outlets,
        experiments: Experiments,
        calls_learnt_from: Callable[[list[TapedCall]], bool],
    ) -> None:
        self._state, self._cycle, self._layers, self._checker = state, cycle, layers, checker
        self._loaders, self._peers, self._ledger, self._outlets = loaders, peers, ledger, outlets
        self._experiments, self._calls_learnt_from = experiments, calls_learnt_from
        self._history = history
        self._zeroing, self._recompilations = Zeroing(), Recompilations()
        self._seconds = 0.0
        # What waits for the step's read of its device.
        self._pending: list[tuple[Pass, DeferredChecksum, ScaleReading | None]] = []
        self._optimizer_state: DeferredChecksum | None = None
        self._random_state = 0
        # The steps whose reports this rank has posted, and has not read from all others yet.
        self._posted: deque[int] = deque(maxlen=8)
        # The bad batches that the loop may turn out to skip, and a trace of the run's first.
        self._unconfirmed = self._skips = 0
        self._skip_trace: Recording | None = None

    def let_go(self) -> None:
        self._zeroing, self._pending = Zeroing(), []

    def backward_starting(self) -> None:
        self._zeroing.backward_starting(self._checker.readings)

    @unobserved
    def backward_done(self, done: Pass, passes_since_update: int) -> None:
        self._ledger.tell("backward_done", passes_since_update)
        batch, readings = done.batch, self._checker.readings
        batch.is_newly_loaded = self._loaders.take_is_new()
        if done.entry is None:
            return
        entries = entries_behind(done.entry)
        batch.left_train_mode = self._calls_learnt_from(entries)
        copies = dict.fromkeys(copy for entry in entries for copy in entry.copies)
        batch.tensors = [copy.value for copy in copies][:CHECKED_TENSORS]
        calls = [entry for entry in entries if isinstance(entry.func, nn.Module)]
        learning = next((it for it in calls if it.context.grad_enabled), done.entry)
        first = (calls or entries)[0]
        inputs = first.inputs or [copy.value for copy in first.copies]
        batch.place, batch.handle = learning.context.site, (done.entry, done.made_by)
        batch.rows = len(inputs[0]) if inputs and inputs[0].ndim and not inputs[0].is_nested else 0
        step = self._state.steps
        is_scaled = passes_since_update == 1 and (step < 8 or step % 16 == 0)
        scale = ScaleReading(readings, inputs) if is_scaled else None
        self._pending = [
            *self._pending[-1024:],
            (done, DeferredChecksum(readings, batch.tensors), scale),
        ]
        if passes_since_update == 1 and calls and calls[0].random:
            self._random_state = checksum_of(*(it.numpy() for it in calls[0].random.states))

    @unobserved
    def before_check(self, update: WeightUpdate) -> None:
        if update.optimizer is not None and not update.position:
            self._optimizer_state = state_checksum(self._checker.readings, update.optimizer)

    def before_update(
        self, update: WeightUpdate, passes: list[Pass], checked: Checked, can_replay: bool
    ) -> None:
        """The step's numbers are on the host now."""
        # An optimizer that joins a step must leave the history of the other weights as it is.
        self._checker.record_norms(
            update.step, checked, update.weights if update.position else None
        )
        for done, checksum, scale in self._pending:
            done.batch.checksum, done.batch.scale = (
                checksum.value(),
                scale.value() if scale else None,
            )
        self._pending = []
        loss, rates = self.record_loss(update, passes), self._record_rates(update)
        batches = [each.batch for each in passes]
        data = checksum_of(*(batch.checksum.to_bytes(4, "little") for batch in batches))
        if not update.position:
            self._add_print(
                update.step, checked, rates, data if any(it.checksum for it in batches) else 0, loss
            )
            self._exchange_reports(update.step, checked, data)
        if update.is_skipped_by_scaler or self._checker.is_in_fault:
            return
        kept = self._zeroing.kept_gradient(update.series, bool(passes))
        seconds = self._loaders.take_seconds(), self._seconds
        step = Step(
            update.step, update.optimizer, update.series, loss, batches, rates, kept, *seconds
        )
        self._experiments.note_step(step, update.position, can_replay)
        self._ledger.tell("before_update", step)
        for batch in batches:
            batch.tensors = ()
        self._zeroing.choose_probe(update.series, update.weights, self._layers.weights)

    def record_loss(self, update: WeightUpdate, passes: list[Pass]) -> float | None:
        for each in passes:
            each.batch.loss = each.value
        values = [
            each.value for each in passes if not (each.value is None or each.batch.is_discarded)
        ]
        if not values:
            return None
        if update.position < OPTIMIZERS:
            self.record(update.step, series_name("loss", update.position), sum(values))
        return sum(values)

    def record(self, step: int, name: str, value: float) -> None:
        self._history.later(self._history.set, step, name, value)
        self._outlets.write(step, name, value)

    def _record_rates(self, update: WeightUpdate) -> tuple[float, ...]:
        groups = update.optimizer.param_groups if update.optimizer else ()
        # A rate on a device would have to be waited for.
        given = [group.get("lr") for group in groups]
        rates = tuple(float(it) for it in given if it is not None and getattr(it, "is_cpu", True))
        for group, rate in enumerate(rates[:GROUPS] if update.position < OPTIMIZERS else ()):
            self.record(update.step, series_name("learning_rate", update.position, group), rate)
        return rates

    def _add_print(
        self, step: int, checked: Checked, rates: tuple[float, ...], data: int, loss: float | None
    ) -> None:
        state, self._optimizer_state = self._optimizer_state, None
        random_state, self._random_state = self._random_state, 0
        found = StepPrint(
            step,
            checksum_of(checked.norms[1].tobytes(), self._checker.updates.sample_bits()),
            state.value() if state else 0,
            checksum_of(repr(rates).encode()) if rates else 0,
            data,
            random_state,
            0 if loss is None else checksum_of(struct.pack("<d", loss)),
            checksum_of(checked.norms[0].tobytes()),
        )
        self._state.prints.add(found)

    def _exchange_reports(self, step: int, checked: Checked, data: int) -> None:
        """Each rank posts its report, and reads those of the others once they are all there."""
        peers = self._peers
        if not peers.is_replicated:
            return
        self.read_reports(0)
        is_due = step > 1 and (step.bit_count() == 1 or step % 256 == 0)
        # Replicas that never exchange gradients need not have begun to watch at the same time.
        if is_due and _comes_true(peers.are_all_watching, SKEW_SECONDS * (step == 2)):
            addresses = [held.address for held in checked.measured[1].held]
            # A few weights spread over the model show a drift as well as all of them do.
            chosen = slice(None, None, len(addresses) // 16 + 1)
            norms = dict(zip(addresses[chosen], checked.norms[1][chosen].tolist(), strict=True))
            peers.post(f"report/{step}", RankReport(data, norms))
            self._posted.append(step)

    def read_reports(self, seconds: float) -> None:
        def has_read_all() -> bool:
            while self._posted and self._peers.are_all_watching():
                found = self._peers.read(f"report/{self._posted[0]}")
                if len(found) < len(self._peers.ranks):
                    return False
                reports = {rank: RankReport(*report) for rank, report in found.items()}
                self._ledger.tell("ranks_reported", self._posted.popleft(), reports)
            return True

        _comes_true(has_read_all, seconds)

    def step_ended(self, update: WeightUpdate) -> None:
        state, step, seconds = self._state, update.step, self._cycle.take_seconds()
        state.rank = self._peers.rank
        if step < state.steps:
            self._seconds += sum(seconds.values())
            for part, taken in seconds.items():
                self._history.later(self._history.add_to, step, f"seconds/{part}", taken)
        else:
            state.steps += 1
            state.skipped += update.is_skipped_by_scaler
            self._seconds = sum(seconds.values())
            for part, taken in seconds.items():
                self.record(step, f"seconds/{part}", taken)
            if step % (2 * SAMPLE_EVERY) == 0:
                self.record(step, "memory", memory_in_use(self._layers.devices))
            self._ledger.tell("step_ended", step, update.is_skipped_by_scaler)
            self._ledger.release_waiting(step)
            if finding := self._recompilations.poll(step):
                self._ledger.report(finding)
            if state.steps % 64 == 0:
                self._ledger.refresh()
        self._outlets.step_ended(step, update.is_skipped_by_scaler)

    def may_skip(self, bad: Pass, count: int = 1) -> None:
        """The weights are still those that gave the bad number, so now is the time for a trace."""
        self._unconfirmed += count
        if not self._skips and self._skip_trace is None:
            self._skip_trace = self._experiments.trace_of(bad.entry)

    def forget_skips(self) -> None:
        self._unconfirmed, self._skip_trace = 0, None

    def confirm_skips(self, step: int) -> None:
        if not self._unconfirmed:
            return
        is_first, steps = not self._skips, self._state.skipped_batches
        self._skips += self._unconfirmed
        if len(steps) < LISTED_SKIPS and step not in steps[-1:]:
            steps.append(step)
        if is_first:
            self._ledger.report(
                skipped_batches(steps, self._skips, self._skip_trace), self._skip_trace
            )
        else:
            self._ledger.revise(
                "skipped_batches", lambda trace: skipped_batches(steps, self._skips, trace)
            )
        self.forget_skips()


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_true := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return is_true
