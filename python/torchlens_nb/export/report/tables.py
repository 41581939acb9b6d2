"""The rows of a report's op table and module index. Budgets never cut the fault out of them."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from torchlens_nb.analysis.health import Verdict, verdict_of
from torchlens_nb.cards.numbers import amount, tensor_type
from torchlens_nb.graph.edges import fault_of
from torchlens_nb.records.counts import nonfinite_text
from torchlens_nb.records.metrics import MAGNITUDE, Metric, metrics_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, Source

_CHECKS = {"finite": "finite", "not_float": "not float", "unchecked": "unchecked"}


class OpRow(NamedTuple):
    label: str
    module: str
    type: str
    source: str
    state: str
    tone: str
    # Under the headings of `op_metrics`.
    amounts: list[str]
    gradient: str


class ModuleRow(NamedTuple):
    key: str
    type: str
    calls: int
    ops: int
    first_op: int | None
    is_bad: bool


def op_rows(recording: Recording, budget: int, wanted: Iterable[int]) -> dict[int, OpRow]:
    """By position. Past the budget: the fault, then `wanted`, then the earliest ops."""
    ops, verdict = recording.document.ops, verdict_of(recording)
    fault = [index for index in (fault_of(recording), verdict.first_bad) if index is not None]
    ranked = dict.fromkeys(chain(fault, wanted, verdict.frontier, range(min(len(ops), budget))))
    shown, metrics = sorted([*ranked][:budget]), op_metrics(recording)
    return {index: _op_row(recording, ops[index], verdict, metrics) for index in shown}


def op_metrics(recording: Recording) -> list[Metric]:
    """The metrics that have a column in the op table: magnitude and costs, where they are known."""
    ops = recording.document.ops
    wanted = [m for m in metrics_of(recording.document) if m is MAGNITUDE or m.needs == "profile"]
    return [metric for metric in wanted if any(metric.of(op) is not None for op in ops)]


def module_rows(recording: Recording, budget: int) -> tuple[list[ModuleRow], int]:
    """The modules that ran, and their number. Past the budget: around the fault, then outermost."""
    document, fault = recording.document, fault_of(recording)
    around = [] if fault is None else recording.call_chain(document.ops[fault].call)
    bad = {document.calls[call].module for call in around}
    ran = [index for index, calls in enumerate(recording.calls_of) if index and calls]
    ran.sort(key=lambda index: (index not in bad, document.modules[index].address.count(".")))
    rows = []
    for index in sorted(ran[:budget], key=lambda index: recording.calls_of[index][0]):
        module = document.modules[index]
        calls = [document.calls[call] for call in recording.calls_of[index]]
        ops = sum(call.stop - call.start for call in calls)
        first = next((call.start for call in calls if call.stop > call.start), None)
        rows.append(ModuleRow(module.address, module.type, len(calls), ops, first, index in bad))
    return rows, len(ran)


@lru_cache(maxsize=1024)
def _brief(source: Source) -> str:
    return source.brief


def _op_row(recording: Recording, op: OpRecord, verdict: Verdict, metrics: list[Metric]) -> OpRow:
    state, tone = _CHECKS.get(op.check, "non-finite"), "warn" * (op.check == "unchecked")
    if found := op.nonfinite:
        state = nonfinite_text(found)
        tone = "bad" if op.index in verdict.harmful else ""
        if op.index in verdict.quiet:
            state += f" ({verdict.quiet[op.index]})"
    if op.kind == "failed":
        state, tone = "failed", "bad"
    if op.intervention:
        state, tone = f"{state}; intervened: {op.intervention}", tone or "warn"
    gradient = ""
    if op.grad and op.grad.nonfinite:
        gradient = f"{op.grad.nonfinite:,} non-finite"
    elif op.grad:
        gradient = "finite" if op.grad.norm is None else f"norm {op.grad.norm:.3g}"
    if op.grad and op.grad.began_here:
        gradient, tone = f"{gradient}; its derivative is not finite", "bad"
    return OpRow(
        op.label,
        recording.module_of(op).address,
        "" if op.kind == "failed" else tensor_type(op.dtype, op.shape),
        _brief(op.source) if op.source and op.kind not in ("input", "output") else op.name,
        state,
        tone,
        ["" if (value := m.of(op)) is None else amount(m, value) for m in metrics],
        gradient,
    )
