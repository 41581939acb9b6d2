"""`tl.rule`: a user's own check, which is applied wherever the built-in ones are."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.results.module import Module
from torchlens_nb.results.op import Op
from torchlens_nb.results.param import Param
from torchlens_nb.results.trace import Trace
from torchlens_nb.rules.inspection import CannotCheck, Inspection
from torchlens_nb.rules.registry import Rule, add_users, remove_users

Check = Callable[[Trace], Iterable[tuple[Op | Module | Param, str]] | None]


def rule(code: str, *, advice: str = "") -> Callable[[Check], Check]:
    """Make a function into a rule for every trace, and for the checkups of `tl.watch`.

    The function takes a trace, and yields an `Op`, `Module` or `Param` with the evidence in words.
    The first paragraph of its docstring is the headline, and the rest is the advice. Defining a
    code again replaces its rule, and the function's `.undo()` removes it.
    """
    if not isinstance(code, str) or not code.isidentifier():
        raise UsageError(f'tl.rule takes a code, as in @tl.rule("too_wide"), not {code!r}')

    def register(function: Check) -> Check:
        if not inspect.isfunction(function):
            raise UsageError(f"tl.rule decorates a function, not a {type(function).__name__}")
        text, _, rest = (inspect.getdoc(function) or code.replace("_", " ")).partition("\n\n")
        text, hint = (" ".join(part.split()).removesuffix(".") for part in (text, advice or rest))
        own = Rule(code, "trace", text, hint, order=100, reads_values=True, built_in=False)
        own.check = lambda look: _findings(own, function, look)
        add_users(own)
        vars(function)["undo"] = lambda: remove_users(own)
        return function

    return register


class _Inspected(Trace):
    """A recording does not hold the object that the call returned, only the tensors in it."""

    @property
    def output(self) -> Any:
        values = [op.out for op in self.ops if op.is_output]
        return values[0] if len(values) == 1 else tuple(values)

    @output.setter
    def output(self, output: Any) -> None:
        raise UsageError("a rule cannot change a trace's output")


def _findings(own: Rule, function: Check, look: Inspection) -> Iterator[FindingRecord]:
    try:
        # A rule that draws a sample must not change the random numbers of a watched run.
        with torch.random.fork_rng(devices=[]):
            found = list(function(_Inspected(look.recording)) or ())
    except ValueUnavailableError:
        raise CannotCheck("values were not saved") from None
    for place, words in found:
        if not isinstance(place, Op | Module | Param) or place.recording is not look.recording:
            raise TypeError("a rule yields an Op, Module or Param of its trace, and the evidence")
        said = str(words).removesuffix(".")
        if isinstance(place, Op):
            yield look.finding(own, ops=[place.record], evidence=said)
        elif isinstance(place, Param):
            owner = place.address.rpartition(".")[0]
            yield own.finding(
                place=place.address, module=owner, params=(place.address,), evidence=said
            )
        else:
            yield own.finding(place=place.address, module=place.address, evidence=said)
