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
from torchlens_nb.cards.records import source_of
from torchlens_nb.cards.summary import choose_rows, footnotes, missing_flops, rows_table
from torchlens_nb.records.schema import Failure

MODULE_ROWS = 16
KEYS_SHOWN = 16
LINES_SHOWN = 8
MESSAGE_LENGTH = 600


def trace_sheet(keys: Keys) -> Sheet:
    recording = keys.recording
    document = recording.document
    table = summary_of(recording)
    verdict = health_sheet(keys)
    blocks = list(verdict.blocks)
    if missing := missing_flops(table):
        blocks.append(Line(Span(missing, "muted")))
    if len(table.rows) > 1:
        rows = choose_rows(table, MODULE_ROWS)
        cut = f"{shown(len(rows), len(table.rows))} rows; .summary() has more"
        notes = [Line(Span(note, "muted")) for note in footnotes(table, rows) if note != missing]
        title = _title("Modules", cut if len(rows) < len(table.rows) else "")
        # After a fault the reader's next step is the fault, not the architecture.
        blocks.append(Fold(title, [rows_table(rows), *notes], open=verdict.tone != "bad"))
    called = [index for index, calls in enumerate(recording.calls_of) if index and calls]
    return Sheet(verdict.heading, [*blocks, _lookup(keys, called, len(document.ops))], verdict.tone)


def health_sheet(keys: Keys) -> Sheet:
    """Everything that is never folded."""
    recording = keys.recording
    document = recording.document
    verdict = verdict_of(recording)
    table = summary_of(recording)
    quoted = {op.source.text for op in (document.ops[i] for i in verdict.frontier) if op.source}
    blocks: list[Block] = [
        Line(Span(clip(detail, 300), "mono" if detail in quoted else "plain"))
        for detail in verdict.details[:12]
    ]
    rows: list[tuple[str, Text]] = []
    if document.failure:
        blocks[:0] = _failed_call(keys, document.failure)
        rows.append(("FAILED CALL", keys.op(document.failure.op)))
    if verdict.first_bad is not None:
        cause = ["caused by ", keys.param(verdict.cause.param)] if verdict.cause else ""
        rows.append(("FIRST BAD", joined([keys.op(verdict.first_bad), cause], " ")))
    if verdict.frontier:
        rows.append(("FRONTIER", keys.ops(verdict.frontier)))
    run = [
        clip(document.name, 80),
        counted(len(document.ops), "op"),
        counted(table.num_params, "parameter"),
        flop_count(table.flops) + "*" * bool(table.without_formula),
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
    rows: list[tuple[str, Text]] = [("checked", f"{counted(proof.checked, 'op')} replayed")]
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
    operands: list[list[Text]] = []
    for arg in op.args[:LINES_SHOWN]:
        if arg.param is not None:
            param = document.params[arg.param]
            key, dtype, shape, device = (
                keys.param(arg.param),
                param.dtype,
                param.shape,
                param.device,
            )
            kind = tensor_type(dtype, shape)
        elif arg.op is not None:
            parent = document.ops[arg.op]
            key, kind, device = (
                keys.op(arg.op),
                tensor_type(parent.dtype, parent.shape),
                parent.device,
            )
        else:
            key, kind, device = Span(clip(arg.text or "", 80), "mono"), "", ""
        operands.append([clip(arg.name, 40), key, clip(kind, 80), clip(device, 20)])
    if operands:
        header = (f"argument of {clip(op.func, 60)}", "value", "tensor", "device")
        blocks.append(Table(header, operands))
    if len(op.args) > LINES_SHOWN:
        blocks.append(Line(Span(f"arguments {shown(LINES_SHOWN, len(op.args))}", "muted")))
    return blocks


def _lookup(keys: Keys, modules: list[int], op_count: int) -> Fold:
    groups: dict[str, tuple[Sequence[int], Callable[[int], Span]]] = {
        "ops": (range(op_count), keys.op),
        "modules": (modules, keys.module_output),
        "parameters": (range(len(keys.recording.document.params)), keys.param),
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
