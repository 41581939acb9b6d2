"""A comparison as one offline file: both graphs, every difference, and a few heatmaps."""

from dataclasses import replace
from pathlib import Path

from torchlens_nb.cards.blocks import render
from torchlens_nb.export.files import PathLike, write_text
from torchlens_nb.export.page import render_page, template
from torchlens_nb.export.privacy import for_sharing, without_homes
from torchlens_nb.graph.embed import embed
from torchlens_nb.questions.compare.outcome import Diff
from torchlens_nb.questions.compare.view.card import comparison_sheet
from torchlens_nb.questions.compare.view.graphs import view_of

MAX_HEATMAPS = 200


def write_diff(found: Diff, path: PathLike) -> Path:
    view = without_homes(view_of(found, MAX_HEATMAPS))
    records = [*map(without_homes, found.records)]
    public = replace(found, records=records, findings=view.findings, headline=view.headline)
    card = render(lambda: comparison_sheet(public, more="the explorer below has all"))
    data = {
        "before": embed(for_sharing(found.before)),
        "after": embed(for_sharing(found.after)),
        "view": view,
    }
    names = dict.fromkeys(side.document.name for side in (found.before, found.after))
    body = f'<main>{card}<div id="tl-app"></div></main>'
    page = render_page(
        f"Comparison of {' and '.join(names)}",
        body,
        css=template("diff.css"),
        app="diff",
        data=data,
    )
    return write_text(path, page, found.after.document.conditions.rank)
