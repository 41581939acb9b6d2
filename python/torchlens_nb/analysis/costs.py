"""Where a profile's time and memory go: by module, by line of code, and at the peak."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import CallRecord, Document, HeldAs, OpRecord, Source


@dataclass(frozen=True)
class ModuleTime:
    """What a module spent in its own ops and between them, without the modules that it called."""

    index: int
    seconds: float
    backward_seconds: float
    # The part of `seconds` that passed between its ops.
    python_seconds: float


@dataclass(frozen=True)
class LineTime:
    source: Source | None
    ops: tuple[int, ...]
    seconds: float
    backward_seconds: float


@dataclass(frozen=True)
class LineMemory:
    """The tensors alive at the peak that one line made, or that its backward pass made."""

    source: Source | None
    ops: tuple[int, ...]
    held_as: HeldAs
    nbytes: int
    tensors: int


def standing_out(seconds: Mapping[int, float], total: float) -> set[int]:
    """Those among alike modules that are slower than the rest by more than noise would explain."""
    usual = statistics.median_low(seconds.values())
    return {index for index, own in seconds.items() if own - usual > max(usual / 2, total / 50)}


def slowest_modules(recording: Recording) -> list[ModuleTime]:
    """Slowest first. A module's own time is used, or the root would always lead."""
    document = recording.document
    calls, ops = defaultdict[int, list[CallRecord]](list), defaultdict[int, list[OpRecord]](list)
    for call in document.calls:
        calls[call.module].append(call)
    for op in document.ops:
        ops[document.calls[op.call].module].append(op)
    times = [
        ModuleTime(index, *_times([*own, *ops[index]]), _times(own)[0])
        for index, own in calls.items()
    ]
    return sorted(times, key=lambda time: -time.seconds - time.backward_seconds)


def slowest_lines(recording: Recording) -> list[LineTime]:
    lines: dict[Hashable, list[OpRecord]] = defaultdict(list)
    for op in recording.document.ops:
        if op.seconds or op.backward_seconds:
            lines[_line_of(recording.document, op)].append(op)
    times = [
        LineTime(ops[0].source, tuple(op.index for op in _slowest_first(ops)), *_times(ops))
        for ops in lines.values()
    ]
    return sorted(times, key=lambda time: -time.seconds - time.backward_seconds)


def lines_at_peak(recording: Recording) -> list[LineMemory]:
    """Largest first. The gradients of parameters are left out, to be listed apart."""
    document = recording.document
    memory = document.profile and document.profile.memory
    nbytes: dict[tuple[Hashable, HeldAs], Counter[int]] = defaultdict(Counter)
    tensors: Counter[tuple[Hashable, HeldAs]] = Counter()
    for held in memory.held if memory else ():
        if held.held_as != "gradient":
            key: tuple[Hashable, HeldAs] = _line_of(document, document.ops[held.op]), held.held_as
            nbytes[key][held.op] += held.nbytes
            tensors[key] += held.tensors
    lines = []
    for key, by_op in nbytes.items():
        ops = tuple(op for op, _ in by_op.most_common())
        lines.append(
            LineMemory(document.ops[ops[0]].source, ops, key[1], by_op.total(), tensors[key])
        )
    return sorted(lines, key=lambda line: -line.nbytes)


def weight_bytes(recording: Recording) -> int:
    """The parameters and buffers on the profile's device."""
    document = recording.document
    device = document.profile and document.profile.device
    return sum(p.nbytes for p in document.params if p.kind != "constant" and p.device == device)


def is_at_callers_line(document: Document, op: OpRecord) -> bool:
    """Whether its line is the call of `tl.profile`, as in a model of torch's own modules alone."""
    first = document.ops[0]
    return first.kind == "input" and str(op.source) == str(first.source)


def _line_of(document: Document, op: OpRecord) -> Hashable:
    """The caller's line says nothing of where the costs are, so it is split by function."""
    return str(op.source), op.func if is_at_callers_line(document, op) else ""


def _times(records: Iterable[OpRecord | CallRecord]) -> tuple[float, float]:
    pairs = [(record.seconds or 0.0, record.backward_seconds or 0.0) for record in records]
    return sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)


def _slowest_first(ops: list[OpRecord]) -> list[OpRecord]:
    return sorted(ops, key=lambda op: -sum(_times([op])))
