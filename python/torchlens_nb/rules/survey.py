"""Runs the rules on a trace when findings are first asked for, and keeps their results.

A card may read only so much, and says what it skipped. `log.findings` and files read all that the
rules need. Results from `tl.check` or from a file are taken as they are.
"""

import dataclasses
import traceback
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.internals.torch_private import without_autocast
from torchlens_nb.records.findings import FindingRecord, RuleResult
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document
from torchlens_nb.records.wording import counted
from torchlens_nb.rules.inspection import PAST_BUDGET, CannotCheck, Inspection
from torchlens_nb.rules.registry import Rule, codes_of, rules_of
from torchlens_nb.rules.silencing import split_silenced

CARD_OPS = 50_000
CARD_BYTES = 64 << 20
_FAILED = "the rule failed with"
# A user's rule may print its trace or read its findings, which must not apply that rule again.
_in_users_rule = ContextVar("in_users_rule", default=False)


@dataclass(frozen=True)
class Survey:
    findings: list[FindingRecord]
    silenced: list[FindingRecord]
    # The codes that were looked for everywhere in vain, and a line for each reason for a gap.
    clear: list[str]
    not_checked: list[str]
    # A sentence for each rule that raised.
    notices: list[str]


def survey_of(recording: Recording, *, for_card: bool = False) -> Survey:
    results = _results(recording, CARD_BYTES if for_card else None)
    gaps: dict[str, list[str]] = defaultdict(list)
    for code, result in results.items():
        gaps[result.not_checked].append(code)
    clear = [code for code in gaps.pop("", []) if not results[code].findings]
    lines = [
        f"{'findings' if len(codes) >= len(_applicable()) else ', '.join(codes)} ({reason})"
        for reason, codes in gaps.items()
    ]
    found = (finding for result in results.values() for finding in result.findings)
    notices = [
        f"{code} was not checked, because {result.not_checked}."
        for code, result in results.items()
        if result.not_checked.startswith(_FAILED)
    ]
    return Survey(*split_silenced(found), clear, lines, notices)


def findings_headline(findings: Sequence[FindingRecord]) -> str:
    """As `2 findings: dead_units, not_updated`."""
    codes = ", ".join(dict.fromkeys(finding.code for finding in findings))
    return f"{counted(len(findings), 'finding')}: {codes}" if codes else "No findings"


def headline_of(recording: Recording) -> str:
    """The first line of everything shown. A fault comes first, and findings before "Healthy"."""
    verdict = verdict_of(recording)
    if verdict.ok is False or not (findings := survey_of(recording, for_card=True).findings):
        return verdict.headline
    checked = verdict.headline.removeprefix("Healthy: ")
    return f"{findings_headline(findings)}; {checked[:1].lower()}{checked[1:]}"


def with_findings(recording: Recording) -> Recording:
    """The recording with all results in its document, for a file that may not hold the values."""
    document = replace(recording.document, surveyed=_results(recording))
    return dataclasses.replace(recording, document=document)


def without_rules(document: Document) -> tuple[Document, dict[str, RuleResult]]:
    """The reverse: the document as it was captured, and the results of the rules."""
    by_experiment = codes_of("experiment")
    kept = {code: result for code, result in document.surveyed.items() if code in by_experiment}
    others = {code: result for code, result in document.surveyed.items() if code not in kept}
    return replace(document, surveyed=kept), others


def remember(recording: Recording, results: dict[str, RuleResult]) -> None:
    """Take these results from a file, in place of running their rules."""
    recording.memo(_Known).stored.update(results)


def take_from_run(recording: Recording, findings: Sequence[FindingRecord]) -> None:
    """The trace of a step may look sound by itself, so it gets what its run found at that step."""
    document, own = recording.document, codes_of("trace")
    results = {
        code: result
        for code, result in document.surveyed.items()
        if code in own or all(it.step is None for it in result.findings)
    }
    for code in dict.fromkeys(it.code for it in findings if it.code not in own):
        results[code] = RuleResult(tuple(it for it in findings if it.code == code))
    document.surveyed = results


