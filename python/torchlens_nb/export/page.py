"""The shell of every offline page: one file that can load nothing and run only our own script.

The script is the bundle of js/src/page.tsx. It finds the page's data in `#tl-data` and starts the
app that `data-app` names there, in the element `#tl-app` of the body.
"""

import base64
import hashlib
from functools import cache
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

import msgspec

from torchlens_nb.cards.blocks import Card
from torchlens_nb.export.files import PathLike, write_text
from torchlens_nb.export.privacy import without_homes

POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data: blob:; "
    "base-uri 'none'; form-action 'none'"
)


@cache
def template(name: str) -> str:
    """A file of export/templates."""
    return files("torchlens_nb").joinpath("export", "templates", name).read_text("utf-8")


def json_script(element_id: str, data: object, app: str = "") -> str:
    """A script element that holds data. Without `<`, no text in it can end the element."""
    text = msgspec.json.encode(data).decode().replace("<", "\\u003c")
    attributes = f'id="{element_id}"' + (f' data-app="{app}"' if app else "")
    return f'<script type="application/json" {attributes}>{text}</script>'


def render_page(
    title: str, body: str, *, css: str = "", app: str = "", data: object = None, script: str = ""
) -> str:
    """A whole page around `body`, which is already escaped.

    It runs the bundle if `app` is named, or else the small `script` of our own, or else nothing.
    """
    policy, scripts = POLICY, ""
    if app:
        script, scripts = _bundle(), json_script("tl-data", data, app)
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
        scripts += f"\n<script>{script}</script>"
    css = template("page.css") + css
    parts = {"policy": policy, "title": escape(title), "css": css, "body": body, "scripts": scripts}
    return Template(template("page.html")).substitute(parts)


def write_card_page(card: Card, path: PathLike) -> Path:
    title, body = card.text.partition("\n")[0], f"<main>{card}</main>"
    return write_text(path, render_page(without_homes(title), without_homes(body)))


def _bundle() -> str:
    return files("torchlens_nb").joinpath("explorer", "static", "page.js").read_text("utf-8")
