"""The model as a table: one row per module, with repeated blocks folded into one.

Ops and parameters are added up bottom-up, so the cost is linear in the trace.
A tied weight counts once in every row that holds it, however many addresses it has there.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, groupby
from math import inf, prod
from typing import Any

from torchlens_nb.analysis.costs import standing_out
from torchlens_nb.records.metrics import (
    BACKWARD_SECONDS,
    FLOPS,
    OUTPUT_BYTES,
    SECONDS,
    Metric,
    metrics_of,
)
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Shape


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
    tree = _Tree(recording)
    rows = tuple(tree.rows())
    params = recording.document.params
    trainable = sum(size for size, p in zip(tree.sizes, params, strict=True) if p.requires_grad)
    root = rows[0]
    without_formula = dict(tree.without_formula.most_common())
    return SummaryTable(
        rows, root.params, trainable, root.flops, root.output_bytes, without_formula
    )


class _Tree:
    """The modules by address, with lists that give each one's total, those below it included.

    A model may have 50,000 modules, and an object for each would cost more than all the adding up.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        document = self._document = recording.document
        self.sizes = [prod(p.shape) if p.kind == "parameter" else 0 for p in document.params]
        self._children: dict[int, list[int]] = defaultdict(list)
        self._links = self._link()
        module_of_call = [call.module for call in document.calls]
        ran = [op for op in document.ops if op.kind not in ("input", "output")]
        owners = [module_of_call[op.call] for op in ran]
        self._ops = self._summed(Counter(owners).items())
        flops = list(map(FLOPS.of, ran))
        unknown = [at for at, amount in enumerate(flops) if amount is None]
        self.without_formula = Counter([ran[at].func for at in unknown])
        self._uncounted = self._summed(Counter([owners[at] for at in unknown]).items())
        self._metrics = metrics_of(document)
        self._totals: dict[str, list[Any]] = {}
        for metric in self._metrics:
            amounts = zip(owners, flops if metric is FLOPS else map(metric.of, ran), strict=True)
            calls = document.calls if metric.between_ops else ()
            between = ((call.module, metric.of_call(call)) for call in calls)
            add_up = self._summed if metric.adds_up_by == "sum" else self._largest
            self._totals[metric.name] = add_up(chain(amounts, between))
        self._patterns = self._find_patterns()

    def _link(self) -> list[tuple[int, int]]:
        """Each module with the nearest one above its address, from the leaves up."""
        addresses = [module.address for module in self._document.modules]
        positions = {address: index for index, address in enumerate(addresses)}
        links = []
        for index, address in enumerate(addresses[1:], 1):
            above = address.rpartition(".")[0]
            while above and above not in positions:
                above = above.rpartition(".")[0]
            links.append((index, positions.get(above, 0)))
            self._children[links[-1][1]].append(index)
        return sorted(links, key=lambda link: -len(addresses[link[0]]))

    def _summed(self, amounts: Iterable[tuple[int, float | None]]) -> list[Any]:
        totals: list[float] = [0] * len(self._document.modules)
        for module, amount in amounts:
            if amount:
                totals[module] += amount
        for module, above in self._links:
            totals[above] += totals[module]
        return totals

    def _largest(self, amounts: Iterable[tuple[int, float | None]]) -> list[Any]:
        largest = [-inf] * len(self._document.modules)
        for module, amount in amounts:
            if amount is not None and amount > largest[module]:
                largest[module] = amount
        for module, above in self._links:
            if largest[module] > largest[above]:
                largest[above] = largest[module]
        return [None if amount == -inf else amount for amount in largest]

    def _find_patterns(self) -> list[int]:
        """A number for each module, which is equal for those that are alike all the way down."""
        recording, modules, flops = (
            self._recording,
            self._document.modules,
            self._totals[FLOPS.name],
        )
        numbers: dict[object, int] = {}
        patterns = [0] * len(modules)
        for index, _ in self._links:
            pattern = (
                modules[index].type,
                len(recording.calls_of[index]),
                _shape_of(recording, index),
                flops[index],
                tuple(map(self.sizes.__getitem__, modules[index].params)),
                tuple(map(patterns.__getitem__, self._children.get(index, ()))),
            )
            patterns[index] = numbers.setdefault(pattern, len(numbers))
        return patterns

    def rows(self) -> Iterator[SummaryRow]:
        modules, patterns = self._document.modules, self._patterns
        pending = [([0], 0, "")]
        while pending:
            run, depth, above = pending.pop()
            yield self._row(run, depth, above)
            children = self._children.get(run[0], ())
            runs = groupby(children, lambda child: (patterns[child], _stem(modules[child].address)))
            address = modules[run[0]].address
            parts = [part for _, alike in runs for part in self._slow_apart(list(alike))]
            pending += reversed([(part, depth + 1, address) for part in parts])

    def _slow_apart(self, alike: list[int]) -> list[list[int]]:
        """In a profile, a module that is far slower than its like gets a row of its own."""
        if SECONDS.name not in self._totals:
            return [alike]
        passes = [self._totals.get(metric.name) for metric in (SECONDS, BACKWARD_SECONDS)]
        seconds = {index: sum(it[index] for it in passes if it) for index in (0, *alike)}
        slow = standing_out({index: seconds[index] for index in alike}, seconds[0])
        return [list(part) for _, part in groupby(alike, lambda index: index in slow and index)]

    def _row(self, run: list[int], depth: int, above: str) -> SummaryRow:
        recording, modules = self._recording, self._document.modules
        first, calls, held = modules[run[0]], recording.calls_of[run[0]], self._params_of(run)
        totals = {
            metric.name: metric.combine(map(self._totals[metric.name].__getitem__, run))
            for metric in self._metrics
        }
        uncounted = sum(map(self._uncounted.__getitem__, run))
        if uncounted and not totals[FLOPS.name]:
            totals[FLOPS.name] = None
        return SummaryRow(
            address=first.address,
            name=first.address[len(above) + 1 :] if above else first.address,
            type=first.type,
            depth=depth,
            members=tuple(modules[index].address for index in run),
            calls=len(calls),
            shape=_shape_of(recording, run[0]),
            ops=sum(map(self._ops.__getitem__, run)),
            params=sum(map(self.sizes.__getitem__, held)),
            flops=int(totals[FLOPS.name] or 0),
            output_bytes=int(totals[OUTPUT_BYTES.name] or 0),
            ops_without_formula=uncounted,
            used=bool(self._ops[run[0]] or calls) or any(recording.users_of[p] for p in held),
            metrics=totals,
        )

    def _params_of(self, run: list[int]) -> Collection[int]:
        if run == [0]:
            return range(len(self.sizes))
        # The list grows as it is walked.
        below = list(run)
        for index in below:
            below += self._children.get(index, ())
        return {param for index in below for param in self._document.modules[index].params}


def _stem(address: str) -> str:
    """Only numbered siblings are repeats: `query` and `key` are alike but play different parts."""
    return address.rstrip("0123456789").rstrip("_")


def _shape_of(recording: Recording, module: int) -> Shape | None:
    document = recording.document
    for call in recording.calls_of[module]:
        if outputs := document.calls[call].outputs:
            return document.ops[outputs[0]].shape
    return None
