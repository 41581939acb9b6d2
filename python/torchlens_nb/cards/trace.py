"""The cards of a whole capture: the verdict first, then how far to trust it, then the model.

Every list has a limit and says when it was reached, so the size does not follow the model's.
"""

from collections.abc import Callable, Sequence

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.summary import summary_of
from torchlens_nb.analysis.verify import Proof
from torchlens_nb.cards.blocks import (
    Block,
    Fold,
    Line,
    Rows,
    Sheet,
    Span,
    Table,
    Text,
    Tone,
    clip,
    joined,
)
from torchlens_nb.cards.expressions import Keys, fitting
from torchlens_nb.cards.numbers import counted, flop_count, shown, tensor_type
from torchlens_nb.cards.proof import (
    conditions_of,
    notices_of,
    proof_facts,
    quiet_summary,
    verdict_tone,
)
from torchlens_nb.cards.records import call_of, source_of
from torchlens_nb.cards.summary import choose_rows, footnotes, rows_table
from torchlens_nb.records.schema import Failure, OpRecord, ParamRecord

MODULE_ROWS = 16
KEYS_SHOWN = 16
LINES_SHOWN = 8
MESSAGE_LENGTH = 600


def trace_sheet(keys: Keys) -> Sheet:
    recording = keys.recording
    table = summary_of(recording)
    verdict = health_sheet(keys)
    blocks = list(verdict.blocks)
    if len(table.rows) > 1:
        rows = choose_rows(table, MODULE_ROWS)
        cut = f"{shown(len(rows), len(table.rows))} rows; .summary() has more"
        notes = [Line(Span(note, "muted")) for note in footnotes(table, rows)]
        title = _title("Modules", cut if len(rows) < len(table.rows) else "")
        # After a fault the reader's next step is the fault, not the architecture.
        blocks.append(Fold(title, [rows_table(rows), *notes], open=verdict.tone != "bad"))
    return Sheet(verdict.heading, [*blocks, _lookup(keys)], verdict.tone)


def health_sheet(keys: Keys) -> Sheet:
    """Everything that is never folded."""
    recording = keys.recording
    document = recording.document
    verdict = verdict_of(recording)
    table = summary_of(recording)
    quoted = {op.source.text for op in (document.ops[i] for i in verdict.frontier) if op.source}
    blocks: list[Block] = [
        Line(Span(clip(detail, 700), "mono" if detail in quoted else "plain"))
        for detail in verdict.details
    ]
    rows: list[tuple[str, Text]] = []
    if document.failure:
        blocks[:0] = _failed_call(keys, document.failure)
        call = call_of(recording, document.ops[document.failure.op])
        rows.append(("FAILED CALL", joined([keys.op(document.failure.op), call], " ")))
    if verdict.first_bad is not None:
        cause: Text = ["caused by ", keys.param(verdict.cause.param)] if verdict.cause else ""
        rows.append(("FIRST BAD", joined([keys.op(verdict.first_bad), cause], " ")))
    if verdict.frontier:
        rows.append(("FRONTIER", keys.ops(verdict.frontier)))
    uncounted = sum(table.without_formula.values())
    run = [
        clip(document.name, 80),
        counted(len(document.ops), "op"),
        counted(table.num_params, "parameter"),
        flop_count(table.flops)
        + (f" ({counted(uncounted, 'op')} not counted)" if uncounted else ""),
        clip(", ".join(conditions_of(recording)), 200),
    ]
    rows.append(("RUN", joined(run)))
    rows.append(("PROOF", joined(Span(fact.text, fact.tone) for fact in proof_facts(recording))))
    rows += _bounded("NOTICE", notices_of(recording), "warn", ".notices")
    if changed := [op.index for op in document.ops if op.intervention]:
        how = ", ".join(dict.fromkeys(document.ops[index].intervention for index in changed))
        rows.append(("INTERVENED", [Span(clip(how, 120), "warn"), " at ", keys.ops(changed, 4)]))
    if verdict.quiet:
        quiet = Span(f"{quiet_summary(recording)}, from ", "muted")
        rows.append(("NO ALARM", [quiet, keys.op(min(verdict.quiet))]))
    return Sheet(verdict.headline, [*blocks, Rows(rows)], verdict_tone(recording))


