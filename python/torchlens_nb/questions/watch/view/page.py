"""The chart of a run as a part of its report."""

from html import escape
from typing import TYPE_CHECKING

from torchlens_nb.cards.run_chart import chart_of
from torchlens_nb.export.options import ReportRequest
from torchlens_nb.export.page import json_script

if TYPE_CHECKING:
    from torchlens_nb.questions.watch.result import Run


def chart_html(run: "Run", request: ReportRequest) -> str:
    """Of a run that is fit to be shared. It is empty when there is nothing to draw."""
    if (chart := chart_of(run.state)) is None:
        return ""
    panel = chart.panels[chart.shown]
    image = f'<img src="{panel.picture}" alt="{escape(panel.caption)}">'
    return f'<div id="tl-history">{image}</div>{json_script("tl-chart", chart)}'
