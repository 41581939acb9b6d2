"""The report of a watched run, and which of a job's ranks it is about."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from torchlens_nb.cards.run_chart import chart_of
from torchlens_nb.errors import UsageError
from torchlens_nb.export.facts import FACTS_SCHEMA, facts_of
from torchlens_nb.export.files import PathLike
from torchlens_nb.export.options import ArrayPolicy, GraphPolicy, HtmlReportOptions
from torchlens_nb.export.privacy import for_sharing, text_for_sharing
from torchlens_nb.export.report.run_part import RunPart, write_run_page
from torchlens_nb.export.report.write import write_report
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.questions.watch.verdict import RunVerdict, run_verdict
from torchlens_nb.questions.watch.view.card import run_sheet
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import FaultRecord, RunState
from torchlens_nb.records.selectors import Selector
from torchlens_nb.rules.silencing import split_silenced
from torchlens_nb.rules.survey import with_findings


def write_run_report(
    run: Run,
    path: PathLike,
    arrays: ArrayPolicy | Selector,
    graph: GraphPolicy,
    options: HtmlReportOptions,
) -> Path:
    state = _public_state(run, options.share_safe)
    # The report has a place of its own for the details and the findings of the trace.
    verdict = dataclasses.replace(_public_verdict(run, options.share_safe), of_trace=())
    findings, silenced = split_silenced(_public(run.findings_over_time(), options.share_safe))
    part = RunPart(
        run_sheet(state, verdict, None, findings, silenced, picture=False), chart_of(state)
    )
    if run.fault is None or run.fault.trace is None:
        return write_run_page(part, path, state.rank)
    return write_report(run.fault.trace.recording, path, arrays, graph, options, run=part)


def public_text(run: Run, share_safe: bool) -> str:
    """The verdict, and then a line for each finding and each notice."""
    findings = map(str, _public(run.findings.records, share_safe))
    return "\n".join([str(_public_verdict(run, share_safe)), *findings, *run.notices])


def public_facts(run: Run, share_safe: bool) -> dict[str, Any]:
    """The same for programs."""
    verdict, fault = _public_verdict(run, share_safe), run.fault
    trace = None if fault is None or fault.trace is None else with_findings(fault.trace.recording)
    return {
        "schema": FACTS_SCHEMA,
        "ok": False if fault else True if run.steps else None,
        "headline": verdict.headline,
        "details": [*verdict.of_trace, *verdict.of_run, *verdict.growing],
        "steps": run.steps,
        "skipped_steps": run.skipped_steps,
        "fault": fault
        and {
            **{name: getattr(fault, name) for name in ("step", "kind", "reproduced", "ranks")},
            "trace": trace and facts_of(for_sharing(trace, share_safe)),
        },
        "findings": msgspec.to_builtins(_public(run.findings.records, share_safe)),
        "notices": list(run.notices),
        "rank": run.state.rank,
    }


def _public(findings: Sequence[FindingRecord], share_safe: bool) -> list[FindingRecord]:
    if not share_safe:
        return list(findings)
    place = partial(text_for_sharing, share_safe=True)
    return [FindingRecord(f.code, place(f.what), f.advice, place(f.place)) for f in findings]


def _public_verdict(run: Run, share_safe: bool) -> RunVerdict:
    trace = run.fault and run.fault.trace
    public = for_sharing(trace.recording, share_safe) if trace else None
    return run_verdict(_public_state(run, share_safe), public)


def _public_state(run: Run, share_safe: bool) -> RunState:
    """With `share_safe`, only counts and positions: the history and the messages hold values."""
    record = run.recording.run
    assert record is not None
    if not share_safe:
        return RunState.unpack(record)
    state = RunState(text_for_sharing(record.name, True), record.rank)
    state.steps, state.skipped, state.is_running = record.steps, record.skipped, record.is_running
    state.notices = [*record.notices, "The history is left out, as share_safe asks."]
    if fault := record.fault:
        seen = {
            "exception": "the step raised an exception",
            "optimizer": "the update made a weight not finite",
        }.get(fault.kind, f"a {fault.kind} is not finite")
        state.fault = FaultRecord(
            fault.step,
            fault.kind,
            seen * bool(fault.seen),
            unexplained="No replay shows where it began" * bool(fault.unexplained),
            cause="the cause is left out" * bool(fault.cause),
            began_on=fault.began_on,
            verdict_there=seen * bool(fault.verdict_there),
        )
    return state


def order_runs(recordings: Sequence[Recording]) -> list[Run]:
    """The ranks of one run, beginning with that on which the fault began."""
    if any(recording.run is None for recording in recordings):
        raise UsageError("the targets mix watched runs with traces; give one kind")
    runs = [Run.from_recording(recording) for recording in recordings]
    ranks = [run.state.rank for run in runs]
    if len(runs) > 1 and (None in ranks or len(set(ranks)) < len(ranks)):
        raise UsageError("several targets must be the ranks of one run, each given once")

    def when(run: Run) -> tuple[float, bool, int]:
        fault = run.state.fault
        step = float("inf") if fault is None else fault.step
        return step, not (fault and run.state.rank in fault.began_on), run.state.rank or 0

    return sorted(runs, key=when)
