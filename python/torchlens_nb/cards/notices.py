"""The notices of any result, as rows of its card."""

from collections.abc import Sequence

from torchlens_nb.cards.blocks import Span, Text, Tone, clip
from torchlens_nb.records.wording import shown

LINES_SHOWN = 8


def notice_rows(notices: Sequence[str]) -> list[tuple[str, Text]]:
    return bounded_rows("NOTICE", notices, "warn", ".notices")


def bounded_rows(name: str, lines: Sequence[str], tone: Tone, rest: str) -> list[tuple[str, Text]]:
    """The first lines under one name. `rest` is the attribute that has them all."""
    rows: list[tuple[str, Text]] = [
        ("" if at else name, Span(clip(line, 500), tone))
        for at, line in enumerate(lines[:LINES_SHOWN])
    ]
    if len(lines) > LINES_SHOWN:
        rows.append(("", f"{shown(LINES_SHOWN, len(lines))}; {rest} has the rest"))
    return rows
