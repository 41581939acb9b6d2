"""The viewer: one static page that opens snapshots, with no Python, server or account."""

from pathlib import Path

import msgspec

from torchlens_nb.export.files import PathLike, write_text
from torchlens_nb.export.page import render_page, template
from torchlens_nb.export.snapshots import Snapshot

_BODY = '<div id="tl-app"></div><noscript>The snapshot viewer needs JavaScript.</noscript>'


def write_viewer(path: PathLike) -> Path:
    # The page checks files against the very types that Python decodes them into.
    schema = msgspec.json.schema(Snapshot)
    css = template("viewer.css")
    page = render_page("Snapshot viewer", _BODY, css=css, app="viewer", data=schema)
    return write_text(path, page)
