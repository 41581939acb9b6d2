"""Findings as the blocks of a card. A trace's card and a run's card both use them."""

from collections import Counter
from collections.abc import Sequence

from torchlens_nb.cards.blocks import Block, Line, Rows, Sheet, Span, Text, clip, joined
from torchlens_nb.cards.expressions import Keys
from torchlens_nb.cards.numbers import shown
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.rules.rules import LEAK_CODES
from torchlens_nb.rules.survey import Survey, findings_headline

__all__ = ["caveat_rows", "finding_blocks", "findings_headline", "findings_sheet", "survey_rows"]

FINDINGS_SHOWN = 6
FINDINGS_LISTED = 50
_NO_BACKWARD, _NO_STEP = "(no backward pass)", "(no optimizer step)"


def finding_blocks(
    findings: Sequence[FindingRecord],
    keys: Keys | Sequence[Keys | None] | None = None,
    limit: int = FINDINGS_SHOWN,
) -> list[Block]:
    """A few lines for each finding. `keys` are those of their one trace, or of each one's."""
    blocks: list[Block] = []
    each = keys if isinstance(keys, Sequence) else [keys] * limit
    for finding, own in zip(findings[:limit], each, strict=False):
        blocks.append(Line([Span(clip(finding.code, 40), "warn"), ": ", clip(finding.what, 300)]))
        rows: list[tuple[str, Text]] = [("where", clip(finding.place, 300))]
        if own and finding.op is not None:
            op = own.recording.document.ops[finding.op]
            source, rest = op.source, clip(finding.place.removeprefix(op.label), 300)
            rows = [("where", [own.op(op.index), rest])]
            rows.append(("line", Span(source.text, "mono") if source and source.text else ""))
            rows.append(("also at", own.ops(finding.also, 4) if finding.also else ""))
        rows.insert(0, ("step", "" if finding.step is None else f"{finding.step:,}"))
        rows += [("evidence", clip(finding.evidence, 500)), ("try", clip(finding.advice, 300))]
        blocks.append(Rows([(name, text) for name, text in rows if text]))
    if len(findings) > limit:
        blocks.append(Line(Span(f"{shown(limit, len(findings))}; .findings has them all", "muted")))
    return blocks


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
    """For a trace's card: that leaks were looked for in vain, and what was not looked for."""
    clear = ", ".join(code for code in survey.clear if code in LEAK_CODES)
    rows: list[tuple[str, Text]] = [("NOT FOUND", clear)] if clear else []
    # A gap in the search for leaks is a notice, which has a row of its own.
    gaps = [line for line in survey.not_checked if not line.startswith(LEAK_CODES)]
    return rows + caveat_rows(survey.silenced, _in_plain_words(gaps))


def _in_plain_words(gaps: list[str]) -> list[str]:
    """Most traces hold no training step, which a few words say better than a list of codes."""
    others = [line for line in gaps if not line.endswith((_NO_BACKWARD, _NO_STEP))]
    if any(line.endswith(_NO_BACKWARD) for line in gaps):
        return [*others, f"gradients {_NO_BACKWARD}"]
    return others if others == gaps else [*others, f"weight updates {_NO_STEP}"]


def findings_sheet(
    findings: Sequence[FindingRecord],
    silenced: Sequence[FindingRecord],
    not_checked: Sequence[str],
    keys: Sequence[Keys | None],
) -> Sheet:
    blocks = finding_blocks(findings, keys, FINDINGS_LISTED)
    if caveats := caveat_rows(silenced, not_checked):
        blocks.append(Rows(caveats))
    return Sheet(findings_headline(findings), blocks, "warn" if findings else "plain")
