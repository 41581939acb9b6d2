"""A comparison whose ops are paired by their values: the pairs, the findings and the headline."""

from itertools import accumulate
from math import prod

from torchlens_nb.analysis.matching.changes import changed_conditions
from torchlens_nb.analysis.matching.side import Side
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.questions.compare.arrangement import Fit, fit
from torchlens_nb.questions.compare.blame import Blame
from torchlens_nb.questions.compare.causes import FoundCause, explain
from torchlens_nb.questions.compare.doubts import DIFFERING_KINDS, note_doubts
from torchlens_nb.questions.compare.outcome import NOTHING_FOUND, Diff
from torchlens_nb.questions.compare.outputs import Outputs
from torchlens_nb.questions.compare.pairing import NEAR, Pairing, ValuePair
from torchlens_nb.questions.compare.params import ParamPair, params_of_pairs
from torchlens_nb.questions.compare.stretch import Stretch
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.questions.compare.weights import stored_rounding
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.wording import and_more, counted


def compare_by_values(found: Diff, pairing: Pairing, retries: int = 2) -> list[ParamPair]:
    """Fills in `found`, from equal values that are already known. Gives the paired parameters."""
    found.match = "values"
    pairing.find_counterparts()
    outputs = Outputs(pairing)
    blame = Blame(pairing, outputs)
    divergence = blame.divergence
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
    if blame.stretch and blame.stretch.pair:
        _add(found, blame.stretch.pair)
    found.pairs = dict(sorted(found.pairs.items()))
    found.errors = dict(sorted(found.errors.items()))
    _pair_calls(found, pairing)
    found.records += changed_conditions(pairing.before.side, pairing.after.side)
    note_doubts(found, divergence, passing)
    _judge(found, blame)
    if retries and (mended := blame.without_idle_table()):
        again = Diff(found.before, mended)
        graphs = pairing.before, ValueGraph(Side(mended))
        other = Pairing(*graphs, pairing.tolerance, pairing.hints, pairing.by_structure)
        other.find_equals()
        compare_by_values(again, other, retries - 1)
        if found.first_divergence is not None and again.first_divergence is not None:
            place = describe_place(found.after, found.after.document.ops[found.first_divergence])
            found.take_blame(again)
            found.notices.append(f"The runs differ at {place} too, to no effect on the output.")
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


def _judge(found: Diff, blame: Blame) -> None:
    divergence = blame.divergence
    pairing, outputs, ops = divergence.pairing, divergence.outputs, found.after.document.ops
    errors = [pair.error for pair in outputs.pairs.values()]
    root = divergence.first
    complete = errors and not (
        outputs.unchecked(pairing.before) or outputs.unchecked(pairing.after)
    )
    found.outputs_agree = bool(complete) and not any(error.differing for error in errors)
    if blame.stretch:
        _explain(found, blame, blame.stretch)
        found.diverge(errors)
    elif found.tell_outputs(outputs.pairs):
        found.status = "close"
        found.headline = f"{found.tell_outputs(outputs.pairs)}, in a way that cancels further on"
    elif facts := [change for change in found.records if change.kind in DIFFERING_KINDS]:
        more = and_more(len(facts) - 1)
        found.status = "different" if found.caveats or not errors else "close"
        found.headline = f"No value diverges, but at {facts[0].subject}{more}, {facts[0].detail}"
    elif found.caveats or not errors:
        found.headline = NOTHING_FOUND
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
    found.summarise_errors(list(outputs.pairs))


def _explain(found: Diff, blame: Blame, stretch: Stretch) -> None:
    pairing, pair, before, after = stretch.pairing, stretch.pair, stretch.before, stretch.after
    cause, first = explain(stretch), stretch.op.index
    if first in blame.divergence.rounded:
        cause = FoundCause(
            "Error built up: its own is no more than the rounding before it explains.",
            "trace both in float32",
        )
    while after.is_piece(first) and not pairing.agrees(after.parents[first][0]):
        first = after.parents[first][0]
    found.first_divergence = first = first if cause.blamed is None else cause.blamed
    found.findings["cause"], found.findings["try"] = cause.text, cause.advice
    found.findings["after"] = _with_line(found.after, after.ops[first])
    if pair:
        at = found.pairs.get(first, before.root[pair.fit.old.op])
        while before.is_piece(at) and before.parents[at][0] in stretch.old:
            at = before.parents[at][0]
        found.findings["before"] = _with_line(found.before, before.ops[at])
        shown = after.ops[pair.fit.new.op]
        found.findings["error"] = f"at {shown.label}, " * (shown.index != first) + str(pair.error)
    if stretch.agreed is not None:
        old = describe_place(found.before, before.ops[pairing.partner(stretch.agreed)])
        new = describe_place(found.after, after.ops[stretch.agreed])
        found.findings["last agreed"] = f"{new}; in before, {old}"
    found.stored_rounding = stored_rounding(stretch)
    found.blamed_error = pair.error if pair else None
    if blame.untested:
        found.notices.append(f"The blame was not tested: {blame.untested}.")


def _with_line(recording: Recording, op: OpRecord) -> str:
    line = f": {op.source.text}" if op.source and op.source.text else ""
    return describe_place(recording, op) + line
