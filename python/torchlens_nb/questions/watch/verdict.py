"""The verdict on a watched run, as its card, its report and `TrainingFault` give it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.trends import Growth, named_growth
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.run import FaultRecord, RunState
from torchlens_nb.records.wording import counted, listed, plural
from torchlens_nb.rules.survey import findings_headline

GROWING_SHOWN = 3


@dataclass(frozen=True)
class RunVerdict:
    headline: str
    # From the verdict of the fault's trace.
    of_trace: tuple[str, ...] = ()
    # What the watcher knows beside that.
    of_run: tuple[str, ...] = ()
    # The layers that grew before the fault, in words and as the chart marks them.
    growing: tuple[str, ...] = ()
    growths: tuple[Growth, ...] = ()

    def __str__(self) -> str:
        return "\n".join((self.headline, *self.of_trace, *self.of_run, *self.growing))


def run_verdict(
    state: RunState, trace: Recording | None, findings: Sequence[FindingRecord] = ()
) -> RunVerdict:
    if (fault := state.fault) is not None:
        verdict = fault_verdict(state, fault, trace)
        steps = listed(later.step for later in state.later_faults)
        noun = plural(len(state.later_faults), "step")
        later = [f"There were later faults, at {noun} {steps}."] if steps else []
        return replace(verdict, of_run=(*verdict.of_run, *later))
    steps, found = counted(state.steps, "step"), findings_headline(findings)
    if (ending := state.ending) is not None:
        how = {"exception": "Ended by", "interrupt": "Interrupted by", "signal": "Terminated by"}
        headline = f"{how[ending.kind]} {ending.name} after {steps}"
        message = (f"{ending.name}: {ending.message}",) if ending.message else ()
        return RunVerdict(headline + f", with {found}" * bool(findings), (), message)
    has_nan = any(finding.code in ("validation_nan", "skipped_batches") for finding in findings)
    if has_nan or (findings and not state.steps):
        return RunVerdict(f"{found}, in {steps}" + " so far" * state.is_running)
    if not state.steps:
        return RunVerdict(f"Watching {state.name}" if state.is_running else "Not checked: no step")
    applied = state.steps > state.skipped or state.is_running
    headline = f"No NaN or infinity in {steps}" if applied else f"No update was applied in {steps}"
    if state.has_gaps:
        headline = f"Only partly checked: {steps}"
    elif (state.skipped or state.skipped_batches) and applied:
        headline = f"No harmful NaN or infinity in {steps}"
    return RunVerdict(headline + " so far" * state.is_running + f", but {found}" * bool(findings))


def fault_verdict(state: RunState, fault: FaultRecord, trace: Recording | None) -> RunVerdict:
    where = f"Step {fault.step:,}"
    if fault.began_on:
        ranks = ", ".join(map(str, fault.began_on[:8])) + ", …" * (len(fault.began_on) > 8)
        where += f", on rank{'s' * (len(fault.began_on) > 1)} {ranks}"
    of_trace: tuple[str, ...] = ()
    of_run: list[str] = []
    if fault.verdict_there:
        what = fault.verdict_there
        here = f"Here, {fault.seen}" if fault.seen else "Nothing is wrong here yet"
        of_run.append(f"The fault began there, and this is rank {state.rank}. {here}.")
    elif fault.kind == "optimizer":
        what = f"{fault.seen}: {fault.cause}"
        of_run.append(
            "The weights are still finite, but those with such a state will not move again."
            if fault.is_in_state
            else "That update has been applied, so the weight is no longer good."
        )
    elif trace is None or fault.unexplained:
        what = fault.seen + ("; the replay did not reproduce it" if trace else "")
        of_run.append(f"{fault.unexplained}.")
    else:
        verdict = verdict_of(trace)
        what, of_trace = verdict.headline, verdict.details
        if verdict.first_bad is not None and trace.document.ops[verdict.first_bad].kind == "input":
            of_run.append(
                "It was bad before the model's call; the code that made it is not replayed."
            )
        # The verdict of a trace has the type of an exception, but not its message.
        of_run += [f"{fault.seen}."] * (fault.kind == "exception")
    if fault.skips:
        of_run.append(f"The loop skipped {fault.skips} bad batches in a row, from this one on.")
    if fault.is_dropped:
        of_run.append("The loop ran no backward pass from this loss.")
    elif fault.micro_batch is not None and fault.micro_batches > 1:
        of_run.append(f"The trace is of backward pass {fault.micro_batch + 1} of the step.")
    is_relevant = _may_come_from_growth(fault, trace)
    growing = named_growth(state.history, fault, trace, GROWING_SHOWN) if is_relevant else []
    grown = [growth.describe(growth.layer or state.name) for growth in growing]
    return RunVerdict(f"{where}: {what}", of_trace, tuple(of_run), tuple(grown), tuple(growing))


def _may_come_from_growth(fault: FaultRecord, trace: Recording | None) -> bool:
    """Layers also grow as they learn, which says nothing about a bad batch or a bad setting."""
    if fault.kind == "optimizer":
        return "eps" not in fault.cause and not fault.cause.endswith(("is nan", "is inf"))
    if trace is None or fault.unexplained:
        return fault.kind != "exception"
    verdict, ops = verdict_of(trace), trace.document.ops
    if verdict.first_bad is None or verdict.cause is not None:
        return fault.kind != "exception"
    op = ops[verdict.first_bad]
    if op.reason is None:
        is_masked = op.nonfinite is not None and op.nonfinite.mask is not None
        return op.kind != "input" and op.requires_grad and not is_masked
    if op.reason.text.startswith("overflow"):
        return True
    if op.reason.operand is None or "0 / 0" in op.reason.text:
        return False
    # A saturated softmax can lead to the logarithm of zero, but no weight changes a label.
    maker = op.args[op.reason.operand].op
    return maker is None or ops[maker].requires_grad
