"""The card of a watched run: the verdict, the place and what to try, and then the rest."""

import math
from collections.abc import Sequence

import numpy as np

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.cards.advice import advice_on_fault
from torchlens_nb.cards.blocks import Block, Fold, Line, Rows, Sheet, Span, Text, Tone, clip, joined
from torchlens_nb.cards.findings import caveat_rows, finding_blocks
from torchlens_nb.cards.notices import bounded_rows, notice_rows
from torchlens_nb.questions.watch.verdict import RunVerdict
from torchlens_nb.questions.watch.view.chart import chart_of, loss_labels
from torchlens_nb.questions.watch.view.picture import picture_of
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import History
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import RunState
from torchlens_nb.records.wording import counted, listed

Found = Sequence[FindingRecord]

# In characters. More of what was not checked folds away, behind the codes of its rules.
ONE_LINE = 110


def run_sheet(
    state: RunState,
    verdict: RunVerdict,
    trace: Recording | None,
    findings: Found = (),
    silenced: Found = (),
    *,
    not_checked: Sequence[str] = (),
    picture: bool = True,
) -> Sheet:
    ops = trace.document.ops if trace else []
    frontier = verdict_of(trace).frontier if trace else ()
    code = {op.source.text for op in (ops[index] for index in frontier) if op.source}
    lines = [
        Line(Span(clip(line, 700), "mono" if line in code else "plain"))
        for line in (*verdict.of_trace, *verdict.of_run)
    ]
    # The line and the cause stay in view. What follows the cause tells how far the fault spread.
    causes = [at for at, line in enumerate(verdict.of_trace) if line.startswith("Cause:")]
    spread = slice(causes[-1] + 1 if causes else len(verdict.of_trace), len(verdict.of_trace))
    folded = lines[spread]
    del lines[spread]

    of_fault: list[tuple[str, Text]] = []
    if trace and verdict.of_trace and (advice := advice_on_fault(trace)):
        of_fault.append(("TRY", advice))
    of_fault += bounded_rows("BEFORE THAT", verdict.growing, "plain", ".fault")
    blocks: list[Block] = [*lines, *([Rows(of_fault)] if of_fault else [])]
    blocks += finding_blocks(findings, is_after_fault=state.fault is not None)

    rows = [*_loss_rows(state.history), ("RUN", _facts(state)), *notice_rows(state.notices)]
    is_brief = sum(map(len, not_checked)) <= ONE_LINE
    blocks.append(Rows([*rows, *caveat_rows(silenced, not_checked if is_brief else ())]))
    if not is_brief:
        title = Span(f"Not checked: {listed(_subjects(not_checked), 4)}", "muted")
        blocks.append(Fold(title, [Line(Span(clip(line, 500), "muted")) for line in not_checked]))
    if trace is not None:
        where: Text = [Span(".fault.trace", "mono"), f" has {counted(len(ops), 'op')}"]
        blocks.append(Fold(where, folded) if folded else Line(where))
    if picture and (chart := chart_of(state, findings, (), verdict.growths, all_heatmaps=False)):
        blocks.append(picture_of(chart))
    return Sheet(verdict.headline, blocks, _tone(state, findings))


def _subjects(not_checked: Sequence[str]) -> list[str]:
    """Each line is as `a, b (the reason)`."""
    names = (name for line in not_checked for name in line.partition(" (")[0].split(", "))
    return [clip(name, 60) for name in dict.fromkeys(names)]


def _facts(state: RunState) -> Text:
    return joined(
        [
            clip(state.name, 80),
            counted(state.steps, "step"),
            f"{state.skipped:,} skipped by the loss scaler" if state.skipped else "",
            "" if state.rank is None else f"rank {state.rank}",
            "not finished" if state.is_running else "",
        ]
    )


def _loss_rows(history: History) -> list[tuple[str, Text]]:
    """The first and the latest of each loss, with the last finite one if the latest is not."""
    rows: list[tuple[str, Text]] = []
    labels = loss_labels(history)
    for name, label in list(labels.items())[:4]:
        measured = np.flatnonzero(~np.isnan(history[name]))
        finite = np.flatnonzero(np.isfinite(history[name]))
        chosen = sorted({measured[0], *finite[-1:], measured[-1]})
        course = joined((_value_at(history, name, row) for row in chosen), " → ")
        said = Span(f" ({label.removesuffix(' loss').removeprefix('loss, ')})", "muted")
        rows.append(("" if rows else "LOSS", [course, said if len(labels) > 1 else ""]))
    return rows


def _value_at(history: History, name: str, row: int) -> Text:
    first, last = history.first_steps[row], history.last_steps[row]
    peak, mean = history[name][row], history.mean(name)[row]
    when = f" at step {first:,}" if first == last else f" in steps {first:,} to {last:,}"
    if math.isinf(peak):
        return [Span("not finite", "bad"), when]
    if math.isnan(mean):
        return f"at most {_number(peak)}{when}"
    return f"{_number(mean)}{' on average' * int(history.least(name)[row] != peak)}{when}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def _tone(state: RunState, findings: Found) -> Tone:
    ending = state.ending and state.ending.kind
    if state.fault is not None or ending == "exception":
        return "bad"
    if findings or ending or not (state.steps > state.skipped or state.is_running):
        return "warn"
    return "plain" if state.is_running else "good"