def settle(recording: Recording, budget: int | None = None) -> dict[str, RuleResult]:
    """Apply every rule now and keep the results for good, so that the values may be let go.

    The rules read at most `budget` bytes. Those that read no values go first.
    """
    results = _results(recording, budget, "there was no room to read every value")
    recording.memo(_Known).final.update({rule: results[rule.code] for rule in _applicable()})
    return results


def apply_afresh(recording: Recording, code: str, **known: object) -> RuleResult:
    """Apply one rule again, with what has become known since, and keep the result."""
    (rule,) = (each for each in rules_of("trace") if each.code == code)
    told = dataclasses.replace(rule, check=partial(rule.check, **known))
    result = recording.memo(_Known).final[rule] = _apply(told, Inspection(recording, None))
    return result


class _Known:
    """The results so far. They are kept by rule, so that one that is defined again runs again."""

    def __init__(self, recording: Recording) -> None:
        self.final: dict[Rule, RuleResult] = {}
        self.cut_short: dict[Rule, RuleResult] = {}
        self.stored: dict[str, RuleResult] = {}


def _applicable() -> list[Rule]:
    return [rule for rule in rules_of("trace") if rule.built_in or not _in_users_rule.get()]


def _results(
    recording: Recording, budget: int | None = None, past_budget: str = PAST_BUDGET
) -> dict[str, RuleResult]:
    known, rules = recording.memo(_Known), _applicable()
    look = Inspection(recording, budget, past_budget)
    for_card = budget is not None and past_budget == PAST_BUDGET
    results = {**recording.document.surveyed}
    # The rules run in another order than that in which their results are shown.
    applied = dict.fromkeys((rule.code for rule in rules if rule.code not in results), RuleResult())
    for rule in sorted((it for it in rules if it.code in applied), key=lambda it: it.reads_values):
        stored = known.stored.get(rule.code)
        if result := known.final.get(rule) or (for_card and known.cut_short.get(rule)):
            applied[rule.code] = result
        elif stored and (rule.built_in or not recording.has_values):
            applied[rule.code] = stored
        elif not recording.has_values:
            applied[rule.code] = RuleResult((), "this file holds no values")
        elif for_card and len(look.ops) > CARD_OPS:
            reason = "too many ops for the card's budget; .findings looks"
            applied[rule.code] = stored or RuleResult((), reason)
        else:
            result = _apply(rule, look)
            # A file may lack values that a user's rule could read when it was saved.
            applied[rule.code] = result = stored if stored and result.not_checked else result
            (known.cut_short if look.gap == past_budget else known.final)[rule] = result
    results |= applied
    # A file keeps the findings of users' rules that this process does not define.
    return results | {code: it for code, it in known.stored.items() if code not in results}


def _apply(rule: Rule, look: Inspection) -> RuleResult:
    look.gap = ""
    found: list[FindingRecord] = []
    token = _in_users_rule.set(_in_users_rule.get() or not rule.built_in)
    try:
        with torch.no_grad(), without_autocast():
            found.extend(rule.check(look))
    except CannotCheck as reason:
        look.gap = str(reason)
    except Exception as error:
        # One rule that meets something unforeseen must not cost the card, or pass for checked.
        # The message is left out because it may quote a value.
        look.gap = f"{_FAILED} {type(error).__name__}{'' if rule.built_in else _where(error)}"
    finally:
        _in_users_rule.reset(token)
    return RuleResult(tuple(found), look.gap)


def _where(error: Exception) -> str:
    """The line of a user's rule that raised, or else what is wrong with what it yielded."""
    package = Path(__file__).parents[1]
    for frame in traceback.extract_tb(error.__traceback__):
        if not Path(frame.filename).is_relative_to(package):
            return f" in {frame.name}, line {frame.lineno}"
    return "; it must yield pairs of an Op, Module or Param of its trace and the evidence"
