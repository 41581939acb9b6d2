"""A comparison whose ops are paired by their values: the pairs, the findings and the headline."""

from itertools import accumulate
from math import prod

from torchlens_nb.analysis.matching.changes import changed_conditions
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.questions.compare.arrangement import Fit, fit
from torchlens_nb.questions.compare.divergence import Divergence
from torchlens_nb.questions.compare.doubts import DIFFERING_KINDS, note_doubts
from torchlens_nb.questions.compare.flow import Flow
from torchlens_nb.questions.compare.outcome import Diff, count
from torchlens_nb.questions.compare.outputs import Outputs
from torchlens_nb.questions.compare.params import ParamPair, params_of_twins
from torchlens_nb.questions.compare.suspects import Suspects
from torchlens_nb.questions.compare.twins import NEAR, Twin, Twins
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord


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
    note_doubts(found, divergence, passing)
    _judge(found, divergence)
    return params_of_twins(found, twins)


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


def _judge(found: Diff, divergence: Divergence) -> None:
    twins, outputs, ops = divergence.twins, divergence.outputs, found.after.document.ops
    errors = [twin.error for twin in outputs.pairs.values()]
    if (root := divergence.first) is not None:
        _explain(found, divergence, root)
        complete = not (outputs.unchecked(twins.before) or outputs.unchecked(twins.after))
        found.diverge(errors if complete else [])
    elif facts := [change for change in found.records if change.kind in DIFFERING_KINDS]:
        more = f" and {len(facts) - 1:,} more" * (len(facts) > 1)
        found.status = "different" if found.caveats or not errors else "close"
        found.headline = f"No value diverges, but at {facts[0].subject}{more}, {facts[0].detail}"
    elif found.caveats or not errors:
        found.headline = "No difference found, on partial evidence"
    else:
        part = twins.before.part
        found.status = "equal"
        where = f" on {part.text}" if part else ""
        what = "the output agrees" if len(errors) == 1 else f"{len(errors):,} outputs agree"
        worst = max(error.relative for error in errors)
        how = f"to a relative error of {worst:.2g}" if worst else "exactly"
        layout = ", in another shape" * any(change.kind == "shape" for change in found.records)
        found.headline = f"Equal by values{where}: {what} {how}{layout}"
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
    if flow.unread.keys() & suspects.new or twins.before.unread.keys() & suspects.old:
        found.findings["cause"] = (
            "Values on the way were not compared, so it may have begun earlier."
        )


def _with_line(recording: Recording, op: OpRecord) -> str:
    line = f": {op.source.text}" if op.source and op.source.text else ""
    return describe_place(recording, op) + line
