"""What a report says of a watched run: above its fault's trace, or as a page of its own."""

from dataclasses import dataclass
from pathlib import Path

from torchlens_nb.cards.blocks import Sheet, render
from torchlens_nb.export.files import PathLike, write_text
from torchlens_nb.export.page import render_page, template


@dataclass(frozen=True)
class RunPart:
    sheet: Sheet
    # Finished HTML, or empty when there is nothing to draw.
    chart: str

    @property
    def html(self) -> str:
        card = render(lambda: self.sheet)
        return f'<section id="run"><h2>Training run</h2>{card}{self.chart}</section>'


def write_run_page(part: RunPart, path: PathLike, rank: int | None) -> Path:
    body = f'<main>{part.html}<div id="tl-app"></div></main>'
    app = "run" if part.chart else ""
    page = render_page(part.sheet.heading, body, css=template("report.css"), app=app)
    return write_text(path, page, rank)
