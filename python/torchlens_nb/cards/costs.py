"""What a profile found: the totals, the slowest modules and lines, and what fills the peak."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torchlens_nb.analysis.costs import (
    is_at_callers_line,
    lines_at_peak,
    slowest_lines,
    slowest_modules,
    weight_bytes,
)
from torchlens_nb.analysis.summary import total_inside
from torchlens_nb.cards.blocks import (
    Block,
    Line,
    Picture,
    Rows,
    Sheet,
    Span,
    Text,
    clip,
    joined,
    plain,
)
from torchlens_nb.cards.expressions import Keys
from torchlens_nb.cards.memory_plot import memory_plot
from torchlens_nb.cards.numbers import byte_size, counted, duration
from torchlens_nb.records.metrics import SAVED_FOR_BACKWARD
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document, Memory, Profile

LEADERS = 3
PEAK_LINES, ALL_PEAK_LINES = 4, 40
# Past this difference from a plain call, the reader is warned.
TOLERANCE = 0.15
_HELD_AS = {"saved": "saved for backward", "backward": "made by its backward pass", "forward": ""}


def with_costs(keys: Keys, verdict: Sheet) -> Sheet:
    """A profile leads with its costs, unless the run went wrong."""
    blocks, headline = cost_blocks(keys), costs_headline(keys.recording.document)
    if verdict.tone == "bad" or not headline:
        return replace(verdict, blocks=[*verdict.blocks, *blocks])
    return Sheet(headline, [*blocks, Line(Span(verdict.heading, verdict.tone)), *verdict.blocks])


def costs_headline(document: Document) -> str:
    """Empty when nothing could be measured."""
    profile = document.profile or Profile("")
    passes = {"forward": profile.forward_runs, "backward": profile.backward_runs}
    parts = [f"{duration(statistics.median(runs))} {name}" for name, runs in passes.items() if runs]
    if profile.memory:
        peak = profile.memory.peak
        parts.append(f"{byte_size(peak.nbytes if peak else 0)} at the peak")
    return ", ".join(parts)


def cost_blocks(keys: Keys) -> list[Block]:
    document = keys.recording.document
    if (profile := document.profile) is None:
        return []
    note = Line(Span(_unseen(profile), "note"))
    return [Rows(_cost_rows(keys, profile)), *_plots(document), note]


class ReportedCosts(NamedTuple):
    """What the card says, as plain text for a report's own markup."""

    headline: str
    rows: list[tuple[str, str]]
    plots: list[Picture]
    note: str


def reported_costs(recording: Recording) -> ReportedCosts | None:
    document = recording.document
    if (profile := document.profile) is None:
        return None
    rows = [(name, plain(text)) for name, text in _cost_rows(Keys(recording), profile)]
    return ReportedCosts(costs_headline(document), rows, _plots(document), _unseen(profile))


def _cost_rows(keys: Keys, profile: Profile) -> list[tuple[str, Text]]:
    document = keys.recording.document
    rows: list[tuple[str, Text]] = []
    if document.failure:
        rows.append(("COSTS", f"Up to the failure: {costs_headline(document) or 'not measured'}"))
    if profile.forward_runs:
        rows += _time_rows(keys, profile)
    return rows + (_memory_rows(keys, profile.memory, PEAK_LINES) if profile.memory else [])


def peak_sheet(keys: Keys, memory: Memory) -> Sheet:
    heading = f"Peak memory: {byte_size(memory.peak.nbytes if memory.peak else 0)}"
    rows = _memory_rows(keys, memory, ALL_PEAK_LINES)
    return Sheet(heading, [Rows(rows), *_plots(keys.recording.document)])


def _time_rows(keys: Keys, profile: Profile) -> list[tuple[str, Text]]:
    document = keys.recording.document
    total = statistics.median(profile.forward_runs) + statistics.median(
        profile.backward_runs or [0]
    )

    def cost(forward: float, backward: float) -> Text:
        share = f" ({(forward + backward) / (total or 1):.0%})"
        return [duration(forward), f" + {duration(backward)} backward" if backward else "", share]

    modules: list[Text] = []
    for time in slowest_modules(keys.recording)[:LEADERS]:
        name = keys.module(time.index) if time.index else "(root)"
        is_python = time.python_seconds > (time.seconds + time.backward_seconds) / 2
        remark = Span("mostly Python, between its ops", "muted") if is_python else ""
        kind = clip(document.modules[time.index].type, 60)
        modules.append(joined([cost(time.seconds, time.backward_seconds), name, kind, remark]))
    lines = [
        joined([cost(line.seconds, line.backward_seconds), _line(keys, line.ops)])
        for line in slowest_lines(keys.recording)[:LEADERS]
    ]
    return [
        *_under("SLOWEST MODULES", modules),
        *_under("SLOWEST LINES", lines),
        ("SPREAD", _spread(profile, total)),
    ]


