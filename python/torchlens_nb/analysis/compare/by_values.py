"""A comparison whose ops are paired by their values: the pairs, the findings and the headline."""

from itertools import accumulate
from math import prod

from torchlens_nb.analysis.compare.arrangement import Fit, Value, fit
from torchlens_nb.analysis.compare.changes import Change, changed_conditions
from torchlens_nb.analysis.compare.divergence import Divergence
from torchlens_nb.analysis.compare.flow import Flow
from torchlens_nb.analysis.compare.gradients import ParamPair
from torchlens_nb.analysis.compare.outputs import Outputs
from torchlens_nb.analysis.compare.result import Diff, count
from torchlens_nb.analysis.compare.side import param_slot
from torchlens_nb.analysis.compare.suspects import Suspects
from torchlens_nb.analysis.compare.twins import NEAR, Twin, Twins
from torchlens_nb.analysis.compare.values import read_plain
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.records.errors import ValueUnavailableError
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord

_NAMES_SHOWN = 3


def compare_by_values(found: Diff, twins: Twins) -> list[ParamPair]:
    """Fills in `found`, from twins that are already known. Gives the paired parameters."""
    found.match = "values"
    twins.find_counterparts()
    outputs = Outputs(twins)
    divergence = Divergence(twins, outputs)
    passing = divergence.passing()
    dropped = {*passing}
    for root, twin in twins.pairs.items():
        if root not in dropped:
            _pair_group(found, twins, root, twin)
    for root, parts in twins.covered.items():
        found.pairs[root] = parts[0]
        found.skipped[root] = f"it agrees piece by piece with {count(len(parts), 'op')} of before"
    for twin in outputs.pairs.values():
        _add(found, twin)
    found.pairs = dict(sorted(found.pairs.items()))
    found.errors = dict(sorted(found.errors.items()))
    _pair_calls(found, twins)
    found.records += changed_conditions(twins.before.side, twins.after.side)
    _note_leftovers(found, divergence)
    _note_outputs(found, outputs)
    _note_passing(found, divergence, passing)
    _judge(found, divergence)
    return _pair_params(found, twins)


def _add(found: Diff, twin: Twin) -> None:
    index = twin.fit.new.op
    found.pairs[index], found.errors[index] = twin.fit.old.op, twin.error
    found.alignments[index] = twin.fit.alignment


def _pair_group(found: Diff, twins: Twins, root: int, twin: Twin) -> None:
    """Pairs two roots, and their views. A view has the cells of its root, and so its error."""
    before, after = twins.before, twins.after
    _add(found, twin)
    views = [at for at in after.members[root][1:] if after.ops[at].kind != "output"]
    if not views or twin.fit.distance >= NEAR:
        return
    group = [at for at in before.members[twins.partner(root)] if before.ops[at].kind != "output"]
    olds = [old for at in group for old in before.values(at) if old.size == twin.fit.new.size]
    used = {twin.fit.old.op}

    def unlikeness(option: Fit) -> tuple[bool, ...]:
        old, new = before.ops[option.old.op], after.ops[option.new.op]
        expected = twins.by_structure.get(new.index) == old.index
        return not expected, old.shape != new.shape, old.func != new.func, old.index in used

    limit = min(NEAR, 4 * max(twin.fit.distance, twin.error.relative) + twin.error.rtol)
    for new in (value for at in views for value in after.values(at)):
        options = [fit(old, new, transposing=False) for old in olds]
        if not any(option.distance <= limit for option in options):
            options = [fit(twin.fit.old, new)]
        if options := [option for option in options if option.distance <= limit]:
            best = min(options, key=unlikeness)
            used.add(best.old.op)
            _add(found, Twin(best, twin.error))


def _pair_calls(found: Diff, twins: Twins) -> None:
    """Calls are partners when their first outputs are, and they read about as many weights."""
    before, after = twins.before, twins.after
    sizes = _weights_read(before), _weights_read(after)
    by_output: dict[int, list[int]] = {}
    for a, call in enumerate(before.side.calls[1:], 1):
        for output in call.outputs[:1]:
            by_output.setdefault(before.root[output], []).append(a)
    calls = {0: 0}
    for b, call in enumerate(after.side.calls[1:], 1):
        if call.outputs and (root := after.root[call.outputs[0]]) in found.pairs:
            options = by_output.get(before.root[found.pairs[root]], [])
            gaps = [(abs(sizes[0][a] - sizes[1][b]), -a) for a in options]
            if gaps and min(gaps)[0] <= sizes[1][b] / 2:
                calls[b] = -min(gaps)[1]
    calls.update((b, a) for a, b in twins.hints.calls())
    found.keys.update((found.after.call_key(b), found.before.call_key(a)) for b, a in calls.items())


