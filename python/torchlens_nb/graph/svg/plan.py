"""Chooses what a static picture shows: which boxes are open, within a budget of nodes.

Graphviz cannot be interrupted, so both the nodes and the edges are bounded before it runs.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.graph.edges import edges_between, fault_of
from torchlens_nb.graph.overview import overview_of
from torchlens_nb.graph.schema import ROOT, Edge, Node
from torchlens_nb.graph.scopes import scope_of
from torchlens_nb.records.recording import Recording

# The rows that all edges together may pass over. Layout time grows faster than this does.
MAX_CROSSED_ROWS = 1000
# Short edges cost time too where they cross, as between two wide layers of ops.
MAX_SPARE_EDGES = 300
# More long edges than this at one node, as from a mask into every block, hide the rest.
MAX_FAN = 3
# The way to a fault is cut off here, where Graphviz and a reader would both be lost.
MAX_NESTING = 40


class Box(NamedTuple):
    """An open box. `parent` is its position in `SvgPlan.boxes`, or None at the top."""

    node: Node
    parent: int | None


@dataclass
class SvgPlan:
    """`leaves` cover every op once, in order. Edges join positions in it."""

    leaves: list[Box] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    scopes: list[str] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    omitted_edges: int = 0
    # The most modules that are open around any one node.
    depth: int = 0
    # What it shows, in words, and whether that is less than was asked for.
    description: str = ""
    collapsed_further: bool = False


def plan_picture(
    recording: Recording, flat: bool, depth: int | None, budget: int
) -> SvgPlan | None:
    """The fullest picture up to the one asked for that fits `budget` nodes, if any does."""
    faults = {fault_of(recording), verdict_of(recording).first_bad} - {None}
    levels: list[int] = []
    for call in recording.document.calls:
        levels.append(0 if call.parent is None else levels[call.parent] + 1)

    def attempts() -> Iterator[tuple[Callable[[Node, int], bool], bool]]:
        """Rules for whether a box at a level is open, and for whether a fault opens it too."""
        deepest = min(max(levels), MAX_NESTING) + 1
        if depth is None and not flat:
            usual = {scope.id for scope in overview_of(recording).scopes}
            yield (lambda node, _: node.scope in usual), True
            deepest = 0
        elif depth is not None and not flat:
            deepest = min(deepest, depth)
        for limit in range(deepest, -1, -1):
            yield (lambda _, level, limit=limit: level < limit), True  # type: ignore[misc]
        yield (lambda _, __: False), False

    for attempt, (opens, to_fault) in enumerate(attempts()):
        wanted = [fault for fault in faults if fault is not None and to_fault]
        if plan := _open(recording, opens, wanted, budget):
            plan.collapsed_further = attempt > 0
            break
    else:
        return None

    reached = faults <= {leaf.node.start for leaf in plan.leaves if not leaf.node.scope}
    plan.description = f"Modules are open to depth {plan.depth} of {max(levels)}"
    if faults:
        plan.description += ", down to the fault" if reached else "; the fault is in a closed box"
    if flat and not any(leaf.node.scope for leaf in plan.leaves):
        plan.leaves, plan.boxes = [Box(leaf.node, None) for leaf in plan.leaves], []
        plan.description = f"Flat: every op, to depth {max(levels)}, without module boxes"
    if plan.collapsed_further:
        plan.description += f"; collapsed further to stay within {budget:,} nodes"
    _connect(recording, plan, flat)
    if plan.omitted_edges:
        total = len(plan.edges) + plan.omitted_edges
        plan.description += f"; shown {len(plan.edges):,} of {total:,} edges, short ones first"
    return plan


def _open(
    recording: Recording, opens: Callable[[Node, int], bool], faults: list[int], budget: int
) -> SvgPlan | None:
    plan = SvgPlan()

    def fill(scope: str, parent: int | None, level: int, nesting: int) -> bool:
        plan.depth = max(plan.depth, level)
        plan.scopes.append(scope)
        for node in scope_of(recording, scope).nodes:
            wanted = opens(node, level) or any(node.start <= op < node.stop for op in faults)
            if node.scope and wanted and nesting < MAX_NESTING:
                plan.boxes.append(Box(node, parent))
                inner = level + (node.kind == "module")
                if not fill(node.scope, len(plan.boxes) - 1, inner, nesting + 1):
                    return False
            else:
                plan.leaves.append(Box(node, parent))
        return len(plan.leaves) <= budget

    return plan if fill(ROOT, None, 0, 0) else None


def _connect(recording: Recording, plan: SvgPlan, flat: bool) -> None:
    edges = edges_between(recording, [leaf.node for leaf in plan.leaves])
    rows = [0] * len(plan.leaves)
    for edge in sorted(edges, key=lambda edge: edge.target):
        rows[edge.target] = max(rows[edge.target], rows[edge.source] + 1)

    def passes(edge: Edge) -> int:
        return rows[edge.target] - rows[edge.source] - 1

    for edge in edges:
        edge.far = edge.far and passes(edge) > 0
    fan = Counter(end for edge in edges if edge.far for end in (edge.source, ~edge.target))
    crossed = spare = 0
    entered: set[int] = set()
    for edge in sorted(edges, key=lambda edge: (edge.state != "fault", passes(edge))):
        hub = edge.far and max(fan[edge.source], fan[~edge.target]) > MAX_FAN
        # The first edge into each node keeps it in its row; any other is spare.
        is_spare = edge.target in entered
        too_many = crossed + passes(edge) > MAX_CROSSED_ROWS or spare + is_spare > MAX_SPARE_EDGES
        if (hub and not flat) or too_many:
            plan.omitted_edges += 1
        else:
            crossed, spare = crossed + passes(edge), spare + is_spare
            entered.add(edge.target)
            plan.edges.append(edge)