def _spread(profile: Profile, total: float) -> Text:
    passes = {"forward": profile.forward_runs, "backward": profile.backward_runs}
    parts: list[Text] = [
        f"median of {len(profile.forward_runs)} runs on {clip(profile.device, 40)}"
    ]
    for name, runs in passes.items():
        parts.append(f"{name} {duration(min(runs))} to {duration(max(runs))}" if runs else "")
    if unobserved := profile.plain_seconds:
        text = f"an unobserved run took {duration(unobserved)}"
        is_off = abs(total / unobserved - 1) > TOLERANCE
        parts.append(Span(f"{text}, so read these as rough", "warn") if is_off else text)
    return joined(parts)


def _memory_rows(keys: Keys, memory: Memory, most_lines: int) -> list[tuple[str, Text]]:
    recording = keys.recording
    rows: list[tuple[str, Text]] = []
    if peak := memory.peak:
        when = "in the backward pass of" if peak.backward else "at"
        module = clip(recording.module_of(recording.document.ops[peak.op]).address, 80)
        place: Text = [f"{byte_size(peak.nbytes)} {when} ", keys.op(peak.op)]
        rows.append(("PEAK", joined([place, module and f"in {module}"], " ")))
    if (profile := recording.document.profile) and profile.allocator_peak_bytes is not None:
        size = byte_size(profile.allocator_peak_bytes)
        rows.append(("ALLOCATOR", f"{size} at its own peak, with the kernels' scratch memory"))
    lines = lines_at_peak(recording)
    # A line that holds next to nothing is not worth a row.
    most_lines = min(most_lines, sum(line.nbytes * 1000 >= lines[0].nbytes for line in lines))
    held: list[Text] = [
        joined([byte_size(line.nbytes), _HELD_AS[line.held_as], _line(keys, line.ops)])
        for line in lines[:most_lines]
    ]
    if rest := lines[most_lines:]:
        others = f"{byte_size(sum(line.nbytes for line in rest))} from {len(rest):,} more"
        held.append(Span(f"{others}; .peak.lines has them all", "muted"))
    rows += _under("HELD THEN", held)
    if memory.gradient_bytes:
        then = sum(part.nbytes for part in memory.held if part.held_as == "gradient")
        rows.append(
            (
                "GRADIENTS",
                f"{byte_size(memory.gradient_bytes)}; {byte_size(then)} of it in the peak",
            )
        )
    rows.append(("WEIGHTS", f"{byte_size(weight_bytes(recording))}, not in the peak"))
    if (saved := total_inside(recording, 0, SAVED_FOR_BACKWARD)) is not None:
        rows.append(("SAVED", f"{byte_size(saved)} for backward"))
    return rows


def _line(keys: Keys, indices: Sequence[int]) -> Text:
    """The line of these ops, with the key of the costliest, which is the first."""
    document = keys.recording.document
    op = document.ops[indices[0]]
    more = f"and {counted(len(indices) - 1, 'more op')}" if len(indices) > 1 else ""
    place = clip(op.source.brief, 60) if op.source else ""
    text = op.source.text if op.source and not is_at_callers_line(document, op) else ""
    code = text and Span(clip(text, 70), "mono")
    return joined([joined([keys.op(op.index), more], " "), joined([place, code], " ")])


def _under(name: str, lines: Sequence[Text]) -> list[tuple[str, Text]]:
    return [("" if number else name, line) for number, line in enumerate(lines)]


def _plots(document: Document) -> list[Picture]:
    memory = document.profile and document.profile.memory
    if not memory or len(memory.levels) < 2:
        return []
    return [Picture(memory_plot(memory.levels), "Memory held over the pass, op by op")]


def _unseen(profile: Profile) -> str:
    if profile.device == "meta":
        return (
            "The meta device gives no times. Memory is what a CPU run would hold, without a "
            "kernel's scratch memory, a fused LSTM's workspace or the allocator's reserve."
        )
    scratch = "a kernel's scratch memory, " if profile.allocator_peak_bytes is None else ""
    return (
        f"Not seen: {scratch}the allocator's reserve, "
        "and fusion in compiled code, which runs eagerly here."
    )
