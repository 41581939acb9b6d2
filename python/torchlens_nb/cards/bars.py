"""A ranked list with a name, a bar and an amount in each row."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from torchlens_nb.cards.blocks import Figure, Span, Text, clip, inline, plain
from torchlens_nb.cards.plots import BLUE, ORANGE

_CELL = "padding:1px 0;text-align:left"
_TABLE = "width:100%;margin:2px 0;border-collapse:collapse;table-layout:fixed;color:inherit"
_TEXT_WIDTH = 64


class Bar(NamedTuple):
    name: Text
    amount: str
    # Shares of the whole, drawn end to end.
    forward: float
    backward: float = 0.0


@dataclass(frozen=True)
class Bars(Figure):
    title: Text
    bars: Sequence[Bar]

    def lines(self) -> list[str]:
        rows = [
            (clip(plain(name), _TEXT_WIDTH), f"{amount} ({forward + backward:.0%})")
            for name, amount, forward, backward in self.bars
        ]
        width = max((len(name) for name, _ in rows), default=0)
        return [plain(self.title), *(f"  {name:{width}}  {amount}" for name, amount in rows)]

    def html(self) -> str:
        longest = max((bar.forward + bar.backward for bar in self.bars), default=0) or 1
        rows = "".join(self._row(bar, longest) for bar in self.bars)
        title = f'<div style="margin-top:8px">{inline(self.title)}</div>'
        return f'{title}<table style="{_TABLE};font-size:13px">{rows}</table>'

    def _row(self, bar: Bar, longest: float) -> str:
        parts = "".join(
            f'<span style="display:inline-block;height:10px;width:{share / longest:.1%};'
            f'max-width:100%;background:{colour}"></span>'
            for share, colour in ((bar.forward, BLUE), (bar.backward, ORANGE))
            if share
        )
        share = inline(Span(f"{bar.forward + bar.backward:.0%}", "muted"))
        return (
            '<tr style="background:transparent">'
            f'<td style="{_CELL}">{inline(bar.name)}</td>\n'
            f'<td style="{_CELL};width:22%;padding-left:12px;white-space:nowrap">{parts}</td>'
            f'<td style="{_CELL};width:68px;text-align:right">{escape(bar.amount)}</td>\n'
            f'<td style="{_CELL};width:42px;text-align:right">{share}</td></tr>\n'
        )
