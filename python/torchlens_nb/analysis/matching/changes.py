"""Reads a matching as a list of differences, each in one of five sections.

A difference is reported where it is made and not where it is felt: the op after an inserted layer
has a new operand, but that is not a second change. Like differences are gathered into one record.
"""

import re
from collections.abc import Container, Hashable, Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Literal

import torch
from msgspec import Struct

from torchlens_nb.analysis.matching.match import Matching
from torchlens_nb.analysis.matching.side import Side, is_quantized, literal, stem
from torchlens_nb.ops.table import FLOAT_CASTS, UNINITIALISED
from torchlens_nb.records.redaction import REDACTED
from torchlens_nb.records.schema import Arg, ModuleRecord, OpRecord

Section = Literal["computation", "wiring", "observation", "condition", "unmatched"]

_DEVICE = re.compile(r"(device\(type=)?'?(cpu|cuda|mps|xpu|meta)\b[^a-zA-Z]*(index=\d+\))?")
# How many paired ancestors are remembered for an op that has no partner.
_MAX_ANCESTORS = 32


class Change(Struct):
    """One difference, with the labels of the ops it concerns on either side."""

    section: Section
    kind: str
    subject: str
    detail: str
    before: list[str]
    after: list[str]

    def __str__(self) -> str:
        return f"{self.kind} {self.subject}: {self.detail}"


