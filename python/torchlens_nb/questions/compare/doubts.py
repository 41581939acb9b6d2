"""What stands between outputs that agree and "Equal", when ops are paired by their values.

Pairing by values does not compare code. So it has to say when the outputs prove little, and what
differs without reaching them.
"""

from torchlens_nb.analysis.matching.changes import Change
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.questions.compare.divergence import Divergence
from torchlens_nb.questions.compare.outcome import Diff
from torchlens_nb.questions.compare.outputs import Outputs
from torchlens_nb.questions.compare.pairing import Pairing
from torchlens_nb.questions.compare.value_graph import ValueGraph
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.wording import counted, listed

# With a record of one of these kinds, the runs are at best "close".
DIFFERING_KINDS = ("setting", "order")
# Arguments that change a result too little to be seen, and that no other op can make up for.
# Each has the text that stands for it when it is left out, if that is the same for every function.
_SETTINGS = {"eps": None, "momentum": None, "negative_slope": None, "approximate": "'none'"}


def note_doubts(found: Diff, divergence: Divergence, passing: list[int]) -> None:
    _note_leftovers(found, divergence)
    _note_outputs(found, divergence.outputs)
    _note_passing(found, divergence, passing)
    _note_settings(found, divergence.pairing)
    if divergence.first is None:
        _note_inputs(found, divergence.pairing)
        _note_blank_outputs(found, divergence.outputs)
        _note_dead_ends(found, divergence.outputs)


def _note_leftovers(found: Diff, divergence: Divergence) -> None:
    pairing, outputs = divergence.pairing, divergence.outputs
    for name, graph, paired, left in (
        ("before", pairing.before, {*found.pairs.values(), *pairing.agreeing}, outputs.old),
        ("after", pairing.after, {*found.pairs}, outputs.new),
    ):
        lone = [op.label for op in graph.ops if paired.isdisjoint((op.index, graph.root[op.index]))]
        if lone:
            labels = (lone, []) if graph is pairing.before else ([], lone)
            detail = "no op of the other run holds their values"
            found.records.append(
                Change("unmatched", f"in {name}", counted(len(lone), "op"), detail, *labels)
            )
        if graph.unread:
            reason = next(iter(graph.unread.values())).replace("the run", name)
            found.caveats.append(
                f"Values skipped for {counted(len(graph.unread), 'op')}: {reason}."
            )
        unchecked = outputs.unchecked(graph) if outputs.pairs else left
        # Past a divergence, results are expected to have no partner.
        if unchecked and divergence.first is None:
            names = _names(graph, unchecked)
            found.caveats.append(f"Not compared, for want of a partner: {names} of {name}.")
        if not unchecked and left and not (outputs.old and outputs.new):
            found.notices.append(f"Only {name} returns {_names(graph, left)}; both compute that.")
    if outputs.old and outputs.new and divergence.first is None and not found.caveats:
        old, new = _names(pairing.before, outputs.old), _names(pairing.after, outputs.new)
        found.caveats.append(f"The runs return different things: {old} of before, {new} of after.")
    if outputs.totals:
        names = _names(pairing.after, outputs.totals)
        notes = found.notices if outputs.pairs else found.caveats
        notes.append(f"Not compared: {names}, which in before covers more than the part.")


def _note_outputs(found: Diff, outputs: Outputs) -> None:
    before, after = outputs.pairing.before, outputs.pairing.after
    names = [{op.name for op in graph.ops if op.kind == "output"} for graph in (before, after)]
    for b, pair in outputs.pairs.items():
        old, new = before.ops[pair.fit.old.op], after.ops[b]
        if old.shape != new.shape and not before.part:
            detail = f"{list(old.shape or ())} → {list(new.shape or ())}"
            detail += "" if pair.fit.in_order else ", with its axes in another order"
            name = new.name or new.label
            found.records.append(
                Change("observation", "shape", name, detail, [old.label], [new.label])
            )
        if old.name != new.name and names[0] == names[1] and pair.agrees:
            detail = f"after returns what before returns as {old.name}"
            found.records.append(
                Change("observation", "order", new.name, detail, [old.label], [new.label])
            )


