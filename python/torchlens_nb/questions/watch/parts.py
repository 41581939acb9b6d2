"""Puts the parts of a watch together, and keeps them up to date with the models of the run."""

from collections.abc import Sequence
from typing import Protocol

from torch import nn
from torch.optim import Optimizer

from torchlens_nb.capture.inventory import type_name
from torchlens_nb.internals.torch_private import running_ddp, unobserved
from torchlens_nb.questions.watch.audit import MemoryAudit
from torchlens_nb.questions.watch.batched_history import BatchedHistory
from torchlens_nb.questions.watch.check import Checker
from torchlens_nb.questions.watch.checkups import Checkups
from torchlens_nb.questions.watch.device_asserts import DeviceAsserts
from torchlens_nb.questions.watch.experiments import Experiments
from torchlens_nb.questions.watch.faults import Faults
from torchlens_nb.questions.watch.knowledge import Knowledge
from torchlens_nb.questions.watch.layers import Layers
from torchlens_nb.questions.watch.ledger import Ledger
from torchlens_nb.questions.watch.loaders import Loaders
from torchlens_nb.questions.watch.loss_code import LossCode, LossEvents
from torchlens_nb.questions.watch.measures import Measures
from torchlens_nb.questions.watch.memory import room_for_values
from torchlens_nb.questions.watch.model_calls import CallEvents, ModelCalls
from torchlens_nb.questions.watch.models import Models
from torchlens_nb.questions.watch.optimizers import Optimizers, UpdateEvents
from torchlens_nb.questions.watch.outlets import Outlets
from torchlens_nb.questions.watch.own_errors import OwnErrors
from torchlens_nb.questions.watch.peers import Peers
from torchlens_nb.questions.watch.phases import Cycle
from torchlens_nb.questions.watch.replay import Replayer
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.questions.watch.sight import Sight
from torchlens_nb.questions.watch.steps import Steps
from torchlens_nb.questions.watch.tape import Tape, TapedCall
from torchlens_nb.questions.watch.validation import Validation


class LoopEvents(CallEvents, LossEvents, UpdateEvents, Protocol):
    pass


class Parts:
    def __init__(
        self,
        run: Run,
        models: Sequence[nn.Module] | None,
        optimizers: Sequence[Optimizer] | None,
        raises: bool,
        outlets: Outlets,
        errors: OwnErrors,
        events: LoopEvents,
    ) -> None:
        self.outlets = outlets
        state = self.state = run.state
        cycle, tape = self.cycle, self.tape = Cycle(), Tape()
        sight = self.sight = Sight(cycle)
        self.peers, self.audit = Peers(), MemoryAudit()
        history = self.history = state.history = BatchedHistory()
        self.layers = Layers(history, outlets)
        self.checker = Checker(self.layers)
        self.asserts = DeviceAsserts(lambda: state.steps)
        self.checker.readings.on_fetch = self.asserts.device_was_read
        self.loss_code = LossCode(cycle, tape, self.asserts, events, errors)
        self.calls = ModelCalls(cycle, sight, tape, self.loss_code, events, errors)
        self.models = Models(models, self.calls.wrapper, self._invalidate)
        self.optimizers = Optimizers(
            optimizers, self.models, cycle, sight, events, self._invalidate, errors
        )
        self.validation = Validation(self.checker.readings, self.calls.put_on_tape)
        self.knowledge = Knowledge(self.models, self.optimizers, self.layers, self.checker, history)
        self.ledger = Ledger(run, outlets.finding_found, self.knowledge.bears_out)
        self.checkups = Checkups(
            self.models,
            sight,
            self.ledger,
            self.layers,
            self.knowledge.updated_weights,
        )
        self.loaders = Loaders(cycle, sight, self.checkups.out_of_sight)
        replayer = self.replayer = self.checkups.replayer = Replayer(
            self.models, self.calls, self.peers, self.checkups.stop, lambda: self.steps.passes
        )
        self.experiments = Experiments(
            state, self.ledger, self.loaders, replayer, self.checker.updates, self._has_room, errors
        )
        self.measures = Measures(
            *(state, history, cycle, self.layers, self.checker, self.loaders, self.peers),
            *(self.ledger, outlets, self.experiments, self._learnt_from),
        )
        self.faults = Faults(run, self.checker, self.peers, replayer, raises, outlets.fault_found)
        self.steps: Steps = Steps(
            *(state, cycle, tape, self.loss_code, self.checker, self.optimizers),
            *(self.measures, self.checkups, self.faults, self._waiting_is_free),
        )
        self.surveyed_at: int | None = None

    def _invalidate(self) -> None:
        """A model or an optimizer has come or gone. What has gone must not be kept alive."""
        self.surveyed_at = None
        self.layers.let_go()
        self.checker.let_go()
        self.ledger.tell("let_go")

    def survey_if_stale(self) -> None:
        if self.surveyed_at is None:
            self.survey()

    @unobserved
    def survey(self) -> None:
        models, state = self.models, self.state
        self.peers.announce()
        self.layers.survey(roots := models.roots, self.knowledge.loose_weights())
        self.surveyed_at = state.steps
        self.tape.use_devices(self.layers.accelerators)
        self.asserts.is_needed = bool(self.layers.accelerators)
        modules = [module for outer in models.outers for module in outer.modules()]
        self.peers.note_model(modules, running_ddp())
        if placeholders := self.checker.tolerance.meet_new_tensors():
            state.notice(f"The buffer {placeholders[0]} was NaN at the start and is not checked.")
        if models.has_compiled_parts:
            state.notice("Activations and dead units are not measured inside compiled code.")
        state.name = ", ".join(map(type_name, roots)) or state.name

    def _waiting_is_free(self) -> bool:
        return not (self.layers.accelerators or self.peers.is_parallel)

    def _has_room(self) -> bool:
        return room_for_values(self.layers.devices) is not None

    def _learnt_from(self, entries: list[TapedCall]) -> bool:
        if self.knowledge.has_targets_from_a_model(entries):
            self.experiments.note_moving_target()
        self.validation.note_training(entries)
        return self.knowledge.learn_from(entries)
