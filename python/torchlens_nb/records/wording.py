"""Plurals and shortened lists, as every message, card and report writes them."""

from collections.abc import Iterable

NAMES_SHOWN = 6


def plural(count: int, noun: str, several: str = "") -> str:
    """The form that goes with the count: `plural(2, "rank")`, `plural(2, "has", "have")`."""
    return noun if count == 1 else several or f"{noun}s"


def counted(count: int, noun: str, several: str = "") -> str:
    """Such as "1 op" or "1,024 ops"."""
    return f"{count:,} {plural(count, noun, several)}"


def and_more(rest: int) -> str:
    """What ends a list that leaves some out, with its leading space. Empty when it leaves none."""
    return f" and {rest:,} more" if rest > 0 else ""


def listed(names: Iterable[object], limit: int = NAMES_SHOWN) -> str:
    """Such as "a, b and 3 more"."""
    texts = [*map(str, names)]
    return ", ".join(texts[:limit]) + and_more(len(texts) - limit)


def shown(count: int, total: int) -> str:
    """For a table or a section that has more than it shows."""
    return f"shown {count:,} of {total:,}"
