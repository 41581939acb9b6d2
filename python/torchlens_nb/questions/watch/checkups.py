"""Now and then, one pass and its backward pass are captured, and every rule is applied to them.

The capture is of the step itself, so none of the user's code runs twice. Compiled code would have
to run eagerly for that and so give other numbers, and its pass is replayed instead.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from types import FrameType

import torch
from msgspec.structs import replace
from torch.optim import Optimizer

from torchlens_nb.analysis.adjoints import complete
from torchlens_nb.capture.session import Session, is_capturing
from torchlens_nb.capture.steps import OptimizerSteps
from torchlens_nb.internals.torch_private import (
    count_dispatch_modes,
    function_modes,
    has_compiled_anything,
    unobserved,
)
from torchlens_nb.internals.training import caller
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.ledger import Ledger
from torchlens_nb.questions.watch.memory import room_for_values
from torchlens_nb.questions.watch.models import Models
from torchlens_nb.questions.watch.replay import Replayer
from torchlens_nb.questions.watch.sight import Sight, default_device_modes
from torchlens_nb.questions.watch.tape import TapedCall, TapedResult
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.recording import Recording
from torchlens_nb.rerun.snapshots import RandomState
from torchlens_nb.rules.inspection import Inspection
from torchlens_nb.rules.registry import rules_of
from torchlens_nb.rules.survey import apply_afresh, settle
from torchlens_nb.rules.training.observed import Checkup

# Step 0 makes the optimizer's state, and shows how much memory the job needs.
FIRST_STEP, SECOND_STEP, GROWTH = 1, 24, 8
# A capture that no backward pass has ended by then is given up.
MAX_OPS, MAX_MODEL_CALLS = 100_000, 256
# An optimizer that has not stepped by then is not waiting for its turn.
PATIENT_STEPS = 150
_UPDATES = "not_updated"


@dataclass
class _Examined:
    """A capture whose update is still to come."""

    recording: Recording
    steps: OptimizerSteps
    # The id of each of the recording's parameters.
    weights: list[int]
    found: list[FindingRecord] = field(default_factory=list)


class Checkups:
    def __init__(
        self,
        models: Models,
        sight: Sight,
        ledger: Ledger,
        layers: Layers,
        updated_weights: Callable[[], set[int]],
    ) -> None:
        self.replayer: Replayer
        self._models, self._sight, self._ledger, self._layers = models, sight, ledger, layers
        self._updated_weights = updated_weights
        self._due_step, self._rounds, self._count = FIRST_STEP, 0, 0
        # The updates that the round still lacks. Each optimizer of a GAN has a loss of its own.
        self._updates_left = 0
        self._session: Session | None = None
        self._model_calls = 0
        self._will_replay = False
        self._examined: _Examined | None = None

    def out_of_sight(self) -> AbstractContextManager[object]:
        return nullcontext() if self._session is None else self._session.unobserved()

    def model_starting(
        self, step: int, optimizers: int, frame: FrameType, is_under_way: bool
    ) -> None:
        """Of a call that a backward pass may follow. The watcher's own mode is lifted.

        is_under_way: it is too late for a new hook to see the start of this call.
        """
        if self._session is not None:
            self._model_calls += 1
            if self._model_calls > MAX_MODEL_CALLS or self._session.op_count > MAX_OPS:
                self.stop("no backward pass came within the calls that a checkup can hold")
            return
        if (
            self._examined
            or self._will_replay
            or not (self._updates_left or step >= self._due_step)
        ):
            return
        if not self._updates_left:
            self._updates_left = min(max(optimizers, 1), 3)
            self._due_step = max(SECOND_STEP * GROWTH**self._rounds, 2 * step)
            self._rounds += 1
        # A mode of the user's would take ours off the stack at the end of its block.
        is_in_mode = len(function_modes()) > len(default_device_modes()) or count_dispatch_modes()
        if is_in_mode or is_under_way or has_compiled_anything() or self._models.has_hidden_calls:
            self._will_replay = True
        elif session := self._new_session():
            session.start(frame, gives_way=lambda: self.stop("the loop made a capture of its own"))
            self._session, self._model_calls, self._sight.modes_below = session, 0, 1

    def _new_session(self) -> Session | None:
        if (room := room_for_values(self._layers.devices)) is None:
            self._give_up("there was no memory for a checkup")
            return None
        options = CaptureOptions(on_error="return", max_saved_bytes=room)
        roots = self._models.roots
        return Session(roots, "step", "all", None, options, open_ended=True, gradients=True)

    def stop(self, why: str = "") -> None:
        """Without a reason, it is for the sake of a replay, and the next step has the checkup."""
        if self._session is not None:
            with suppress(Exception):
                self._finish(self._session, None)
            if why:
                self._give_up(why)

    def _give_up(self, why: str) -> None:
        self._updates_left = 0
        self._ledger.checkup_failed(why)

    def _finish(self, session: Session, error: BaseException | None) -> Recording:
        self._session, self._sight.modes_below = None, 0
        with interrupts.deferred():
            return session.finish(error)[0]

    def backward_done(
        self, entry: TapedCall | None, loss: torch.Tensor | None, made_by: TapedResult | None
    ) -> None:
        session, will_replay, self._will_replay = self._session, self._will_replay, False
        if session is None and not will_replay:
            return
        self._updates_left -= 1
        if session is not None:
            self._examine(session, self._finish(session, None), loss)
        elif entry is None or not self.replayer.can_replay_alone or is_capturing():
            self._give_up("the step could neither be captured nor replayed")
        else:
            with self.replayer.prepared(entry) as replay:
                if (session := self._new_session()) is None:
                    return
                session.start(caller())
                try:
                    replay.run()
                finally:
                    recording = self._finish(session, None)
                if replay.has_gap:
                    self._ledger.checkup_missed_loss_code()
                # Compiled code draws other random numbers, so the step's loss is not the trace's.
                own = None if made_by is None else unobserved(torch.sum)(replay.tensor(made_by))
                self._examine(session, recording, None if loss is None else own)

    @unobserved
    def _examine(self, session: Session, recording: Recording, loss: torch.Tensor | None) -> None:
        # A user's rule may draw random numbers.
        random_state = RandomState(
            [torch.default_generator, *self._layers.accelerators], others=True
        )
        try:
            if recording.document.backward:
                complete(recording, session.keep_gradient)
            results = settle(recording)
            self._ledger.note_checked({c: r for c, r in results.items() if c != _UPDATES})
            found = [finding for result in results.values() for finding in result.findings]
            value = None if loss is None else float(loss)
            found += self._ledger.checked_up(
                Checkup(Inspection(recording, None), value, self._count)
            )
        finally:
            if not all(rule.built_in for rule in rules_of("trace")):
                random_state.restore()
        self._count += 1
        self._ledger.let_go_of_values(recording, found)
        steps = OptimizerSteps(session.inventory, recording.document.ops, nullcontext)
        self._examined = _Examined(recording, steps, [*map(id, session.inventory.tensors)], found)

    def before_update(self, optimizer: Optimizer | None) -> None:
        if self._session is not None:
            # No backward pass has come, which is itself something for the rules.
            self._updates_left -= 1
            session = self._session
            self._examine(session, self._finish(session, None), None)
        if self._examined and optimizer is not None:
            unobserved(self._examined.steps.before)(optimizer)

    def step_ended(self, step: int, optimizer: Optimizer | None) -> None:
        """optimizer: the one that has applied an update, if any has."""
        examined, self._examined = self._examined, None
        if examined is None:
            return
        recording, found = examined.recording, examined.found
        if optimizer is not None and (usage := recording.document.usage) is not None:
            unobserved(examined.steps.after)(optimizer)
            steps, updates = unobserved(examined.steps.finish)()
            updated = self._updated_weights() if step >= PATIENT_STEPS else set(examined.weights)
            for index, update in updates.items():
                update.awaits_step &= examined.weights[index] in updated
            recording.document.usage = replace(usage, steps=steps, updates=updates)
        result = apply_afresh(recording, _UPDATES, may_have_converged=step >= SECOND_STEP)
        self._ledger.note_checked({_UPDATES: result})
        self._ledger.checkup_done(step, recording, [*found, *result.findings])
