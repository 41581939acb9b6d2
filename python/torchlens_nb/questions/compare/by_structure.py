"""A comparison whose ops are paired by structure: the errors, the causes and the headline."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate

import torch

from torchlens_nb.analysis.matching.changes import Change, Changes, mode_of
from torchlens_nb.analysis.matching.match import Matching
from torchlens_nb.analysis.replay import operand_slots
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.table import UNINITIALISED
from torchlens_nb.questions.compare.outcome import NOTHING_FOUND, SHAPES_DIFFER, Diff
from torchlens_nb.questions.compare.params import ParamPair
from torchlens_nb.questions.compare.values import (
    Difference,
    Tolerance,
    default_rtols,
    kernel_noise,
    read,
    uninitialised,
)
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, ParamRecord
from torchlens_nb.records.wording import counted, listed
from torchlens_nb.tensors.facts import is_dense

UNINITIALISED_MEMORY = "it may hold uninitialised memory"


def compare_by_structure(found: Diff, matching: Matching, tolerance: Tolerance) -> list[ParamPair]:
    """Fills in `found`, and gives the paired parameters."""
    before, after, changes = found.before, found.after, Changes(matching)
    found.pairs = dict(sorted((matching.ops | matching.results).items()))
    for b, a in matching.calls.items():
        found.keys[after.call_key(b)] = before.call_key(a)
    for a, b in changes.params:
        found.keys[after.document.params[b].address] = before.document.params[a].address
    if changes.renumbered:
        moves = [f"{old} → {new}" for old, new in changes.renumbered.items()]
        found.notices.append(f"Paired across shifted positions: {listed(moves, 3)}.")
    if any(matching.guessed):
        longer = (
            matching.before
            if len(matching.guessed[0]) > len(matching.guessed[1])
            else matching.after
        )
        calls = sorted(matching.guessed[longer is matching.after])
        row = f"{longer.module(calls[0]).address} to {longer.module(calls[-1]).address}"
        found.notices.append(
            f"No weights tell the like modules from {row} apart, so they are paired in order, "
            "and which of them has no partner is a guess."
        )
    _compare_ops(found, changes, tolerance)
    edited = _compare_params(found, changes) if before.has_values and after.has_values else {}
    found.records = _in_execution_order(found, changes.records.values())
    found.caveats += _caveats(found, changes)
    _judge(found, changes, edited, tolerance)
    return [
        ParamPair(a, b, reader)
        for (a, b), (_, reader) in changes.params.items()
        if not _other_shard(found, after.document.params[b])
    ]


def _in_execution_order(found: Diff, records: Iterable[Change]) -> list[Change]:
    """What only `before` has goes where it would have run in `after`."""
    partners = {a: b for b, a in found.pairs.items()}
    reached = [*accumulate((partners.get(op.index, -1) for op in found.before.document.ops), max)]

    def position(change: Change) -> float:
        if change.after:
            return found.after.by_label[change.after[0]]
        return reached[found.before.by_label[change.before[0]]] + 0.5 if change.before else -1

    return sorted(records, key=position)


def _compare_ops(found: Diff, changes: Changes, tolerance: Tolerance) -> None:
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
            found.skipped[b] = SHAPES_DIFFER
        else:
            error = Difference(old, new).measure(*tolerance.given(max(rtols[0][a], rtols[1][b])))
            fresh = sides[1].ops[b].func in UNINITIALISED
            if fresh or (error.differing and (a in garbage[0] or b in garbage[1])):
                found.skipped[b] = UNINITIALISED_MEMORY
            else:
                found.errors[b] = error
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
        slots = found.before.slot_as_read(a), found.after.slot_as_read(b)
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
                cells = f"{error.differing:,} of {counted(error.cells, 'cell')}"
                edited[b] = f"differs in {cells}, by up to {error.max_abs:.3g}"
        if b in edited:
            changes.add("observation", record.kind, record.address, edited[b], [i], [j])
    if unread:
        found.notices.append(f"Not compared: {counted(unread, 'parameter')} with no stored value.")
    return edited


def _caveats(found: Diff, changes: Changes) -> list[str]:
    caveats = []
    if changes.redacted:
        caveats.append(f"Not compared: {counted(changes.redacted, 'redacted argument')}.")
    if unsure := sum(len(c.before) + len(c.after) for c in found.section("unmatched")):
        caveats.append(f"Not matched with confidence: {counted(unsure, 'op')}.")
    # What an empty buffer held hides nothing, since the ops that read it are compared.
    results = {*_results(found.after)}
    reasons = (
        why for b, why in found.skipped.items() if why != UNINITIALISED_MEMORY or b in results
    )
    for reason, number in Counter(reasons).most_common():
        caveats.append(f"Values skipped for {counted(number, 'op')}: {reason}.")
    return caveats


def _results(recording: Recording) -> list[int]:
    """The outputs and the loss. In a `record` block, whatever nothing else read may be one too."""
    document = recording.document
    found = {op.index for op in document.ops if op.kind == "output"}
    found.update(document.backward.seeds if document.backward else ())
    if document.open_ended:
        found.update(index for index, read in enumerate(recording.children) if not read)
    return sorted(found)


def lasts(found: Diff, first: int) -> bool:
    """Whether the divergence goes on to every result, by ops that diverge or were not compared."""
    felt = {first}
    for op in found.after.document.ops[first:]:
        if not felt.isdisjoint(op.parents) and (
            op.index not in found.errors or found.diverges(op.index)
        ):
            felt.add(op.index)
    return felt.issuperset(_results(found.after))


def _judge(found: Diff, changes: Changes, edited: dict[int, str], tolerance: Tolerance) -> None:
    ops = found.after.document.ops
    results = _results(found.after)
    compared = [b for b in results if b in found.errors]
    outputs = [found.errors[b] for b in compared]
    complete = compared == results and {*_results(found.before)} <= {
        found.pairs[b] for b in compared
    }
    found.outputs_agree = complete and bool(outputs) and not any(e.differing for e in outputs)
    onset = next((index for index, error in found.errors.items() if error.max_abs), None)
    if onset is not None and tolerance.is_default and not found.diverges(onset):
        _refuse_excuse(found, onset)
    structural = len(found.section("computation", "wiring"))
    facts = [f"{counted(structural, 'change')} in computation or wiring"] * bool(structural)
    if observed := dict.fromkeys(change.kind for change in found.section("observation")):
        facts.append(f"runtime differences: {', '.join(observed)}")
    agree = "identical values" if onset is None else "same values within tolerance"
    if (first := found.first_divergence) is not None:
        found.diverge(outputs)
        old = found.before.document.ops[found.pairs[first]]
        shapes = f"the shape went from {list(old.shape or ())} to {list(ops[first].shape or ())}"
        found.findings["cause"], found.findings["try"] = _cause(found, changes, edited, ops[first])
        found.findings["error"] = str(found.errors.get(first, shapes))
        found.blamed_error = found.errors.get(first)
        if first in changes.matching.guessed_ops()[1]:
            found.findings["cause"] += " Its partner is only a guess, though."
    elif facts and found.outputs_agree:
        found.status, found.headline = "close", _sentence("; ".join((agree, *facts)))
    elif facts:
        found.status, found.headline = "different", _sentence("; ".join(facts))
    elif found.section("unmatched"):
        found.headline = "Inconclusive: some ops could not be matched"
    elif found.caveats:
        found.headline = NOTHING_FOUND
    else:
        found.status, found.headline = "equal", f"Equal: same computation, {agree}"
    if onset is not None and (first is None or onset < first):
        place = describe_place(found.after, ops[onset])
        cause, _ = _cause(found, changes, edited, ops[onset])
        found.findings["onset"] = f"first differs, within tolerance, at {place}. {cause}"
    found.summarise_errors(compared)


def _refuse_excuse(found: Diff, index: int) -> None:
    """The same code on the same operands, device and dtype has no rounding to excuse an error."""
    op, old = found.after.document.ops[index], found.before.document.ops[found.pairs[index]]
    conditions = {change.kind for change in found.section("condition")}
    if (
        any(op.label in change.after for change in found.records)
        or any(parent not in found.errors for parent in (*op.parents, index))
        or (old.func, old.device) != (op.func, op.device)
        or "autocast" in conditions
        or found.before.document.conditions.tf32 != found.after.document.conditions.tf32
    ):
        return
    error = found.errors[index]
    if error.relative > kernel_noise(op.dtype):
        found.errors[index] = found.difference(index).measure(kernel_noise(op.dtype) / 2, None)
        found.first_divergence = index
    # Kernels are chosen by the layout of memory, by grad mode and by the version of torch.
    elif not conditions and _layouts(found.before, old) == _layouts(found.after, op):
        place, labels = describe_place(found.after, op), ([old.label], [op.label])
        what = "the input differs" if op.kind == "input" else "the same call gives other numbers"
        detail = f"{what}, by {error.relative:.2g}"
        found.records.append(Change("observation", "values", place, detail, *labels))


def _layouts(recording: Recording, op: OpRecord) -> list[object]:
    slots = (slot for arg in op.args if arg.is_tensor for slot in operand_slots(recording, arg))
    values = (slot.get() for slot in slots if not slot.missing)
    return [op.requires_grad, *(value.stride() for value in values if is_dense(value))]


def _cause(found: Diff, changes: Changes, edited: dict[int, str], op: OpRecord) -> tuple[str, str]:
    """The nearest thing that explains why this op is the first to diverge, and what to try."""
    old = found.before.document.ops[found.pairs[op.index]]
    sides = ("after", found.after, op), ("before", found.before, old)
    undo, earlier = "undo that change, if it was not meant", 'trace both with save="all"'
    if op.kind == "input" and old.dtype == op.dtype:
        return "The inputs of the two runs differ.", "give both runs the same input"
    for change in found.section("computation", "wiring"):
        if op.label in change.after and change.kind not in ("renamed", "moved", "memory"):
            return f"It changed here ({change.kind}): {change.detail}.", undo
    modes = [mode_of(found.before.module_of(old)), mode_of(found.after.module_of(op))]
    if modes[0] != modes[1] and any(arg.name == "training" for arg in op.args):
        return f"Its module went from {modes[0]} to {modes[1]} mode.", "call .eval() on both models"
    for param in (arg.param for arg in op.args if arg.param is not None and arg.param in edited):
        text = f"It reads {found.after.document.params[param].address}, which {edited[param]}."
        return text, "check how this weight is loaded or written"
    for (name, side, record), unpaired in zip(sides, changes.ancestors[::-1], strict=True):
        for parent in filter(unpaired.__contains__, record.parents):
            place = describe_place(side, side.document.ops[parent])
            return f"In {name} it reads {place}, which has no partner in the other run.", undo
    for was, now in zip(old.args, op.args, strict=False):
        if was.is_tensor and now.is_tensor:
            records = found.before.record_of(was), found.after.record_of(now)
            shapes = [list(record.shape or ()) for record in records]
            if shapes[0] != shapes[1]:
                text = f"The shape of its operand {now.name} went from {shapes[0]} to {shapes[1]}."
                return text, undo
    if any(parent not in found.errors for parent in op.parents):
        return "Its operands were not compared, so the difference may have begun earlier.", earlier
    for name, record, partner in (("after", op, old), ("before", old, op)):
        if (bad := record.nonfinite) and record.index in bad.origins and not partner.nonfinite:
            narrowed = not bad.nan and record.dtype == "float16" != partner.dtype
            text = f"{'NaN' if bad.nan else 'Infinity'} begins here in {name} only."
            text += " The largest float16 is 65,504." * narrowed
            return text, f"read the verdict of the trace of {name}, which says why"
    if inherited := max((found.errors[parent].relative for parent in op.parents), default=0):
        text = f"Error built up: its operands are off by up to {inherited:.3g}, within tolerance."
        return text, "look at where the error begins, in the plot"
    if old.dtype != op.dtype:
        return f"Its dtype changed from {old.dtype} to {op.dtype}.", "compute it in a wider float"
    if old.shape != op.shape:
        text = "Its operands have the same shapes, so an argument or their values set its own."
        return text, "compare the arguments of the two calls"
    params = ((side, arg.param) for _, side, record in sides for arg in record.args)
    if any(param is not None and side.slot_as_read(param).missing for side, param in params):
        text = "Its weights were not compared, and its other operands agree."
        return text, "save both traces with parameters=True"
    return "Its operands agree.", "look for randomness, another kernel, or a write through .data"


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
