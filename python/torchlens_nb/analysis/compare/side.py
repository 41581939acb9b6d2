"""One run as the matcher sees it: what each module call holds, and the keys that identify it.

An item is an op's position, or `~position` of a module call. No key uses a label or a line number,
since both shift when code is inserted above them.
"""

import re
from collections.abc import Hashable
from functools import cached_property
from itertools import pairwise

import torch

from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import ModuleRecord, OpRecord
from torchlens_nb.records.torch_private import local_part
from torchlens_nb.records.values import Slot

_POSITION = re.compile(r"(?<![^.])\d+(?![^.])")


def stem(address: str) -> str:
    """An address without its positions in containers, which an inserted layer shifts."""
    return _POSITION.sub("#", address)


def literals(op: OpRecord) -> tuple[tuple[str, str | None], ...]:
    return tuple((arg.name, arg.text) for arg in op.args)


def param_slot(recording: Recording, index: int) -> Slot:
    """A parameter as the run found it, where a copy was kept."""
    return recording.initial_params.get(index) or recording.slot("param", index)


class Side:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.ops, self.calls = recording.document.ops, recording.document.calls
        self.params = recording.document.params
        self.items: list[list[int]] = [[] for _ in self.calls]
        for op in self.ops:
            self.items[op.call].append(op.index)
        for index, call in enumerate(self.calls):
            if call.parent is not None:
                self.items[call.parent].append(~index)
        for items in self.items:
            items.sort(key=lambda item: (self.span(item).start, item >= 0, abs(item)))
        self.has_text = any(op.source and op.source.text for op in self.ops)

    def span(self, item: int) -> range:
        """The ops of an item."""
        if item >= 0:
            return range(item, item + 1)
        return range(self.calls[~item].start, self.calls[~item].stop)

    def module(self, call: int) -> ModuleRecord:
        return self.recording.document.modules[self.calls[call].module]

    def name(self, call: int) -> str:
        """The address of a call's module, as seen from its caller."""
        caller = self.module(self.calls[call].parent or 0)
        return self.module(call).address.removeprefix(f"{caller.address}.")

    def sort_of(self, item: int) -> str:
        """The function of an op, or the class of a module."""
        return self.ops[item].func if item >= 0 else self.module(~item).type

    def param_names(self, op: OpRecord, param: int) -> set[str]:
        """What the op's module calls a parameter; a tied one has several names."""
        record, inside = self.params[param], f"{self.module(op.call).address}."
        return {
            name.removeprefix(inside) if name.startswith(inside) or inside == "." else stem(name)
            for name in (record.address, *record.aliases)
        }

    @cached_property
    def first_calls(self) -> dict[int, int]:
        """For each module that ran, its first call."""
        return {call.module: index for index, call in reversed([*enumerate(self.calls)])}

    @cached_property
    def previous_calls(self) -> dict[int, int]:
        """For each call, the one that its caller made just before."""
        rows = ([~item for item in items if item < 0] for items in self.items)
        return {call: previous for row in rows for previous, call in pairwise(row)}

    @cached_property
    def lineage(self) -> list[int]:
        """For each op, a hash of everything that was computed on the way to it."""
        names = [stem(p.address) if p.kind != "constant" else "" for p in self.params]
        hashes: list[int] = []
        for op in self.ops:
            operands = [
                names[arg.param or 0] if arg.op is None else hashes[arg.op]
                for arg in op.args
                if arg.is_tensor
            ]
            hashes.append(hash((op.func, op.result, op.name, literals(op), *operands)))
        return hashes

    def structure(self, call: int) -> Hashable:
        """The class of a module, its functions in order, and the shapes of their parameters."""
        ops = [self.ops[index] for index in self.span(~call)]
        shapes = [self.params[a.param].shape for op in ops for a in op.args if a.param is not None]
        return hash((self.module(call).type, *(op.func for op in ops), *shapes))

    def content(self, call: int, weights: bool) -> Hashable:
        """What tells modules of one structure apart: arguments, and a few cells of a weight."""
        ops = [self.ops[index] for index in self.span(~call)]
        used = (arg.param for op in ops for arg in op.args if arg.param is not None)
        first = next(used, None) if weights else None
        return hash((*map(literals, ops), None if first is None else self._sample(first)))

    def _sample(self, param: int) -> Hashable:
        slot = param_slot(self.recording, param)
        if slot.missing:
            return None
        try:
            # Rounded, so that a model and its bfloat16 copy agree.
            return tuple(local_part(slot.get()).reshape(-1)[:16].to(torch.bfloat16).tolist())
        except RuntimeError:
            return None  # Meta, sparse and quantised tensors have no plain cells.
