"""The graph as a static SVG, which needs no script and follows the reader's theme."""

import re
from collections.abc import Container
from importlib.resources import files
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from msgspec import Struct

from torchlens_nb.errors import warn
from torchlens_nb.graph.edges import fault_of
from torchlens_nb.graph.schema import Node
from torchlens_nb.graph.svg.layout import Layout, Rect, caption_of, lay_out, schematic, text_width
from torchlens_nb.graph.svg.plan import SvgPlan, plan_picture
from torchlens_nb.records.recording import Recording
from torchlens_nb.rules.survey import headline_of

MARGIN = 16
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class GraphFacts(Struct):
    """What a picture shows and leaves out."""

    status: Literal["drawn", "schematic", "omitted"]
    description: str
    depth: int = 0
    nodes: int = 0
    edges: int = 0
    omitted_edges: int = 0
    collapsed_further: bool = False


class GraphPicture(NamedTuple):
    svg: str
    facts: GraphFacts
    # The ids of the open scopes, each after the one around it.
    scopes: list[str]
    # Where the fault is drawn, for a page to scroll to.
    fault: Rect | None = None


def draw_graph(
    recording: Recording,
    flat: bool,
    depth: int | None,
    max_nodes: int,
    linked: Container[int] | None = None,
) -> GraphPicture:
    """For a page, give the ops that have an anchor there as `linked`.

    Without `linked` the picture stands alone, so it carries the verdict and its own description.
    """
    plan = plan_picture(recording, flat, depth, max_nodes)
    if plan is None:
        plan, layout = SvgPlan(), Layout(0, 0, [], [], [])
        reason = f"Graph omitted: even fully collapsed it has more than {max_nodes:,} nodes"
        facts = GraphFacts("omitted", reason)
    else:
        facts = GraphFacts("drawn", plan.description, plan.depth, len(plan.leaves))
        facts.collapsed_further = plan.collapsed_further
        try:
            layout = lay_out(plan)
        # Whatever stops Graphviz, a missing library included, must not cost the user the report.
        except Exception as error:
            warn("report_graph_fallback", f"graph layout failed, so it is a schematic: {error!r}")
            layout, facts.status = schematic(plan), "schematic"
            facts.description = (
                "Schematic, not the real graph: layout failed, so the nodes are in the order in "
                f"which they ran, without edges, at depth {plan.depth}"
            )
        facts.edges = len(layout.routes)
        facts.omitted_edges = plan.omitted_edges + len(plan.edges) - facts.edges
    heading = [f"{recording.document.name} · {headline_of(recording)}", facts.description]
    root = _drawing(recording, plan, layout, heading if linked is None else [], linked or ())
    svg = _NOT_IN_XML.sub("\ufffd", tostring(root, "unicode"))
    placed = zip(plan.leaves, layout.leaves, strict=True)
    fault = next((rect for leaf, rect in placed if _holds_fault(recording, leaf.node)), None)
    return GraphPicture(svg, facts, plan.scopes, fault)


def _holds_fault(recording: Recording, node: Node) -> bool:
    fault = fault_of(recording)
    return fault is not None and node.start <= fault < node.stop


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    named = {
        name.replace("kind", "class").replace("_", "-"): (
            f"{value:.1f}" if isinstance(value, float) else str(value)
        )
        for name, value in attributes.items()
    }
    element = SubElement(parent, tag, named)
    element.text = text
    return element


def _drawing(
    recording: Recording, plan: SvgPlan, layout: Layout, heading: list[str], linked: Container[int]
) -> Element:
    top = MARGIN + 24 * len(heading)
    width = round(max([layout.width, *(text_width(line, 11) for line in heading)]) + 2 * MARGIN)
    height = round(top + layout.height + MARGIN)
    root = _add(Element(""), "svg", kind="tl-graph", width=width, height=height, role="group")
    root.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "viewBox": f"0 0 {width} {height}"}
    root.set("aria-label", f"The graph of {recording.document.name}")
    _add(root, "style", files(__package__).joinpath("style.css").read_text("utf-8"))
    _add(root, "rect", kind="paper", width="100%", height="100%")
    for row, line in enumerate(heading):
        _add(root, "text", line, kind="sub" if row else "title", x=MARGIN, y=26 + 18 * row)
    canvas = _add(root, "g", transform=f"translate({(width - layout.width) / 2:.1f} {top})")

    for box, rect in zip(plan.boxes, layout.boxes, strict=False):
        _add(canvas, "rect", kind=f"box {box.node.health}", rx=8, **rect._asdict())
    for edge, route in zip(plan.edges, layout.routes, strict=False):
        group = _add(canvas, "g", kind=f"edge {edge.state}{' far' * edge.far}")
        start, *rest = (f"{x:.1f},{y:.1f}" for x, y in route.curve)
        _add(group, "path", d=f"M{start}C{' '.join(rest)}")
        (x, y), (tip_x, tip_y) = route.curve[-1], route.tip
        dx, dy = (tip_y - y) / 2.4, (x - tip_x) / 2.4
        corners = (tip_x, tip_y, x + dx, y + dy, x - dx, y - dy)
        _add(group, "polygon", points=" ".join(f"{number:.1f}" for number in corners))
        if route.label:
            _add(group, "text", edge.label, x=route.label[0] + 3, y=route.label[1] + 3)
    # After the edges, which may pass through the corner of a box.
    for box, rect in zip(plan.boxes, layout.boxes, strict=False):
        title, subtitle = caption_of(box.node)
        name = _add(canvas, "text", title, kind="name", x=rect.x + 10, y=rect.y + 15)
        name.set("data-label", box.node.key)
        _add(name, "tspan", subtitle, kind="sub", dx=6)
    _draw_leaves(recording, canvas, plan, layout.leaves, linked)
    return root


def _draw_leaves(
    recording: Recording, canvas: Element, plan: SvgPlan, rects: list[Rect], linked: Container[int]
) -> None:
    for (node, _), rect in zip(plan.leaves, rects, strict=True):
        kind = f"node {'closed' if node.scope else node.kind} {node.health}"
        kind += " fault" * _holds_fault(recording, node)
        group = _add(canvas, "a" if node.start in linked else "g", kind=kind, data_label=node.key)
        if node.start in linked:
            group.set("href", f"#op-{recording.document.ops[node.start].label}")
        _add(group, "title", node.key)
        _add(group, "rect", rx=14 if node.kind in ("input", "output") else 5, **rect._asdict())
        title, subtitle = caption_of(node)
        middle = rect.x + rect.width / 2
        _add(group, "text", title, x=middle, y=rect.y + (17 if subtitle else rect.height / 2 + 4))
        if subtitle:
            _add(group, "text", subtitle, kind="sub", x=middle, y=rect.y + 31)
