"""Moves notes to a new architecture, and says for each anchor how well it still fits.

Targets are paired by the matcher of `tl.compare`, and never across a rename or by a guess. An
anchor whose target is lost is matched later from the graph in which it last had one. A file does
not hold that graph, so the anchor also keeps descriptions of its target.
"""

import dataclasses
from functools import cache, partial

from msgspec.structs import replace

from torchlens_nb.analysis.matching.changes import Changes
from torchlens_nb.analysis.matching.match import Matching, match
from torchlens_nb.analysis.matching.side import Side, first_cells, stem
from torchlens_nb.analysis.matching.targets import (
    MAX_LINES,
    Descriptions,
    Positions,
    changes_between,
    checksum,
    context_of,
    ops_of,
)
from torchlens_nb.records.notes import Anchor, AnchorStatus, Notes, Original, View
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.redaction import redacted
from torchlens_nb.records.schema import Document
from torchlens_nb.records.validate import targets_of
from torchlens_nb.records.values import Slot


class _Homes(dict[Anchor, tuple[Recording, Anchor]]):
    """For a recording's lost anchors, the graph in which each last had a target, and that one."""

    def __init__(self, _: Recording) -> None:
        super().__init__()


def remains_of(recording: Recording) -> Recording:
    """All that is needed to carry a recording's notes over, without its large tensors."""
    remains = Recording(recording.document, has_values=recording.has_values)
    remains.values["param"] = {}
    for index in recording.values.get("param", {}):
        if (cells := first_cells(recording, index)) is not None:
            remains.values["param"][index] = Slot(cells)
    remains.memo(_Homes).update(recording.memo(_Homes))
    return remains


def carry_notes(old: Recording, new: Recording) -> Notes:
    """The notes of `old`, anchored in `new`."""
    carrier, homes = _Carrier(old, new), old.memo(_Homes)
    earlier: dict[Recording, _Carrier] = {}
    remains = cache(partial(remains_of, old))

    def carried(anchor: Anchor) -> Anchor:
        if home := homes.get(anchor):
            if home[0] not in earlier:
                earlier[home[0]] = _Carrier(home[0], new)
            moved = earlier[home[0]].anchor(home[1])
        else:
            moved = carrier.anchor(anchor)
        if moved.lost and (home or not anchor.lost):
            new.memo(_Homes)[moved] = home or (remains(), anchor)
        return moved

    notes = old.notes.with_anchors(carried)
    views, steps = (tuple(map(carrier.view, views)) for views in (notes.views, notes.steps))
    return replace(notes, views=views, steps=steps)


def same_picture(old: Document, new: Document) -> bool:
    """Whether each key names the same thing in both, and every node is drawn in the same place."""

    def picture(document: Document) -> list[object]:
        call_key = Recording(document).call_key
        return [(op.label, call_key(op.call), op.parents, op.shape) for op in document.ops]

    return old is new or picture(old) == picture(new)


