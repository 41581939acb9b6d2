"""The card of a watched run: the verdict, the findings, and the picture of its history."""

from collections.abc import Sequence

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.cards.blocks import (
    Block,
    Line,
    Picture,
    Rows,
    Sheet,
    Span,
    Text,
    Tone,
    clip,
    joined,
)
from torchlens_nb.cards.findings import caveat_rows, finding_blocks, findings_headline
from torchlens_nb.cards.numbers import counted
from torchlens_nb.cards.run_chart import chart_of
from torchlens_nb.questions.watch.verdict import RunVerdict
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import RunState

Found = Sequence[FindingRecord]


def run_sheet(
    state: RunState,
    verdict: RunVerdict,
    trace: Recording | None,
    findings: Found = (),
    silenced: Found = (),
    *,
    picture: bool = True,
) -> Sheet:
    ops = trace.document.ops if trace else []
    frontier = verdict_of(trace).frontier if trace else ()
    code = {op.source.text for op in (ops[index] for index in frontier) if op.source}
    blocks: list[Block] = [
        Line(Span(clip(line, 700), "mono" if line in code else "plain"))
        for line in (*verdict.of_trace, *verdict.of_run)
    ]
    if verdict.growing:
        lines = enumerate(verdict.growing)
        blocks.append(Rows([("" if at else "BEFORE THAT", clip(line, 400)) for at, line in lines]))
    blocks += finding_blocks(findings)
    facts = [
        clip(state.name, 80),
        counted(state.steps, "step"),
        f"{state.skipped:,} skipped by the loss scaler" if state.skipped else "",
        "" if state.rank is None else f"rank {state.rank}",
        "not finished" if state.is_running else "",
    ]
    rows: list[tuple[str, Text]] = [("RUN", joined(facts))]
    if trace is not None:
        rows.append(("TRACE", [Span(".fault.trace", "mono"), f" has {counted(len(ops), 'op')}"]))
    rows += [("NOTICE", Span(clip(notice, 500), "warn")) for notice in state.notices]
    blocks.append(Rows([*rows, *caveat_rows(silenced, ())]))
    if picture and (chart := chart_of(state, all_panels=False)):
        blocks.append(Picture(chart.panels[0].picture, chart.panels[0].caption))
    heading = verdict.headline
    if findings and state.fault is None:
        heading += f", but {findings_headline(findings)}"
    return Sheet(heading, blocks, _tone(state, findings))


def _tone(state: RunState, findings: Found) -> Tone:
    if state.fault is not None:
        return "bad"
    if findings or not (state.steps > state.skipped or state.is_running):
        return "warn"
    return "plain" if state.is_running else "good"
