"""A run in a notebook: its card, its chart and the explorer, kept up to date in their cell.

After a page reload Jupyter drops updates of a display, while widgets go on receiving. So all that
changes is in a widget, and the display beside it is only what a saved notebook keeps.
"""

import time
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
from IPython.core.getipython import get_ipython
from IPython.display import display
from ipywidgets import VBox

from torchlens_nb.analysis.replay import has_changed
from torchlens_nb.cards.blocks import render
from torchlens_nb.errors import TorchLensError
from torchlens_nb.explorer.widget import Explorer
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.questions.watch.view.picture import picture_html
from torchlens_nb.questions.watch.view.traces import MarkedTrace, chart_with_traces, traces_of
from torchlens_nb.questions.watch.view.widget import Answer, Click, RunWidget
from torchlens_nb.results import base
from torchlens_nb.results.trace import Trace

# In seconds, between two drawings of a run that goes on.
LONGEST_PAUSE = 60
_STILL_RUNNING = (
    "The run was still going on when this was drawn, and may have gone wrong since. Once the "
    "kernel is free, show the run again."
)
_GONE = "This run is no longer in memory. To keep it, write `with tl.watch() as run:`."
# The traces of the latest run, so that its marks open although no variable holds it. They hold the
# model's weights, so they are let go when another cell or run begins.
_kept: "dict[RunView, dict[str, MarkedTrace]]" = {}


def show(run: Run) -> None:
    """Displays a run that has ended or was loaded."""
    if hasattr(get_ipython(), "kernel"):
        RunView(run).finish()
    else:
        card = run.card()
        display({"text/plain": card.text, "text/html": str(card)}, raw=True)


class LiveView:
    """`trace_latest` replays a healthy step, so that a run without a fault has a graph too."""

    def __init__(self, run: Run, trace_latest: Callable[[], Trace | None]) -> None:
        self.trace_latest = trace_latest
        # The replay is kept here, with the run, since the explorer holds it only weakly.
        self.replayed: Trace | None = None
        self._view, self._state = RunView(run), run.state
        self._began = self._due = time.monotonic()
        self._events: object = None

    def update(self) -> None:
        """Progress is drawn ever more seldom, since Jupyter stores all that a closed tab misses."""
        state, now = self._state, time.monotonic()
        events = state.fault, len(state.later_faults), [*state.findings], len(state.notices)
        if now >= self._due or events != self._events:
            self._events, self._due = events, now + min((now - self._began) / 100, LONGEST_PAUSE)
            self._view.update()

    def finish(self) -> None:
        self._view.update()
        self._view.finish()


class RunView:
    """One output. Its widget lives as long as the kernel, so it holds the run only weakly."""

    def __init__(self, run: Run) -> None:
        _kept.clear()
        self._run = weakref.ref(run)
        self._widget = RunWidget(self._open)
        self._box = VBox([self._widget])
        self._explorers: weakref.WeakKeyDictionary[Trace, Explorer] = weakref.WeakKeyDictionary()
        # The name of the trace in the graph: "" for the replay, and None before there is one.
        self._shown: str | None = None
        self._waiting: Click | None = None
        still = self._draw(run)
        display(self._box)
        self._still = display(still, raw=True, display_id=True)

    def update(self) -> None:
        if run := self._run():
            self._still.update(self._draw(run), raw=True)

    def finish(self) -> None:
        if (run := self._run()) and (shell := get_ipython()):
            _kept[self] = traces_of(run, run.findings)
            shell.events.register("pre_run_cell", _let_go)
        if self._waiting is not None:
            self._open(self._waiting)

    def _draw(self, run: Run) -> dict[str, str]:
        card, findings = render(lambda: run.sheet(picture=False)), run.findings
        traces = traces_of(run, findings)
        chart = chart_with_traces(run, findings, traces)
        with self._widget.hold_sync():
            self._widget.card, self._widget.is_running = str(card), _is_live(run)
            self._widget.chart = msgspec.to_builtins(chart)
        if self._shown is None and run.fault and run.fault.trace:
            self._open(Click(next(iter(traces))))
        html = str(card) + (picture_html(chart) if chart else "")
        html += f"<div><b>{_STILL_RUNNING}</b></div>" * _is_live(run)
        html = f'<div class="{self._widget.reminder}">{html}</div>'
        return {"text/html": html, "text/plain": card.text}

    def _open(self, click: Click) -> None:
        self._waiting = None
        try:
            answer = self._answer(click)
        except TorchLensError as error:
            answer = Answer(f"That cannot be opened: {error}")
        if answer is not None:
            self._widget.say(answer)

    def _answer(self, click: Click) -> Answer | None:
        run = self._run()
        traces = traces_of(run, run.findings) if run else _kept.get(self, {})
        name = click.trace or self._shown or ""
        if name not in traces and run and _is_live(run):
            # With subshells a click arrives on another thread, while the model is in use.
            self._waiting = click
            return None
        marked = traces.get(name) or (_replay(run) if run else None)
        if marked is None and traces:
            name, marked = next(iter(traces.items()))
        if marked is None:
            return Answer("This run holds no trace, so there is no graph." if run else _GONE)
        self._shown, text = name, marked.caption
        explorer = self._explorer(marked.trace)
        try:
            if key := marked.key if click.layer is None else click.layer:
                explorer.selected = key
        except TorchLensError:
            text += f" It does not hold {key}."
        if marked.step is not None and _weights_have_changed(marked.trace):
            text += " The model has changed since, so a weight shows its value of now."
        return Answer(text, marked.step, click.steps)

    def _explorer(self, trace: Trace) -> Explorer:
        if trace not in self._explorers:
            settings: dict[str, Any] = base.explorer_settings()
            self._explorers[trace] = Explorer(trace.recording, subject=trace, weak=True, **settings)
        self._box.children = (self._widget, self._explorers[trace])
        return self._explorers[trace]


def _is_live(run: Run) -> bool:
    """A file may hold a run that was not finished, too."""
    return run.view is not None and run.state.is_running


def _let_go(*_: object) -> None:
    _kept.clear()
    if shell := get_ipython():
        shell.events.unregister("pre_run_cell", _let_go)


def _replay(run: Run) -> MarkedTrace | None:
    view: LiveView | None = run.view
    if view is None:
        return None
    if view.replayed is None or _weights_have_changed(view.replayed):
        view.replayed = view.trace_latest()
    caption = "The graph shows the run's last batch, run again with the weights as they are now."
    return None if view.replayed is None else MarkedTrace(view.replayed, None, caption)


def _weights_have_changed(trace: Trace) -> bool:
    recording = trace.recording
    return any(has_changed(recording, at) for at in range(len(recording.document.params)))
