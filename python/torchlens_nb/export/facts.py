"""The verdict and the findings for scripts: as text, as plain data, and as pass or fail."""

from typing import Any

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.summary import summary_of
from torchlens_nb.cards.proof import conditions_of, notices_of
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.rules.survey import headline_of, survey_of

FACTS_SCHEMA = "torchlens_nb.facts/1"


def passes(recording: Recording) -> bool:
    """A run whose values could not be checked does not pass."""
    return verdict_of(recording).ok is True and not survey_of(recording).findings


def verdict_text(recording: Recording, opening: str = "", *, gaps: bool = True) -> str:
    """The verdict, or `opening` in its place, and then a line for each finding."""
    survey, failure = survey_of(recording), recording.document.failure
    lines = [opening] if opening else [headline_of(recording), *verdict_of(recording).details]
    lines += [f"{failure.type}: {failure.message}"] if failure else []
    lines += map(str, survey.findings)
    if survey.silenced:
        lines.append(f"Silenced: {', '.join(finding.code for finding in survey.silenced)}")
    if gaps and survey.not_checked:
        lines.append(f"Not checked: {'; '.join(survey.not_checked)}")
    return "\n".join(lines)


def facts_of(recording: Recording) -> dict[str, Any]:
    document, verdict, survey = recording.document, verdict_of(recording), survey_of(recording)
    table, failure = summary_of(recording), document.failure
    return {
        "schema": FACTS_SCHEMA,
        "name": document.name,
        "outcome": document.outcome,
        "ok": verdict.ok,
        "status": verdict.status,
        "headline": headline_of(recording),
        "details": list(verdict.details),
        "first_bad": _place(recording, verdict.first_bad),
        "failure": failure
        and {"type": failure.type, "message": failure.message, "op": _place(recording, failure.op)},
        "findings": [_finding(recording, finding) for finding in survey.findings],
        "silenced": [_finding(recording, finding) for finding in survey.silenced],
        "not_found": survey.clear,
        "not_checked": survey.not_checked,
        "notices": notices_of(recording),
        "conditions": conditions_of(recording),
        "rank": document.conditions.rank,
        "ops": len(document.ops),
        "parameters": table.num_params,
        "flops": table.flops,
    }


def _place(recording: Recording, index: int | None) -> dict[str, Any] | None:
    if index is None:
        return None
    op = recording.document.ops[index]
    return {
        "label": op.label,
        "func": op.func,
        "module": recording.module_of(op).address,
        "file": op.source and op.source.file,
        "line": op.source and op.source.line,
    }


def _finding(recording: Recording, finding: FindingRecord) -> dict[str, Any]:
    return {
        "code": finding.code,
        "what": finding.what,
        "place": finding.place,
        "op": _place(recording, finding.op),
        "also": [recording.document.ops[index].label for index in finding.also],
        "module": finding.module,
        "params": list(finding.params),
        "evidence": finding.evidence,
        "numbers": dict(finding.numbers),
        "advice": finding.advice,
    }
