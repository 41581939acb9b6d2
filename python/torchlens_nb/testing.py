"""`tl.testing`: assertions for tests, whose message is the verdict or the comparison."""

from os import PathLike
from typing import Any

from torchlens_nb.errors import UsageError, warn
from torchlens_nb.questions.compare.call import compare
from torchlens_nb.questions.load import load
from torchlens_nb.results.trace import Trace
from torchlens_nb.rules.registry import codes_of

__all__ = ["assert_close", "assert_healthy"]

Saved = str | PathLike[str]


def assert_healthy(log: Any, /) -> None:
    """Fail on a fault, on a finding that is not silenced, and when values could not be checked.

    `log` is a trace, a run of `tl.watch`, or the path of either. A leak that `tl.check` was asked
    about and could not rule out gives a warning.
    """
    __tracebackhide__ = True
    if isinstance(log, str | PathLike):
        log = load(log)
    if isinstance(log, Trace):
        if not log.passed:
            raise AssertionError(log.as_text())
        for code, result in log.recording.document.surveyed.items():
            if code in codes_of("experiment") and result.not_checked:
                warn("not_checked", f"{code} ({result.not_checked})")
    elif not (hasattr(log, "fault") and hasattr(log, "findings")):
        raise UsageError(
            "assert_healthy takes a trace, a run or the path of one, "
            f"not a {type(log).__name__}; record a model with tl.trace first"
        )
    elif log.fault is not None or log.findings or not log.steps:
        raise AssertionError(str(log))


def assert_close(before: Trace | Saved, after: Trace | Saved, **compare_options: Any) -> None:
    """Fail unless `tl.compare`, given these options, finds the two equal."""
    __tracebackhide__ = True
    comparison = compare(before, after, **compare_options)
    if not comparison.passed:
        raise AssertionError(str(comparison))
