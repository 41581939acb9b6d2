"""The cards of a whole capture: the verdict first, then how far to trust it, then the model.

Every list has a limit and says when it was reached, so the size does not follow the model's.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.summary import SummaryTable, summary_of
from torchlens_nb.analysis.verify import Proof
from torchlens_nb.cards.advice import advice_on_fault
from torchlens_nb.cards.blocks import Block, Fold, Line, Rows, Sheet, Span, Text, Tone, clip, joined
from torchlens_nb.cards.costs import with_costs
from torchlens_nb.cards.expressions import Keys, fitting
from torchlens_nb.cards.findings import finding_blocks, survey_rows
from torchlens_nb.cards.notices import LINES_SHOWN, bounded_rows, notice_rows
from torchlens_nb.cards.numbers import flop_count
from torchlens_nb.cards.proof import (
    conditions_of,
    notices_of,
    proof_facts,
    quiet_summary,
    verdict_tone,
)
from torchlens_nb.cards.records import call_of, operand_rows, source_of, varied
from torchlens_nb.cards.summary import choose_rows, footnotes, rows_table
from torchlens_nb.records.schema import Document, Failure
from torchlens_nb.records.wording import counted, shown
from torchlens_nb.rules.survey import headline_of, survey_of

MODULE_ROWS = 16
KEYS_SHOWN = 16
MESSAGE_LENGTH = 600


def trace_sheet(keys: Keys, *, lookup: bool = True) -> Sheet:
    recording = keys.recording
    table = summary_of(recording)
    verdict = with_costs(keys, _verdict(keys))
    blocks = list(verdict.blocks)
    if len(table.rows) > 1:
        rows = choose_rows(table, MODULE_ROWS)
        cut = f"{shown(len(rows), len(table.rows))} rows; .summary() has more"
        remarks = [_work(table), cut * (len(rows) < len(table.rows))]
        notes = [Line(Span(note, "note")) for note in footnotes(table, rows)]
        # Closed, so that the graph below the card begins on the first screen.
        blocks.append(Fold(_title("Modules", *remarks), [rows_table(rows), *notes]))
    return Sheet(verdict.heading, [*blocks, _lookup(keys)] if lookup else blocks, verdict.tone)


def health_sheet(keys: Keys) -> Sheet:
    sheet = _verdict(keys)
    has_keys = verdict_of(keys.recording).ok is False
    note = [Line(keys.note)] if keys.note and has_keys else []
    return replace(sheet, blocks=[*sheet.blocks, *note])


def _verdict(keys: Keys) -> Sheet:
    """Everything that is never folded."""
    recording = keys.recording
    document = recording.document
    verdict = verdict_of(recording)
    table = summary_of(recording)
    quoted = source_texts(document) if verdict.details else ()
    blocks: list[Block] = [
        Line(Span(clip(detail, 700), "mono" if detail in quoted else "plain"))
        for detail in verdict.details
    ]
    rows: list[tuple[str, Text]] = []
    if verdict.ok:
        blocks, rows = [], bounded_rows("CHECKED", verdict.details, "plain", ".health")
    if advice := advice_on_fault(recording):
        rows.append(("TRY", advice))
    if document.failure:
        failed = document.ops[document.failure.op]
        blocks[:0] = [Line(_message(document.failure))]
        rows.append(("FAILED CALL", joined([keys.op(failed.index), call_of(recording, failed)])))
        rows += operand_rows(keys, failed, LINES_SHOWN)
        if failed.source:
            rows.append(("source", source_of(failed)))
    if verdict.first_bad is not None:
        cause: Text = ["caused by ", keys.param(verdict.cause.param)] if verdict.cause else ""
        rows.append(("FIRST BAD", joined([keys.op(verdict.first_bad), cause], " ")))
    if verdict.frontier:
        rows.append(("FRONTIER", keys.ops(verdict.frontier)))
    run = [
        clip(document.name, 80),
        counted(len(document.ops), "op"),
        counted(table.num_params, "parameter"),
        _work(table) if len(table.rows) == 1 else "",
        clip(", ".join(conditions_of(recording)), 200),
    ]
    rows.append(("RUN", joined(run)))
    rows.append(("PROOF", joined(Span(fact.text, fact.tone) for fact in proof_facts(recording))))
    survey = survey_of(recording, for_card=True)
    rows += survey_rows(survey)
    rows += notice_rows(notices_of(recording))
    if changed := [op.index for op in document.ops if op.intervention]:
        how = ", ".join(dict.fromkeys(document.ops[index].intervention for index in changed))
        rows.append(("INTERVENED", [Span(clip(how, 120), "warn"), " at ", keys.ops(changed, 4)]))
    if verdict.quiet:
        quiet = Span(f"{quiet_summary(recording)}, from ", "muted")
        rows.append(("NO ALARM", [quiet, keys.op(min(verdict.quiet))]))
    found = finding_blocks(survey.findings, keys, is_after_fault=verdict.ok is False)
    # A fault comes before any finding, and a finding before the facts of the run.
    blocks = [*blocks, Rows(rows), *found] if verdict.ok is False else [*found, *blocks, Rows(rows)]
    return Sheet(headline_of(recording), blocks, verdict_tone(recording))


def source_texts(document: Document) -> set[str]:
    """The lines of code that a verdict may quote, which are set apart from its sentences."""
    explanation = document.failure and document.failure.explanation
    sources = [op.source for op in document.ops]
    sources += [clue.source for clue in explanation.clues] if explanation else []
    sources += [document.bad_number.read_at] if document.bad_number else []
    return {source.text for source in sources if source}


def verification_sheet(keys: Keys, proof: Proof) -> Sheet:
    counts = (
        f"{proof.checked:,} checked, {proof.skipped:,} skipped, {len(proof.mismatches):,} differ"
    )
    rows: list[tuple[str, Text]] = [("ops", counts)]
    skips = [f"{counted(count, 'op')}: {reason}" for reason, count in proof.skip_reasons.items()]
    rows += bounded_rows("skipped", skips, "plain", ".skip_reasons")
    mismatches = proof.mismatches
    for mismatch in mismatches[:LINES_SHOWN]:
        rows.append(("mismatch", joined([keys.of(mismatch.label), clip(mismatch.reason, 300)])))
    if len(mismatches) > LINES_SHOWN:
        rows.append(("", f"{shown(LINES_SHOWN, len(mismatches))}; .mismatches has them all"))
    if mismatches and keys.note:
        rows.append(("", keys.note))
    tone: Tone = "good" if proof.ok else "bad" if mismatches else "warn"
    return Sheet(proof.badge[:1].upper() + proof.badge[1:], [Rows(rows)], tone)


def _message(failure: Failure) -> Text:
    length = len(failure.message)
    cut = f" (characters {shown(MESSAGE_LENGTH, length)})" if length > MESSAGE_LENGTH else ""
    return joined([clip(failure.message, MESSAGE_LENGTH), cut and Span(cut, "muted")], "")


def _lookup(keys: Keys) -> Fold:
    """A sample that shows the forms of keys: an op of each function, and the outer modules."""
    document = keys.recording.document
    called = [index for index, calls in enumerate(keys.recording.calls_of) if index and calls]
    outermost = sorted(called, key=lambda index: document.modules[index].address.count("."))
    params = [index for index, param in enumerate(document.params) if param.kind == "parameter"]
    # Calls that only move data say little about a model.
    kinds = [op.func if op.flops != 0 or op.kind != "op" else "input" for op in document.ops]
    groups: dict[str, tuple[Sequence[int], Callable[[int], Span]]] = {
        "ops": (varied(kinds, KEYS_SHOWN), keys.op),
        "modules": (sorted(outermost[:KEYS_SHOWN]), keys.module_output),
        "parameters": (params, keys.param),
    }
    found = {name: fitting(*group, KEYS_SHOWN) for name, group in groups.items()}
    count, total = sum(map(len, found.values())), len(document.ops) + len(called) + len(params)
    title = _title("Lookup keys", shown(count, total) if count < total else "")
    rows = [(name, joined(spans, " ")) for name, spans in found.items() if spans]
    return Fold(joined([title, keys.note]), [Rows(rows, wrap=True)])


def _work(table: SummaryTable) -> str:
    uncounted = sum(table.without_formula.values())
    return flop_count(table.flops) + f" ({counted(uncounted, 'op')} not counted)" * (uncounted > 0)


def _title(name: str, *remarks: str) -> Text:
    return joined([name, *(Span(remark, "muted") for remark in remarks if remark)])