def verification_sheet(keys: Keys, proof: Proof) -> Sheet:
    counts = (
        f"{proof.checked:,} checked, {proof.skipped:,} skipped, {len(proof.mismatches):,} differ"
    )
    rows: list[tuple[str, Text]] = [("ops", counts)]
    skips = [f"{counted(count, 'op')}: {reason}" for reason, count in proof.skip_reasons.items()]
    rows += _bounded("skipped", skips, "plain", ".skip_reasons")
    mismatches = proof.mismatches
    for mismatch in mismatches[:LINES_SHOWN]:
        rows.append(("mismatch", joined([keys.of(mismatch.label), clip(mismatch.reason, 300)])))
    if len(mismatches) > LINES_SHOWN:
        rows.append(("", f"{shown(LINES_SHOWN, len(mismatches))}; .mismatches has them all"))
    if mismatches and keys.note:
        rows.append(("", keys.note))
    tone: Tone = "good" if proof.ok else "bad" if mismatches else "warn"
    return Sheet(proof.badge[:1].upper() + proof.badge[1:], [Rows(rows)], tone)


def _failed_call(keys: Keys, failure: Failure) -> list[Block]:
    document = keys.recording.document
    op = document.ops[failure.op]
    message: list[Text] = [clip(failure.message, MESSAGE_LENGTH)]
    if len(failure.message) > MESSAGE_LENGTH:
        message.append(
            Span(f" (characters {shown(MESSAGE_LENGTH, len(failure.message))})", "muted")
        )
    blocks: list[Block] = [Line(text) for text in (message, source_of(op)) if text]
    tensors = [arg for arg in op.args if arg.is_tensor]
    operands: list[list[Text]] = []
    for arg in tensors[:LINES_SHOWN]:
        record: OpRecord | ParamRecord
        if arg.param is not None:
            key, record = keys.param(arg.param), document.params[arg.param]
        elif arg.op is not None:
            key, record = keys.op(arg.op), document.ops[arg.op]
        kind = clip(tensor_type(record.dtype, record.shape), 80)
        operands.append([clip(arg.name, 40), key, kind, clip(record.device, 20)])
    if operands:
        blocks.append(Table(("argument", "operand", "tensor", "device"), operands))
    if len(tensors) > LINES_SHOWN:
        blocks.append(Line(Span(f"operands {shown(LINES_SHOWN, len(tensors))}", "muted")))
    return blocks


def _lookup(keys: Keys) -> Fold:
    document = keys.recording.document
    called = [index for index, calls in enumerate(keys.recording.calls_of) if index and calls]
    params = [index for index, param in enumerate(document.params) if param.kind == "parameter"]
    groups: dict[str, tuple[Sequence[int], Callable[[int], Span]]] = {
        "ops": (range(len(document.ops)), keys.op),
        "modules": (called, keys.module_output),
        "parameters": (params, keys.param),
    }
    found = {name: fitting(*group, KEYS_SHOWN) for name, group in groups.items()}
    counts = shown(sum(map(len, found.values())), sum(len(every) for every, _ in groups.values()))
    rows = [(name, joined(spans, " ")) for name, spans in found.items() if spans]
    return Fold(joined([_title("Lookup keys", counts), keys.note]), [Rows(rows)])


def _title(name: str, remark: str) -> Text:
    return joined([name, Span(remark, "muted") if remark else ""])


def _bounded(name: str, lines: list[str], tone: Tone, rest: str) -> list[tuple[str, Text]]:
    rows: list[tuple[str, Text]] = [
        (name, Span(clip(line, 500), tone)) for line in lines[:LINES_SHOWN]
    ]
    if len(lines) > LINES_SHOWN:
        rows.append(("", f"{shown(LINES_SHOWN, len(lines))}; {rest} has the rest"))
    return rows
