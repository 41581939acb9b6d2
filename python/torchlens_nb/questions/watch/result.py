"""What `tl.watch` yields, and what it raises."""

import dataclasses
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from torchlens_nb.analysis.trends import history_findings
from torchlens_nb.cards.blocks import Sheet
from torchlens_nb.errors import TorchLensError, UsageError
from torchlens_nb.export.privacy import without_homes
from torchlens_nb.questions.watch.verdict import RunVerdict, fault_verdict, run_verdict
from torchlens_nb.questions.watch.view.card import run_sheet
from torchlens_nb.records import schema
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.frames import data_frame
from torchlens_nb.records.history import QUANTITIES, History
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import FaultRecord, RunState
from torchlens_nb.results.base import Shown
from torchlens_nb.results.finding import Findings
from torchlens_nb.results.trace import Trace


def _recording(trace: Trace | None) -> Recording | None:
    return None if trace is None else trace.recording


class Fault(Shown):
    """The step at which a run went wrong. `str()` is the verdict.

    `trace` is a replay of that step, or None when none could be made. `reproduced` says whether it
    shows the fault. `ranks` are those on which the fault began, in a distributed run.
    """

    def __init__(self, state: RunState, record: FaultRecord, trace: Trace | None) -> None:
        self.record = record
        self.trace = trace
        self.step = record.step
        self.kind = record.kind
        self.parameter = record.parameter
        self.micro_batch = record.micro_batch
        self.ranks = record.began_on
        self.reproduced = trace is not None and not (record.unexplained or record.verdict_there)
        self._state = state

    @property
    def verdict(self) -> RunVerdict:
        return fault_verdict(self._state, self.record, _recording(self.trace))

    def _sheet(self, root: str | None) -> Sheet:
        return run_sheet(self._state, self.verdict, _recording(self.trace))

    def __str__(self) -> str:
        return str(self.verdict)

    def __repr__(self) -> str:
        return f"<Fault. {self.verdict.headline}>"


class Run(Shown):
    """A watched training run. It can be read while it goes on."""

    def __init__(self, state: RunState, fault: Fault | None = None) -> None:
        self.state = state
        self.fault = fault
        # What shows the run in a notebook, which lives as long as the run does.
        self.view: Any = None

    @property
    def steps(self) -> int:
        """How many were seen. Those that a loss scaler skipped count, and so does a failing one."""
        return self.state.steps

    @property
    def skipped_steps(self) -> int:
        return self.state.skipped

    @property
    def history(self) -> History:
        return self.state.history

    @property
    def notices(self) -> tuple[str, ...]:
        """What was not checked."""
        return tuple(self.state.notices)

    @property
    def findings(self) -> Findings:
        """What only time shows, and then the findings of the fault's trace."""
        records = self.findings_over_time()
        trace = self._trace if self.fault and self.fault.kind != "optimizer" else None
        if trace is None:
            return Findings(records)
        found = trace.findings
        of_trace = [finding.record for finding in (*found, *found.silenced)]
        return Findings([*records, *of_trace], trace, found.not_checked)

    def findings_over_time(self) -> list[FindingRecord]:
        return [*self.state.findings, *history_findings(self.history)]

    def to_pandas(self) -> Any:
        """The history, with a row for each step and layer. The loss repeats within a step."""
        history = self.history
        layers = len(history.layers)
        columns: dict[str, Any] = {
            "step": history.steps.repeat(layers),
            "layer": np.tile(np.array(history.layers, object), len(history)),
            "loss": history.loss.repeat(layers),
            **{str(quantity): history[quantity].flatten() for quantity in QUANTITIES},
            "first_step": history.first_steps.repeat(layers),
            "last_step": history.last_steps.repeat(layers),
        }
        return data_frame(columns)

    def save(self, path: str | PathLike[str], *, parameters: bool = False) -> Path:
        """Writes the history and the fault's trace, with its batch, for `tl.load`.

        `parameters=True` adds the weights and their gradients. One that the verdict blames is
        always there.
        """
        from torchlens_nb.export.saved import save

        return save(self.recording, path, parameters=parameters)

    @property
    def recording(self) -> Recording:
        """The fault's recording, or an empty one, with the run in it."""
        record = self.state.pack()
        record.fault = record.fault and without_homes(record.fault)
        if self._trace is not None:
            return dataclasses.replace(self._trace.recording, run=record, _memo={})
        name = self.state.name
        document = schema.Document(
            schema=schema.SCHEMA_ID,
            name=name,
            outcome="complete",
            ops=[],
            modules=[schema.ModuleRecord("", name)],
            calls=[schema.CallRecord(0, None, 1, 0, 0)],
            params=[],
            notices=[],
            conditions=schema.Conditions(rank=self.state.rank),
            saving=schema.Saving(),
        )
        return Recording(document, run=record)

    @classmethod
    def from_recording(cls, recording: Recording) -> Self:
        assert recording.run is not None
        state = RunState.unpack(recording.run)
        trace = Trace(dataclasses.replace(recording, run=None)) if recording.document.ops else None
        return cls(state, Fault(state, state.fault, trace) if state.fault else None)

    @property
    def verdict(self) -> RunVerdict:
        return run_verdict(self.state, _recording(self._trace))

    @property
    def _trace(self) -> Trace | None:
        return None if self.fault is None else self.fault.trace

    def sheet(self, *, picture: bool = True) -> Sheet:
        found, trace = self.findings, _recording(self._trace)
        silenced = [finding.record for finding in found.silenced]
        return run_sheet(self.state, self.verdict, trace, found.records, silenced, picture=picture)

    def _sheet(self, root: str | None) -> Sheet:
        return self.sheet()

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError("a run cannot be pickled or copied; use run.save(path) and tl.load")

    def __repr__(self) -> str:
        return f"<Run of {self.state.name}. {self.verdict.headline}>"


class TrainingFault(TorchLensError):
    """A watched run has gone wrong. `fault` is `run.fault`, unless the loop went on after that."""

    def __init__(self, message: str, run: Run | None = None, fault: Fault | None = None) -> None:
        super().__init__(message)
        self.run: Run | Any = run
        self.fault: Fault | Any = fault

    def __reduce__(self) -> tuple[Any, ...]:
        # The error of a worker process is pickled, and its message must still arrive.
        return type(self), self.args
