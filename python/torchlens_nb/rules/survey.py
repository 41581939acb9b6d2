"""Runs the rules on a trace when findings are first asked for, and keeps their results.

A card may read only so much, and says what it skipped. `log.findings` and files read all that the
rules need. Results from `tl.check` or from a file are taken as they are.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.internals.torch_private import without_autocast
from torchlens_nb.records.findings import FindingRecord, RuleResult
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document
from torchlens_nb.rules.inspection import CannotCheck, Inspection, Rule
from torchlens_nb.rules.rules import RULES
from torchlens_nb.rules.silencing import split_silenced

CARD_OPS = 50_000
CARD_BYTES = 64 << 20


@dataclass(frozen=True)
class Survey:
    findings: list[FindingRecord]
    silenced: list[FindingRecord]
    # The codes that were looked for everywhere in vain, and a line for each reason for a gap.
    clear: list[str]
    not_checked: list[str]


def survey_of(recording: Recording, *, for_card: bool = False) -> Survey:
    results = _results(recording, for_card)
    gaps: dict[str, list[str]] = defaultdict(list)
    for code, result in results.items():
        gaps[result.not_checked].append(code)
    clear = [code for code in gaps.pop("", []) if not results[code].findings]
    lines = [
        f"{'findings' if len(codes) >= len(RULES) else ', '.join(codes)} ({reason})"
        for reason, codes in gaps.items()
    ]
    found = (finding for result in results.values() for finding in result.findings)
    return Survey(*split_silenced(found), clear, lines)


def findings_headline(findings: Sequence[FindingRecord]) -> str:
    """As `2 findings: dead_units, not_updated`."""
    codes = ", ".join(dict.fromkeys(finding.code for finding in findings))
    return (
        f"{len(findings):,} finding{'s' * (len(findings) > 1)}: {codes}" if codes else "No findings"
    )


def headline_of(recording: Recording) -> str:
    """The first line of everything shown. A fault comes first, and findings before "Healthy"."""
    verdict = verdict_of(recording)
    if verdict.ok is False or not (findings := survey_of(recording, for_card=True).findings):
        return verdict.headline
    checked = verdict.headline.removeprefix("Healthy: ")
    return f"{findings_headline(findings)}; {checked[:1].lower()}{checked[1:]}"


def with_findings(recording: Recording) -> Recording:
    """The recording with all results in its document, for a file that may not hold the values."""
    document = replace(recording.document, surveyed=_results(recording, for_card=False))
    return dataclasses.replace(recording, document=document)


def without_rules(document: Document) -> tuple[Document, dict[str, RuleResult]]:
    """The reverse: the document as it was captured, and the results of the rules."""
    leaks = {code: result for code, result in document.surveyed.items() if code not in RULES}
    rules = {code: result for code, result in document.surveyed.items() if code in RULES}
    return replace(document, surveyed=leaks), rules


def remember(recording: Recording, results: dict[str, RuleResult]) -> None:
    """Take these results in place of running their rules."""
    recording.memo(_caches)[0].update(results)


def _results(recording: Recording, for_card: bool) -> dict[str, RuleResult]:
    complete, partial = recording.memo(_caches)
    look = Inspection(recording, CARD_BYTES if for_card else None)
    results = dict(recording.document.surveyed)
    for code, rule in RULES.items():
        known = results.get(code) or complete.get(code) or (partial.get(code) if for_card else None)
        if known:
            results[code] = known
        elif not recording.has_values:
            results[code] = RuleResult((), "this file holds no values")
        elif for_card and len(look.ops) > CARD_OPS:
            results[code] = RuleResult((), "too many ops for the card's budget; .findings looks")
        else:
            results[code] = _apply(rule, look)
            (partial if look.over_budget and look.gap else complete)[code] = results[code]
    return results


def _caches(recording: Recording) -> tuple[dict[str, RuleResult], dict[str, RuleResult]]:
    """The results that are final, and those that a card's budget cut short."""
    return {}, {}


def _apply(rule: Rule, look: Inspection) -> RuleResult:
    look.gap = ""
    found: list[FindingRecord] = []
    try:
        with torch.no_grad(), without_autocast():
            found.extend(rule(look))
    except CannotCheck as reason:
        look.gap = str(reason)
    except Exception as error:
        # One rule that meets something unforeseen must not cost the card, or pass for checked.
        look.gap = f"the rule failed with {type(error).__name__}"
    return RuleResult(tuple(found), look.gap)
