"""`tl.compare`: what differs between two traces, or two training runs."""

from collections.abc import Mapping
from os import PathLike

from torchlens_nb.errors import UsageError
from torchlens_nb.questions.compare.diff import MatchOption, Options, diff
from torchlens_nb.questions.compare.part import PartOption
from torchlens_nb.questions.compare.result import Comparison, TraceComparison
from torchlens_nb.questions.compare.runs.result import RunComparison
from torchlens_nb.questions.compare.values import Tolerance
from torchlens_nb.questions.load import load
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.results.trace import Trace

Comparable = Trace | Run | str | PathLike[str]


def compare(
    before: Comparable,
    after: Comparable,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    match: MatchOption = "auto",
    modules: Mapping[str, str] | None = None,
    part: PartOption | None = None,
) -> Comparison:
    """Compare two traces or two training runs, or the paths of saved ones. No model is run.

    A cell differs when `|after - before| > atol + rtol * |before|`. By default `rtol` follows the
    coarsest float on the way to each op, and `atol` is `rtol` times the value's root mean square.

    `match` pairs ops by "structure", which is their code, or by their "values", which suits two
    implementations of one model. "auto" turns to values when structure pairs too little.
    `modules={"h.*": "layers.*"}` says which modules of `before` are which of `after`.
    `part=(axis, slice)` names the stretch of `before`'s first input that `after` ran on.
    """
    old, new, tolerance = _opened(before), _opened(after), Tolerance(rtol, atol)
    if isinstance(old, Run) and isinstance(new, Run):
        if match != "auto" or modules or part is not None:
            raise UsageError("match=, modules= and part= pair the ops of traces, not of runs")
        return RunComparison(old, new, tolerance)
    if isinstance(old, Run) or isinstance(new, Run):
        raise UsageError(
            "tl.compare takes two traces or two runs, not one of each; "
            "the trace of a run's fault is run.fault.trace"
        )
    how = Options(match, {} if modules is None else modules, part)
    found = diff(old.recording, new.recording, tolerance, how, (old.output, new.output))
    return TraceComparison(found, old, new)


def _opened(side: Comparable) -> Trace | Run:
    opened = load(side) if isinstance(side, str | PathLike) else side
    if not isinstance(opened, Trace | Run):
        raise UsageError(
            "tl.compare takes traces, runs, or the paths of saved ones, "
            f"not a {type(opened).__name__}; record a model with tl.trace first"
        )
    return opened
