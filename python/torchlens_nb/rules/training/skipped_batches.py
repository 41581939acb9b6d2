"""The rule `skipped_batches`: the loop threw away batches whose loss or gradient was not finite.

The weights are safe, so the run goes on. But the model never learns from those rows, and what made
the NaN is still there. A loop that skips 64 in a row has a fault instead.
"""

from torchlens_nb.analysis.health import describe_place, verdict_of
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import counted, listed, plural
from torchlens_nb.rules.registry import define

RULE = define(
    "skipped_batches",
    "run",
    "The loop skips batches whose loss or gradient is not finite",
    "open the trace of the first, and remove its cause from the data or the code",
    order=2,
)


def skipped_batches(steps: list[int], count: int, trace: Recording | None) -> FindingRecord:
    # In a list, a comma within a number would read as two steps.
    distinct = dict.fromkeys(steps)
    when = f"{plural(len(distinct), 'step')} {listed(distinct)}"
    evidence = f"It skipped {counted(count, 'batch', 'batches')}, before {when}"
    numbers = {"steps": list(steps), "count": count}
    if trace is None or (first := verdict_of(trace).first_bad) is None:
        return RULE.finding(evidence=evidence, numbers=numbers, step=steps[0])
    op = trace.document.ops[first]
    return RULE.finding(
        place=describe_place(trace, op),
        evidence=f"{evidence}. In the first, {verdict_of(trace).headline}",
        numbers=numbers,
        op=first,
        module=trace.module_of(op).address,
        step=steps[0],
    )
