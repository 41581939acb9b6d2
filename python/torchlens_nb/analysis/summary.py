"""The model as a table: one row per module, with repeated blocks folded into one.

Ops and parameters are added up bottom-up in a single pass, so the cost is linear in the trace.
A tied weight counts once in every row that holds it, however many addresses it has there.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

from torchlens_nb.records.metrics import FLOPS, OUTPUT_BYTES, SECONDS, Metric, metrics_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, Shape


@dataclass(frozen=True, slots=True)
class SummaryRow:
    """A module, or a run of alike siblings. Counts cover the whole run and all that is inside."""

    address: str
    # The address below the row's parent.
    name: str
    type: str
    depth: int
    # The addresses folded into this row, its own first. Rows below it describe the first only.
    members: tuple[str, ...]
    calls: int
    # Of the first tensor that its first call returned.
    shape: Shape | None
    ops: int
    params: int
    flops: int
    # The size of every op's result, whether or not it was saved. Views take none.
    output_bytes: int
    ops_without_formula: int
    # False when nothing ran inside it and no op elsewhere read its parameters.
    used: bool
    # Every metric that the capture measured, by name. None is unknown.
    metrics: Mapping[str, float | None] = field(default_factory=dict, hash=False)

    @property
    def repeats(self) -> int:
        return len(self.members)

    @property
    def flops_per_second(self) -> float | None:
        """What the forward pass achieved; None unless it was timed."""
        seconds = self.metrics.get(SECONDS.name)
        return self.flops / seconds if seconds else None


@dataclass(frozen=True)
class SummaryTable:
    """`rows` are in depth-first order from the root, whose row holds the totals."""

    rows: tuple[SummaryRow, ...]
    num_params: int
    trainable_params: int
    flops: int
    output_bytes: int
    # How many ops of each function are missing from `flops`, commonest first.
    without_formula: dict[str, int]


@dataclass(slots=True)
class _Node:
    children: list[int] = field(default_factory=list)
    params: set[int] = field(default_factory=set)
    ops: list[OpRecord] = field(default_factory=list)
    # These include the modules below it.
    op_count: int = 0
    totals: dict[str, float | None] = field(default_factory=dict)
    ops_without_formula: int = 0
    # Equal for modules that are alike all the way down.
    pattern: int = 0


def summary_of(recording: Recording) -> SummaryTable:
    return recording.memo(_summarise)


def ops_inside(recording: Recording, module: int) -> list[int]:
    """The ops that ran in a module or, as for a ModuleList, in the modules below it."""
    document = recording.document
    spans = [
        document.calls[call]
        for below in _subtree(recording, module)
        for call in recording.calls_of[below]
    ]
    inside: list[int] = []
    for call in sorted(spans, key=lambda call: call.start):
        inside += range(max(call.start, inside[-1] + 1 if inside else 0), call.stop)
    return inside


def total_inside(recording: Recording, module: int, metric: Metric) -> float | None:
    """A metric over all that ran in a module; None when the capture did not measure it."""
    document = recording.document
    if not metric.applies_to(document):
        return None
    below = set(_subtree(recording, module))
    calls: set[int] = set()
    for index, call in enumerate(document.calls):
        if call.module in below or call.parent in calls:
            calls.add(index)
    ops = [document.ops[index] for index in ops_inside(recording, module)]
    total = metric.total(ops, (document.calls[index] for index in sorted(calls)))
    return 0 if total is None and metric.adds_up_by == "sum" else total


def params_inside(recording: Recording, module: int) -> list[int]:
    """The parameters of a module and of those below it, tied ones once."""
    document = recording.document
    held = {
        index for below in _subtree(recording, module) for index in document.modules[below].params
    }
    return [
        index
        for index, param in enumerate(document.params)
        if param.kind == "parameter" and (index in held or module == 0)
    ]


def _subtree(recording: Recording, module: int) -> list[int]:
    modules = recording.document.modules
    prefix = f"{modules[module].address}." if module else ""
    return [
        index
        for index, record in enumerate(modules)
        if index == module
        or any(name.startswith(prefix) for name in (record.address, *record.aliases))
    ]


def _summarise(recording: Recording) -> SummaryTable:
    document = recording.document
    nodes = [_Node() for _ in document.modules]
    without_formula: Counter[str] = Counter()
    for op in document.ops:
        if op.kind in ("input", "output"):
            continue
        node = nodes[document.calls[op.call].module]
        node.ops.append(op)
        if FLOPS.of(op) is None:
            node.ops_without_formula += 1
            without_formula[op.func] += 1
    sizes = [prod(p.shape) if p.kind == "parameter" else 0 for p in document.params]
    _add_up(recording, nodes, sizes)
    rows = _rows(recording, nodes, sizes)
    trainable = sum(size for size, p in zip(sizes, document.params, strict=True) if p.requires_grad)
    root = rows[0]
    return SummaryTable(
        rows,
        root.params,
        trainable,
        root.flops,
        root.output_bytes,
        dict(without_formula.most_common()),
    )


def _add_up(recording: Recording, nodes: list[_Node], sizes: list[int]) -> None:
    """Links each module to the nearest one above its address, and totals from the leaves up."""
    modules = recording.document.modules
    positions = {module.address: index for index, module in enumerate(modules)}
    for index, module in enumerate(modules[1:], 1):
        above = module.address.rpartition(".")[0]
        while above and above not in positions:
            above = above.rpartition(".")[0]
        nodes[positions.get(above, 0)].children.append(index)
    nodes[0].params.update(range(len(sizes)))
    patterns: dict[object, int] = {}
    metrics = metrics_of(recording.document)
    for index in sorted(range(len(nodes)), key=lambda index: -len(modules[index].address)):
        node = nodes[index]
        node.params.update(modules[index].params)
        node.op_count = len(node.ops)
        children = [nodes[child] for child in node.children]
        for child in children:
            node.params |= child.params
            node.op_count += child.op_count
            node.ops_without_formula += child.ops_without_formula
        calls = [recording.document.calls[call] for call in recording.calls_of[index]]
        for metric in metrics:
            below = [child.totals[metric.name] for child in children]
            node.totals[metric.name] = metric.combine([metric.total(node.ops, calls), *below])
        pattern = (
            modules[index].type,
            len(recording.calls_of[index]),
            _shape_of(recording, index),
            node.totals[FLOPS.name] or 0,
            tuple(sizes[param] for param in modules[index].params),
            tuple(child.pattern for child in children),
        )
        node.pattern = patterns.setdefault(pattern, len(patterns))


def _rows(recording: Recording, nodes: list[_Node], sizes: list[int]) -> tuple[SummaryRow, ...]:
    modules = recording.document.modules
    metrics = metrics_of(recording.document)
    rows: list[SummaryRow] = []
    pending = [([0], 0, "")]
    while pending:
        run, depth, above = pending.pop()
        first = modules[run[0]]
        members = [nodes[index] for index in run]
        held = set[int]().union(*(node.params for node in members))
        totals = {m.name: m.combine([node.totals[m.name] for node in members]) for m in metrics}
        rows.append(
            SummaryRow(
                address=first.address,
                name=first.address[len(above) + 1 :] if above else first.address,
                type=first.type,
                depth=depth,
                members=tuple(modules[index].address for index in run),
                calls=len(recording.calls_of[run[0]]),
                shape=_shape_of(recording, run[0]),
                ops=sum(node.op_count for node in members),
                params=sum(sizes[param] for param in held),
                flops=int(totals[FLOPS.name] or 0),
                output_bytes=int(totals[OUTPUT_BYTES.name] or 0),
                ops_without_formula=sum(node.ops_without_formula for node in members),
                used=bool(members[0].op_count or recording.calls_of[run[0]])
                or any(recording.users_of[param] for param in held),
                metrics=totals,
            )
        )
        runs: list[list[int]] = []
        for child in members[0].children:
            last = runs[-1][-1] if runs else None
            if (
                last is not None
                and nodes[last].pattern == nodes[child].pattern
                and _stem(modules[last].address) == _stem(modules[child].address)
            ):
                runs[-1].append(child)
            else:
                runs.append([child])
        pending += [(run, depth + 1, first.address) for run in reversed(runs)]
    return tuple(rows)


def _stem(address: str) -> str:
    """Only numbered siblings are repeats: `query` and `key` are alike but play different parts."""
    return address.rstrip("0123456789").rstrip("_")


def _shape_of(recording: Recording, module: int) -> Shape | None:
    document = recording.document
    for call in recording.calls_of[module]:
        if outputs := document.calls[call].outputs:
            return document.ops[outputs[0]].shape
    return None