def _names(graph: ValueGraph, ops: list[int]) -> str:
    return listed((graph.ops[at].name or graph.ops[at].label for at in ops), 3)


def _note_passing(found: Diff, divergence: Divergence, passing: list[int]) -> None:
    """A layer that differs to no effect, as behind a gate of zero, may matter after training."""
    graph = divergence.graph
    layers = [at for at in passing if divergence.disagrees(at) and graph.family(at) == "weighted"]
    if layers:
        place = describe_place(found.after, graph.ops[min(layers)])
        more = f" and {counted(len(layers) - 1, 'more layer')}" * (len(layers) > 1)
        found.notices.append(f"The runs differ at {place}{more}, and agree again afterwards.")
    if divergence.rounded and divergence.first is None:
        ops = counted(len(divergence.rounded), "op")
        found.notices.append(f"Rounding takes some cells of {ops} beyond the tolerance on the way.")


def _note_settings(found: Diff, pairing: Pairing) -> None:
    for root, pair in pairing.pairs.items():
        old, new = pairing.before.ops[pair.fit.old.op], pairing.after.ops[root]
        if old.func == new.func and pair.agrees:
            for name in _SETTINGS:
                was, now = _setting(old, name), _setting(new, name)
                if was and now and was != now:
                    detail = f"{name} is {now} in after and {was} in before"
                    place, labels = describe_place(found.after, new), ([old.label], [new.label])
                    found.records.append(Change("observation", "setting", place, detail, *labels))


def _setting(op: OpRecord, name: str) -> str | None:
    given = {arg.name: arg.text for arg in op.args}
    # A batch norm in eval mode does not use its momentum.
    if name == "momentum" and given.get("training") != "True":
        return None
    return given.get(name, _SETTINGS[name])


def _note_inputs(found: Diff, pairing: Pairing) -> None:
    """Later inputs under other names may differ, since right models write masks in many ways."""
    differing = []
    for root, pair in pairing.pairs.items():
        old, new = pairing.before.ops[pair.fit.old.op], pairing.after.ops[root]
        alike = root == 0 or (old.name, old.dtype) == (new.name, new.dtype)
        if new.kind == "input" and alike and not pair.agrees:
            differing.append(root)
    if differing:
        found.caveats.append(f"The runs had different inputs: {_names(pairing.after, differing)}.")


def _note_blank_outputs(found: Diff, outputs: Outputs) -> None:
    before, after = outputs.pairing.before, outputs.pairing.after
    values = [pair.fit.new for pair in outputs.pairs.values()]
    if values and all(new.is_float and not new.fingerprint.rms for new in values):
        found.caveats.append("The outputs hold only zeros or NaN, so their agreement says little.")
    elif spoiled := [
        b
        for b, pair in outputs.pairs.items()
        if before.side.lineage[pair.fit.old.op] != after.side.lineage[b]
        if pair.fit.new.tensor.isnan().any()
    ]:
        found.caveats.append(f"Both runs have NaN in {_names(after, spoiled)}, which says little.")


def _note_dead_ends(found: Diff, outputs: Outputs) -> None:
    """One run may compute more than it needs. If both do, and disagree, one may be wrong."""
    pairing = outputs.pairing
    old = [at for at in pairing.before.dead_ends() if at not in pairing.agreeing]
    new = [at for at in pairing.after.dead_ends() if not pairing.agrees(at)]
    if pairing.before.part:
        old = [at for at in old if pairing.before.ops[at].shape]
    sides = ("before", pairing.before, old), ("after", pairing.after, new)
    if names := " and ".join(f"{_names(of, ops)} of {name}" for name, of, ops in sides if ops):
        in_block = any(ops and graph.side.recording.document.open_ended for _, graph, ops in sides)
        notes = found.caveats if (old and new) or in_block else found.notices
        notes.append(f"Not returned, and with no equal in the other run: {names}.")
