"""Moves notes to a new architecture, and says for each anchor how well it still fits.

Targets are paired by the matcher of `tl.compare`, and never across a rename or by a guess. Labels
are renumbered whenever an op is inserted, so an anchor's context is described without them.
"""

import dataclasses
from collections import Counter
from math import prod

from msgspec.structs import replace

from torchlens_nb.analysis.matching.changes import Changes
from torchlens_nb.analysis.matching.match import Matching, match
from torchlens_nb.analysis.matching.side import Side, stem
from torchlens_nb.records.notes import Anchor, AnchorStatus, Notes, Original, View
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.redaction import redacted
from torchlens_nb.records.schema import Arg, Document
from torchlens_nb.records.validate import targets_of

# An anchor keeps this many lines about its original target; all of them are compared.
MAX_CONTEXT = 12


def carry_notes(old: Recording, new: Recording) -> Notes:
    """The notes of `old`, anchored in `new`."""
    # An anchor's context quotes arguments, and goes wherever the notes go, such as into a snapshot.
    old, new = (dataclasses.replace(it, document=redacted(it), _memo={}) for it in (old, new))
    carrier = _Carrier(old, new)
    notes = old.notes.with_anchors(carrier.anchor)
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
        self.old, self.new, self.targets = old, new, targets_of(old)
        matching = match(Side(old), Side(new))
        ops, self.doubtful = _paired_ops(matching)
        self.pairs = {"op": ops, "call": _paired_calls(matching), "param": self._paired_params(ops)}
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
        if anchor.lost:
            return anchor
        kind = "op" if anchor.kind == "edge" else anchor.kind
        keys = [anchor.key, anchor.source] if anchor.kind == "edge" else [anchor.key]
        before = [self.targets[kind][key] for key in keys]
        context = _context(self.old, anchor.kind, before)
        original = anchor.original or Original(anchor.label, tuple(context[:MAX_CONTEXT]))
        status: AnchorStatus
        if unpaired := [index for index in before if index not in self.pairs[kind]]:
            doubted = all(self.doubtful.intersection(_ops(self.old, kind, at)) for at in unpaired)
            status = "target ambiguous" if doubted else "target missing"
            return replace(anchor, status=status, original=original)
        after = [self.pairs[kind][index] for index in before]
        if anchor.kind == "edge" and after[1] not in self.new.document.ops[after[0]].parents:
            return replace(anchor, status="target missing", original=original)
        # Once changed, it differs from its original however often it is carried on.
        same = anchor.status != "context changed" and context == _context(
            self.new, anchor.kind, after
        )
        key, *source = (self.keys[kind][index] for index in after)
        status = "unchanged" if same else "context changed"
        return Anchor(anchor.kind, key, "".join(source), status, original)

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
    doubtful = matching.guessed_ops()[0]
    # The loop that runs a row of like modules has ops of its own, with one pass for each module.
    loops = {before.calls[call].parent for call in matching.guessed[0]}
    doubtful.update(op.index for op in before.ops if op.call in loops and op.layer != op.label)
    pairs = {a: b for b, a in matching.ops.items() if a not in doubtful}
    for change in Changes(matching).records.values():
        ops = [before.recording.by_label[label] for label in change.before]
        if change.section == "unmatched":
            doubtful.update(ops)
        elif change.kind in ("renamed", "moved", "replaced"):
            for index in ops:
                pairs.pop(index, None)
    return pairs, doubtful


def _paired_calls(matching: Matching) -> dict[int, int]:
    before, after = matching.before, matching.after
    matched = {a: b for b, a in matching.calls.items()}
    renamed = {a for a, b in matched.items() if stem(before.name(a)) != stem(after.name(b))}
    unsure = renamed | matching.guessed[0]
    return {a: b for a, b in matched.items() if unsure.isdisjoint(before.recording.call_chain(a))}


def _ops(recording: Recording, kind: str, index: int) -> range | list[int]:
    if kind == "call":
        return range(recording.document.calls[index].start, recording.document.calls[index].stop)
    return recording.users_of[index] if kind == "param" else [index]


def _context(recording: Recording, kind: str, targets: list[int]) -> list[str]:
    """What a target is and what surrounds it, in lines that people can read."""
    document = recording.document

    def place(index: int) -> str:
        op = document.ops[index]
        module = recording.module_of(op).address
        return f"{op.name or op.func} in {module}" if module else op.name or op.func

    def value(index: int) -> str:
        op = document.ops[index]
        return f"{place(index)}: {op.dtype}{list(op.shape or ())}"

    def parameter(index: int) -> str:
        param = document.params[index]
        return f"{param.address}: {param.dtype}{list(param.shape)}"

    def argument(arg: Arg) -> str:
        if arg.param is not None:
            return parameter(arg.param)
        return str(arg.text) if arg.op is None else value(arg.op)

    def surroundings(index: int) -> list[str]:
        op = document.ops[index]
        return [
            value(index) + " (in place)" * (op.mutates is not None),
            *(f"argument {arg.name} is {argument(arg)}" for arg in op.args),
            *(f"feeds {place(child)}" for child in recording.children[index]),
        ]

    index = targets[0]
    if kind == "edge":
        operands = [arg.name for arg in document.ops[index].args if arg.op == targets[1]]
        return [
            f"from {value(targets[1])}",
            f"to {value(index)}",
            *(f"as argument {name}" for name in operands),
        ]
    if kind == "op":
        return surroundings(index)
    ops = _ops(recording, kind, index)
    if kind == "param":
        return [parameter(index), *(f"read by {place(op)}" for op in ops)]
    module = document.modules[document.calls[index].module]
    used = {arg.param for op in ops for arg in document.ops[op].args if arg.param is not None}
    size = sum(prod(document.params[param].shape) for param in used)
    funcs = Counter(document.ops[op].func for op in ops)
    return [
        f"{module.type} at {module.address}, reading {size:,} weights",
        "runs " + ", ".join(f"{func} ×{count}" for func, count in funcs.items()),
        *(line for op in ops for line in surroundings(op)),
    ]
