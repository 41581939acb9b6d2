"""Matches the steps of a repeated run to the records of the first run, by their names in order."""

from collections import defaultdict
from difflib import SequenceMatcher

from torchlens_nb.records.schema import CallRecord, Document, OpRecord

Record = OpRecord | CallRecord
# The name of a module's step ends in this, which no function's name does.
MODULE_MARK = "()"
# How far ahead the two runs are compared, to find where they agree again.
LOOKAHEAD = 400


def all_records(document: Document) -> list[Record]:
    return [*document.ops, *document.calls]


def is_outside_python(op: OpRecord) -> bool:
    """Such an op has no call of its own that a repeat could measure."""
    return op.kind == "opaque" and op.func in ("opaque", "grad")


class StepMatcher:
    def __init__(self, document: Document) -> None:
        self._root = document.calls[0]
        # Whether some repeat did not make the very calls that were recorded.
        self.paths_differed = False
        # The recorder leaves out the ops that FSDP and DDP make for themselves.
        self._is_distributed = document.conditions.rank is not None
        own_ops: dict[int, list[OpRecord]] = defaultdict(list)
        steps: list[tuple[int, str, Record]] = [
            (call.start, document.modules[call.module].type + MODULE_MARK, call)
            for call in document.calls[1:]
        ]
        for op in document.ops:
            if op.kind not in ("input", "output") and not op.result:
                own_ops[id(document.calls[op.call])].append(op)
                # An alias is the recorder's own op, for a value that was changed through a view.
                if op.func != "alias" and not is_outside_python(op):
                    steps.append((op.index, op.func, op))
        # The sort is stable, so a call stays before its first op.
        steps.sort(key=lambda step: step[0])
        self._names = [name for _, name, _ in steps]
        self._records = [record for _, _, record in steps]
        # A TorchScript module is one opaque op, which so takes all that the module costs.
        self._stand_ins = {
            key: ops[0]
            for key, ops in own_ops.items()
            if len(ops) == 1 and is_outside_python(ops[0])
        }
        covered = {op.index for op in self._stand_ins.values()}
        # By their ids. A collective stays here unless a repeat sees it, since DDP's start in C++.
        self.unmeasured = {
            id(op): op
            for op in document.ops
            if op.collective or (is_outside_python(op) and op.index - op.result not in covered)
        }

    def records_of(self, names: list[str], parents: list[int]) -> list[Record]:
        """The record of each step. One that was not recorded counts for the call around it."""
        named = [step for step, name in enumerate(names) if name]
        pairs = _pair_up([names[step] for step in named], self._names)
        has_extras = len(pairs) < len(named) and not self._is_distributed
        matched = {named[ours]: self._records[theirs] for ours, theirs in pairs}
        seen = set(map(id, matched.values()))
        self.unmeasured = {key: op for key, op in self.unmeasured.items() if key not in seen}
        missing = set(map(id, self._records)) - seen - self.unmeasured.keys()
        self.paths_differed |= has_extras or bool(missing)
        records: list[Record] = [self._root]
        for step in range(1, len(names)):
            records.append(matched.get(step) or records[parents[step]])
        return [self._stand_ins.get(id(record), record) for record in records]


def _pair_up(ours: list[str], theirs: list[str]) -> list[tuple[int, int]]:
    """The positions of the names that match. The search is quadratic, so its reach is bounded."""
    pairs = []
    at = to = 0
    while at < len(ours) and to < len(theirs):
        if ours[at] == theirs[to]:
            pairs.append((at, to))
            at, to = at + 1, to + 1
        else:
            ahead = ours[at : at + LOOKAHEAD], theirs[to : to + LOOKAHEAD]
            first = SequenceMatcher(None, *ahead, autojunk=False).get_matching_blocks()[0]
            at, to = at + first.a, to + first.b
    return pairs
