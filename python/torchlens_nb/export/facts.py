"""The verdict and the findings for scripts: as text and as plain data."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.summary import summary_of
from torchlens_nb.cards.proof import conditions_of
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.rules.survey import headline_of, survey_of

FACTS_SCHEMA = "torchlens_nb.facts/1"


def as_json(value: Any) -> Any:
    """Lists, dicts, text and finite numbers. Strict JSON has no NaN, so that becomes "nan"."""
    if isinstance(value, Struct):
        value = asdict(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(as_json, value)]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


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
        "name": document.name,
        "outcome": document.outcome,
        "status": verdict.status,
        "headline": headline_of(recording),
        "details": list(verdict.details),
        "first_bad": _place(recording, verdict.first_bad),
        "failure": failure
        and {"type": failure.type, "message": failure.message, "op": _place(recording, failure.op)},
        "findings": [finding_facts(finding, recording) for finding in survey.findings],
        "silenced": [finding_facts(finding, recording) for finding in survey.silenced],
        "not_found": survey.clear,
        "not_checked": survey.not_checked,
        "conditions": conditions_of(recording),
        "rank": document.conditions.rank,
        "ops": len(document.ops),
        "parameters": table.num_params,
        "flops": table.flops,
    }


def _place(recording: Recording | None, index: int | None) -> dict[str, Any] | None:
    if recording is None or index is None:
        return None
    op = recording.document.ops[index]
    return {
        "label": op.label,
        "func": op.func,
        "module": recording.module_of(op).address,
        "file": op.source and op.source.file,
        "line": op.source and op.source.line,
    }


def finding_facts(finding: FindingRecord, recording: Recording | None) -> dict[str, Any]:
    """`recording` is the trace whose ops the finding names, if it has one."""
    return {
        "code": finding.code,
        "what": finding.what,
        "place": finding.place,
        "step": finding.step,
        "op": _place(recording, finding.op),
        "also": [recording.document.ops[index].label for index in finding.also]
        if recording
        else [],
        "module": finding.module,
        "params": list(finding.params),
        "evidence": finding.evidence,
        "numbers": dict(finding.numbers),
        "advice": finding.advice,
    }