class Changes:
    """Everything that differs except values."""

    def __init__(self, matching: Matching) -> None:
        self.matching, self.before, self.after = matching, matching.before, matching.after
        self.records: dict[Hashable, Change] = {}
        # The parameters that paired ops read at the same place, with the first such pair of ops.
        self.params: dict[tuple[int, int], tuple[int, int]] = {}
        self.redacted = 0
        self.renumbered: dict[str, str] = {}
        # Ops of `after` that belong to a record about their whole module.
        self.explained: set[int] = set()
        self.call_partners = {a: b for b, a in matching.calls.items()}, matching.calls
        self.ancestors = (
            _paired_ancestors(self.before, {a: a for a in matching.ops.values()}),
            _paired_ancestors(self.after, matching.ops),
        )
        self.unreported = set(self.ancestors[0]), set(self.ancestors[1])
        self.last_paired = max(matching.ops.values(), default=-1), max(matching.ops, default=-1)
        self.dtype_texts = _dtype_texts(self.before), _dtype_texts(self.after)
        self._modules()
        self._moves()
        for gap in matching.gaps:
            self._gap(*gap)
        for b, a in sorted(matching.ops.items()):
            if b not in self.explained:
                self._computation(self.before.ops[a], self.after.ops[b])
            self._observations(self.before.ops[a], self.after.ops[b])
        self._parameters()
        self._conditions()

    def add(
        self,
        section: Section,
        kind: str,
        subject: str,
        detail: str,
        before: Iterable[int] = (),
        after: Iterable[int] = (),
    ) -> None:
        key = section, kind, subject, detail
        change = self.records.setdefault(key, Change(*key, [], []))
        change.before += [self.before.ops[index].label for index in before]
        change.after += [self.after.ops[index].label for index in after]

    def _modules(self) -> None:
        for b, a in sorted(self.matching.calls.items())[1:]:
            old, new = self.before.module(a), self.after.module(b)
            spans = self.before.span(~a), self.after.span(~b)
            if stem(self.before.name(a)) != stem(self.after.name(b)):
                detail = f"likely a rename of {old.address}; they are compared as one module"
                self.add("computation", "renamed", new.address, detail, *spans)
            elif self.before.name(a) != self.after.name(b):
                self.renumbered[old.address] = new.address
            if b in self.matching.adapters:
                self._adapter(a, b)
            elif b in self.matching.quantized:
                now = any(is_quantized(self.after.ops[index]) for index in spans[1])
                detail = f"{old.type} is quantized only in {'after' if now else 'before'}"
                self._whole("quantized", new.address, detail, *spans)
                self.explained.update(spans[1])
            elif old.type != new.type:
                self._new_class(new.address, f"{old.type} → {new.type}", *spans)
            root_modes = self.before.module(0).training, self.after.module(0).training
            if old.training != new.training and (old.training, new.training) != root_modes:
                modes = f"{mode_of(old)} → {mode_of(new)}"
                self.add("condition", "mode", new.address, modes)
        for name, wrapper in zip(("before", "after"), self.matching.wrappers, strict=True):
            if wrapper:
                self.add("computation", "wrapped", wrapper, f"{name} holds the model at {wrapper}")

    def _adapter(self, a: int, b: int) -> None:
        side, inner = self.matching.adapters[b]
        call, added = (b, True) if side is self.after else (a, False)
        ops = [index for index in side.span(~call) if index in self.unreported[added]]
        parts = dict.fromkeys(side.name(child) for child in side.children(call) if child != inner)
        funcs = (side.ops[index].func for index in ops[:8])
        detail = f"an adapter around {side.name(inner)}: {', '.join(parts or funcs)}"
        if added:
            self._whole("added", side.module(call).address, detail, (), ops)
        else:
            self._whole("removed", side.module(call).address, detail, ops, ())

    def _whole(
        self, kind: str, address: str, detail: str, old: Sequence[int], new: Sequence[int]
    ) -> None:
        """One record for a module, so that its ops need none of their own."""
        self.add("computation", kind, address, detail, old, new)
        self.unreported[0].difference_update(old)
        self.unreported[1].difference_update(new)

    def _new_class(self, address: str, detail: str, old: range, new: range) -> None:
        if not any(index in self.matching.ops for index in new):
            self._whole("replaced", address, detail, old, new)
        elif len(old) != 1 or self.before.ops[old[0]].func == self.after.ops[new[0]].func:
            self.add("computation", "class", address, detail, old, new)

    def _moves(self) -> None:
        for b in sorted(self.matching.moved):
            a = self.matching.ops[b]
            origin = _place(self.before, self.before.ops[a].call)
            detail = f"likely renamed or moved from {origin}; paired by dataflow"
            subject = _place(self.after, self.after.ops[b].call)
            self.add("computation", "moved", subject, detail, [a], [b])

    def _gap(self, old: list[int], new: list[int]) -> None:
        """Unpaired items are added or removed only when nothing opposite could be their partner."""
        before, after = self.before, self.after
        loose = self.unreported
        old, new = _unpaired(before, old, loose[0]), _unpaired(after, new, loose[1])
        sorts = {*map(before.sort_of, old)} & {*map(after.sort_of, new)}
        for side, items, other, facing, unpaired in (
            (before, old, after, new, loose[0]),
            (after, new, before, old, loose[1]),
        ):
            hidden = any(other.ops[item].kind == "opaque" for item in facing if item >= 0)
            # What lies past the last paired op may be where an unfinished run would have gone.
            failed = other.recording.document.outcome == "failed"
            doubts = {}
            for item in items:
                if side.sort_of(item) in sorts:
                    doubts[item] = "the other run has candidates here, but none is certain"
                elif hidden:
                    doubts[item] = "the other run has a part here that capture could not see into"
                elif failed and side.span(item).stop > self.last_paired[side is after]:
                    doubts[item] = "the other run failed before this point"
            # Neighbouring ops make one record, and each module call one of its own.
            keyed = [(min(item, 0), doubts.get(item), item) for item in items]
            for (_, doubt), group in groupby(keyed, itemgetter(0, 1)):
                run = [item for *_, item in group]
                ops = [index for item in run for index in side.span(item) if index in unpaired]
                subject, detail = _describe(side, run, ops)
                labels = (ops, ()) if side is before else ((), ops)
                if doubt:
                    kind = "in before" if side is before else "in after"
                    self.add("unmatched", kind, subject, f"{detail}; {doubt}", *labels)
                elif self._casts_weights(side, run):
                    self.add("observation", "dtype", subject, "casts a parameter", *labels)
                else:
                    kind = "removed" if side is before else "added"
                    partners = self.call_partners[side is after]
                    if run[0] < 0 and not partners.keys().isdisjoint(side.calls_alike(~run[0])):
                        detail += ", one call of it"
                    self.add("computation", kind, subject, detail, *labels)

    def _casts_weights(self, side: Side, run: list[int]) -> bool:
        """Casting a parameter to the dtype it has is no op, so only one precision has such ops."""
        return self.dtype_texts[0] != self.dtype_texts[1] and all(
            item >= 0 and side.ops[item].func in FLOAT_CASTS and not side.ops[item].parents
            for item in run
        )

    def _computation(self, old: OpRecord, new: OpRecord) -> None:
        def report(section: Section, kind: str, detail: str) -> None:
            module = self.after.module(new.call).address
            subject = f"{new.layer} in {module}" if module else new.layer
            self.add(section, kind, subject, detail, [old.index], [new.index])

        for kind, was, now in (
            ("intervention", old.intervention, new.intervention),
            ("renamed", old.name, new.name),
        ):
            if was and now and REDACTED in (was, now):
                self.redacted += 1
            elif was != now and not (old.kind == "input" and any(self.matching.wrappers)):
                report("computation", kind, f"{_show(was)} → {_show(now)}")
        if old.func != new.func:
            report("computation", "replaced", f"{old.func} → {new.func}")
            return
        old_args, new_args = ({arg.name: arg for arg in op.args} for op in (old, new))
        arguments, operands = [], []
        switched = self.before.module(old.call).training != self.after.module(new.call).training
        # The mode is reported once, as a condition, and not at every dropout that obeys it.
        if obeys := switched and "training" in old_args and "training" in new_args:
            del old_args["training"], new_args["training"]
        for name in {**old_args, **new_args}:
            a, b = old_args.get(name), new_args.get(name)
            if a and b and a.is_tensor and b.is_tensor:
                if not self._same_operand(old, a, new, b):
                    operands.append(f"operand {name}: {self._arrow(a, b)}")
            elif a and b and REDACTED in (a.text, b.text):
                self.redacted += 1
            elif not (a and b and (literal(a) == literal(b) or self._follows_conditions(a, b))):
                arguments.append(f"argument {name}: {self._arrow(a, b)}")
        if arguments:
            report("computation", "arguments", "; ".join(arguments))
        if operands:
            report("wiring", "rewired", "; ".join(operands))
        # A cast returns its operand or a copy, depending only on the dtypes.
        recast = _casts(self.before, old) != _casts(self.after, new)
        explained = (obeys or recast) and old.mutates == new.mutates
        if _memory(old) != _memory(new) and old.intervention == new.intervention and not explained:
            report("wiring", "memory", f"{_memory(old)} → {_memory(new)}")

    def _follows_conditions(self, old: Arg, new: Arg) -> bool:
        """Moving or casting a whole model shows in arguments, but is reported on its own."""
        was, now = self.dtype_texts
        cast = old.text in was and new.text in now and not {old.text, new.text} <= was & now
        return cast or all(_DEVICE.fullmatch(arg.text or "") for arg in (old, new))

    def _arrow(self, old: Arg | None, new: Arg | None) -> str:
        was, now = _describe_arg(self.before, old), _describe_arg(self.after, new)
        # Labels are numbered in order, so after a swap the same one names another op.
        return f"{was} → {now}" + (", which is another op now" if was == now else "")

    def _same_operand(self, old: OpRecord, a: Arg, new: OpRecord, b: Arg) -> bool:
        paired = self.matching.ops
        if a.param is not None and b.param is not None:
            if not (
                new.index in self.matching.moved
                or self.before.params[a.param].kind == self.after.params[b.param].kind == "constant"
                or self.before.param_names(old, a.param) & self.after.param_names(new, b.param)
            ):
                return False
            self.params.setdefault((a.param, b.param), (old.index, new.index))
            return True
        if a.op in self.ancestors[0] or b.op in self.ancestors[1]:
            # An unpaired op has a record of its own, which is enough if it lies on the old path.
            was, now = (
                set() if index is None else ancestors.get(index, {partner})
                for index, partner, ancestors in (
                    (a.op, a.op, self.ancestors[0]),
                    (b.op, paired.get(-1 if b.op is None else b.op), self.ancestors[1]),
                )
            )
            return not was or not now or not was.isdisjoint(now)
        if a.op is None or b.op is None or paired[b.op] != a.op:
            return False
        return [write.op for write in a.writes if write.op not in self.ancestors[0]] == [
            paired[write.op] for write in b.writes if write.op in paired
        ]

    def _observations(self, old: OpRecord, new: OpRecord) -> None:
        for kind, was, now in (
            ("shape", old.shape, new.shape),
            ("dtype", old.dtype, new.dtype),
            ("layout", old.layout, new.layout),
            ("placements", old.placements, new.placements),
        ):
            if was != now and "failed" not in (old.kind, new.kind):
                detail = f"{_show(was)} → {_show(now)}"
                self.add("observation", kind, "results", detail, [old.index], [new.index])
        if {old.check, new.check} == {"finite", "nonfinite"} and not (
            _is_unfilled(self.before, old) or _is_unfilled(self.after, new)
        ):
            detail = f"NaN or infinity only in {'after' if new.check == 'nonfinite' else 'before'}"
            self.add("observation", "non-finite", "results", detail, [old.index], [new.index])

    def _parameters(self) -> None:
        partners: tuple[dict[int, int], dict[int, int]] = {}, {}
        for (a, b), (i, j) in self.params.items():
            old, new = self.before.params[a], self.after.params[b]
            if old.shape != new.shape:
                detail = f"{list(old.shape)} → {list(new.shape)}"
                section: Section = "computation" if new.kind == "parameter" else "observation"
                self.add(section, "resized", new.address, detail, [i], [j])
            if old.dtype != new.dtype:
                detail = f"{old.dtype} → {new.dtype}"
                self.add("observation", "dtype", "parameters", detail, [i], [j])
            if (first := partners[0].setdefault(a, b)) != b:
                detail = f"no longer the same tensor as {self.after.params[first].address}"
                self.add("wiring", "untied", new.address, detail, [i], [j])
            if (first := partners[1].setdefault(b, a)) != a:
                detail = f"now the same tensor as {self.before.params[first].address}"
                self.add("wiring", "tied", old.address, detail, [i], [j])

    def _conditions(self) -> None:
        # A run counts as training when any module does, and such a module has its own record.
        same_root = self.before.module(0).training == self.after.module(0).training
        named = same_root and any(change.kind == "mode" for change in self.records.values())
        for change in changed_conditions(self.before, self.after):
            if not (named and change.kind == "mode"):
                self.add(change.section, change.kind, change.subject, change.detail)


