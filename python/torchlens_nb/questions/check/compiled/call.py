"""The experiment `compiled_differs`: whether results differ, by whose doing, and at which op."""

import math
from collections.abc import Callable
from itertools import chain
from pathlib import PurePath
from typing import Any

import torch
from msgspec.structs import replace

from torchlens_nb.export.files import progress
from torchlens_nb.internals.compiler import COMPILER_CACHE, has_compiled_code
from torchlens_nb.ops.table import RANDOM
from torchlens_nb.questions.check.compiled.graphs import Cut, NotCompiled, PartlyCompiled
from torchlens_nb.questions.check.compiled.judging import CompiledDifference, Judge
from torchlens_nb.questions.check.compiled.matching import ValueMatcher
from torchlens_nb.questions.check.compiled.runs import Arguments, Runs
from torchlens_nb.records.findings import FindingRecord, RuleResult
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rerun.iterators import moved
from torchlens_nb.rerun.undo import State
from torchlens_nb.rules.compiled.compiled_differs import RULE
from torchlens_nb.rules.inspection import CannotCheck, Inspection
from torchlens_nb.tensors.facts import is_out_of_memory

# The halving goes on past this many cuts that cannot be compiled or run.
_FAILED_CUTS = 4
_IN_CAPTURE = (
    "look for code that asks is_compiling(), a hook, or a side effect that Dynamo does not follow"
)
_STALE = (
    "call torch.compiler.reset(); something that no guard covers, such as a hook, has changed "
    "since the first call"
)


def check_compiled(
    recording: Recording,
    model: Callable[..., Any],
    arguments: Callable[[], Arguments],
    state: State,
    loss_of: Callable[[Any], torch.Tensor] | None,
) -> dict[str, RuleResult]:
    """The result by its code, or nothing if the eager trace entered no compiled code."""
    document = recording.document
    if not recording.has_notice("compiled"):
        return {}
    try:
        if not COMPILER_CACHE.holds():
            raise CannotCheck(f"this torch has changed {COMPILER_CACHE.what}")
        if document.failure:
            raise CannotCheck("the model failed")
        if obstacle := moved(state.positions):
            raise CannotCheck(obstacle)
        is_shared = any(module.type == "DistributedDataParallel" for module in document.modules)
        if is_shared or any(op.collective for op in document.ops):
            raise CannotCheck("the ranks would not make the same runs; check one rank's model")
        result = _Search(recording, Runs(recording, model, arguments, state, loss_of)).result()
    except CannotCheck as reason:
        result = RuleResult((), str(reason))
    except Exception as error:
        why = "memory ran out" if is_out_of_memory(error) else f"{type(error).__name__} was raised"
        result = RuleResult((), f"{why} during the check")
    return {RULE.code: result}


class _Search:
    def __init__(self, recording: Recording, runs: Runs) -> None:
        self._look, self._runs = Inspection(recording, None), runs
        self._eager = runs.eager()
        self._judge = Judge(self._eager, runs.wide, runs.rounding)

    def result(self) -> RuleResult:
        runs, judge, whole = self._runs, self._judge, PartlyCompiled()
        if not self._eager:
            raise CannotCheck("the call returns no tensor")
        try:
            compiled = runs.compiled(whole)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return RuleResult((_raised(error, whole.graphs > 0),))
        if not whole.graphs:
            raise CannotCheck("torch compiled nothing")
        if found := list(judge.differences(compiled)):
            if next(judge.differences(runs.eager()), None):
                raise CannotCheck("the eager pass does not repeat itself")
            return RuleResult((self._locate(found[0]),))
        gap = judge.gap
        if has_compiled_code() and runs.draws:
            gap = gap or "a new compilation agrees; an earlier one draws other random numbers"
        elif has_compiled_code() and (stale := next(judge.differences(runs.cached()), None)):
            what = "Code that was compiled earlier gives other results; a new compilation does not"
            return RuleResult((self._finding(what, stale, None, _STALE),))
        return RuleResult((), gap)

    def _locate(self, difference: CompiledDifference) -> FindingRecord:
        plain = NotCompiled()
        captured = list(self._judge.differences(self._runs.compiled(plain)))
        matcher = ValueMatcher(self._look.recording, self._runs.rounding)
        if captured:
            names = {each.key.name for each in captured if not each.key.is_gradient}
            ends = [
                op.index for op in self._look.calling({"output"}) if f"output{op.name}" in names
            ]
            op = matcher.first_not_captured(plain.seen, ends)
            what = f"{RULE.text}, because Dynamo captured other code"
            return self._finding(what, captured[0], op, _IN_CAPTURE)
        cuts, compilations = self._halve(list(plain.cuts))
        seen = plain.first[plain.cuts[cuts[0]]]
        if self._runs.draws and seen.func in RANDOM and not difference.key.is_gradient:
            raise CannotCheck(f"the backend draws other random numbers in {seen.func}")
        op = matcher.op_of(seen)
        line = f" at {PurePath(seen.lines[-1][0]).name}:{seen.lines[-1][1]}" if seen.lines else ""
        remark = "" if op else f"; it begins in {seen.func}{line}"
        remark += f"; it may begin up to {len(cuts) - 1} ops later" * (len(cuts) > 1)
        what = f"{RULE.text}, because of the backend"
        return self._finding(what, difference, op, "", remark, compilations=compilations)

    def _halve(self, every: list[Cut]) -> tuple[list[Cut], int]:
        """The cuts among which is the first to give a difference, and the compilations taken."""
        cuts, start, count = list(every), 0, 0
        # With all of the last cut compiled the results differ, and with nothing they do not.
        rounds = math.ceil(math.log2(len(cuts)))
        for _ in chain(
            progress(range(rounds), "Halving the graph", "compilation"), range(_FAILED_CUTS)
        ):
            if len(cuts) == 1:
                break
            middle, count = (len(cuts) - 1) // 2, count + 1
            try:
                results = self._runs.compiled(PartlyCompiled(cuts[middle]))
            except Exception:
                # The eager rest may write in place to what the compiled beginning has saved.
                del cuts[middle]
                continue
            if next(self._judge.differences(results), None):
                cuts = cuts[: middle + 1]
            else:
                start, cuts = every.index(cuts[middle]) + 1, cuts[middle + 1 :]
        return every[start : every.index(cuts[-1]) + 1], count

    def _finding(
        self,
        what: str,
        difference: CompiledDifference,
        op: OpRecord | None,
        advice: str,
        remark: str = "",
        **numbers: float,
    ) -> FindingRecord:
        key, look = difference.key, self._look
        evidence = f"Compiled, {key} {difference.evidence}{remark}"
        if key.is_gradient:
            what = what.replace("other results", "other gradients")
        if op:
            found = look.finding(RULE, what, ops=[op], evidence=evidence, advice=advice)
            return replace(found, numbers={**difference.numbers, **numbers})
        weights = [at for at, it in enumerate(look.params) if key == (True, it.address)]
        module = key.name.rpartition(".")[0] if weights else ""
        return RULE.finding(
            what,
            advice,
            place=key.name,
            module=module,
            evidence=evidence,
            numbers=difference.numbers,
        )


def _raised(error: Exception, in_backend: bool) -> FindingRecord:
    stage = "in or after the backend" if in_backend else "while Dynamo captures it"
    message = next((line for line in str(error).splitlines() if line.strip()), "")
    return RULE.finding(
        f"The compiled code raises {type(error).__name__} {stage}, and the eager pass does not",
        "call the compiled model for the whole message",
        evidence=message.strip().removesuffix(".")[:300],
    )
