"""`tl.compare`: what differs between two runs."""

from collections.abc import Mapping
from os import PathLike

from torchlens_nb.errors import UsageError
from torchlens_nb.questions.compare.diff import MatchOption, diff
from torchlens_nb.questions.compare.part import PartOption
from torchlens_nb.questions.compare.result import Comparison
from torchlens_nb.results.trace import Trace

Run = Trace | str | PathLike[str]


def compare(
    before: Run,
    after: Run,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    match: MatchOption = "auto",
    modules: Mapping[str, str] | None = None,
    part: PartOption | None = None,
) -> Comparison:
    """Compare two traces, or the paths of saved traces or snapshots. No model is run.

    A cell differs when `|after - before| > atol + rtol * |before|`. By default `rtol` follows the
    coarsest float on the way to each op, and `atol` is `rtol` times the value's root mean square.

    `match` pairs ops by "structure", which is their code, or by their "values", which suits two
    implementations of one model. "auto" turns to values when structure pairs too little.
    `modules={"h.*": "layers.*"}` says which modules of `before` are which of `after`.
    `part=(axis, slice)` names the stretch of `before`'s first input that `after` ran on.
    """
    before, after = _trace(before), _trace(after)
    found = diff(
        before.recording,
        after.recording,
        rtol=rtol,
        atol=atol,
        match=match,
        modules=modules,
        part=part,
    )
    return Comparison(found, before, after)


def _trace(run: Run) -> Trace:
    if isinstance(run, str | PathLike):
        from torchlens_nb.questions.load import load

        run = load(run)
    if not isinstance(run, Trace):
        raise UsageError(
            "tl.compare takes traces, or paths of saved traces or snapshots, "
            f"not a {type(run).__name__}; record a model with tl.trace first"
        )
    return run
