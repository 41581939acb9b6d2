"""Findings as the explorer marks them: each at some ops, and of a bounded size."""

from msgspec.structs import replace

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.rules.survey import survey_of

MAX_FINDINGS = 100
MAX_MARKS = 500


def marked_findings(recording: Recording) -> list[FindingRecord]:
    findings = survey_of(recording, for_card=True).findings
    return [_marked(recording, finding) for finding in findings[:MAX_FINDINGS]]


def _marked(recording: Recording, finding: FindingRecord) -> FindingRecord:
    """A finding about parameters is marked where each is first read."""
    if finding.op is not None:
        return replace(finding, also=finding.also[:MAX_MARKS], params=())
    addresses = set(finding.params)
    readers = {
        users[0]
        for param, users in zip(recording.document.params, recording.users_of, strict=True)
        if users and param.address in addresses
    }
    ops = sorted(readers)[:MAX_MARKS]
    return replace(finding, op=ops[0] if ops else None, also=tuple(ops[1:]), params=())
