"""Where a profile's time and memory go: by module, by line of code, and at the peak."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import CallRecord, Document, HeldAs, OpRecord, Source


@dataclass(frozen=True)
class ModuleTime:
    """What some modules spent themselves, without the modules that they called."""

    modules: tuple[int, ...]
    seconds: float
    backward_seconds: float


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
    """By their own ops, slowest first. Alike modules are added up, unless one stands out."""
    document = recording.document
    records = defaultdict[int, list[OpRecord | CallRecord]](list)
    for op in document.ops:
        records[document.calls[op.call].module].append(op)
    times = {index: _times(own) for index, own in records.items()}
    has_lines = bool(document.profile and document.profile.between)
    for call in document.calls:
        forward, backward = times.get(call.module, (0.0, 0.0))
        between = 0.0 if has_lines else call.seconds or 0.0
        times[call.module] = forward + between, backward + (call.backward_seconds or 0.0)
    total = sum(map(sum, times.values()))
    alike: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for index, passes in times.items():
        module = document.modules[index]
        shapes = tuple(document.params[param].shape for param in module.params)
        # The layers of a bare Sequential have no name but their number.
        name = _without_numbers(module.address) if "." in module.address else module.address
        alike[name, module.type, shapes][index] = sum(passes)
    groups: list[tuple[int, ...]] = []
    for seconds in alike.values():
        slow = standing_out(seconds, total)
        groups += [(index,) for index in sorted(slow)]
        groups.append(tuple(index for index in sorted(seconds) if index not in slow))
    found = [
        ModuleTime(group, sum(times[it][0] for it in group), sum(times[it][1] for it in group))
        for group in groups
    ]
    return sorted(found, key=lambda time: -time.seconds - time.backward_seconds)


def _without_numbers(address: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", address)


def pattern_of(addresses: Collection[str]) -> str | None:
    """With `*` for each number in which they differ. None if they differ in more."""
    if len(set(map(_without_numbers, addresses))) > 1:
        return None
    columns = zip(*(address.split(".") for address in addresses), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)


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