def changed_conditions(before: Side, after: Side) -> list[Change]:
    old, new = _circumstances(before), _circumstances(after)
    return [
        Change("condition", name, "the run", f"{_show(old[name])} → {_show(new[name])}", [], [])
        for name in old
        if old[name] != new[name]
    ]


def _describe_arg(side: Side, arg: Arg | None) -> str:
    if arg is None:
        return "not given"
    if arg.param is not None:
        return side.params[arg.param].address
    if arg.op is None:
        return arg.text or ""
    writes = "".join(f", written by {side.ops[write.op].label}" for write in arg.writes)
    return side.ops[arg.op].label + writes


def _paired_ancestors(side: Side, paired: dict[int, int]) -> dict[int, set[int]]:
    """For each unpaired op, the nearest paired ops it descends from, as positions in `before`."""
    found: dict[int, set[int]] = {}
    for op in side.ops:
        if op.index not in paired:
            nearest = {a for p in op.parents for a in (found[p] if p in found else (paired[p],))}
            found[op.index] = set(sorted(nearest)[-_MAX_ANCESTORS:])
    return found


def _unpaired(side: Side, items: list[int], loose: Container[int]) -> list[int]:
    """Without the items that dataflow paired later. A module that ran no op stays."""
    spans = ((item, side.span(item)) for item in items)
    return [item for item, span in spans if not span or any(index in loose for index in span)]


