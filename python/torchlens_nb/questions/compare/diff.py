"""The whole comparison of two recordings: how ops are paired, and what any verdict has to say."""

from collections.abc import Mapping
from functools import cache
from typing import Literal, NamedTuple, get_args

import torch

from torchlens_nb.analysis.matching.changes import Change
from torchlens_nb.analysis.matching.hints import Hints
from torchlens_nb.analysis.matching.match import Matching
from torchlens_nb.analysis.matching.match import match as match_structure
from torchlens_nb.analysis.matching.side import Side
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.errors import UsageError, warn
from torchlens_nb.questions.compare.accumulation import judge_accumulation
from torchlens_nb.questions.compare.added import judge_quantized, measure_added, quantized_side
from torchlens_nb.questions.compare.by_structure import (
    UNINITIALISED_MEMORY,
    compare_by_structure,
    lasts,
)
from torchlens_nb.questions.compare.by_values import compare_by_values
from torchlens_nb.questions.compare.gradients import compare_gradients
from torchlens_nb.questions.compare.outcome import (
    BY_VALUES,
    NOTHING_FOUND,
    ONE_PATH,
    SHAPES_DIFFER,
    SUMMARIES,
    Diff,
)
from torchlens_nb.questions.compare.pairing import Pairing
from torchlens_nb.questions.compare.params import ParamPair
from torchlens_nb.questions.compare.part import InputPart, PartOption
from torchlens_nb.questions.compare.precision import doubt_own_derivatives, remove_rounding
from torchlens_nb.questions.compare.returned import compare_returned
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.questions.compare.values import DEFAULT_RTOL, Tolerance
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import counted

MatchOption = Literal["auto", "structure", "values"]

# Values are tried when structure pairs less than this share of the shorter run.
_ENOUGH_STRUCTURE = 0.8
# In a shorter run than this, a few changed ops are a large share and still easy to read.
_MIN_OPS = 6


class Options(NamedTuple):
    match: MatchOption
    modules: Mapping[str, str]
    part: PartOption | None


def diff(
    before: Recording,
    after: Recording,
    tolerance: Tolerance,
    how: Options,
    returned: tuple[object, object],
) -> Diff:
    """`returned` is what the two calls returned, of which the tensors are in the recordings."""
    match, modules, part = how
    if match not in get_args(MatchOption):
        raise UsageError(f'match must be "auto", "structure" or "values", not {match!r}')
    asked = match == "values" or bool(modules) or part is not None
    if asked and match == "structure":
        raise UsageError('modules= and part= pair ops by values; leave out match="structure"')
    for name, side in (("before", before), ("after", after)):
        if asked and not side.has_values:
            raise UsageError(f"pairing by values needs a trace, and {name} is a snapshot")
    passes = [
        len(side.document.backward.seeds) for side in (before, after) if side.document.backward
    ]
    accumulates = len({*passes} - {0}) > 1 and part is None and match != "structure"
    if asked or accumulates:
        how = how._replace(match="values")

    def again(sides: tuple[Recording, Recording], finer: Tolerance, by_values: bool) -> Diff:
        options = how._replace(match="values") if by_values else how
        return _compare_forward(*sides, finer, options)[0]

    with torch.no_grad():
        found, params = _compare_forward(before, after, tolerance, how)
        if found.match == "structure":
            _warn_of_other_names(found)
        if accumulates:
            found.caveats = _begin(before, after).caveats
            judge_accumulation(found, passes, tolerance)
        elif tolerance.is_default and not found.quantized:
            remove_rounding(found, again)
        measure_added(found)
        if found.quantized:
            judge_quantized(found)
        if not accumulates:
            compare_returned(found, *returned, tolerance)
            _add_gradients(found, params, tolerance, part is not None)
    _add_to_headline(found)
    found.notices.append(ONE_PATH)
    return found


