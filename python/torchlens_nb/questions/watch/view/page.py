"""The chart of a run as a part of its report, with the traces that its marks open."""

import dataclasses
from typing import TYPE_CHECKING

from msgspec import Struct

from torchlens_nb.export.options import ReportRequest
from torchlens_nb.export.page import json_script
from torchlens_nb.export.privacy import without_process
from torchlens_nb.graph.embed import embed
from torchlens_nb.graph.schema import Embedded
from torchlens_nb.questions.watch.view.chart import Chart
from torchlens_nb.questions.watch.view.picture import picture_html
from torchlens_nb.questions.watch.view.traces import chart_with_traces, traces_of

if TYPE_CHECKING:
    from torchlens_nb.questions.watch.result import Run

# Generates TypeScript types.


class ReportedTrace(Struct):
    # The position among `graphs`, or None for the trace that the rest of the report is about.
    graph: int | None
    step: int | None
    caption: str
    key: str


class ReportedChart(Struct):
    chart: Chart
    traces: dict[str, ReportedTrace]
    graphs: list[Embedded]


def chart_html(run: "Run", request: ReportRequest) -> str:
    """Of a run that is fit to be shared. It is empty when there is nothing to draw."""
    own, findings, options = run.fault and run.fault.trace, run.findings, request.options
    traces: dict[str, ReportedTrace] = {}
    graphs: list[Embedded] = []
    positions: dict[int, int | None] = {id(own): None}
    # The further traces share one budget of ops, so that the size of a report has a bound.
    room = options.max_explorer_ops
    for name, marked in traces_of(run, findings).items() if request.graph != "none" else ():
        recording = marked.trace.recording
        if id(marked.trace) not in positions:
            if room is not None and room <= 0:
                continue
            if options.deterministic:
                document = without_process(recording.document)
                recording = dataclasses.replace(recording, document=document, _memo={})
            positions[id(marked.trace)] = len(graphs)
            graphs.append(embed(recording, room))
            room = room and room - len(recording.document.ops)
        graph = positions[id(marked.trace)]
        traces[name] = ReportedTrace(graph, marked.step, marked.caption, marked.key)
    if (chart := chart_with_traces(run, findings, traces)) is None:
        return ""
    data = json_script("tl-chart", ReportedChart(chart, traces, graphs))
    return f'<div id="tl-history">{picture_html(chart)}</div>{data}'
