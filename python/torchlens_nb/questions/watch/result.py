"""What `tl.watch` yields, and what it raises."""

import dataclasses
import itertools
from collections import defaultdict
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from torchlens_nb.cards.blocks import Sheet
from torchlens_nb.errors import TorchLensError, UsageError
from torchlens_nb.export.options import ReportRequest
from torchlens_nb.questions.watch.verdict import RunVerdict, fault_verdict, run_verdict
from torchlens_nb.questions.watch.view import report
from torchlens_nb.questions.watch.view.card import run_sheet
from torchlens_nb.records import schema
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.frames import data_frame
from torchlens_nb.records.history import QUANTITIES, History
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import FaultRecord, RunState
from torchlens_nb.results.base import Result, Shown
from torchlens_nb.results.finding import Finding, Findings
from torchlens_nb.results.trace import Trace
from torchlens_nb.rules.survey import take_from_run
from torchlens_nb.rules.training.from_history import history_findings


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


class Run(Result):
    """A watched training run. It can be read while it goes on."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.fault: Fault | None = None
        # The traces of the findings and of the later faults.
        self.further: list[Trace] = []
        # What shows the run in a notebook, which lives as long as the run does.
        self.view: Any = None
        self._is_unfinished = False

    def set_fault(self, fault: Fault) -> None:
        self.fault, self.state.fault = fault, fault.record

    def add_later_fault(self, fault: Fault) -> None:
        if fault.trace is not None:
            fault.record.trace = len(self.further)
            self.further.append(fault.trace)
        self.state.later_faults.append(fault.record)

    @property
    def faults(self) -> tuple[Fault, ...]:
        """The first, and those that came after it in a loop that went on."""
        later = (Fault(self.state, it, self._further(it.trace)) for it in self.state.later_faults)
        return () if self.fault is None else (self.fault, *later)

    def _further(self, position: int | None) -> Trace | None:
        is_there = position is not None and 0 <= position < len(self.further)
        return self.further[position or 0] if is_there else None

    @property
    def ok(self) -> bool | None:
        """None without a step, with gaps, and for a file that does not say how its job ended."""
        state = self.state
        if state.fault is not None or state.ending is not None:
            return False
        is_whole = not (self._is_unfinished or state.has_gaps)
        return True if state.steps > state.skipped and is_whole else None

    @property
    def passed(self) -> bool:
        return self.ok is True and not self.findings

    @property
    def crashed(self) -> bool:
        return self.state.ending is not None and self.state.ending.kind == "exception"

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
        """Those of the run's rules and of its checkups, and then those of the fault's trace."""
        state = self.state
        positions = itertools.chain(state.finding_traces, itertools.repeat(None))
        pairs = zip(self.findings_over_time(), positions, strict=False)
        found = [Finding(record, self._further(position)) for record, position in pairs]
        for further in self.further:
            take_from_run(further.recording, [it.record for it in found if it.trace is further])
        gaps: dict[str, list[str]] = defaultdict(list)
        for code, why in state.not_checked.items():
            gaps[why].append(code)
        not_checked = [f"{', '.join(codes)} ({why})" for why, codes in gaps.items()]
        trace = self._trace if self.fault and self.fault.kind != "optimizer" else None
        if trace is not None and self.fault is not None:
            known, of_trace = {(it.code, it.module) for it in found}, trace.findings
            for finding in (*of_trace, *of_trace.silenced):
                if (finding.code, finding.module) not in known:
                    found.append(Finding(replace(finding.record, step=self.fault.step), trace))
        return Findings(found, trace, not_checked)

    def findings_over_time(self) -> list[FindingRecord]:
        """The history says since when units are dead, where a checkup says only that they are."""
        worked_out = {finding.code: finding for finding in history_findings(self.history)}
        seen = [worked_out.pop(finding.code, finding) for finding in self.state.findings]
        return [*seen, *worked_out.values()]

    def to_pandas(self) -> Any:
        """The history, with a row for each step and layer. The series repeat within a step."""
        history = self.history
        layers = len(history.layers)
        columns: dict[str, Any] = {
            "step": history.steps.repeat(layers),
            "layer": np.tile(np.array(history.layers, object), len(history)),
            "loss": history.loss.repeat(layers),
            **{str(quantity): history[quantity].flatten() for quantity in QUANTITIES},
            "first_step": history.first_steps.repeat(layers),
            "last_step": history.last_steps.repeat(layers),
            "mean_loss": history.mean("loss").repeat(layers),
            **{name: history[name].repeat(layers) for name in history.series[1:]},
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
        further = [trace.recording for trace in self.further]
        if self._trace is not None:
            return dataclasses.replace(self._trace.recording, run=record, further=further, _memo={})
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
        return Recording(document, run=record, further=further)

    @classmethod
    def from_recording(cls, recording: Recording) -> Self:
        assert recording.run is not None
        run = cls(state := RunState.unpack(recording.run))
        run.further = [Trace(each) for each in recording.further]
        run._is_unfinished = state.is_running
        if state.fault is not None:
            own = dataclasses.replace(recording, run=None, further=[])
            run.fault = Fault(state, state.fault, Trace(own) if own.document.ops else None)
        return run

    @property
    def verdict(self) -> RunVerdict:
        findings = () if self.fault else self.findings.records
        return run_verdict(self.state, _recording(self._trace), findings)

    @property
    def _trace(self) -> Trace | None:
        return None if self.fault is None else self.fault.trace

    def sheet(self, *, picture: bool = True) -> Sheet:
        found, trace = self.findings, _recording(self._trace)
        silenced = [finding.record for finding in found.silenced]
        return run_sheet(
            self.state,
            self.verdict,
            trace,
            found.records,
            silenced,
            not_checked=found.not_checked,
            picture=picture,
        )

    def _sheet(self, root: str | None) -> Sheet:
        return self.sheet()

    def _facts(self) -> dict[str, Any]:
        return report.run_facts(self)

    def as_text(self, *, gaps: bool = True) -> str:
        return report.run_text(self, gaps)

    def for_sharing(self, share_safe: bool = False) -> "Run":
        return report.shared_run(self, share_safe)

    def write_html(self, path: str | PathLike[str], request: ReportRequest) -> Path:
        return report.write_run_report(self, path, request)

    def _ipython_display_(self) -> None:
        from torchlens_nb.questions.watch.view.live import show

        show(self)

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

    def _render_traceback_(self) -> list[str]:
        if self.run is None or self.run.view is None or self.fault is None:
            return super()._render_traceback_()
        return [f"TrainingFault: stopped at step {self.fault.step:,}. The card has the cause."]

    def __reduce__(self) -> tuple[Any, ...]:
        # The error of a worker process is pickled, and its message must still arrive.
        return type(self), self.args