class _Carrier:
    def __init__(self, old: Recording, new: Recording) -> None:
        # A context quotes arguments, and goes wherever the notes go, such as into a snapshot.
        old, new = (dataclasses.replace(it, document=redacted(it), _memo={}) for it in (old, new))
        self.old, self.new, self.targets = old, new, targets_of(old)
        matching = match(Side(old), Side(new))
        ops, self.doubtful = _paired_ops(matching)
        self.pairs = {"op": ops, "call": _paired_calls(matching), "param": self._paired_params(ops)}
        self.pairs["edge"] = ops
        self.described = cache(partial(Descriptions, old)), cache(partial(Descriptions, new))
        self.keys = {
            kind: {index: key for key, index in table.items()}
            for kind, table in targets_of(new).items()
        }
        self.same_picture = same_picture(old.document, new.document)

    def view(self, view: View) -> View:
        return replace(
            view,
            unfolded=tuple("..".join(map(self._label, key.split(".."))) for key in view.unfolded),
            camera=replace(view.camera, outdated=view.camera.outdated or not self.same_picture),
        )

    def anchor(self, anchor: Anchor) -> Anchor:
        kind = anchor.kind
        if anchor.lost:
            return self._found_again(anchor)
        keys = [anchor.key, anchor.source] if kind == "edge" else [anchor.key]
        before = tuple(self.targets[kind][key] for key in keys)
        was = context_of(self.old, kind, before)
        original = anchor.original or Original(anchor.label, tuple(was[:MAX_LINES]), checksum(was))
        if (after := self._partner(kind, before)) is None:
            return self._lost(anchor, original, before)
        now = context_of(self.new, kind, after)
        same = was == now and anchor.status != "context changed"
        changes = changes_between(was, now, original.changes)
        return self._placed(
            anchor, after, original, changes, same or original.checksum == checksum(now)
        )

    def _partner(self, kind: str, before: Positions) -> Positions | None:
        after = tuple(self.pairs[kind].get(index, -1) for index in before)
        if -1 in after:
            return None
        return (
            after if kind != "edge" or after[1] in self.new.document.ops[after[0]].parents else None
        )

    def _placed(
        self, anchor: Anchor, target: Positions, original: Original, changes: list[str], same: bool
    ) -> Anchor:
        key, *source = (self.keys[anchor.kind][index] for index in target)
        original = replace(original, changes=() if same else tuple(changes), last_seen=())
        status: AnchorStatus = "unchanged" if same else "context changed"
        return Anchor(anchor.kind, key, "".join(source), status, original)

    def _lost(self, anchor: Anchor, original: Original, before: Positions) -> Anchor:
        kind = anchor.kind
        unpaired = [ops_of(self.old, kind, at) for at in before if at not in self.pairs[kind]]
        doubted = unpaired and not any(map(self.doubtful.isdisjoint, unpaired))
        last_seen = tuple(self.described[0]().of(kind, before))
        # Words that fit something else in this graph would lead to that in the next.
        if self.described[1]().fitting(kind, last_seen) or (
            not doubted and any(self._left_its_row(op) for ops in unpaired for op in ops[:1])
        ):
            last_seen = ()
        status: AnchorStatus = "target ambiguous" if doubted else "target missing"
        return replace(anchor, status=status, original=replace(original, last_seen=last_seen))

    def _left_its_row(self, op: int) -> bool:
        """Whether the op's module was deleted from among its likes, so another has its place."""
        document, paired = self.old.document, self.pairs["call"]

        def row(call: int) -> tuple[str, str]:
            module = document.modules[document.calls[call].module]
            return stem(module.address), module.type

        gone = [row(at) for at in self.old.call_chain(document.ops[op].call) if at not in paired]
        return any("#" in address for address, _ in {*gone} & {*map(row, paired)})

    def _found_again(self, anchor: Anchor) -> Anchor:
        if not (original := anchor.original) or not original.last_seen:
            return anchor
        fitting = self.described[1]().fitting(anchor.kind, original.last_seen)
        if len(fitting) != 1:
            return anchor
        now = context_of(self.new, anchor.kind, fitting[0])
        changes = changes_between(original.context, now, ())
        if len(original.context) == MAX_LINES:
            # A line that the original seems to lack may be among those that it did not keep.
            changes = [line for line in changes if line.startswith("was")]
        return self._placed(
            anchor, fitting[0], original, changes, original.checksum == checksum(now)
        )

    def _label(self, label: str) -> str:
        index = self.pairs["op"].get(self.old.by_label.get(label, -1))
        return "" if index is None else self.keys["op"][index]

    def _paired_params(self, ops: dict[int, int]) -> dict[int, int]:
        """The parameters that paired ops read at the same place, under the same name."""
        old, new = self.old.document, self.new.document
        return {
            a.param: b.param
            for before, after in ops.items()
            for a, b in zip(old.ops[before].args, new.ops[after].args, strict=False)
            if a.param is not None
            and b.param is not None
            and stem(old.params[a.param].address) == stem(new.params[b.param].address)
        }


def _paired_ops(matching: Matching) -> tuple[dict[int, int], set[int]]:
    """The sure partner of each old op, and the old ops that are left in doubt."""
    before = matching.before
    uncertain, doubtful = (
        {index for item in items for index in before.span(item)}
        for items in (matching.uncertain, matching.doubtful)
    )
    for change in Changes(matching).records.values():
        ops = (before.recording.by_label[label] for label in change.before)
        if change.section == "unmatched":
            doubtful.update(ops)
        elif change.kind == "renamed":
            uncertain.update(ops)
    return {a: b for b, a in matching.ops.items() if a not in uncertain}, doubtful


def _paired_calls(matching: Matching) -> dict[int, int]:
    chain, uncertain = matching.before.recording.call_chain, {~item for item in matching.uncertain}
    return {a: b for b, a in matching.calls.items() if uncertain.isdisjoint(chain(a))}
