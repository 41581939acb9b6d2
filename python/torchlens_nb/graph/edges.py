"""The edges of one scope: bundled, labelled, and with the long ones set aside.

No layout engine survives a mask that feeds every block or a cache that every block feeds, so such
edges are marked `far`. The browser shows them as stubs, and in full for the selected node.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.graph.flow import flow_of
from torchlens_nb.graph.outline import field_of
from torchlens_nb.graph.schema import MAX_TEXT, OUTSIDE, Edge, Node
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, Shape

# More tensors than this between two nodes are drawn as one edge, which names only so many.
MAX_PARALLEL = 3
MAX_LISTED = 32
# This many long edges from one tensor, or into one node, are a hairball.
HUB = 3
# The rows that all the edges of a scope may cross together. Layout time follows this.
MAX_CROSSED_ROWS = 300


def fault_of(recording: Recording) -> int | None:
    """The op to look at first: the failed call, or else the first bad op."""
    failure = recording.document.failure
    return failure.op if failure else verdict_of(recording).first_bad


def shape_text(shape: Shape | None) -> str:
    return "" if shape is None else "×".join(map(str, shape)) or "scalar"


def edges_between(recording: Recording, nodes: Sequence[Node]) -> list[Edge]:
    ops, harmful, fault = recording.document.ops, verdict_of(recording).harmful, fault_of(recording)
    edges = []
    for (source, target), readers in _crossings(recording, nodes).items():
        for bundle in _bundles(ops, readers, fault):
            first = bundle[0]
            label = f"{len(bundle):,} tensors" if bundle[1:] else shape_text(ops[first].shape)
            edge = Edge(source, target, tuple(bundle[:MAX_LISTED]), readers[first], label)
            if readers[first] == fault:
                edge.state = "fault"
            elif not harmful.isdisjoint(bundle):
                edge.state = "bad"
            if OUTSIDE in (source, target):
                edge.outside = _name_of(
                    recording, ops[first if source == OUTSIDE else edge.consumer]
                )
            edges.append(edge)
    _mark_far(ops, edges, len(nodes))
    return edges


def _name_of(recording: Recording, op: OpRecord) -> str:
    if op.kind in ("input", "output"):
        return field_of(op)[:MAX_TEXT]
    name = recording.module_of(op).address.rpartition(".")[2]
    returned = op.index in recording.document.calls[op.call].outputs
    return name[:MAX_TEXT] if returned and name.isidentifier() else op.label


def _bundles(ops: list[OpRecord], readers: dict[int, int], fault: int | None) -> list[list[int]]:
    """The tensors between two nodes as edges. What is only kept, as a cache is, travels apart."""
    tensors = sorted(readers, key=lambda op: (readers[op] != fault, op))
    kept = [op for op in tensors if ops[readers[op]].kind == "output"]
    used = [op for op in tensors if ops[readers[op]].kind != "output"]
    # Of many results, the last is usually the main one.
    bundles = [[op] for op in used] if len(used) <= MAX_PARALLEL else [used[:-1], used[-1:]]
    return [*bundles, kept] if kept else bundles


def _crossings(
    recording: Recording, nodes: Sequence[Node]
) -> dict[tuple[int, int], dict[int, int]]:
    """For each pair of nodes, the ops whose values pass between them, each with one reader."""
    (parent, child, _), fault = flow_of(recording), fault_of(recording)
    owners = np.full(len(recording.document.ops), OUTSIDE)
    for position, node in enumerate(nodes):
        owners[node.start : node.stop] = position
    crosses = owners[parent] != owners[child]
    parent, child = parent[crosses], child[crosses]
    ends = np.stack([owners[parent], owners[child], parent, child])
    crossings: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for source, target, op, reader in ends.T.tolist():
        if reader == fault or op not in crossings[source, target]:
            crossings[source, target][op] = reader
    return crossings


def _mark_far(ops: list[OpRecord], edges: list[Edge], count: int) -> None:
    rows = [1] * count
    for edge in sorted(edges, key=lambda edge: edge.target):
        if OUTSIDE not in (edge.source, edge.target):
            rows[edge.target] = max(rows[edge.target], rows[edge.source] + 1)
    bottom = max(rows, default=0) + 1

    def crossed(edge: Edge) -> int:
        top = 0 if edge.source == OUTSIDE else rows[edge.source]
        return (bottom if edge.target == OUTSIDE else rows[edge.target]) - top - 1

    long = {(edge.source, edge.target, edge.ops[0]) for edge in edges if crossed(edge)}
    fan_out = Counter(op for _, _, op in long)
    pairs = {ends[:2] for ends in long}
    fan_in = Counter(target for _, target in pairs)
    # As when a sequence is unbound and each step of a recurrence takes one piece.
    dealt = Counter(source for source, _ in pairs if source != OUTSIDE)
    fed = {target for source, target, op in long if source == OUTSIDE and fan_out[op] == 1}
    drawn: set[int] = set()
    budget = MAX_CROSSED_ROWS
    for edge in sorted(edges, key=crossed):
        # The shortest edge from each node, or from each tensor that enters, keeps it in place.
        origin = edge.source if edge.source != OUTSIDE else count + edge.ops[0]
        # Attention and a four-way `cat` have three long operands, and are no hubs.
        hub = fan_out[edge.ops[0]] >= HUB or fan_in[edge.target] >= HUB + (edge.target != OUTSIDE)
        hub = hub or dealt[edge.source] > HUB
        # A cache on its way out would run beside all the rest of the block.
        kept = edge.target == OUTSIDE and ops[edge.consumer].kind == "output"
        aside = (hub or (kept and crossed(edge) >= HUB)) and origin in drawn
        # A cache that comes in holds other tensors for each block.
        aside = (aside or (edge.source == OUTSIDE and len(fed) > HUB)) and crossed(edge) > 0
        edge.far = edge.state != "fault" and (aside or crossed(edge) + 1 > budget)
        if not edge.far:
            drawn.add(origin)
            budget -= crossed(edge) + 1