def _compare_forward(
    before: Recording, after: Recording, tolerance: Tolerance, how: Options
) -> tuple[Diff, list[ParamPair]]:
    sides = Side(before), Side(after)
    hints = Hints(how.modules, *sides)
    part = None if how.part is None else InputPart(how.part, before.document, after.document)
    matching = match_structure(*sides)

    @cache
    def pairing() -> Pairing:
        sure = {b: a for b, a in matching.ops.items() if _is_sure(matching, a, b)}
        found = Pairing(ValueGraph(sides[0], part), ValueGraph(sides[1]), tolerance, hints, sure)
        found.find_equals()
        return found

    if how.match == "values":
        return _by_values(pairing(), None)
    too_few = how.match == "auto" and _share_paired(matching) < _ENOUGH_STRUCTURE
    if too_few and _pairs_more(pairing(), matching):
        return _by_values(pairing(), matching)
    found = _begin(before, after)
    params = compare_by_structure(found, matching, tolerance)
    if how.match == "auto" and _is_merged(found, matching):
        return _by_values(pairing(), matching)
    if not _is_blame_in_doubt(found, matching):
        return found, params
    other, other_params = _by_values(pairing(), matching)
    if other.first_divergence is not None:
        _take_blame(found, other)
    elif how.match == "auto" and _is_rewritten(found, matching):
        return other, other_params
    elif how.match == "auto" and other.status != "inconclusive":
        _dismiss_blame(found, other)
    return found, params


def _is_blame_in_doubt(found: Diff, matching: Matching) -> bool:
    """Structure pairs like ops though they may play different parts, and follows no error on."""
    first = found.first_divergence
    if first is None or found.quantized or found.after.document.ops[first].kind == "input":
        return False
    if {*found.skipped.values()} - {SHAPES_DIFFER, UNINITIALISED_MEMORY}:
        return False
    has_unpaired = any(len(side.document.ops) > len(matching.ops) for _, side in found.sides())
    # A tolerance that is tighter than usual asks where the runs differ at all.
    error, dtype = found.errors.get(first), found.after.document.ops[first].dtype
    is_strict = error is not None and error.rtol < DEFAULT_RTOL.get(dtype, 0.0)
    return has_unpaired or not (is_strict or lasts(found, first))


def _take_blame(found: Diff, other: Diff) -> None:
    """Structure's own answer stands when it names a change, and values name no better op."""

    def changes_at(index: int | None) -> list[Change]:
        label = index is not None and found.after.document.ops[index].label
        return [c for c in found.section("computation", "wiring") if label in c.after]

    is_same = other.first_divergence == found.first_divergence
    if changes_at(found.first_divergence) and (is_same or other.blamed_error is None):
        return
    if is_same and not found.section("computation", "wiring", "unmatched"):
        return
    if removal := _removal_before_divergence(found):
        found.findings["change"] = str(removal)
        return
    advice, is_inserted = found.findings["try"], _blames_inserted_weights(found, other)
    found.take_blame(other)
    if is_inserted:
        found.findings |= {"cause": "It has no partner in the other run.", "try": advice}
        for of_wrong_partner in ("before", "error"):
            found.findings.pop(of_wrong_partner, None)
        found.blamed_error = None
    for change in changes_at(other.first_divergence)[:1]:
        found.findings["change"] = str(change)


def _removal_before_divergence(found: Diff) -> Change | None:
    """The module that after lacks, if the first op to diverge used to read its result.

    Values would pair that module's ops with those of the next, and blame the weights of those.
    """
    assert found.first_divergence is not None
    parents = found.after.document.ops[found.first_divergence].parents
    # Ops without a partner on this side too may be the same module, written in another way.
    if _has_other_weights(found) or any(parent not in found.pairs for parent in parents):
        return None
    ops = found.before.document.ops
    read = {ops[parent].label for parent in ops[found.pairs[found.first_divergence]].parents}
    modules = {module.address for module in found.before.document.modules}
    lost = (it for it in found.section("computation") if it.subject in modules and not it.after)
    return next((it for it in lost if not read.isdisjoint(it.before)), None)


def _blames_inserted_weights(found: Diff, other: Diff) -> bool:
    """Whether values have paired an added layer with the one whose place it has taken."""
    b = other.first_divergence
    if b is None or b in found.pairs or b not in other.pairs or _has_other_weights(found):
        return False
    has_weights = any(arg.param is not None for arg in found.after.document.ops[b].args)
    return has_weights and other.pairs[b] in found.pairs.values()


def _has_other_weights(found: Diff) -> bool:
    return any(change.kind == "parameter" for change in found.section("observation"))


def _dismiss_blame(found: Diff, other: Diff) -> None:
    assert found.first_divergence is not None
    place = describe_place(found.after, found.after.document.ops[found.first_divergence])
    found.findings = {"on the way": f"{place} differs. {found.findings['cause']}"} | {
        name: text for name, text in found.findings.items() if name in SUMMARIES
    }
    found.first_divergence, found.status = None, "close"
    found.headline = "The outputs agree: values differ on the way, but that does not last"
    if not other.outputs_agree:
        found.headline = other.headline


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


