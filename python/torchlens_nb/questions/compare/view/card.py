"""The card of a comparison: the verdict, what it could not see, the errors, then each section."""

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
from torchlens_nb.questions.compare.outcome import Diff, Status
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


def comparison_sheet(
    diff: Diff, limit: int | None = RECORDS_SHOWN, more: str = ".card(limit=None) has all"
) -> Sheet:
    sections = {title: diff.section(name) for name, title in SECTIONS.items()}
    rows: list[tuple[str, Text]] = [
        (name.upper(), clip(text, 400)) for name, text in diff.findings.items()
    ]
    rows.append(("COVERAGE", diff.coverage))
    if diff.caveats:
        rows.append(("PARTIAL", Span(" ".join(diff.caveats), "warn")))
    same = [title.lower() for title, records in sections.items() if not records]
    if same and diff.match == "structure":
        rows.append(("NONE FOUND", joined(same)))
    blocks: list[Block] = [Rows(rows), Line(Span(clip(" ".join(diff.notices), 600), "muted"))]
    if plot := error_plot(diff):
        blocks.append(Picture(plot, "Relative error by depth: ‖after − before‖ / ‖before‖"))
        blocks.append(_errors(diff, limit, more))
    for position, title in enumerate(filter(sections.get, sections)):
        records = sections[title]
        table = Table(("change", "where", "what", "ops"), [*map(_row, records[:limit])], 3)
        blocks.append(_fold(title, table, len(records), more, first=position == 0))
    return Sheet(diff.headline, blocks, TONES[diff.status])


def _row(change: Change) -> list[Text]:
    ops = max(len(change.before), len(change.after))
    where = Span(clip(change.subject, 120), "mono")
    return [change.kind, where, clip(change.detail, 300), f"{ops:,}" if ops else ""]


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
                f"{error.max_abs:.3g}",
                f"{error.differing:,} of {error.cells:,}",
            ]
        )
    table = Table(("op", "module", "relative", "largest", "cells beyond tolerance"), rows, 2)
    return _fold("Largest errors", table, len(differing), more)


def _has_own_error(diff: Diff, index: int) -> bool:
    """A view or an idle dropout only hands on its operand's error, and would crowd the list."""
    error, parents = diff.errors[index], diff.after.document.ops[index].parents
    handed = diff.errors.get(parents[0]) if len(parents) == 1 else None
    if handed and (handed.max_abs, handed.cells) == (error.max_abs, error.cells):
        return False
    return bool(error.max_abs)


def _fold(title: str, table: Table, total: int, more: str, first: bool = False) -> Fold:
    cut = len(table.rows) < total
    note = f"{shown(len(table.rows), total)}; {more}" if cut else counted(total, "record")
    return Fold([f"{title} ", Span(f"({note})", "muted")], [table], first or total <= _OPEN_UP_TO)
