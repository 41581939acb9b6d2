"""Compiles only the beginning of what Dynamo captured, and runs the rest eagerly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from torchlens_nb.internals.compiler import Backend, example_value
from torchlens_nb.questions.check.compiled.matching import Seen, seen_in, tensors_of


class Cut(NamedTuple):
    """The backend gets the graphs before this one, and this one's nodes before `stop`."""

    graph: int
    stop: int


class PartlyCompiled:
    """Stands between Dynamo and the backend for one run. Without a cut, it hands on everything."""

    def __init__(self, cut: Cut | None = None) -> None:
        self.graphs = 0
        self._cut = cut

    def __call__(self, backend: Backend, module: GraphModule, inputs: list[Any]) -> Any:
        number, self.graphs = self.graphs, self.graphs + 1
        if self._cut is None or number < self._cut.graph:
            return backend(module, inputs)
        if number > self._cut.graph:
            return module.forward
        stop = self._cut.stop
        if stop == len(module.graph.nodes):
            return backend(module, inputs)
        whole = _copy(module)
        nodes = list(whole.graph.nodes)
        handed = _handed_over(nodes, stop)
        _shorten(module, stop, [nodes.index(node) for node in handed])
        beginning = backend(module, inputs)
        done = dict.fromkeys(node for node in nodes[:stop] if _computes(node))
        # Sizes that only the beginning needs cannot be read, since their tensors are not there.
        done |= dict.fromkeys(set(filter(_is_size, nodes[:stop])) - _needed(nodes, stop))

        def run(*args: Any) -> Any:
            known = done | dict(zip(handed, beginning(*args), strict=True))
            return Interpreter(whole).run(*args, initial_env=known)

        return run


class NotCompiled:
    """Runs each captured graph eagerly, and notes its values and where it can be cut."""

    def __init__(self) -> None:
        # For each cut, the first node that it adds to those of the cut before.
        self.cuts: dict[Cut, tuple[int, int]] = {}
        # By graph and position, from the graph's first run.
        self.first: dict[tuple[int, int], Seen] = {}
        self.seen: list[Seen] = []
        self._graphs = 0

    def __call__(self, backend: Backend, module: GraphModule, inputs: list[Any]) -> Any:
        number, self._graphs = self._graphs, self._graphs + 1
        nodes = list(module.graph.nodes)
        steps = [at for at, node in enumerate(nodes) if _computes(node)]
        first = None
        for at in steps:
            first = at if first is None else first
            stop = len(nodes) if at == steps[-1] else at + 1
            values = map(example_value, _handed_over(nodes, stop))
            if at == steps[-1] or all(isinstance(value, torch.Tensor) for value in values):
                self.cuts[Cut(number, stop)], first = (number, first), None
        places = {node: (number, at) for at, node in enumerate(nodes)}

        def note(node: Node, value: Any) -> None:
            found = seen_in(node, value)
            self.seen += found if node.op != "output" else ()
            self.first.setdefault(places[node], found[0])

        return lambda *args: _Noting(module, note).run(*args)


class _Noting(Interpreter):
    def __init__(self, module: GraphModule, note: Callable[[Node, Any], None]) -> None:
        super().__init__(module)
        self._note = note

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        # A write such as `setitem` returns nothing, and its value is what it wrote to.
        inputs = n.all_input_nodes
        self._note(n, self.env[inputs[0]] if value is None and inputs else value)
        return value


def _has_tensor(node: Node) -> bool:
    return bool(tensors_of(example_value(node)))


def _is_size(node: Node) -> bool:
    return node.op.startswith("call") and example_value(node) is not None and not _has_tensor(node)


def _computes(node: Node) -> bool:
    """Other calls read a size, or switch autocast or grad mode. Both parts make those."""
    if not node.op.startswith("call") or _is_size(node):
        return False
    return _has_tensor(node) or any(map(_has_tensor, node.all_input_nodes))


def _needed(nodes: list[Node], stop: int) -> set[Node]:
    """What the nodes from `stop` on read, also through sizes."""
    switches = (node for node in nodes[:stop] if not (_computes(node) or _is_size(node)))
    waiting = [*switches, *nodes[stop:]]
    needed: set[Node] = set()
    for node in waiting:
        new = [each for each in node.all_input_nodes if each not in needed]
        needed.update(new)
        waiting += filter(_is_size, new)
    return needed


def _handed_over(nodes: list[Node], stop: int) -> list[Node]:
    needed = _needed(nodes, stop)
    return [node for node in nodes[:stop] if node in needed and _computes(node)]


def _copy(module: GraphModule) -> GraphModule:
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return GraphModule(module, graph)


def _shorten(module: GraphModule, stop: int, results: list[int]) -> None:
    """Later switches stay, so that the graph leaves each context that it has entered."""
    nodes = list(module.graph.nodes)
    nodes[-1].args = (tuple(nodes[at] for at in results),)
    gone: dict[Node, None] = {}
    for node in nodes[stop:-1]:
        if _computes(node) or any(each in gone for each in node.all_input_nodes):
            gone[node] = None
    for node in reversed(gone):
        module.graph.erase_node(node)
    module.recompile()
