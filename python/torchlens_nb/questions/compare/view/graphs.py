"""What the browser is told about a comparison. The widget and the offline file share it."""

import base64
import heapq

from msgspec import Struct

from torchlens_nb.analysis.matching.changes import Section
from torchlens_nb.arrays.thumbnail import thumbnail
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.questions.compare.outcome import Diff, Status
from torchlens_nb.questions.compare.view.plot import error_plot

# Generates TypeScript types.

# JSON has no infinity.
_INFINITE = 1e308


class Entry(Struct):
    """A `Change`, with positions in place of labels."""

    section: Section
    kind: str
    subject: str
    detail: str
    before: list[int]
    after: list[int]


class Heatmap(Struct):
    image: str
    caption: str


class ComparisonView(Struct, omit_defaults=True):
    """Ops are given by their position in `after`, except in `Entry.before`."""

    status: Status
    headline: str
    findings: dict[str, str]
    notes: list[str]
    plot: str | None
    first: int | None
    entries: list[Entry]
    # Each op's partner in `before`, or -1; and the same for the keys of calls and parameters.
    partners: list[int]
    keys: dict[str, str]
    # Relative error, largest error and cells beyond the tolerance, where the values differ at all.
    errors: dict[int, tuple[float, float, int]]
    diverging: list[int]
    skipped: dict[str, list[int]]
    heatmaps: dict[int, Heatmap]
    # Then computation and wiring were not compared.
    by_values: bool = False
    # The relative error that each op adds, where it adds any; and in a quantized model the worst.
    added: dict[int, float] = {}
    most_added: int | None = None


def view_of(diff: Diff, heatmaps: int = 0) -> ComparisonView:
    """With pictures of at most `heatmaps` differences, for a file that holds no values."""
    old, new = diff.before.by_label, diff.after.by_label
    skipped: dict[str, list[int]] = {}
    for index, reason in diff.skipped.items():
        skipped.setdefault(reason, []).append(index)
    return ComparisonView(
        diff.status,
        diff.headline,
        diff.findings,
        [f"Coverage: {diff.coverage}.", *diff.caveats, *diff.notices],
        error_plot(diff),
        diff.first_divergence,
        [
            Entry(
                c.section,
                c.kind,
                c.subject,
                c.detail,
                [old[label] for label in c.before],
                [new[label] for label in c.after],
            )
            for c in diff.records
        ],
        [diff.pairs.get(index, -1) for index in range(len(diff.after.document.ops))],
        diff.keys,
        {
            index: (_short(error.relative), _short(error.max_abs), error.differing)
            for index, error in diff.errors.items()
            if error.max_abs
        },
        [i for i in range(len(new)) if diff.diverges(i) or i == diff.first_divergence],
        skipped,
        _heatmaps(diff, heatmaps),
        diff.match == "values",
        {index: _short(error.added) for index, error in diff.errors.items() if error.added},
        diff.most_added,
    )


def _heatmaps(diff: Diff, limit: int) -> dict[int, Heatmap]:
    """The first divergence and the outputs come first, then the largest errors."""

    def interest(index: int) -> tuple[bool, bool, float]:
        is_output = diff.after.document.ops[index].kind == "output"
        return index == diff.named, is_output, diff.errors[index].relative

    found = {}
    for index in heapq.nlargest(limit, (i for i, e in diff.errors.items() if e.max_abs), interest):
        try:
            picture = thumbnail(diff.difference(index))
        except ValueUnavailableError:
            continue  # The value was overwritten after it was compared.
        image = f"data:image/png;base64,{base64.b64encode(picture.png).decode()}"
        found[index] = Heatmap(image, picture.caption)
    return found


def _short(number: float) -> float:
    return float(f"{min(number, _INFINITE):.3g}")
