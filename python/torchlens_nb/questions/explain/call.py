"""`tl.explain`: a small computation and its backward pass, worked step by step."""

import os
from pathlib import Path
from typing import Literal

from torchlens_nb.errors import UsageError
from torchlens_nb.export.files import write_text
from torchlens_nb.export.page import render_page
from torchlens_nb.questions.explain.author import steps_of
from torchlens_nb.questions.explain.card import asset, explain_html, explain_text
from torchlens_nb.questions.explain.notation import Notation, Writer
from torchlens_nb.records.selectors import Selectable, select
from torchlens_nb.results.trace import Trace


class Explanation:
    """Shows itself in a notebook, prints as text, and saves as one offline page."""

    def __init__(self, title: str, html: str, text: str, rank: int | None) -> None:
        self._title, self._html, self._text, self._rank = title, html, text, rank

    def save(self, path: str | os.PathLike[str]) -> Path:
        page = render_page(
            self._title, self._html, css=asset("explain.css"), script=asset("explain.js")
        )
        return write_text(path, page, self._rank)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        style, script = asset("explain.css"), asset("explain.js")
        return f"{self._html}<style>{style}</style><script>{script}</script>"


def explain(
    log: Trace,
    *,
    notation: Notation = "mathbook",
    mode: Literal["forward_backward", "forward"] = "forward_backward",
    only: Selectable | None = None,
    number_format: str = ".4g",
) -> Explanation:
    """Works through a trace of at most 60 ops, or through the ops that `only` selects."""
    if not isinstance(log, Trace):
        raise UsageError(f"tl.explain takes the result of tl.trace, not a {type(log).__name__}")
    if notation not in ("mathbook", "code"):
        raise UsageError(f'notation is "mathbook" or "code", not {notation!r}')
    if mode not in ("forward_backward", "forward"):
        raise UsageError(f'mode is "forward_backward" or "forward", not {mode!r}')
    try:
        format(0.5, number_format)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f'number_format {number_format!r} is not one like ".4g": {error}'
        ) from None
    recording = log.recording
    chosen = None if only is None else select(recording, only)
    steps = steps_of(recording, chosen, Writer(notation, number_format), mode != "forward")
    return Explanation(
        f"{steps.name}, step by step",
        explain_html(steps, notation == "mathbook"),
        explain_text(steps),
        recording.document.conditions.rank,
    )
