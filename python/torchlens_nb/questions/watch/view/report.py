"""A watched run for other people and programs: its report, its text and its plain data."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from torchlens_nb.export.facts import finding_facts
from torchlens_nb.export.files import PathLike
from torchlens_nb.export.options import ReportRequest
from torchlens_nb.export.privacy import for_sharing
from torchlens_nb.export.report.run_part import RunPart, write_run_page
from torchlens_nb.export.report.write import write_report
from torchlens_nb.questions.watch.view.card import run_sheet
from torchlens_nb.questions.watch.view.page import chart_html
from torchlens_nb.rules.silencing import split_silenced
from torchlens_nb.rules.survey import with_findings

if TYPE_CHECKING:
    from torchlens_nb.questions.watch.result import Fault, Run
    from torchlens_nb.results.finding import Finding


def shared_run(run: "Run", share_safe: bool) -> "Run":
    recording = with_findings(run.recording)
    if share_safe and recording.run:
        # Those that are worked out from the history must outlast it.
        recording.run = replace(recording.run, findings=run.findings_over_time())
    return run.from_recording(for_sharing(recording, share_safe))


def write_run_report(run: "Run", path: PathLike, request: ReportRequest) -> Path:
    public = shared_run(run, request.options.share_safe)
    # The report has a place of its own for the details and the findings of the trace.
    verdict = dataclasses.replace(public.verdict, of_trace=())
    findings, silenced = split_silenced(public.findings_over_time())
    sheet = run_sheet(
        public.state,
        verdict,
        None,
        findings,
        silenced,
        picture=False,
        not_checked=public.findings.not_checked,
    )
    part = RunPart(sheet, chart_html(public, request))
    if run.fault is None or run.fault.trace is None:
        return write_run_page(part, path, public.state.rank)
    return write_report(run.fault.trace.recording, path, request, part)


def run_text(run: "Run", gaps: bool) -> str:
    """The verdict, and then a line for each finding and each notice."""
    unchecked = run.findings.not_checked if gaps else ()
    lines = [str(run.verdict), *map(str, run.findings), *run.notices]
    return "\n".join([*lines, *([f"Not checked: {'; '.join(unchecked)}"] if unchecked else [])])


def run_facts(run: "Run") -> dict[str, Any]:
    verdict, faults, findings = run.verdict, [*map(_fault, run.faults)], run.findings
    return {
        "name": run.state.name,
        "headline": verdict.headline,
        "details": [*verdict.of_trace, *verdict.of_run, *verdict.growing],
        "steps": run.steps,
        "skipped_steps": run.skipped_steps,
        "skipped_batches": run.state.skipped_batches,
        "fault": faults[0] if faults else None,
        "later_faults": faults[1:],
        "ending": run.state.ending,
        "findings": [*map(_finding, findings)],
        "silenced": [*map(_finding, findings.silenced)],
        "not_checked": findings.not_checked,
        "rank": run.state.rank,
    }


def _fault(fault: "Fault") -> dict[str, Any]:
    facts = {name: getattr(fault, name) for name in ("step", "kind", "reproduced", "ranks")}
    return facts | {"trace": None if fault.trace is None else fault.trace.to_dict()}


def _finding(finding: "Finding") -> dict[str, Any]:
    return finding_facts(finding.record, None if finding.trace is None else finding.trace.recording)
