"""The run as its rules see it: what they may ask of it, and the replays that they may have made."""

from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import nn

from torchlens_nb.analysis.trends import typical_updates
from torchlens_nb.ops.functions import describe
from torchlens_nb.ops.table import POINTWISE
from torchlens_nb.questions.watch.ledger import Ledger
from torchlens_nb.questions.watch.loaders import Loaders
from torchlens_nb.questions.watch.own_errors import OwnErrors
from torchlens_nb.questions.watch.replay import Replayer
from torchlens_nb.questions.watch.tape import TapedCall, entries_behind
from torchlens_nb.questions.watch.updates import Updates
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import RunState
from torchlens_nb.rules.training.observed import Batch, Evaluation, Step

# The updates among which the largest is looked for.
RECENT_STEPS = 8


class Experiments:
    def __init__(
        self,
        state: RunState,
        ledger: Ledger,
        loaders: Loaders,
        replayer: Replayer,
        updates: Updates,
        has_room: Callable[[], bool],
        errors: OwnErrors,
    ) -> None:
        # Calls of a trained model whose output was not scored and whose input no loader gave.
        self.acting_calls = 0
        self.too_few_steps = "too few steps"
        self._series = 0
        self._state, self._ledger, self._loaders = state, ledger, loaders
        self._replayer, self._has_room, self._errors = replayer, has_room, errors
        self._updates = updates
        self._has_moving_target = False
        self._can_replay = True

    def note_step(self, step: Step, position: int, can_replay: bool) -> None:
        self._can_replay = can_replay
        if not position:
            self._series = self._series or step.series
            if step.series != self._series:
                self.too_few_steps = "too few steps with one optimizer"
        if step.loss is not None:
            self._has_moving_target |= bool(position) or step.loss < 0

    def note_moving_target(self) -> None:
        self._has_moving_target = True

    @property
    def steps(self) -> int:
        return self._state.steps

    @property
    def epochs(self) -> int:
        return self._loaders.epochs

    @property
    def has_loader(self) -> bool:
        return self._loaders.feeds_training

    @property
    def has_moving_target(self) -> bool:
        return self._has_moving_target or 2 * self.acting_calls > max(self.steps, 16)

    def update_ratios(self) -> tuple[float, float]:
        if not len(typical := typical_updates(self._state.history)):
            return np.nan, np.nan
        # The first updates of a layer that starts near zero are large in any run.
        return float(np.median(typical[-64:])), float(np.sort(typical)[-5:][0])

    def most_changed_layer(self) -> tuple[int, str, str, float] | None:
        history = self._state.history
        ratios = history["update_ratio"][-RECENT_STEPS:]
        if not np.isfinite(ratios).any():
            return None
        row, column = np.unravel_index(np.nanargmax(ratios), ratios.shape)
        step = int(history.steps[-RECENT_STEPS:][row])
        return step, history.layers[column], history.layer_types[column], float(ratios[row, column])

    def most_overwritten_layer(self) -> tuple[str, str, float] | None:
        ratios, history = self._updates.ratios_since_update(), self._state.history
        if ratios is None or not np.isfinite(ratios).any():
            return None
        column = int(np.nanargmax(ratios))
        return history.layers[column], history.layer_types[column], float(ratios[column])

    def report(self, finding: FindingRecord, trace: Recording | None = None) -> None:
        self._ledger.report(finding, trace)

    def withdraw(self, code: str) -> None:
        self._ledger.withdraw(code)

    def trace(self, made: Batch | Evaluation) -> Recording | None:
        if isinstance(made, Evaluation):
            return self.trace_of(made.handle)
        return self.trace_of(made.handle[0]) if made.handle and self._can_replay else None

    def trace_of(self, entry: TapedCall | None) -> Recording | None:
        if entry is None or not (self._replayer.can_replay_alone and self._has_room()):
            return None
        try:
            trace = self._replayer.trace(entry)[0]
        except Exception as error:
            self._errors.note(error, "A finding has no trace")
            return None
        return None if trace.outcome == "failed" else trace.recording

    def loss_now(self, batch: Batch) -> float | None:
        made_by = batch.handle[1] if batch.handle and self._can_replay else None
        if made_by is None or not (self._replayer.can_replay_alone and self._has_room()):
            return None
        try:
            return self._replayer.value_of(made_by)
        except Exception as error:
            self._errors.note(error, "An earlier batch could not be tried again")
            return None

    def changed_code(self, batch: Batch, earlier: Batch) -> str:
        before = set(map(_code_of, _entries_of(earlier)))
        changed = (it for it in _entries_of(batch) if _code_of(it) not in before)
        return next((str(entry.context.site) for entry in changed), "")

    def is_loaded(self, tensor: torch.Tensor) -> bool:
        return tensor.ndim > 1 and self._loaders.indices_of([tensor], len(tensor)) is not None

    def indices_of(self, batch: Batch) -> list[int] | None:
        return self._loaders.indices_of(batch.tensors, batch.rows)


def _entries_of(batch: Batch) -> list[TapedCall]:
    made_by = batch.handle[1] if batch.handle else None
    return [] if made_by is None else entries_behind(made_by.entry)


def _code_of(entry: TapedCall) -> Hashable:
    """Outside arithmetic an integer is most likely a size, which goes with the batch."""
    site, (args, kwargs) = entry.context.site, entry.arguments
    is_arithmetic = not isinstance(entry.func, nn.Module) and describe(entry.func).name in POINTWISE
    kinds = (int, float) if is_arithmetic else (float,)
    numbers = tuple(it for it in (*args, *kwargs.values()) if isinstance(it, kinds))
    return site.code, site.line, numbers