def _weights_read(flow: Flow) -> list[int]:
    """For each call, how many cells of parameters its ops read."""
    sizes = [prod(p.shape) * (p.kind == "parameter") for p in flow.side.params]
    read = (sum(sizes[a.param] for a in op.args if a.param is not None) for op in flow.ops)
    running = [0, *accumulate(read)]
    return [running[call.stop] - running[call.start] for call in flow.side.calls]


def _pair_params(found: Diff, twins: Twins) -> list[ParamPair]:
    """The parameters of paired ops that hold the same numbers."""
    pairs: dict[int, ParamPair] = {}
    for root, twin in twins.pairs.items():
        olds = _param_values(found.before, found.before.document.ops[twin.fit.old.op])
        for new in _param_values(found.after, found.after.document.ops[root]) if olds else ():
            fits = [fit(old, new) for old in olds if old.size == new.size]
            best = min(fits, key=lambda option: option.distance, default=None)
            if best and best.distance <= twin.error.rtol and new.op not in pairs:
                olds.remove(best.old)
                pairs[new.op] = ParamPair(best.old.op, new.op, root, best.alignment)
                address = found.after.document.params[new.op].address
                found.keys[address] = found.before.document.params[best.old.op].address
    return [*pairs.values()]


def _param_values(recording: Recording, op: OpRecord) -> list[Value]:
    values = []
    for param in (arg.param for arg in op.args if arg.param is not None):
        try:
            values.append(Value(param, read_plain(param_slot(recording, param), "")))
        except ValueUnavailableError:
            continue
    return [value for value in values if value.size]


def _note_leftovers(found: Diff, divergence: Divergence) -> None:
    twins, outputs = divergence.twins, divergence.outputs
    for name, flow, paired, left in (
        ("before", twins.before, {*found.pairs.values(), *twins.agreeing}, outputs.old),
        ("after", twins.after, {*found.pairs}, outputs.new),
    ):
        lone = [op.label for op in flow.ops if paired.isdisjoint((op.index, flow.root[op.index]))]
        if lone:
            labels = (lone, []) if flow is twins.before else ([], lone)
            detail = "no op of the other run holds their values"
            found.records.append(
                Change("unmatched", f"in {name}", count(len(lone), "op"), detail, *labels)
            )
        if flow.unread:
            reason = next(iter(flow.unread.values())).replace("the run", name)
            found.caveats.append(f"Values skipped for {count(len(flow.unread), 'op')}: {reason}.")
        unchecked = outputs.unchecked(flow) if outputs.pairs else left
        # Past a divergence, results are expected to have no twin.
        if unchecked and divergence.first is None:
            names = _names(flow, unchecked)
            found.caveats.append(f"Not compared, for want of a partner: {names} of {name}.")
        if not unchecked and left:
            found.notices.append(f"Only {name} returns {_names(flow, left)}; both compute that.")
    if outputs.totals:
        names = _names(twins.after, outputs.totals)
        notes = found.notices if outputs.pairs else found.caveats
        notes.append(f"Not compared: {names}, which in before covers more than the part.")


def _note_outputs(found: Diff, outputs: Outputs) -> None:
    before, after = outputs.twins.before, outputs.twins.after
    for b, twin in outputs.pairs.items():
        old, new = before.ops[twin.fit.old.op], after.ops[b]
        if old.shape != new.shape and not before.part:
            detail = f"{list(old.shape or ())} → {list(new.shape or ())}"
            detail += "" if twin.fit.in_order else ", with its axes in another order"
            name = new.name or new.label
            found.records.append(
                Change("observation", "shape", name, detail, [old.label], [new.label])
            )
    values = [twin.fit.new for twin in outputs.pairs.values()]
    blank = values and all(new.is_float and not new.fingerprint.rms for new in values)
    if blank and any(after.varies[at] and at not in found.pairs for at in after.members):
        found.caveats.append("The outputs hold only zeros or NaN, so their agreement says little.")


