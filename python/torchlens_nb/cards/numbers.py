"""Counts, sizes and shapes as every card and report writes them."""

import math

from torchlens_nb.records.metrics import Metric
from torchlens_nb.records.schema import Shape


def byte_size(count: float) -> str:
    return _scaled(count, "B")


def flop_count(count: float) -> str:
    return _scaled(count, "FLOPs")


def duration(seconds: float) -> str:
    for unit, per_second in (("µs", 1e6), ("ms", 1e3)):
        if 0 < seconds * per_second < 999.5:
            return f"{seconds * per_second:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def amount(metric: Metric, value: float) -> str:
    """A metric's number with its unit."""
    if not math.isfinite(value):
        return "not finite"
    forms = {"bytes": byte_size, "flops": flop_count, "seconds": duration}
    return forms[metric.unit](value) if metric.unit in forms else f"{value:.3g}"


def tensor_type(dtype: str, shape: Shape | None) -> str:
    return f"{dtype}[ragged]" if shape is None else f"{dtype}{list(shape)}"


def _scaled(count: float, unit: str) -> str:
    """Three significant digits, in powers of 1,000."""
    value = float(count)
    for prefix in ("", "k", "M", "G", "T", "P"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} E{unit}"
