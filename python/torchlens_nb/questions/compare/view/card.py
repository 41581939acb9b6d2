"""The card of a comparison: the verdict, what to try, what it could not see, then the rest."""

import heapq

from torchlens_nb.analysis.matching.changes import Change, Section
from torchlens_nb.cards.blocks import (
    Block,
    Fold,
    Line,
    Picture,
    Rows,
    Sheet,
    Span,
    Table,
    Text,
    Tone,
    clip,
    joined,
)
from torchlens_nb.cards.notices import notice_rows
from torchlens_nb.questions.compare.outcome import BY_VALUES, ONE_PATH, Diff, Status, percent
from torchlens_nb.questions.compare.view.plot import error_plot
from torchlens_nb.records.wording import counted, shown

RECORDS_SHOWN = 25
SECTIONS: dict[Section, str] = {
    "computation": "Computation",
    "wiring": "Wiring and sharing",
    "observation": "Runtime observations",
    "condition": "Conditions",
    "unmatched": "Unmatched",
}
TONES: dict[Status, Tone] = {
    "equal": "good",
    "close": "good",
    "different": "warn",
    "inconclusive": "plain",
}
# But for the first, a longer section starts closed, so that the card fits on a screen.
_OPEN_UP_TO = 4
# What a reader needs in order to act. The other findings are folded away.
_FIRST = (
    "cause",
    "returned",
    "gradients",
    "on the way",
    "try",
    "change",
    "after",
    "before",
    "error",
)
_LAYERS_RANKED, _BAR = 8, 16


def comparison_sheet(
    diff: Diff, limit: int | None = RECORDS_SHOWN, more: str = ".card(limit=None) has all"
) -> Sheet:
    sections = {title: diff.section(name) for name, title in SECTIONS.items()}
    findings: list[tuple[str, Text]] = [
        (name, clip(diff.findings[name], 400)) for name in _FIRST if name in diff.findings
    ]
    if diff.caveats:
        findings.append(("partial", Span(" ".join(diff.caveats), "warn")))
    doubts = [notice for notice in diff.notices if notice not in (ONE_PATH, BY_VALUES)]
    rows = [(name.upper(), text) for name, text in findings] + notice_rows(doubts)
    blocks: list[Block] = [Rows(rows)] if rows else []
    if diff.most_added is not None:
        blocks.append(_ranking(diff, limit, more))
    rows = [(n.upper(), clip(text, 400)) for n, text in diff.findings.items() if n not in _FIRST]
    same = [title.lower() for title, records in sections.items() if not records]
    if same and diff.match == "structure":
        rows.append(("NONE FOUND", joined(same)))
    scope = " ".join(notice for notice in diff.notices if notice not in doubts)
    details: list[Block] = [Rows(rows), Line(Span(scope, "muted"))]
    blocks.append(Fold(["Details ", Span(f"({diff.coverage})", "muted")], details))
    if plot := error_plot(diff):
        blocks.append(Picture(plot, "Relative error by depth: ‖after − before‖ / ‖before‖"))
        blocks.append(_errors(diff, limit, more))
    for position, title in enumerate(filter(sections.get, sections)):
        records = sections[title]
        table = Table(("change", "where", "what", "ops"), [*map(_row, records[:limit])], 3)
        # By values, or after quantization, the records are what one would expect.
        is_news = diff.match == "structure" and diff.most_added is None
        is_open = is_news and (position == 0 or len(records) <= _OPEN_UP_TO)
        blocks.append(_fold(title, table, len(records), more, is_open))
    return Sheet(diff.headline, blocks, TONES[diff.status])


def _row(change: Change) -> list[Text]:
    ops = max(len(change.before), len(change.after))
    where = Span(clip(change.subject, 120), "mono")
    return [change.kind, where, clip(change.detail, 300), f"{ops:,}" if ops else ""]


def _ranking(diff: Diff, limit: int | None, more: str) -> Fold:
    """The layers of a quantized model, by the error that each adds."""
    added = {index: error.added for index, error in diff.errors.items() if error.added}
    count = _LAYERS_RANKED if limit == RECORDS_SHOWN else limit or len(added)
    ranked = heapq.nlargest(count, added, added.__getitem__)
    rows: list[list[Text]] = []
    for index in ranked:
        op, most = diff.after.document.ops[index], added[ranked[0]]
        bar = "█" * round(_BAR * (added[index] / most if added[index] < most else 1)) or "▏"
        name = Span(clip(diff.after.module_of(op).address or op.label, 120), "mono")
        sizes = percent(added[index]), percent(diff.errors[index].relative)
        rows.append([name, Span(clip(op.label, 80), "muted"), Span(bar, "warn"), *sizes])
    table = Table(("layer", "op", "", "adds", "error there"), rows, 3)
    return _fold("Error added", table, len(added), more, is_open=True)


def _errors(diff: Diff, limit: int | None, more: str) -> Fold:
    differing = [index for index in diff.errors if _has_own_error(diff, index)]
    count = len(differing) if limit is None else limit
    rows: list[list[Text]] = []
    for index in heapq.nlargest(count, differing, lambda index: diff.errors[index].relative):
        op, error = diff.after.document.ops[index], diff.errors[index]
        rows.append(
            [
                Span(clip(op.label, 80), "mono"),
                Span(clip(diff.after.module_of(op).address, 120), "mono"),
                f"{error.relative:.3g}",
                f"{error.added:.3g}",
                f"{error.max_abs:.3g}",
                f"{error.differing:,} of {error.cells:,}",
            ]
        )
    table = Table(
        ("op", "module", "relative", "added", "largest", "cells beyond tolerance"), rows, 2
    )
    return _fold("Largest errors", table, len(differing), more)


def _has_own_error(diff: Diff, index: int) -> bool:
    """A view or an idle dropout only hands on its operand's error, and would crowd the list."""
    error, parents = diff.errors[index], diff.after.document.ops[index].parents
    handed = diff.errors.get(parents[0]) if len(parents) == 1 else None
    if handed and (handed.max_abs, handed.cells) == (error.max_abs, error.cells):
        return False
    return bool(error.max_abs)


def _fold(title: str, table: Table, total: int, more: str, is_open: bool = False) -> Fold:
    cut = len(table.rows) < total
    note = f"{shown(len(table.rows), total)}; {more}" if cut else counted(total, "record")
    return Fold([f"{title} ", Span(f"({note})", "muted")], [table], is_open)
