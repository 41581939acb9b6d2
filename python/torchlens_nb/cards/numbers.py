"""Counts, sizes and shapes as every card and report writes them."""

from torchlens_nb.records.schema import Shape


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def shown(count: int, total: int) -> str:
    return f"shown {count:,} of {total:,}"


def byte_size(count: int) -> str:
    return _scaled(count, "B")


def flop_count(count: int) -> str:
    return _scaled(count, "FLOPs")


def tensor_type(dtype: str, shape: Shape | None) -> str:
    return f"{dtype}[ragged]" if shape is None else f"{dtype}{list(shape)}"


def _scaled(count: int, unit: str) -> str:
    """Three significant digits, in powers of 1,000."""
    value = float(count)
    for prefix in ("", "k", "M", "G", "T", "P"):
        if value < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} E{unit}"
