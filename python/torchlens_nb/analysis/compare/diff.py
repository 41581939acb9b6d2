"""The whole comparison of two recordings, and the verdict on it.

Everything is worked out here, once, so that showing a comparison reads no tensor.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from numbers import Real
from typing import Literal

import torch

from torchlens_nb.analysis.compare.changes import Change, Changes, Section, mode_of
from torchlens_nb.analysis.compare.match import match
from torchlens_nb.analysis.compare.side import Side, param_slot
from torchlens_nb.analysis.compare.values import (
    Difference,
    Error,
    default_rtols,
    read,
    uninitialised,
)
from torchlens_nb.analysis.health import describe_place
from torchlens_nb.records.errors import UsageError, ValueUnavailableError, warn
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, ParamRecord

Status = Literal["equal", "close", "different", "inconclusive"]

ONE_PATH = "Each side is one execution path: code that did not run is not compared."
_SHAPES_DIFFER = "the shapes differ"


@dataclass(eq=False)
class Diff:
    """Ops are given by their position in `after`."""

    before: Recording
    after: Recording
    # The partner of each op in `before`.
    pairs: dict[int, int]
    # The same for module calls and parameters, by key.
    keys: dict[str, str] = field(default_factory=dict)
    records: list[Change] = field(default_factory=list)
    errors: dict[int, Error] = field(default_factory=dict)
    skipped: dict[int, str] = field(default_factory=dict)
    first_divergence: int | None = None
    # "close": the values agree within tolerance, though something else differs.
    status: Status = "inconclusive"
    headline: str = ""
    # What the values show, under the names "error", "cause", "onset", "largest" and "outputs".
    findings: dict[str, str] = field(default_factory=dict)
    # What the comparison could not see. With any of these it is never "equal".
    caveats: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def section(self, *names: Section) -> list[Change]:
        return [change for change in self.records if change.section in names]

    def diverges(self, index: int) -> bool:
        error = self.errors.get(index)
        return bool(error.differing) if error else self.skipped.get(index) == _SHAPES_DIFFER

    def difference(self, index: int) -> Difference:
        """For an op that has an error."""
        old, new = self.before.slot("op", self.pairs[index]), self.after.slot("op", index)
        return Difference(read(old, "before"), read(new, "after"))

    @property
    def coverage(self) -> str:
        old, new = len(self.before.document.ops), len(self.after.document.ops)
        matched = f"{len(self.pairs):,} ops matched, of {old:,} before and {new:,} after"
        if old == new == len(self.pairs):
            matched = f"all {new:,} ops matched"
        return f"{matched}; values compared for {len(self.errors):,}"

    @property
    def details(self) -> list[str]:
        """What belongs under the headline in a terminal."""
        return [f"{name.capitalize()}: {text}" for name, text in self.findings.items()]


def diff(
    before: Recording, after: Recording, *, rtol: float | None = None, atol: float | None = None
) -> Diff:
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not (isinstance(value, Real) and 0 <= value < math.inf):
            raise UsageError(f"{name} must be a finite number, zero or more, not {value!r}")
    changes = Changes(match(Side(before), Side(after)))
    found = Diff(
        before, after, dict(sorted((changes.matching.results | changes.matching.ops).items()))
    )
    for b, a in changes.matching.calls.items():
        found.keys[after.call_key(b)] = before.call_key(a)
    for a, b in changes.params:
        found.keys[after.document.params[b].address] = before.document.params[a].address
    if before.document.name != after.document.name:
        text = f"the models have different names, {before.document.name} and {after.document.name}"
        warn("different_models", text)
        found.notices.append(f"Warning: {text}.")
    if changes.renumbered:
        moves = [f"{old} → {new}" for old, new in changes.renumbered.items()]
        more = f" and {len(moves) - 3:,} more" if len(moves) > 3 else ""
        found.notices.append(f"Paired across shifted positions: {', '.join(moves[:3])}{more}.")
    if any(changes.matching.guessed):
        found.notices.append("No weights tell like modules apart, so their pairing is a guess.")
    found.notices.append(ONE_PATH)
    with torch.no_grad():
        _compare_ops(found, changes, rtol, atol)
        edited = _compare_params(found, changes) if before.has_values and after.has_values else {}
    found.records = _in_execution_order(found, changes.records.values())
    found.caveats += _caveats(found, changes)
    _judge(found, changes, edited)
    return found


def _in_execution_order(found: Diff, records: Iterable[Change]) -> list[Change]:
    """What only `before` has goes where it would have run in `after`."""
    partners = {a: b for b, a in found.pairs.items()}
    reached = [*accumulate((partners.get(op.index, -1) for op in found.before.document.ops), max)]

    def position(change: Change) -> float:
        if change.after:
            return found.after.by_label[change.after[0]]
        return reached[found.before.by_label[change.before[0]]] + 0.5 if change.before else -1

    return sorted(records, key=position)


def _compare_ops(found: Diff, changes: Changes, rtol: float | None, atol: float | None) -> None:
    sides = changes.before, changes.after
    rtols, garbage = [*map(default_rtols, sides)], [*map(uninitialised, sides)]
    for b, a in found.pairs.items():
        try:
            old = read(found.before.slot("op", a), "before")
            new = read(found.after.slot("op", b), "after")
        except ValueUnavailableError as reason:
            found.skipped[b] = str(reason)
            continue
        if _other_shard(found, sides[1].ops[b]):
            found.skipped[b] = "the two ranks hold different shards of it"
        elif old.shape != new.shape:
            found.skipped[b] = _SHAPES_DIFFER
        elif a in garbage[0] or b in garbage[1]:
            found.skipped[b] = "it may hold uninitialised memory"
        else:
            default = max(rtols[0][a], rtols[1][b])
            found.errors[b] = Difference(old, new).measure(default if rtol is None else rtol, atol)
    found.first_divergence = next((b for b in found.pairs if found.diverges(b)), None)


def _other_shard(found: Diff, record: OpRecord | ParamRecord) -> bool:
    ranks = {side.document.conditions.rank for side in (found.before, found.after)}
    return len(ranks) > 1 and ("Shard" in record.placements or "Partial" in record.placements)


def _compare_params(found: Diff, changes: Changes) -> dict[int, str]:
    """Adds a record for each parameter whose values differ, and says how each of them does."""
    edited: dict[int, str] = {}
    unread = 0
    for (a, b), (i, j) in changes.params.items():
        record = found.after.document.params[b]
        slots = param_slot(found.before, a), param_slot(found.after, b)
        try:
            old, new = read(slots[0], "before"), read(slots[1], "after")
        except ValueUnavailableError:
            unread += 1
            continue
        if slots[0].changed or slots[1].changed:
            # Parameters are held live, so the values that the run used are gone.
            if slots[0].tensor is slots[1].tensor and slots[0].version == slots[1].version:
                continue
            edited[b] = "was written after a capture, so the size of the change is not known"
        elif old.shape == new.shape and not _other_shard(found, record):
            # A copy in another precision is the same weight if rounding explains the difference.
            floats = [t.dtype for t in (old, new) if t.dtype.is_floating_point]
            eps = max(torch.finfo(dtype).eps for dtype in floats) if len({*floats}) > 1 else 0.0
            if (error := Difference(old, new).measure(eps, None)).differing:
                cells = f"{error.differing:,} of {error.cells:,} cells"
                edited[b] = f"differs in {cells}, by up to {error.max_abs:.3g}"
        if b in edited:
            changes.add("observation", record.kind, record.address, edited[b], [i], [j])
    if unread:
        found.notices.append(f"Not compared: {_count(unread, 'parameter')} with no stored value.")
    return edited


def _caveats(found: Diff, changes: Changes) -> list[str]:
    caveats = []
    for name, side in (("before", found.before), ("after", found.after)):
        if side.document.outcome != "complete":
            caveats.append(f"The capture of {name} is {side.document.outcome}.")
        if opaque := sum(op.kind == "opaque" for op in side.document.ops):
            caveats.append(f"Capture could not see into {_count(opaque, 'op')} of {name}.")
    if changes.redacted:
        caveats.append(f"Not compared: {_count(changes.redacted, 'redacted argument')}.")
    if unsure := sum(len(c.before) + len(c.after) for c in found.section("unmatched")):
        caveats.append(f"Not matched with confidence: {_count(unsure, 'op')}.")
    for reason, count in Counter(found.skipped.values()).most_common():
        caveats.append(f"Values skipped for {_count(count, 'op')}: {reason}.")
    return caveats


def _judge(found: Diff, changes: Changes, edited: dict[int, str]) -> None:
    ops = found.after.document.ops
    structural = len(found.section("computation", "wiring"))
    facts = [f"{_count(structural, 'change')} in computation or wiring"] * bool(structural)
    if observed := dict.fromkeys(change.kind for change in found.section("observation")):
        facts.append(f"runtime differences: {', '.join(observed)}")
    worst = max(found.errors, key=lambda index: found.errors[index].relative, default=None)
    onset = next((index for index, error in found.errors.items() if error.max_abs), None)
    outputs = [found.errors.get(b) for b in found.pairs if ops[b].kind == "output"]
    outputs_agree = bool(outputs) and all(error and not error.differing for error in outputs)
    at_output = max(filter(None, outputs), key=lambda error: error.relative, default=None)
    agree = "identical values" if onset is None else "same values within tolerance"
    if (first := found.first_divergence) is not None:
        found.status = "different"
        found.headline = f"Values first diverge at {describe_place(found.after, ops[first])}"
        if outputs_agree and at_output:
            found.headline += f"; the outputs differ by {100 * at_output.relative:.2g}%"
        old = found.before.document.ops[found.pairs[first]]
        shapes = f"the shape went from {list(old.shape or ())} to {list(ops[first].shape or ())}"
        found.findings["error"] = str(found.errors.get(first, shapes))
        found.findings["cause"] = _cause(found, changes, edited, ops[first])
    elif facts and outputs_agree:
        found.status, found.headline = "close", _sentence("; ".join((agree, *facts)))
    elif facts:
        found.status, found.headline = "different", _sentence("; ".join(facts))
    elif found.section("unmatched"):
        found.headline = "Inconclusive: some ops could not be matched"
    elif found.caveats:
        found.headline = "No difference found, on partial evidence"
    else:
        found.status, found.headline = "equal", f"Equal: same computation, {agree}"
    if onset is not None and (first is None or onset < first):
        place = describe_place(found.after, ops[onset])
        cause = _cause(found, changes, edited, ops[onset])
        found.findings["onset"] = f"first differs, within tolerance, at {place}. {cause}"
    if worst is not None and found.errors[worst].max_abs:
        place = describe_place(found.after, ops[worst])
        found.findings["largest"] = f"relative error {found.errors[worst].relative:.3g} at {place}"
        if at_output:
            found.findings["outputs"] = ("at worst, " if len(outputs) > 1 else "") + str(at_output)


def _cause(found: Diff, changes: Changes, edited: dict[int, str], op: OpRecord) -> str:
    """The nearest thing that explains why this op is the first to diverge."""
    old = found.before.document.ops[found.pairs[op.index]]
    if op.kind == "input" and old.dtype == op.dtype:
        return "The inputs of the two runs differ."
    for change in found.section("computation", "wiring"):
        if op.label in change.after and change.kind not in ("renamed", "moved", "memory"):
            return f"It changed here ({change.kind}): {change.detail}."
    modes = [mode_of(found.before.module_of(old)), mode_of(found.after.module_of(op))]
    if modes[0] != modes[1] and any(arg.name == "training" for arg in op.args):
        return f"Its module went from {modes[0]} to {modes[1]} mode."
    for arg in op.args:
        if arg.param is not None and arg.param in edited:
            address = found.after.document.params[arg.param].address
            return f"It reads {address}, which {edited[arg.param]}."
    for name, side, record, unpaired in (
        ("after", found.after, op, changes.ancestors[1]),
        ("before", found.before, old, changes.ancestors[0]),
    ):
        for parent in record.parents:
            if parent in unpaired:
                place = describe_place(side, side.document.ops[parent])
                return f"In {name} it reads {place}, which has no partner in the other run."
    if any(parent in found.skipped for parent in op.parents):
        return "Its operands were not compared, so the difference may have begun earlier."
    for name, record, partner in (("after", op, old), ("before", old, op)):
        if (bad := record.nonfinite) and record.index in bad.origins and not partner.nonfinite:
            narrowed = not bad.nan and record.dtype == "float16" != partner.dtype
            limit = " The largest float16 is 65,504." if narrowed else ""
            return f"{'NaN' if bad.nan else 'Infinity'} begins here in {name} only.{limit}"
    if inherited := max((found.errors[parent].relative for parent in op.parents), default=0):
        return f"Error built up: its operands are off by up to {inherited:.3g}, within tolerance."
    if old.dtype != op.dtype:
        return f"Its dtype changed from {old.dtype} to {op.dtype}."
    return "Its operands agree: look for randomness, another kernel, or a write through .data."


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
