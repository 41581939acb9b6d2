"""What a report says of a watched run: above its fault's trace, or as a page of its own."""

from dataclasses import dataclass
from html import escape
from pathlib import Path

from torchlens_nb.cards.blocks import Sheet, render
from torchlens_nb.cards.run_chart import Chart
from torchlens_nb.export.files import PathLike, write_text
from torchlens_nb.export.page import json_script, render_page, template


@dataclass(frozen=True)
class RunPart:
    sheet: Sheet
    chart: Chart | None

    @property
    def html(self) -> str:
        html = str(render(lambda: self.sheet))
        if self.chart is not None:
            panel = self.chart.panels[self.chart.shown]
            image = f'<img src="{panel.picture}" alt="{escape(panel.caption)}">'
            html += f'<div id="tl-history">{image}</div>{json_script("tl-chart", self.chart)}'
        return f'<section id="run"><h2>Training run</h2>{html}</section>'


def write_run_page(part: RunPart, path: PathLike, rank: int | None) -> Path:
    body = f'<main>{part.html}<div id="tl-app"></div></main>'
    app = "run" if part.chart else ""
    page = render_page(part.sheet.heading, body, css=template("report.css"), app=app)
    return write_text(path, page, rank)
