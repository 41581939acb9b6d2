"""The line that a saved notebook shows in place of an explorer.

Jupyter keeps no widget once its kernel has ended, and says "model not found", which reads as a
missing PyTorch model. So this line is saved beside each explorer, which hides it while it lives.
"""

import secrets
from html import escape

TEXT = (
    "Run this cell again to open the explorer. A saved notebook does not keep it, which is all "
    'that Jupyter means by "model not found". tl.export.html writes one that needs no kernel.'
)


def new_reminder() -> str:
    """The CSS class by which one explorer finds its own line."""
    return f"torchlens-reminder-{secrets.token_hex(6)}"


def reminder_html(css_class: str) -> str:
    attributes = f'class="{escape(css_class)}" style="font-size:13px;opacity:0.72"'
    return f"<div {attributes}>{escape(TEXT, quote=False)}</div>"
