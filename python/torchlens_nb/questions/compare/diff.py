"""The whole comparison of two recordings: how ops are paired, and what any verdict has to say."""

from collections.abc import Mapping
from functools import cache
from typing import Literal, get_args

import torch

from torchlens_nb.analysis.matching.hints import Hints
from torchlens_nb.analysis.matching.match import Matching
from torchlens_nb.analysis.matching.match import match as match_structure
from torchlens_nb.analysis.matching.side import Side
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.errors import UsageError, warn
from torchlens_nb.questions.compare.by_structure import compare_by_structure, outputs_agree
from torchlens_nb.questions.compare.by_values import compare_by_values
from torchlens_nb.questions.compare.gradients import compare_gradients
from torchlens_nb.questions.compare.outcome import Diff
from torchlens_nb.questions.compare.pairing import Pairing
from torchlens_nb.questions.compare.params import ParamPair
from torchlens_nb.questions.compare.part import InputPart, PartOption
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.questions.compare.values import Tolerance, default_rtols
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import counted

MatchOption = Literal["auto", "structure", "values"]

ONE_PATH = (
    "Each side is one execution path: code that did not run is not compared, "
    "nor are results other than tensors."
)
# Values are tried when structure pairs less than this share of the shorter run.
_ENOUGH_STRUCTURE = 0.8
# In a shorter run than this, a few changed ops are a large share and still easy to read.
_MIN_OPS = 6


def diff(
    before: Recording,
    after: Recording,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    match: MatchOption = "auto",
    modules: Mapping[str, str] | None = None,
    part: PartOption | None = None,
) -> Diff:
    tolerance = Tolerance(rtol, atol)
    if match not in get_args(MatchOption):
        raise UsageError(f'match must be "auto", "structure" or "values", not {match!r}')
    asked = match == "values" or bool(modules) or part is not None
    if asked and match == "structure":
        raise UsageError('modules= and part= pair ops by values; leave out match="structure"')
    for name, side in (("before", before), ("after", after)):
        if asked and not side.has_values:
            raise UsageError(f"pairing by values needs a trace, and {name} is a snapshot")
    sides = Side(before), Side(after)
    hints = Hints({} if modules is None else modules, *sides)
    stretch = None if part is None else InputPart(part, before.document, after.document)
    with torch.no_grad():
        matching = match_structure(*sides)

        @cache
        def pairing() -> Pairing:
            sure = {b: a for b, a in matching.ops.items() if _is_sure(matching, a, b)}
            found = Pairing(
                ValueGraph(sides[0], stretch), ValueGraph(sides[1]), tolerance, hints, sure
            )
            found.find_equals()
            return found

        too_few = match == "auto" and _share_paired(matching) < _ENOUGH_STRUCTURE
        if asked or (too_few and _pairs_more(pairing(), matching)):
            found, params = _by_values(pairing(), None if asked else matching)
        else:
            found = _begin(before, after)
            params = compare_by_structure(found, matching, tolerance)
            if match == "auto" and _may_be_rewritten(found):
                other, other_params = _by_values(pairing(), matching)
                if other.first_divergence is None:
                    found, params = other, other_params
        if found.match == "structure":
            _warn_of_other_names(found)
        if stretch is None:
            _add_gradients(found, sides, params, tolerance)
        elif before.document.backward and after.document.backward:
            found.notices.append("Gradients are not compared: a part has another loss.")
    _add_to_headline(found)
    found.notices.append(ONE_PATH)
    return found


def _share_paired(matching: Matching) -> float:
    """Of the shorter run, so that an adapter or a deeper model does not count against it."""
    sides = matching.before, matching.after
    shorter = min(sum(op.kind == "op" for op in side.ops) for side in sides)
    if shorter < _MIN_OPS or not all(side.recording.has_values for side in sides):
        return 1.0
    return sum(matching.after.ops[b].kind == "op" for b in matching.ops) / shorter


def _is_sure(matching: Matching, a: int, b: int) -> bool:
    """Whether two ops that structure paired are the same line of code in the same module."""
    old, new = matching.before.ops[a], matching.after.ops[b]
    places = {
        (side.unwrapped(side.module(op.call).address), op.func, op.source and op.source.text)
        for side, op in ((matching.before, old), (matching.after, new))
    }
    return len(places) == 1


