"""A comparison whose ops are paired by their values: the pairs, the findings and the headline."""

from itertools import accumulate
from math import prod

from torchlens_nb.analysis.matching.changes import changed_conditions
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.questions.compare.arrangement import Fit, fit
from torchlens_nb.questions.compare.divergence import Divergence
from torchlens_nb.questions.compare.doubts import DIFFERING_KINDS, note_doubts
from torchlens_nb.questions.compare.outcome import Diff
from torchlens_nb.questions.compare.outputs import Outputs
from torchlens_nb.questions.compare.pairing import NEAR, Pairing, ValuePair
from torchlens_nb.questions.compare.params import ParamPair, params_of_pairs
from torchlens_nb.questions.compare.suspects import Suspects
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.wording import counted


def compare_by_values(found: Diff, pairing: Pairing) -> list[ParamPair]:
    """Fills in `found`, from equal values that are already known. Gives the paired parameters."""
    found.match = "values"
    pairing.find_counterparts()
    outputs = Outputs(pairing)
    divergence = Divergence(pairing, outputs)
    passing = divergence.passing()
    dropped = {*passing}
    for root, pair in pairing.pairs.items():
        if root not in dropped:
            _pair_group(found, pairing, root, pair)
    for root, parts in pairing.covered.items():
        found.pairs[root] = parts[0]
        found.skipped[root] = f"it agrees piece by piece with {counted(len(parts), 'op')} of before"
    for pair in outputs.pairs.values():
        _add(found, pair)
    found.pairs = dict(sorted(found.pairs.items()))
    found.errors = dict(sorted(found.errors.items()))
    _pair_calls(found, pairing)
    found.records += changed_conditions(pairing.before.side, pairing.after.side)
    note_doubts(found, divergence, passing)
    _judge(found, divergence)
    return params_of_pairs(found, pairing)


def _add(found: Diff, pair: ValuePair) -> None:
    index = pair.fit.new.op
    found.pairs[index], found.errors[index] = pair.fit.old.op, pair.error
    found.alignments[index] = pair.fit.alignment


def _pair_group(found: Diff, pairing: Pairing, root: int, pair: ValuePair) -> None:
    """Pairs two roots, and their views. A view has the cells of its root, and so its error."""
    before, after = pairing.before, pairing.after
    _add(found, pair)
    views = [at for at in after.members[root][1:] if after.ops[at].kind != "output"]
    if not views or pair.fit.distance >= NEAR:
        return
    group = [at for at in before.members[pairing.partner(root)] if before.ops[at].kind != "output"]
    olds = [old for at in group for old in before.values(at) if old.size == pair.fit.new.size]
    used = {pair.fit.old.op}

    def unlikeness(option: Fit) -> tuple[bool, ...]:
        old, new = before.ops[option.old.op], after.ops[option.new.op]
        expected = pairing.by_structure.get(new.index) == old.index
        return not expected, old.shape != new.shape, old.func != new.func, old.index in used

    limit = min(NEAR, 4 * max(pair.fit.distance, pair.error.relative) + pair.error.rtol)
    for new in (value for at in views for value in after.values(at)):
        options = [fit(old, new, transposing=False) for old in olds]
        if not any(option.distance <= limit for option in options):
            options = [fit(pair.fit.old, new)]
        if options := [option for option in options if option.distance <= limit]:
            best = min(options, key=unlikeness)
            used.add(best.old.op)
            _add(found, ValuePair(best, pair.error))


def _pair_calls(found: Diff, pairing: Pairing) -> None:
    """Calls are partners when their first outputs are, and they read about as many weights."""
    before, after = pairing.before, pairing.after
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
    calls.update((b, a) for a, b in pairing.hints.calls())
    found.keys.update((found.after.call_key(b), found.before.call_key(a)) for b, a in calls.items())


def _weights_read(graph: ValueGraph) -> list[int]:
    """For each call, how many cells of parameters its ops read."""
    sizes = [prod(p.shape) * (p.kind == "parameter") for p in graph.side.params]
    read = (sum(sizes[a.param] for a in op.args if a.param is not None) for op in graph.ops)
    running = [0, *accumulate(read)]
    return [running[call.stop] - running[call.start] for call in graph.side.calls]


def _judge(found: Diff, divergence: Divergence) -> None:
    pairing, outputs, ops = divergence.pairing, divergence.outputs, found.after.document.ops
    errors = [pair.error for pair in outputs.pairs.values()]
    if (root := divergence.first) is not None:
        _explain(found, divergence, root)
        complete = not (outputs.unchecked(pairing.before) or outputs.unchecked(pairing.after))
        found.diverge(errors if complete else [])
    elif facts := [change for change in found.records if change.kind in DIFFERING_KINDS]:
        more = f" and {len(facts) - 1:,} more" * (len(facts) > 1)
        found.status = "different" if found.caveats or not errors else "close"
        found.headline = f"No value diverges, but at {facts[0].subject}{more}, {facts[0].detail}"
    elif found.caveats or not errors:
        found.headline = "No difference found, on partial evidence"
    else:
        part = pairing.before.part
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
    pairing, graph = divergence.pairing, divergence.graph
    pair = None if pairing.agrees(root) else pairing.pairs.get(root)
    results = divergence.outputs
    if pair is None:
        wrong = (t for b, t in results.pairs.items() if graph.root[b] == root and not t.agrees)
        pair = next(wrong, None)
    suspects = Suspects(divergence, root, pair)
    cause = suspects.cause()
    first = root
    if pairing.agrees(root):
        # The value is right, but it is not what `before` returns.
        returned = [at for at in graph.members[root] if at in results.pairs or at in results.new]
        first = pair.fit.new.op if pair else returned[0] if returned else root
    while graph.is_piece(first) and not pairing.agrees(graph.parents[first][0]):
        first = graph.parents[first][0]
    found.first_divergence = first = first if cause.blamed is None else cause.blamed
    if suspects.agreed is not None:
        old = found.before.document.ops[pairing.partner(suspects.agreed)]
        new = describe_place(found.after, graph.ops[suspects.agreed])
        found.findings["last agreed"] = f"{new}; in before, {describe_place(found.before, old)}"
    found.findings["after"] = _with_line(found.after, graph.ops[first])
    if pair:
        at = found.pairs.get(first) if graph.root[first] == first else None
        at = pairing.before.root[pair.fit.old.op] if at is None else at
        while pairing.before.is_piece(at) and pairing.before.parents[at][0] in suspects.old:
            at = pairing.before.parents[at][0]
        found.findings["before"] = _with_line(found.before, found.before.document.ops[at])
        shown = graph.ops[pair.fit.new.op]
        found.findings["error"] = f"at {shown.label}, " * (shown.index != first) + str(pair.error)
    found.findings["cause"] = cause.text
    if graph.unread.keys() & suspects.new or pairing.before.unread.keys() & suspects.old:
        found.findings["cause"] = (
            "Values on the way were not compared, so it may have begun earlier."
        )


def _with_line(recording: Recording, op: OpRecord) -> str:
    line = f": {op.source.text}" if op.source and op.source.text else ""
    return describe_place(recording, op) + line