def _names(flow: Flow, ops: list[int]) -> str:
    names = ", ".join(flow.ops[at].name or flow.ops[at].label for at in ops[:_NAMES_SHOWN])
    return names + f" and {len(ops) - _NAMES_SHOWN:,} more" * (len(ops) > _NAMES_SHOWN)


def _note_passing(found: Diff, divergence: Divergence, passing: list[int]) -> None:
    """A layer that differs to no effect, as behind a gate of zero, may matter after training."""
    flow = divergence.flow
    layers = [at for at in passing if divergence.disagrees(at) and flow.family(at) == "weighted"]
    if layers:
        place = describe_place(found.after, flow.ops[min(layers)])
        more = f" and {count(len(layers) - 1, 'more layer')}" * (len(layers) > 1)
        found.notices.append(f"The runs differ at {place}{more}, and agree again afterwards.")
    if divergence.rounded and divergence.first is None:
        ops = count(len(divergence.rounded), "op")
        found.notices.append(f"Rounding takes some cells of {ops} beyond the tolerance on the way.")


def _judge(found: Diff, divergence: Divergence) -> None:
    twins, outputs, ops = divergence.twins, divergence.outputs, found.after.document.ops
    errors = [twin.error for twin in outputs.pairs.values()]
    if (root := divergence.first) is not None:
        _explain(found, divergence, root)
        complete = not (outputs.unchecked(twins.before) or outputs.unchecked(twins.after))
        found.diverge(errors if complete else [])
    elif found.caveats or not errors:
        found.headline = "No difference found, on partial evidence"
    else:
        part = twins.before.part
        found.status = "equal"
        where = f" on {part.text}" if part else ""
        what = "the output agrees" if len(errors) == 1 else f"{len(errors):,} outputs agree"
        worst = max(error.relative for error in errors)
        how = f"to a relative error of {worst:.2g}" if worst else "exactly"
        found.headline = f"Equal by values{where}: {what} {how}"
    if (onset := divergence.onset) is not None and (root is None or onset < root):
        place, size = describe_place(found.after, ops[onset]), found.errors[onset].relative
        found.findings["onset"] = f"the error jumps to {size:.3g}, within tolerance, at {place}"
    found.summarise_errors(errors)


def _explain(found: Diff, divergence: Divergence, root: int) -> None:
    twins, flow = divergence.twins, divergence.flow
    twin = None if twins.agrees(root) else twins.pairs.get(root)
    results = divergence.outputs
    if twin is None:
        wrong = (t for b, t in results.pairs.items() if flow.root[b] == root and not t.agrees)
        twin = next(wrong, None)
    suspects = Suspects(divergence, root, twin)
    cause = suspects.cause()
    first = root
    if twins.agrees(root):
        # The value is right, but it is not what `before` returns.
        returned = [at for at in flow.members[root] if at in results.pairs or at in results.new]
        first = twin.fit.new.op if twin else returned[0] if returned else root
    while flow.is_piece(first) and not twins.agrees(flow.parents[first][0]):
        first = flow.parents[first][0]
    found.first_divergence = first = first if cause.blamed is None else cause.blamed
    if suspects.agreed is not None:
        old = found.before.document.ops[twins.partner(suspects.agreed)]
        new = describe_place(found.after, flow.ops[suspects.agreed])
        found.findings["last agreed"] = f"{new}; in before, {describe_place(found.before, old)}"
    found.findings["after"] = _with_line(found.after, flow.ops[first])
    if twin:
        at = found.pairs.get(first) if flow.root[first] == first else None
        at = twins.before.root[twin.fit.old.op] if at is None else at
        while twins.before.is_piece(at) and twins.before.parents[at][0] in suspects.old:
            at = twins.before.parents[at][0]
        found.findings["before"] = _with_line(found.before, found.before.document.ops[at])
        shown = flow.ops[twin.fit.new.op]
        found.findings["error"] = f"at {shown.label}, " * (shown.index != first) + str(twin.error)
    found.findings["cause"] = cause.text


def _with_line(recording: Recording, op: OpRecord) -> str:
    line = f": {op.source.text}" if op.source and op.source.text else ""
    return describe_place(recording, op) + line
