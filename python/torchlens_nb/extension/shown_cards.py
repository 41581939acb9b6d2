"""Keeps the keys on old cards true.

`log['relu_1_2']` means another tensor once `log` holds another trace. So each card is rewritten
when its trace gets another name, loses its last one, or is freed.
"""

import re
import secrets
import weakref
from collections import deque
from dataclasses import dataclass
from html import escape
from typing import Any

from IPython.display import display, update_display

from torchlens_nb.cards.blocks import Card
from torchlens_nb.explorer.names import expression_for
from torchlens_nb.results.base import Handle
from torchlens_nb.results.finding import Finding, Findings
from torchlens_nb.results.trace import Trace

# The other things whose cards have keys of a trace.
PARTS_OF_A_TRACE = Handle, Finding, Findings
# The text of each card is kept, so a loop that shows cards must not keep them all.
_MAX_CARDS = 500
_GAP = "…"


@dataclass
class _ShownCard:
    display_id: str
    trace: "weakref.ref[Trace]"
    card: Card
    footer: str
    # The name in the card as it was made, and in its latest version.
    written_with: str
    name: str | None


class ShownCards:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._cards: deque[_ShownCard] = deque(maxlen=_MAX_CARDS)

    def show(self, card: Card, trace: Trace, footer: str = "") -> None:
        display_id = secrets.token_hex(8)
        data = {"text/html": card + footer, "text/plain": card.text}
        display(data, raw=True, display_id=display_id)
        if self._draws_html and (name := expression_for(self._shell.user_ns, trace)):
            self._cards.append(_ShownCard(display_id, weakref.ref(trace), card, footer, name, name))

    def show_part(self, part: Handle | Finding | Findings) -> None:
        """An IPython formatter for `PARTS_OF_A_TRACE`."""
        first = next(iter(part), None) if isinstance(part, Findings) else part
        if first is None or first.trace is None or not self._draws_html:
            # This is how a formatter hands the object on to the others.
            raise NotImplementedError
        self.show(part.card(), first.trace)

    def after_cell(self, _: object) -> None:
        names: dict[int, str | None] = {id(None): None}
        for shown in [*self._cards]:
            trace = shown.trace()
            if id(trace) not in names:
                names[id(trace)] = expression_for(self._shell.user_ns, trace)
            if names[id(trace)] != shown.name or trace is None:
                shown.name = names[id(trace)]
                update_display(_rewritten(shown), raw=True, display_id=shown.display_id)
            if trace is None:
                self._cards.remove(shown)

    @property
    def _draws_html(self) -> bool:
        return "text/html" in self._shell.display_formatter.active_types


def _rewritten(shown: _ShownCard) -> dict[str, str]:
    old, new = re.escape(shown.written_with), shown.name or _GAP
    html = re.sub(rf"(<code[^>]*>){old}(?=[.\[])", lambda key: key[1] + new, shown.card)
    text = re.sub(rf"(?<![\w.]){old}(?=(\.\w+)?\[)", lambda _: new, shown.card.text)
    if shown.name is None:
        fate = "It is no longer in memory" if shown.trace() is None else "Nor does another variable"
        note = (
            f"{shown.written_with} no longer holds this trace. {fate}, so its keys cannot be run."
        )
        html = f'<div style="font-size:13px;color:#b87a0e">{escape(note)}</div>{html}'
        text = f"{note}\n{text}"
    return {"text/html": html + shown.footer, "text/plain": text}
