"""What a profile found: the totals, the slowest modules and lines, and what fills the peak."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchlens_nb.analysis.costs import (
    is_at_callers_line,
    lines_at_peak,
    pattern_of,
    slowest_lines,
    slowest_modules,
    weight_bytes,
)
from torchlens_nb.analysis.summary import total_inside
from torchlens_nb.cards.bars import Bar, Bars
from torchlens_nb.cards.blocks import (
    Block,
    Card,
    Fold,
    Line,
    Picture,
    Rows,
    Sheet,
    Span,
    Table,
    Text,
    clip,
    joined,
    render,
)
from torchlens_nb.cards.expressions import Keys
from torchlens_nb.cards.memory_plot import memory_plot
from torchlens_nb.cards.numbers import byte_size, duration
from torchlens_nb.records.metrics import SAVED_FOR_BACKWARD
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document, Memory, Profile, Source
from torchlens_nb.records.wording import counted

LEADERS, ALL_LEADERS = 5, 40
# Past this difference from a plain call, the reader is warned.
TOLERANCE = 0.15
_HELD_AS = {
    "saved": "saved for backward",
    "backward": "made in backward",
    "scratch": "scratch of its kernel",
    "forward": "",
}


def with_costs(keys: Keys, verdict: Sheet) -> Sheet:
    """A profile leads with its costs, unless the run went wrong."""
    document = keys.recording.document
    blocks, headline = cost_blocks(keys), costs_headline(document)
    if verdict.tone == "bad" or not headline:
        return replace(verdict, blocks=[*verdict.blocks, *blocks])
    health: list[Block] = [Line(Span(verdict.heading, verdict.tone)), *verdict.blocks]
    if any(result.findings for result in document.surveyed.values()):
        return Sheet(headline, [*health, *blocks], "warn")
    return Sheet(headline, [*blocks, *health])


def costs_headline(document: Document) -> str:
    """Empty when nothing could be measured."""
    profile = document.profile or Profile("")
    passes = {"forward": profile.forward_runs, "backward": profile.backward_runs}
    parts = [f"{duration(statistics.median(runs))} {name}" for name, runs in passes.items() if runs]
    if profile.memory:
        parts.append(f"{byte_size(_peak_bytes(profile.memory))} at the peak")
    if profile.compiled_seconds is not None:
        return f"{duration(profile.compiled_seconds)} as compiled; run eagerly, {', '.join(parts)}"
    return ", ".join(parts)


def cost_blocks(keys: Keys) -> list[Block]:
    document = keys.recording.document
    if (profile := document.profile) is None:
        return []
    details: list[Block] = [_slowest_lines(keys, profile)] if profile.forward_runs else []
    rows: list[tuple[str, Text]] = [("SPREAD", _spread(profile))] if profile.forward_runs else []
    rows += _memory_rows(keys, profile.memory) if profile.memory else []
    details += [Rows(rows), *_plots(document), Line(Span(_unseen(profile), "note"))]
    title = "Slowest lines, memory over the pass, and how it was measured"
    return [*map(Line, _cautions(document, profile)), *_bars(keys, profile), Fold(title, details)]


def reported_costs(recording: Recording) -> Card | None:
    if (document := recording.document).profile is None:
        return None
    sheet = Sheet(costs_headline(document) or "Not measured", cost_blocks(Keys(recording)))
    return render(lambda: sheet, runs_scripts=False)


def peak_sheet(keys: Keys, memory: Memory) -> Sheet:
    blocks: list[Block] = [
        _memory_bars(keys, memory, ALL_LEADERS),
        Rows(_memory_rows(keys, memory)),
    ]
    heading = f"Peak memory: {byte_size(_peak_bytes(memory))}"
    return Sheet(heading, [*blocks, *_plots(keys.recording.document)])


def _peak_bytes(memory: Memory) -> int:
    return memory.peak.nbytes if memory.peak else 0


def _total_seconds(profile: Profile) -> float:
    return sum(statistics.median(it) for it in (profile.forward_runs, profile.backward_runs) if it)


def _cautions(document: Document, profile: Profile) -> Iterator[Text]:
    if document.failure:
        yield f"Up to the failure: {costs_headline(document) or 'not measured'}"
    unobserved = profile.plain_seconds
    if unobserved and abs(_total_seconds(profile) / unobserved - 1) > TOLERANCE:
        yield Span(f"These times are rough: a plain run took {duration(unobserved)}.", "warn")


def _bars(keys: Keys, profile: Profile) -> list[Bars]:
    found = [_time_bars(keys, profile)] if profile.forward_runs else []
    if profile.memory and profile.memory.peak:
        found.append(_memory_bars(keys, profile.memory, LEADERS))
    return found


def _leading(parts: list[tuple[Text, float, float]], most: int) -> list[tuple[Text, float, float]]:
    """The largest, and then the rest as one. What is next to nothing gets no row of its own."""
    parts = sorted((part for part in parts if part[1] + part[2] > 0), key=lambda it: -it[1] - it[2])
    total = sum(forward + backward for _, forward, backward in parts)
    most = min(most, sum((forward + backward) * 200 >= total for _, forward, backward in parts))
    if len(rest := parts[most:]) < 2:
        return parts
    name = Span(counted(len(rest), "other"), "muted")
    return [*parts[:most], (name, sum(it[1] for it in rest), sum(it[2] for it in rest))]


def _time_bars(keys: Keys, profile: Profile) -> Bars:
    document, total = keys.recording.document, _total_seconds(profile) or 1
    parts: list[tuple[Text, float, float]] = []
    for time in slowest_modules(keys.recording):
        modules = [document.modules[index] for index in time.modules]
        name = _name(document, pattern_of([module.address for module in modules]) or "")
        kind = clip(modules[0].type, 60) + f" ×{len(modules):,}" * (len(modules) > 1)
        label: Text = [name, " ", Span(kind, "muted")] if name else f"{kind}, its own ops"
        parts.append((label, time.seconds, time.backward_seconds))
    for line in profile.between:
        remark: list[Text] = [" ", Span("between ops", "muted"), " ", _code(line.source)]
        parts.append(([_place(line.source), *remark], line.seconds, 0))
    if profile.between:
        between = sum(call.seconds or 0 for call in document.calls)
        rest = between - sum(line.seconds for line in profile.between)
        parts.append((["Python in libraries ", Span("between ops", "muted")], round(rest, 9), 0))
    legend = "blue is forward, and orange backward" * bool(profile.backward_runs)
    return Bars(
        joined(["Time", legend and Span(legend, "muted")]),
        [
            Bar(name, duration(forward + backward), forward / total, backward / total)
            for name, forward, backward in _leading(parts, LEADERS)
        ],
    )


def _memory_bars(keys: Keys, memory: Memory, most: int) -> Bars:
    recording, total = keys.recording, _peak_bytes(memory) or 1
    parts: list[tuple[Text, float, float]] = []
    for line in lines_at_peak(recording):
        ops = [recording.document.ops[index] for index in line.ops]
        addresses = [recording.module_of(op).address for op in ops]
        pattern = pattern_of(addresses)
        place = _name(recording.document, addresses[0] if pattern is None else pattern)
        place = place + " and others" * (pattern is None) if place else _place(line.source)
        funcs = ", ".join(list(dict.fromkeys(clip(op.func, 30) for op in ops))[:3])
        remark = ", ".join(filter(None, [funcs, _HELD_AS[line.held_as]]))
        name = joined([place, Span(remark, "muted")], " ")
        backward = line.nbytes * (line.held_as == "backward")
        parts.append((name, line.nbytes - backward, backward))
    gradients = sum(held.nbytes for held in memory.held if held.held_as == "gradient")
    parts.append(("gradients of the parameters", 0, gradients))
    title: list[Text] = ["Held at the peak"]
    if peak := memory.peak:
        when = "in the backward pass of " if peak.backward else "at "
        title += [" · ", Span(when, "muted"), keys.op(peak.op)]
    weights = f"{byte_size(weight_bytes(recording))} of weights are not counted"
    return Bars(
        [*title, " · ", Span(weights, "muted")],
        [
            Bar(name, byte_size(forward + backward), forward / total, backward / total)
            for name, forward, backward in _leading(parts, most)
        ],
    )


def _slowest_lines(keys: Keys, profile: Profile) -> Table:
    lines = [
        (line.seconds + line.backward_seconds, _line(keys, line.ops))
        for line in slowest_lines(keys.recording)[:LEADERS]
    ]
    lines += [
        (line.seconds, ["between ops", [_place(line.source), " ", _code(line.source)]])
        for line in profile.between[:LEADERS]
    ]
    lines.sort(key=lambda line: -line[0])
    rows = [[*cells, duration(seconds)] for seconds, cells in lines[:LEADERS]]
    return Table(("op", "line", "time"), rows, 2)


def _spread(profile: Profile) -> Text:
    device = clip(profile.device, 40)
    if len(profile.forward_runs) == 1:
        return f"one run on {device}"
    passes = {"forward": profile.forward_runs, "backward": profile.backward_runs}
    parts = [f"median of {len(profile.forward_runs)} runs on {device}"]
    for name, runs in passes.items():
        parts.append(f"{name} {duration(min(runs))} to {duration(max(runs))}" if runs else "")
    if profile.plain_seconds:
        parts.append(f"an unobserved run took {duration(profile.plain_seconds)}")
    return joined(parts)


def _memory_rows(keys: Keys, memory: Memory) -> list[tuple[str, Text]]:
    recording = keys.recording
    rows: list[tuple[str, Text]] = []
    if (profile := recording.document.profile) and profile.allocator_peak_bytes is not None:
        size = byte_size(profile.allocator_peak_bytes)
        rows.append(("ALLOCATOR", f"{size} at its own peak, in the first run"))
    if memory.gradient_bytes:
        rows.append(("GRADIENTS", f"{byte_size(memory.gradient_bytes)} in all"))
    if (saved := total_inside(recording, 0, SAVED_FOR_BACKWARD)) is not None:
        rows.append(("SAVED", f"{byte_size(saved)} for backward"))
    return rows


def _name(document: Document, address: str) -> str:
    """A function's only model is at the start of every address, where it says nothing."""
    outermost = {it.address for it in document.modules[1:] if "." not in it.address}
    inside = address.partition(".")[2] if len(outermost) == 1 and address[:1].isupper() else ""
    return clip(inside or address, 80)


def _place(source: Source | None) -> str:
    return clip(source.brief, 60) if source else ""


def _code(source: Source) -> Span:
    return Span(clip(source.text, 70), "mono")


def _line(keys: Keys, indices: Sequence[int]) -> list[Text]:
    """The line of these ops, with the key of the costliest, which is the first."""
    document = keys.recording.document
    op = document.ops[indices[0]]
    more = f"and {counted(len(indices) - 1, 'more op')}" if len(indices) > 1 else ""
    code = _code(op.source) if op.source and not is_at_callers_line(document, op) else ""
    return [joined([keys.op(op.index), more], " "), joined([_place(op.source), code], " ")]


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
    eager = " The parts of compiled code are measured as they run eagerly."
    return "The allocator's reserve is not seen." + eager * (profile.compiled_seconds is not None)
