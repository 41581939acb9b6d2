"""The traces that the marks of a run's chart open, and the words that say what each one shows."""

from collections.abc import Container
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchlens_nb.graph.edges import fault_of
from torchlens_nb.questions.watch.view.chart import Chart, chart_of, trace_name
from torchlens_nb.results.finding import Findings
from torchlens_nb.results.trace import Trace

if TYPE_CHECKING:
    from torchlens_nb.questions.watch.result import Run


@dataclass(frozen=True)
class MarkedTrace:
    trace: Trace
    step: int | None
    caption: str
    # What is selected in it, or "" for the trace's own choice.
    key: str = ""


def chart_with_traces(run: "Run", findings: Findings, traces: Container[str]) -> Chart | None:
    growing = run.fault.verdict.growths if run.fault else ()
    return chart_of(run.state, findings.records, traces, growing)


def traces_of(run: "Run", findings: Findings) -> dict[str, MarkedTrace]:
    """By the names that marks know them by. The first is that of the first fault, if it has one."""
    found: dict[str, MarkedTrace] = {}
    for fault in run.faults:
        if fault.trace is not None:
            op = fault_of(fault.trace.recording)
            caption = f"The graph shows step {fault.step:,}, which had a fault"
            caption += "." if fault.trace.health.ok is False else " that is not in this pass."
            key = "" if op is None else fault.trace.recording.document.ops[op].label
            found[trace_name(fault.record)] = MarkedTrace(fault.trace, fault.step, caption, key)
    for finding in findings:
        if finding.trace is not None and finding.step is not None:
            caption = f"The graph shows step {finding.step:,}, as traced for {finding.code}."
            key = finding.op.label if finding.op else finding.module
            marked = MarkedTrace(finding.trace, finding.step, caption, key)
            found[trace_name(finding.record)] = marked
    return found
