"""The card of a comparison: the verdict, what it could not see, the errors, then each section."""

import heapq

from torchlens_nb.analysis.compare.changes import Change, Section
from torchlens_nb.analysis.compare.diff import Diff, Status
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
from torchlens_nb.cards.compare_plot import error_plot
from torchlens_nb.cards.numbers import counted, shown

RECORDS_SHOWN = 25
SECTIONS: dict[Section, str] = {
    "computation": "Computation",
    "wiring": "Wiring and sharing",
    "observation": "Runtime observations",
    "condition": "Conditions",
    "unmatched": "Unmatched",
}
_TONES: dict[Status, Tone] = {
    "equal": "good",
    "close": "good",
    "different": "warn",
    "inconclusive": "plain",
}
# A longer section starts closed, so that the card fits on a screen.
_OPEN_UP_TO = 6


def comparison_sheet(
    diff: Diff, limit: int | None = RECORDS_SHOWN, more: str = ".card(limit=None) has all"
) -> Sheet:
    blocks: list[Block] = [Line(clip(detail, 400)) for detail in diff.details]
    sections = {title: diff.section(name) for name, title in SECTIONS.items()}
    rows: list[tuple[str, Text]] = [("COVERAGE", diff.coverage)]
    if diff.caveats:
        rows.append(("PARTIAL", Span(" ".join(diff.caveats), "warn")))
    if same := [title.lower() for title, records in sections.items() if not records]:
        rows.append(("NONE FOUND", joined(same)))
    blocks += [Rows(rows), Line(Span(clip(" ".join(diff.notices), 600), "muted"))]
    if plot := error_plot(diff):
        blocks.append(Picture(plot, "Relative error by depth: ‖after − before‖ / ‖before‖"))
        blocks.append(_errors(diff, limit, more))
    for title, records in sections.items():
        if records:
            table = Table(("change", "where", "what", "ops"), [*map(_row, records[:limit])], 3)
            blocks.append(_fold(title, table, len(records), more))
    return Sheet(diff.headline, blocks, _TONES[diff.status])


def _row(change: Change) -> list[Text]:
    ops = max(len(change.before), len(change.after))
    where = Span(clip(change.subject, 120), "mono")
    return [change.kind, where, clip(change.detail, 300), f"{ops:,}" if ops else ""]


def _errors(diff: Diff, limit: int | None, more: str) -> Fold:
    differing = [index for index, error in diff.errors.items() if error.max_abs]
    count = len(differing) if limit is None else limit
    rows = []
    for index in heapq.nlargest(count, differing, lambda index: diff.errors[index].relative):
        op, error = diff.after.document.ops[index], diff.errors[index]
        rows.append(
            [
                Span(clip(op.label, 80), "mono"),
                Span(clip(diff.after.module_of(op).address, 120), "mono"),
                f"{error.relative:.3g}",
                f"{error.max_abs:.3g}",
                f"{error.differing:,} of {error.cells:,}",
            ]
        )
    table = Table(("op", "module", "relative", "largest", "cells beyond tolerance"), rows, 2)
    return _fold("Largest errors", table, len(differing), more)


def _fold(title: str, table: Table, total: int, more: str) -> Fold:
    cut = len(table.rows) < total
    note = f"{shown(len(table.rows), total)}; {more}" if cut else counted(total, "record")
    return Fold([f"{title} ", Span(f"({note})", "muted")], [table], total <= _OPEN_UP_TO)
