"""Findings as the blocks of a card. A trace's card and a run's card both use them."""

from collections import Counter
from collections.abc import Sequence

from torchlens_nb.cards.blocks import Block, Fold, Line, Rows, Sheet, Span, Text, clip, joined
from torchlens_nb.cards.expressions import Keys
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.wording import shown
from torchlens_nb.rules.inspection import NO_BACKWARD, ONLY_TIMED
from torchlens_nb.rules.survey import Survey, findings_headline

_RULED_OUT = {
    "batch_leak": "no row depends on another",
    "future_leak": "no position depends on a later one",
    "padding_leak": "padding affects no real result",
    "compiled_differs": "the compiled code agrees with the eager pass",
}
FINDINGS_OPEN = 3
FINDINGS_SHOWN = 6
FINDINGS_LISTED = 50
_NO_STEP = "(no optimizer step)"


def finding_blocks(
    findings: Sequence[FindingRecord],
    keys: Keys | Sequence[Keys | None] | None = None,
    limit: int = FINDINGS_SHOWN,
    *,
    is_after_fault: bool = False,
) -> list[Block]:
    """A section for each finding. `keys` are those of their one trace, or of each one's."""
    each = keys if isinstance(keys, Sequence) else [keys] * limit
    blocks: list[Block] = [
        Fold(
            [Span(clip(finding.code, 40), "warn"), ": ", clip(finding.what, 300)],
            [finding_rows(finding, own), *[how_to_silence(finding)] * is_after_fault],
            open=number < FINDINGS_OPEN and not is_after_fault,
        )
        for number, (finding, own) in enumerate(zip(findings[:limit], each, strict=False))
    ]
    if len(findings) > limit:
        blocks.append(Line(Span(f"{shown(limit, len(findings))}; .findings has them all", "muted")))
    return [*blocks, how_to_silence(findings[0])] if findings and not is_after_fault else blocks


def finding_rows(finding: FindingRecord, keys: Keys | None) -> Rows:
    where: Text = clip(finding.place, 300)
    line: Text = ""
    also: Text = ""
    if keys and finding.op is not None:
        op = keys.recording.document.ops[finding.op]
        where = [keys.op(op.index), clip(finding.place.removeprefix(op.label), 300)]
        line = Span(op.source.text, "mono") if op.source and op.source.text else ""
        also = keys.ops(finding.also, 4) if finding.also else ""
    rows = {
        "step": "" if finding.step is None else f"{finding.step:,}",
        "where": where,
        "line": line,
        "also at": also,
        "evidence": clip(finding.evidence, 500),
        "try": clip(finding.advice, 300),
    }
    return Rows([(name, text) for name, text in rows.items() if text])


def how_to_silence(finding: FindingRecord) -> Line:
    where = f", module={finding.module!r}" if finding.module else ""
    call = Span(clip(f"tl.silence({finding.code!r}{where})", 200), "mono")
    return Line([Span("To silence a finding: ", "muted"), call])


def caveat_rows(
    silenced: Sequence[FindingRecord], not_checked: Sequence[str]
) -> list[tuple[str, Text]]:
    """What the list of findings leaves out."""
    rows: list[tuple[str, Text]] = []
    if not_checked:
        rows.append(("NOT CHECKED", Span(clip("; ".join(not_checked), 900), "muted")))
    if counts := Counter(finding.code for finding in silenced):
        rows.append(("SILENCED", joined((f"{code} ({n:,})" for code, n in counts.items()), ", ")))
    return rows


def survey_rows(survey: Survey) -> list[tuple[str, Text]]:
    """For a trace's card: what experiments have ruled out, and what was not looked for."""
    clear = [_RULED_OUT[code] for code in survey.clear if code in _RULED_OUT]
    rows: list[tuple[str, Text]] = [("PASSED", "; ".join(clear))] if clear else []
    # A gap in an experiment is a notice, which has a row of its own.
    gaps = [line for line in survey.not_checked if not line.startswith(tuple(_RULED_OUT))]
    return rows + caveat_rows(survey.silenced, _in_plain_words(gaps))


def _in_plain_words(gaps: list[str]) -> list[str]:
    """Most traces hold no training step, which a few words say better than a list of codes."""
    about_gradients = (f"({NO_BACKWARD})", f"({ONLY_TIMED})")
    others = [line for line in gaps if not line.endswith((*about_gradients, _NO_STEP))]
    for reason in about_gradients:
        if any(line.endswith(reason) for line in gaps):
            return [*others, f"gradients {reason}"]
    return others if others == gaps else [*others, f"weight updates {_NO_STEP}"]


def findings_sheet(
    findings: Sequence[FindingRecord],
    silenced: Sequence[FindingRecord],
    not_checked: Sequence[str],
    keys: Sequence[Keys | None],
) -> Sheet:
    blocks = finding_blocks(findings, keys, FINDINGS_LISTED)
    if caveats := caveat_rows(silenced, _in_plain_words([*not_checked])):
        blocks.append(Rows(caveats))
    return Sheet(findings_headline(findings), blocks, "warn" if findings else "plain")
