"""`tl.testing`: assertions for tests, whose message is the verdict or the comparison."""

from os import PathLike
from typing import Any

from torchlens_nb.errors import UsageError, warn
from torchlens_nb.questions.compare.call import Comparable, compare
from torchlens_nb.questions.load import load
from torchlens_nb.results.base import Result
from torchlens_nb.results.trace import Trace
from torchlens_nb.rules.registry import codes_of

__all__ = ["assert_close", "assert_healthy"]


def assert_healthy(log: Any, /) -> None:
    """Fail on a fault, a finding that is not silenced or a crash, and when nothing was checked.

    `log` is a trace, a run of `tl.watch`, or the path of either. A leak that `tl.check` was asked
    about and could not rule out gives a warning.
    """
    __tracebackhide__ = True
    if isinstance(log, str | PathLike):
        log = load(log)
    if not isinstance(log, Result):
        raise UsageError(
            "assert_healthy takes a trace, a run or the path of one, "
            f"not a {type(log).__name__}; record a model with tl.trace first"
        )
    if not log.passed:
        raise AssertionError(log.as_text())
    surveyed = log.recording.document.surveyed if isinstance(log, Trace) else {}
    for code in codes_of("experiment"):
        if code in surveyed and surveyed[code].not_checked:
            warn("not_checked", f"{code} ({surveyed[code].not_checked})")


def assert_close(before: Comparable, after: Comparable, **compare_options: Any) -> None:
    """Fail unless `tl.compare`, given these options, finds the two equal."""
    __tracebackhide__ = True
    comparison = compare(before, after, **compare_options)
    if not comparison.passed:
        raise AssertionError(str(comparison))
