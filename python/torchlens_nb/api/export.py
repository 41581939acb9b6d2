"""`tl.export`: a trace as a report, a picture or a snapshot. Each returns the path it wrote.

`{rank}` in a path becomes the rank of the process that recorded the trace.
"""

import os
from pathlib import Path
from typing import Any, Literal

from torchlens_nb.bridge.torchlens import from_torchlens, is_torchlens_trace
from torchlens_nb.errors import UsageError
from torchlens_nb.export.files import PathLike
from torchlens_nb.export.options import ArrayPolicy, GraphPolicy, HtmlReportOptions, ReportRequest
from torchlens_nb.export.report.write import write_svg
from torchlens_nb.questions.load import load
from torchlens_nb.records.selectors import Selectable, as_selector
from torchlens_nb.results.base import Result
from torchlens_nb.results.trace import Trace


def html(
    log: Result | object,
    path: PathLike = "report.html",
    arrays: ArrayPolicy | Selectable = "frontier",
    graph: GraphPolicy = "collapsed",
    options: HtmlReportOptions | None = None,
) -> Path:
    """Write any result as one HTML file that needs no network, no other file and no Python.

    `arrays` chooses the tensors that get a thumbnail: "frontier" those around a fault or an
    intervention, "flagged" every non-finite one, a selector its sites, and "none" none.
    """
    chosen: Any = as_selector(arrays) if isinstance(arrays, list | tuple) else arrays
    request = ReportRequest(chosen, graph, _options(options))
    return (log if isinstance(log, Result) else _trace(log)).write_html(path, request)


def svg(
    log: Trace | object,
    path: PathLike = "graph.svg",
    graph: Literal["collapsed", "flat"] = "collapsed",
    options: HtmlReportOptions | None = None,
) -> Path:
    """Write the report's graph alone. Of the options, `depth` and `max_graph_nodes` apply."""
    return write_svg(_trace(log).recording, path, graph, _options(options))


def snapshot(
    log: Trace | object,
    path: PathLike = "model.lens.json",
    *,
    notes_from: Trace | PathLike | None = None,
) -> Path:
    """Write the architecture and its notes, without any value.

    `notes_from` is an earlier trace or file whose notes are carried over to this architecture.
    """
    from torchlens_nb.export.snapshots import write_snapshot

    if isinstance(notes_from, str | os.PathLike):
        notes_from = load(notes_from)
    earlier = None if notes_from is None else _trace(notes_from).recording
    return write_snapshot(_trace(log).recording, path, notes_from=earlier)


def _trace(log: object) -> Trace:
    if is_torchlens_trace(log):
        log = from_torchlens(log)
    if not isinstance(log, Trace):
        raise UsageError(
            f"expected a trace, from tl.trace, tl.record or tl.load, not a {type(log).__name__}"
        )
    return log


def _options(options: object) -> HtmlReportOptions:
    if not isinstance(options, HtmlReportOptions | None):
        raise UsageError(f"options takes an HtmlReportOptions, not a {type(options).__name__}")
    return options or HtmlReportOptions()