def _is_merged(found: Diff, matching: Matching) -> bool:
    """Whether one run has adapters, and the other gets the same outputs from other weights."""
    is_agreed = found.outputs_agree and found.first_divergence is None
    return bool(matching.adapters) and _has_other_weights(found) and is_agreed


def _is_rewritten(found: Diff, matching: Matching) -> bool:
    """Whether one run has an adapter, or each has a good deal of code that the other lacks."""
    unpaired = (len(side.document.ops) - len(found.pairs) for _, side in found.sides())
    return found.outputs_agree and (bool(matching.adapters) or min(unpaired) >= _MIN_OPS)


def _by_values(pairing: Pairing, too_few: Matching | None) -> tuple[Diff, list[ParamPair]]:
    found = _begin(pairing.before.side.recording, pairing.after.side.recording)
    found.notices.append(BY_VALUES)
    if too_few:
        most = counted(max(len(too_few.before.ops), len(too_few.after.ops)), "op")
        found.findings["pairing"] = f"Structure paired only {len(too_few.ops):,} of {most}"
    return found, compare_by_values(found, pairing)


def _warn_of_other_names(found: Diff) -> None:
    old, new = found.before.document.name, found.after.document.name
    if old != new:
        text = f"the models have different names, {old} and {new}"
        warn("different_models", text)
        found.notices.append(f"Warning: {text}.")


def _begin(before: Recording, after: Recording) -> Diff:
    """A comparison that holds only what the captures could not see."""
    found = Diff(before, after)
    found.quantized = quantized_side(found)
    for name, side in found.sides():
        if side.document.outcome != "complete":
            found.caveats.append(f"The capture of {name} is {side.document.outcome}.")
        if opaque := sum(op.kind == "opaque" for op in side.document.ops):
            found.caveats.append(f"Capture could not see into {counted(opaque, 'op')} of {name}.")
        if side.has_notice("compiled"):
            found.caveats.append(
                f"The compiled parts of {name} were traced eagerly, "
                "so this says nothing about what the compiler makes of them. "
                "tl.check(compiled, ...) runs the compiled code."
            )
        if side.has_notice("other_thread"):
            found.caveats.append(f"Part of {name} ran on another thread, which is not recorded.")
    return found


def _add_gradients(
    found: Diff, params: list[ParamPair], tolerance: Tolerance, is_part: bool
) -> None:
    with_gradients = [name for name, side in found.sides() if side.document.backward]
    if len(with_gradients) == 1:
        found.notices.append(f"Gradients are not compared: only {with_gradients[0]} has them.")
    if len(with_gradients) < 2:
        return
    if is_part:
        found.notices.append("Gradients are not compared: a part has another loss.")
        return
    forward = "no forward value that was compared" if found.caveats else "no forward value"
    compare_gradients(found, params, tolerance)
    first = found.first_gradient_divergence
    if first is not None and found.first_divergence is None:
        place = describe_place(found.after, found.after.document.ops[first])
        found.first_divergence, found.status = first, "different"
        found.headline = f"Gradients first diverge at {place}; {forward} does"
    elif found.status == "equal" and found.caveats:
        found.status, found.headline = "inconclusive", NOTHING_FOUND
    elif found.status == "equal" and found.gradient_errors:
        found.headline += "; the gradients agree"
    if tolerance.is_default:
        doubt_own_derivatives(found)


def _add_to_headline(found: Diff) -> None:
    """What must not be left to the rows below it: a crash, and compiled code that did not run."""
    if any(side.has_notice("compiled") for _, side in found.sides()):
        if found.status == "close":
            found.status = "inconclusive"
        if found.status == "inconclusive":
            found.headline = "Use tl.check: the traces agree, but compiled code was not run"
        else:
            found.headline += "; compiled code was not run"
    crashes = []
    for name, side in found.sides():
        if failure := side.document.failure:
            place = describe_place(side, side.document.ops[failure.op])
            crashes.append(f"{name.capitalize()} crashed at {place} with {failure.type}.")
    if len(crashes) == 1:
        found.status = "different"
    if crashes and found.first_divergence is None and not found.section("computation", "wiring"):
        found.headline = "No value differs up to there"
    found.headline = " ".join((*crashes, found.headline))
