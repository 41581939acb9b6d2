"""What a rule works with: the graph, a bounded way to read values, and a way to write a finding."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import torch

from torchlens_nb.analysis.health import describe_place
from torchlens_nb.ops.arguments import argument
from torchlens_nb.ops.table import (
    AFFINE,
    CONVOLUTIONS,
    PRODUCTS,
    REARRANGES,
    canonical,
    functions,
)
from torchlens_nb.records.findings import FindingRecord, Usage
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.values import Slot
from torchlens_nb.records.wording import listed
from torchlens_nb.rules.registry import Rule
from torchlens_nb.tensors.facts import is_dense

# Reading even a few cells takes about as long as reading this many bytes.
SMALLEST_READ = 1 << 16
NO_BACKWARD, ONLY_TIMED = "no backward pass", "the backward pass was only timed"
PAST_BUDGET = "past the card's budget; .findings reads the rest"


_LAYERS = CONVOLUTIONS | (AFFINE - functions("baddbmm")) | functions("embedding")


class CannotCheck(Exception):
    """The trace lacks what a rule needs. The message completes "not checked, because"."""


class Inspection:
    """One look at a trace. `budget` is the number of bytes that it may read, if that is limited."""

    def __init__(
        self, recording: Recording, budget: int | None, past_budget: str = PAST_BUDGET
    ) -> None:
        self.recording = recording
        self.document = recording.document
        self.ops = recording.document.ops
        self.params = recording.document.params
        self.over_budget = False
        # Why the running rule could not look everywhere.
        self.gap = ""
        self._budget, self._past_budget = budget, past_budget

    def calling(self, funcs: Container[str]) -> list[OpRecord]:
        """The ops that call one of these functions, in order."""
        chosen = (each for func, each in self._by_func.items() if func in funcs)
        return [self.ops[index] for index in sorted(chain.from_iterable(chosen))]

    def children(self, op: OpRecord) -> list[OpRecord]:
        return [self.ops[index] for index in self.recording.children[op.index]]

    def operand(self, op: OpRecord, name: str = "input") -> OpRecord | None:
        """The op that made an argument; None for a parameter or a Python value."""
        arg = argument(op, name)
        return None if arg is None or arg.op is None else self.ops[arg.op]

    def source_of(self, op: OpRecord | None, through: Container[str]) -> OpRecord | None:
        """The nearest op at or above this one that calls none of these functions."""
        while op is not None and (op.func in through or op.returns_operand):
            if (above := self.operand(op)) is None:
                break
            op = above
        return op

    def magnitude(self, op: OpRecord) -> float | None:
        """The largest finite one. A part of a value has none of its own, and takes the whole's."""
        while op.absmax is None and op.aliases is not None and op.parents:
            op = self.ops[op.parents[0]]
        return op.absmax

    def weight_of(self, op: OpRecord) -> int | None:
        """The stored matrix that the op reads, itself or through casts and transposes."""
        for arg in op.args:
            if arg.param is None and arg.op is not None:
                source = self.ops[arg.op]
                # Long chains of views are activations, and following each would be quadratic.
                for _ in range(3):
                    if source.func in REARRANGES and source.args:
                        arg = source.args[0]
                        source = source if arg.op is None else self.ops[arg.op]
            if arg.param is not None and len(self.params[arg.param].shape) > 1:
                return arg.param
        return None

    @cached_property
    def layers(self) -> dict[int, OpRecord]:
        """The ops that apply a matrix of weights, by position."""
        return {
            op.index: op
            for op in self.calling(_LAYERS | PRODUCTS)
            if op.func in _LAYERS or self.weight_of(op) is not None
        }

    def require_magnitudes(self) -> None:
        checks = {op.check for op in self.ops if op.kind == "op" and "float" in op.dtype}
        if checks == {"unchecked"}:
            raise CannotCheck("values were not measured")

    def seeds(self) -> tuple[int, ...]:
        """Where the backward pass began. Raises `CannotCheck` if there was none."""
        if self.document.backward is None:
            profile = self.document.profile
            raise CannotCheck(ONLY_TIMED if profile and profile.backward_runs else NO_BACKWARD)
        return self.document.backward.seeds

    @property
    def usage(self) -> Usage:
        if self.document.usage is None:
            raise CannotCheck("the file does not say how the model was used")
        return self.document.usage

    def value(self, slot: Slot) -> torch.Tensor | None:
        """The value, not yet read; `charge` what is read of it. None leaves a gap."""
        if self.over_budget:
            self.gap = self._past_budget
        elif slot.missing:
            self.gap = "values were not saved"
        elif is_dense(value := slot.get()) and not value.is_meta:
            return value
        else:
            self.gap = "some values are not dense tensors"
        return None

    def charge(self, nbytes: int) -> bool:
        """Whether the budget allows this much to be read."""
        if self._budget is not None:
            self._budget -= max(nbytes, SMALLEST_READ)
            if self._budget < 0:
                self.over_budget = True
                self.gap = self._past_budget
        return not self.over_budget

    def finding(
        self,
        rule: Rule,
        what: str = "",
        *,
        ops: Sequence[OpRecord] = (),
        params: Sequence[int] = (),
        evidence: str,
        advice: str = "",
        **numbers: float,
    ) -> FindingRecord:
        """A finding at the first of `ops` or, without any, at the module that holds `params`."""
        addresses = tuple(self.params[index].address for index in params)
        if ops:
            module = self.recording.module_of(ops[0]).address
            place = describe_place(self.recording, ops[0])
        else:
            around = [{"", *_prefixes(address.rpartition(".")[0])} for address in addresses]
            module, place = max(set.intersection(*around), key=len), self.owners(params)
        first, others = ops[0].index if ops else None, tuple(op.index for op in ops[1:])
        fields = {"op": first, "also": others, "module": module, "params": addresses}
        return rule.finding(what, advice, place=place, evidence=evidence, numbers=numbers, **fields)

    def owners(self, params: Sequence[int]) -> str:
        """A few patterns, such as `blocks.*`, that cover these trainable parameters alone."""
        chosen = set(params)
        mixed = {
            prefix
            for index, param in enumerate(self.params)
            if param.requires_grad and index not in chosen
            for prefix in _prefixes(param.address)
        }
        patterns = (
            next((f"{p}.*" for p in _prefixes(address) if p not in mixed and p != address), address)
            for address in (self.params[index].address for index in params)
        )
        return listed(dict.fromkeys(patterns), 4)

    @cached_property
    def _by_func(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = defaultdict(list)
        for op in self.ops:
            found[op.func].append(op.index)
        return found


def number(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None


def by_line(ops: Iterable[OpRecord]) -> list[list[OpRecord]]:
    """One mistake in a block's code shows in every block, and is one finding."""
    groups: dict[object, list[OpRecord]] = defaultdict(list)
    for op in ops:
        groups[canonical(op.func), op.source].append(op)
    return list(groups.values())


def _prefixes(address: str) -> Iterator[str]:
    parts = address.split(".")
    return (".".join(parts[:length]) for length in range(1, len(parts) + 1))
