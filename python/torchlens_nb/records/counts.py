"""Counts of NaN and infinite cells, as every card, report and verdict writes them."""

from typing import Protocol


class NonFiniteCounts(Protocol):
    nan: int
    posinf: int
    neginf: int


def nonfinite_text(found: NonFiniteCounts) -> str:
    """Such as "3 NaN, 2 +inf"; empty when there are none."""
    counts = {"NaN": found.nan, "+inf": found.posinf, "-inf": found.neginf}
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