def _pairs_more(pairing: Pairing, matching: Matching) -> bool:
    """Whether values found pairs that structure missed, or structure found next to nothing."""
    before, after = pairing.before, pairing.after
    known = {(before.root[a], after.root[b]) for b, a in matching.ops.items()}
    agreeing = [b for b in pairing.pairs if pairing.agrees(b) and after.ops[b].kind == "op"]
    missed = any((pairing.partner(b), b) not in known for b in agreeing)
    return missed or _share_paired(matching) < _ENOUGH_STRUCTURE / 2


def _may_be_rewritten(found: Diff) -> bool:
    """Whether the outputs agree past a divergence, and each run has code that the other lacks.

    Structure pairs like ops in two ways to write one layer, though they play different parts.
    """
    if found.first_divergence is None or not outputs_agree(found):
        return False
    paired = len(found.pairs)
    return all(len(side.document.ops) - paired >= _MIN_OPS for _, side in _sides(found))


def _by_values(pairing: Pairing, too_few: Matching | None) -> tuple[Diff, list[ParamPair]]:
    found = _begin(pairing.before.side.recording, pairing.after.side.recording)
    text = "Ops are paired by their values, so computation and wiring are not compared."
    if too_few:
        share = f"{len(too_few.ops):,} of {len(too_few.after.ops):,}"
        text = f"Structure paired only {share} ops. {text}"
    found.notices.append(text)
    return found, compare_by_values(found, pairing)


def _warn_of_other_names(found: Diff) -> None:
    old, new = found.before.document.name, found.after.document.name
    if old != new:
        text = f"the models have different names, {old} and {new}"
        warn("different_models", text)
        found.notices.append(f"Warning: {text}.")


def _sides(found: Diff) -> list[tuple[str, Recording]]:
    return [("before", found.before), ("after", found.after)]


def _has_notice(recording: Recording, code: str) -> bool:
    return any(notice.code == code for notice in recording.document.notices)


def _begin(before: Recording, after: Recording) -> Diff:
    """A comparison that holds only what the captures could not see."""
    found = Diff(before, after)
    for name, side in _sides(found):
        if side.document.outcome != "complete":
            found.caveats.append(f"The capture of {name} is {side.document.outcome}.")
        if opaque := sum(op.kind == "opaque" for op in side.document.ops):
            found.caveats.append(f"Capture could not see into {counted(opaque, 'op')} of {name}.")
        if _has_notice(side, "compiled"):
            found.caveats.append(
                f"The compiled parts of {name} were traced eagerly, "
                "so this says nothing about what the compiler makes of them."
            )
        if _has_notice(side, "other_thread"):
            found.caveats.append(f"Part of {name} ran on another thread, which is not recorded.")
    return found


def _add_gradients(
    found: Diff, sides: tuple[Side, Side], params: list[ParamPair], tolerance: Tolerance
) -> None:
    with_gradients = [name for name, side in _sides(found) if side.document.backward]
    if len(with_gradients) == 1:
        found.notices.append(f"Gradients are not compared: only {with_gradients[0]} has them.")
    if len(with_gradients) < 2:
        return
    # A gradient has passed through the whole model, so the coarsest float anywhere counts.
    coarsest = max(max(default_rtols(side), default=0.0) for side in sides)
    forward = "no forward value that was compared" if found.caveats else "no forward value"
    compare_gradients(found, params, *tolerance.given(coarsest))
    first = found.first_gradient_divergence
    if first is not None and found.first_divergence is None:
        place = describe_place(found.after, found.after.document.ops[first])
        found.first_divergence, found.status = first, "different"
        found.headline = f"Gradients first diverge at {place}; {forward} does"
    elif found.status == "equal" and found.caveats:
        found.status, found.headline = "inconclusive", "No difference found, on partial evidence"
    elif found.status == "equal" and found.gradient_errors:
        found.headline += "; the gradients agree"


def _add_to_headline(found: Diff) -> None:
    """What must not be left to the rows below it: a crash, and compiled code that did not run."""
    if found.first_divergence is None and any(_has_notice(s, "compiled") for _, s in _sides(found)):
        found.headline += "; compiled code was not run"
    crashes = []
    for name, side in _sides(found):
        if failure := side.document.failure:
            place = describe_place(side, side.document.ops[failure.op])
            crashes.append(f"{name.capitalize()} crashed at {place} with {failure.type}.")
    if len(crashes) == 1:
        found.status = "different"
    if crashes and found.first_divergence is None and not found.section("computation", "wiring"):
        found.headline = "No value differs up to there"
    found.headline = " ".join((*crashes, found.headline))
