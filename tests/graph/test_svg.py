import itertools
import sys
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.export.runs import Report, run


class Svg:
    """Writes the graph alone and reads it back. Keywords are those of the report's options."""

    def __init__(self, log, folder, graph="collapsed", **options):
        path = tl.export.svg(log, folder / "g.svg", graph, tl.options.HtmlReportOptions(**options))
        self.root = ElementTree.parse(path).getroot()
        self.title, self.description = (text.text for text in self.root.findall("{*}text"))
        self.nodes = {node.get("data-label"): node for node in self.marked("node")}
        self.boxes = [name.get("data-label") for name in self.marked("name")]

    def marked(self, name):
        return [element for element in self.root.iter() if name in element.get("class", "").split()]

    def rect(self, label):
        rect = self.nodes[label].find("{*}rect")
        return [float(rect.get(name)) for name in ("x", "y", "width", "height")]

    def node_at(self, point):
        x, y = point

        def distance(label):
            left, top, width, height = self.rect(label)
            return max(left - x, x - left - width, top - y, y - top - height)

        assert min(map(distance, self.nodes)) < 2
        return min(self.nodes, key=distance)

    def edges(self):
        """As a reader finds them: from the node where a line starts to the one its arrow meets."""
        for edge in self.marked("edge"):
            start = edge.find("{*}path").get("d")[1:].partition("C")[0].split(",")
            tip = edge.find("{*}polygon").get("points").split()[:2]
            yield self.node_at(map(float, start)), self.node_at(map(float, tip))


def test_a_flat_picture_is_the_real_graph(tmp_path):
    log = run()
    svg = Svg(log, tmp_path, "flat")
    assert list(svg.nodes) == [op.label for op in log.ops]
    assert svg.boxes == []
    assert sorted(svg.edges()) == sorted((p, op.label) for op in log.ops for p in op.parents)
    for (x, y, w, h), (x2, y2, w2, h2) in itertools.combinations(map(svg.rect, svg.nodes), 2):
        assert x + w <= x2 or x2 + w2 <= x or y + h <= y2 or y2 + h2 <= y


@pytest.mark.parametrize(("fault", "label"), [("nan", "linear_5_9"), ("shape", "linear_6_11")])
def test_it_opens_down_to_the_fault_whatever_the_depth(fault, label, tmp_path):
    log = run(fault)
    svg = Svg(log, tmp_path, depth=0)
    assert [key for key, node in svg.nodes.items() if node in svg.marked("fault")] == [label]
    assert {"blocks", "blocks.2", "blocks.2.mlp"} <= set(svg.boxes)
    assert "blocks.1" not in svg.boxes
    assert svg.title == f"Net · {str(log.health).splitlines()[0]}"
    assert svg.description == "Modules are open to depth 3 of 4, down to the fault"


def test_depth_opens_that_many_levels(tmp_path):
    log = run()
    assert "blocks" in Svg(log, tmp_path, depth=0).nodes
    assert Svg(log, tmp_path, depth=1).boxes == ["blocks"]
    svg = Svg(log, tmp_path, depth=2)
    assert "blocks.3.mlp" in svg.nodes
    assert svg.description == "Modules are open to depth 2 of 4"


def test_over_budget_it_collapses_further_and_then_omits(tmp_path):
    log = run("nan")
    svg = Svg(log, tmp_path, "flat", max_graph_nodes=12)
    assert len(svg.nodes) <= 12
    assert svg.description.endswith("down to the fault; collapsed further to stay within 12 nodes")
    assert "the fault is in a closed box" in Svg(log, tmp_path, max_graph_nodes=4).description
    svg = Svg(log, tmp_path, max_graph_nodes=2)
    assert (svg.nodes, svg.description[:13]) == ({}, "Graph omitted")
    report = Report(log, tmp_path, max_graph_nodes=2)
    assert report.manifest["graph"]["status"] == "omitted"
    assert "Graph omitted: even fully collapsed" in report.text("graph")


def test_a_dense_graph_keeps_every_node_attached_and_counts_its_edges(tmp_path):
    def everything_to_everything(x):
        terms = [x + i for i in range(30)]
        return torch.stack([torch.stack(terms) for _ in range(30)])

    svg = Svg(tl.trace(everything_to_everything, torch.ones(1)), tmp_path, "flat")
    edges = list(svg.edges())
    assert len(edges) < 400
    assert f"shown {len(edges)} of 961 edges" in svg.description
    assert {target for _, target in edges} == set(svg.nodes) - {"input_1"}


def test_without_a_layout_it_warns_and_draws_a_schematic(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.warns(tl.TorchLensWarning) as caught:
        report = Report(run("nan"), tmp_path)
    assert [warning.message.code for warning in caught] == ["report_graph_fallback"]
    assert report.manifest["graph"]["status"] == "schematic"
    assert "Schematic, not the real graph" in report.text("graph")
    assert "linear_5_9" in report.text("graph")


@pytest.mark.parametrize("name", ['"] } -> <b>&', "\\N\\G", "漢字\x01"])
def test_a_name_is_text_to_graphviz_and_to_xml(name, tmp_path):
    model = nn.Sequential()
    model.add_module(name, nn.Sequential(nn.ReLU(), nn.Tanh()))
    svg = Svg(tl.trace(model, torch.ones(1)), tmp_path, depth=1)
    assert [text.text for text in svg.marked("name")] == [name.replace("\x01", "\ufffd")]
    assert len(list(svg.edges())) == 3
