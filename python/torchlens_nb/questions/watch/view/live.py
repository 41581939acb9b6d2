"""A run in a notebook: its card, its picture and the explorer, kept up to date in their cell."""

from collections.abc import Callable
from html import escape
from typing import Any

from IPython.display import display

from torchlens_nb.cards.blocks import render
from torchlens_nb.cards.run_chart import chart_of
from torchlens_nb.errors import TorchLensError
from torchlens_nb.explorer.widget import Explorer
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.questions.watch.view.widget import RunWidget
from torchlens_nb.results import base
from torchlens_nb.results.trace import Trace

_NOTHING = {"text/plain": ""}


class LiveView:
    """`trace_latest` replays a healthy step, so that a run without a fault has a graph too."""

    def __init__(self, run: Run, trace_latest: Callable[[], Trace | None]) -> None:
        self._run, self._trace_latest = run, trace_latest
        self._widget = RunWidget(self._open)
        self._explorer: Explorer | None = None
        self._trace: Trace | None = None
        self._clicked: str | None = None
        self._card = display(self._draw(), raw=True, display_id=True)
        display(self._widget)
        self._graph = display(_NOTHING, raw=True, display_id=True)

    def update(self) -> None:
        self._card.update(self._draw(), raw=True)
        if self._run.fault and self._run.fault.trace and self._trace is not self._run.fault.trace:
            self._explore(self._run.fault.trace)

    def finish(self) -> None:
        self.update()
        if self._clicked is not None:
            self._open(self._clicked)

    def _draw(self) -> dict[str, str]:
        card = render(lambda: self._run.sheet(picture=False))
        html = str(card)
        if chart := chart_of(self._run.state):
            self._widget.draw(chart)
            panel = chart.panels[chart.shown]
            image = f'<img src="{panel.picture}" alt="{escape(panel.caption)}">'
            html += f'<div class="{self._widget.reminder}">{image}</div>'
        return {"text/html": html, "text/plain": card.text}

    def _explore(self, trace: Trace) -> None:
        self._trace = trace
        # The run holds this view and so the trace. The widget would hold it for good.
        settings: dict[str, Any] = base.explorer_settings()
        self._explorer = Explorer(trace.recording, subject=trace, weak=True, **settings)
        data, metadata = self._explorer._repr_mimebundle_() or (_NOTHING, {})
        self._graph.update(data, metadata=metadata, raw=True)

    def _open(self, address: str) -> None:
        if self._explorer is None and self._run.state.is_running:
            # With subshells a click arrives on another thread, while the model is in use.
            self._clicked = address
            return
        try:
            if self._explorer is None and (trace := self._trace_latest()):
                self._explore(trace)
            if self._explorer is not None:
                self._explorer.selected = address
            self._widget.say("" if self._explorer else "No step of this run can be replayed.")
        except TorchLensError as error:
            self._widget.say(f"{address} cannot be opened: {error}")
