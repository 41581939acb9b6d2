"""The picture of a run as a widget. The kernel pushes to it while the training cell runs."""

import weakref
from collections.abc import Callable
from pathlib import Path

import anywidget
import msgspec
import traitlets

from torchlens_nb.cards.reminder import new_reminder
from torchlens_nb.cards.run_chart import Chart


class RunWidget(anywidget.AnyWidget):
    _esm = Path(__file__).parents[3] / "explorer" / "static" / "widget.js"

    is_run = traitlets.Bool(True, read_only=True).tag(sync=True)
    chart = traitlets.Dict(default_value=None, allow_none=True).tag(sync=True)
    # The CSS class of the static picture, which shows only where this widget does not.
    reminder = traitlets.Unicode().tag(sync=True)

    def __init__(self, open_layer: Callable[[str], None]) -> None:
        super().__init__(reminder=new_reminder())
        # A widget lives as long as its kernel, and must not keep the model alive for that long.
        self._open_layer = weakref.WeakMethod(open_layer)
        self.on_msg(self._hear)

    def draw(self, chart: Chart) -> None:
        self.chart = msgspec.to_builtins(chart)

    def say(self, message: str) -> None:
        self.send({"message": message})

    def _hear(self, _: object, message: object, buffers: object) -> None:
        if isinstance(message, dict) and isinstance(address := message.get("open"), str):
            if open_layer := self._open_layer():
                open_layer(address)
            else:
                self.say("This run is no longer in memory. Keep it in a variable: `as run`.")

    def __repr__(self) -> str:
        return "<The live picture of a run; run its cell in a notebook to see it>"
