"""The card and the chart of a run as a widget, which the kernel pushes to while a cell runs."""

from collections.abc import Callable
from pathlib import Path

import anywidget
import msgspec
import traitlets
from msgspec import Struct

from torchlens_nb.cards.reminder import new_reminder

# Generates TypeScript types.


class Click(Struct, omit_defaults=True):
    """On a mark, which names its trace, or on a layer."""

    trace: str = ""
    layer: str | None = None
    # The first and the last of the steps that were clicked.
    steps: tuple[int, int] | None = None


class Answer(Struct, omit_defaults=True):
    text: str
    # The step that the graph shows, if it is a step of the run.
    step: int | None = None
    # Those of the click, if a graph is shown.
    clicked: tuple[int, int] | None = None
    # The same answer to a second click must still count as a change.
    number: int = 0


class RunWidget(anywidget.AnyWidget):
    _esm = Path(__file__).parents[3] / "explorer" / "static" / "widget.js"

    is_run = traitlets.Bool(True, read_only=True).tag(sync=True)
    is_running = traitlets.Bool(False).tag(sync=True)
    card = traitlets.Unicode().tag(sync=True)
    chart = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    answer = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    # The CSS class of the still card and picture, which show only where this widget does not.
    reminder = traitlets.Unicode().tag(sync=True)

    def __init__(self, on_click: Callable[[Click], None]) -> None:
        super().__init__(reminder=new_reminder())
        self.on_msg(lambda _, message, buffers: on_click(msgspec.convert(message, Click)))

    def say(self, answer: Answer) -> None:
        answer.number = (self.answer or {}).get("number", 0) + 1
        self.answer = msgspec.to_builtins(answer)

    def __repr__(self) -> str:
        return "<The chart of a run; run its cell in a notebook to see it>"
