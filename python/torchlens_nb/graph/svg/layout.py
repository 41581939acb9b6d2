"""Where the parts of a static picture go.

Graphviz is given only numbers and blank rectangles, so no name can be taken for its syntax and the
result does not depend on the machine's fonts.
"""

from collections import defaultdict
from typing import NamedTuple
from unicodedata import east_asian_width

from torchlens_nb.graph.schema import Node
from torchlens_nb.graph.svg.plan import SvgPlan

Point = tuple[float, float]


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float


class Route(NamedTuple):
    """An edge: the control points of its curve, the tip of its arrow, its label's centre."""

    curve: list[Point]
    tip: Point
    label: Point | None


class Layout(NamedTuple):
    """The lists are parallel to the plan's; a schematic has neither boxes nor routes."""

    width: float
    height: float
    leaves: list[Rect]
    boxes: list[Rect]
    routes: list[Route]


def text_width(text: str, size: float) -> float:
    """A generous guess, since the reader's fonts are not known."""
    return size * sum(1 if east_asian_width(letter) in "WF" else 0.62 for letter in text)


def caption_of(node: Node) -> tuple[str, str]:
    return node.title, f"{node.subtitle} ×{node.repeats}" if node.repeats else node.subtitle


def lay_out(plan: SvgPlan) -> Layout:
    import pygraphviz

    graph = pygraphviz.AGraph(string=_dot(plan))
    graph.layout("dot")
    _, _, width, height = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str) -> Point:
        x, y = text.split(",")[-2:]
        return float(x), height - float(y)

    leaves = []
    for position, leaf in enumerate(plan.leaves):
        (x, y), (w, h) = point(graph.get_node(position).attr["pos"]), _size(leaf.node)
        leaves.append(Rect(x - w / 2, y - h / 2, w, h))
    boxes, clusters = [], {None: graph}
    for position, box in enumerate(plan.boxes):
        cluster = clusters[position] = clusters[box.parent].get_subgraph(f"cluster{position}")  # type: ignore[index]
        left, bottom, right, top = map(float, cluster.graph_attr["bb"].split(","))
        boxes.append(Rect(left, height - top, right - left, top - bottom))
    routes = []
    for position, edge in enumerate(plan.edges):
        placed = graph.get_edge(edge.source, edge.target, f"{position}").attr
        tip, *curve = map(point, placed["pos"].split())
        routes.append(Route(curve, tip, point(placed["lp"]) if placed.get("lp") else None))
    return Layout(width, height, leaves, boxes, routes)


def schematic(plan: SvgPlan) -> Layout:
    """The nodes one below another, in the order in which they ran."""
    width = max((_size(leaf.node)[0] for leaf in plan.leaves), default=0)
    leaves = [Rect(0, 48 * row, width, 40) for row in range(len(plan.leaves))]
    return Layout(width, 48 * len(leaves), leaves, [], [])


def _size(node: Node) -> Point:
    title, subtitle = caption_of(node)
    return max(text_width(title, 12), text_width(subtitle, 10), 40) + 22, 40 if subtitle else 28


def _blank(width: float, height: int) -> str:
    size = f'fixedsize="true" width="{round(width) + 8}" height="{height}"'
    return f'<<table border="0" cellpadding="0" cellspacing="0" {size}><tr><td></td></tr></table>>'


def _dot(plan: SvgPlan) -> str:
    inside: defaultdict[int | None, list[str]] = defaultdict(list)
    for position, (node, parent) in enumerate(plan.leaves):
        width, height = _size(node)
        inside[parent].append(f"{position} [width={width / 72:.3f} height={height / 72:.3f}]")
    # A box comes after the one around it, so going backwards finishes the inner ones first.
    for position, (node, parent) in reversed(list(enumerate(plan.boxes))):
        label = _blank(text_width("  ".join(caption_of(node)), 11), 14)
        members = "\n".join(inside[position])
        inside[parent].append(f"subgraph cluster{position} {{ label={label} margin=10 {members} }}")
    edges = [
        f"{edge.source} -> {edge.target} [key={position} "
        + ("weight=0]" if edge.far else f"weight=4 label={_blank(text_width(edge.label, 9), 10)}]")
        for position, edge in enumerate(plan.edges)
    ]
    settings = "ranksep=0.2 nodesep=0.25 labeljust=l newrank=true nslimit=4 mclimit=0.5"
    shapes = 'node [shape=box fixedsize=true label=""] edge [arrowsize=0.6]'
    return "\n".join(("digraph {", settings, shapes, *inside[None], *edges, "}"))
