"""The ops and the summary as pandas tables, with a column for each metric."""

from typing import Any

from torchlens_nb.analysis.summary import SummaryTable
from torchlens_nb.records.frames import data_frame
from torchlens_nb.records.metrics import METRICS
from torchlens_nb.records.recording import Recording

# Floats, so that a metric has one dtype in every table and NaN can stand for unknown.
_METRIC_DTYPES = {metric.name: float for metric in METRICS}


def op_frame(recording: Recording) -> Any:
    ops = recording.document.ops
    columns: dict[str, list[object]] = {
        "label": [op.label for op in ops],
        "func": [op.func for op in ops],
        "kind": [op.kind for op in ops],
        "module": [recording.module_of(op).address for op in ops],
        "module_type": [recording.module_of(op).type for op in ops],
        "shape": [None if op.shape is None else tuple(op.shape) for op in ops],
        "dtype": [op.dtype for op in ops],
        "device": [op.device for op in ops],
        "source": [op.source and str(op.source) for op in ops],
        "check": [op.check for op in ops],
        **{metric.name: [metric.of(op) for op in ops] for metric in METRICS},
    }
    return data_frame(columns).astype(_METRIC_DTYPES)


def summary_frame(table: SummaryTable) -> Any:
    rows = table.rows
    described = ("address", "type", "depth", "repeats", "calls", "shape", "ops", "params")
    columns = {
        **{name: [getattr(row, name) for row in rows] for name in described},
        **{metric.name: [row.metrics.get(metric.name) for row in rows] for metric in METRICS},
        "flops_per_second": [row.flops_per_second for row in rows],
        "ops_without_formula": [row.ops_without_formula for row in rows],
    }
    return data_frame(columns).astype(_METRIC_DTYPES | {"flops_per_second": float})