def _describe(side: Side, run: list[int], ops: list[int]) -> tuple[str, str]:
    """The subject and detail for one module call, or for a run of ops."""
    if run[0] < 0:
        return side.module(~run[0]).address, side.module(~run[0]).type
    first, place = side.ops[ops[0]], _place(side, side.ops[ops[0]].call)
    funcs = ", ".join(side.ops[index].func for index in ops[:8])
    if len(ops) == 1:
        line = first.source.text if first.source else ""
        return f"{first.layer} in {place}", first.intervention or first.name or line or funcs
    return f"{len(ops):,} ops in {place}", f"{funcs}{', …' if len(ops) > 8 else ''}"


def _place(side: Side, call: int) -> str:
    return side.module(call).address or side.recording.document.name


def _memory(op: OpRecord) -> str:
    if op.mutates is not None:
        return f"writes operand {op.args[op.mutates].name} in place"
    if op.aliases is not None:
        return f"shares the memory of operand {op.args[op.aliases].name}"
    return "has memory of its own"


def _casts(side: Side, op: OpRecord) -> bool:
    source = op.args[0] if op.args and op.args[0].is_tensor else None
    return source is not None and side.recording.record_of(source).dtype != op.dtype


def _circumstances(side: Side) -> dict[str, object]:
    document = side.recording.document
    conditions = document.conditions
    return {
        "mode": "train" if conditions.training else "eval",
        "grad mode": conditions.grad_mode,
        "autocast": ", ".join(conditions.autocast) or "off",
        "tf32": ", ".join(conditions.tf32) or "off",
        "devices": ", ".join(conditions.devices),
        "rank": conditions.rank,
        "world size": conditions.world_size,
        "torch version": conditions.torch_version,
        "torchlens_nb version": conditions.package_version,
        "outcome": document.outcome,
    }


def _dtype_texts(side: Side) -> set[str | None]:
    """The floats of weights, inputs and autocast, and their masks, as arguments are written."""
    names = {param.dtype for param in side.params}
    names.update(op.dtype for op in side.ops if op.kind == "input")
    names.update(state.partition(":")[2] for state in side.recording.document.conditions.autocast)
    dtypes = (getattr(torch, name, None) for name in names)
    floats = [d for d in dtypes if d in (torch.half, torch.bfloat16, torch.float, torch.double)]
    return {text for dtype in floats for text in (str(dtype), repr(torch.finfo(dtype).min))}


def mode_of(module: ModuleRecord) -> str:
    return "train" if module.training else "eval"


def _is_unfilled(side: Side, op: OpRecord) -> bool:
    """Whether its only bad cells are those that a buffer happened to have before it was filled."""
    is_buffer = op.func in UNINITIALISED or op.aliases is not None or op.mutates is not None
    if not (is_buffer and op.nonfinite and op.nonfinite.origins):
        return False
    return all(side.ops[at].func in UNINITIALISED for at in op.nonfinite.origins)


def _show(value: object) -> str:
    if isinstance(value, tuple):
        return str(list(value))
    return "none" if value in (None, "") else str(value)
