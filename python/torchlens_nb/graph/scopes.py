"""Builds one scope on request, so that opening a model never costs more than what is shown."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.errors import KeyLookupError
from torchlens_nb.graph.columns import columns_of
from torchlens_nb.graph.edges import edges_between, fault_of
from torchlens_nb.graph.flow import flow_of
from torchlens_nb.graph.holdings import held_params
from torchlens_nb.graph.outline import OutlinePart, outline
from torchlens_nb.graph.schema import MAX_TEXT, ROOT, Node, NodeHealth, Scope
from torchlens_nb.ops.table import COPIES, RESHAPES, functions
from torchlens_nb.records.metrics import FLOPS, metrics_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.wording import counted

# Ops that may copy, yet only rearrange. Views need no list: they alias their operand.
_REARRANGING = COPIES | RESHAPES | functions("to type_as")


def scope_of(recording: Recording, scope_id: str, totals: bool = True) -> Scope:
    """The scope with this id: a call's position, then the path through its folds and groups."""
    try:
        call, *path = (int(step) for step in scope_id.split("/"))
        if min([call, *path]) < 0:
            raise IndexError(scope_id)
        outlines = recording.memo(_outlines)
        if call not in outlines:
            outlines[call] = outline(recording, call)
        parts = outlines[call]
        for step in path:
            if not (parts := parts[step].parts):
                raise IndexError(scope_id)
    except (ValueError, IndexError):
        raise KeyLookupError(f"there is no scope {scope_id[:MAX_TEXT]!r}") from None
    nodes = [_node(recording, call, part, f"{scope_id}/{at}") for at, part in enumerate(parts)]
    for node in nodes if totals else ():
        _add_totals(recording, node, first_call=call + 1)
    return Scope(scope_id, nodes, edges_between(recording, nodes))


def root_node(recording: Recording, totals: bool = True) -> Node:
    document = recording.document
    node = Node("module", "", document.name, document.modules[0].type, 0, len(document.ops), ROOT)
    node.call, node.health = 0, _health(recording, node)
    if totals:
        _add_totals(recording, node, first_call=0)
    return node


def _outlines(_: Recording) -> dict[int, Sequence[OutlinePart]]:
    return {}


def _node(recording: Recording, call: int, part: OutlinePart, path: str) -> Node:
    document = recording.document
    first, last = document.ops[part.start], document.ops[part.stop - 1]
    around = document.modules[document.calls[call].module].address

    def relative(key: str) -> str:
        name = key.removeprefix(f"{around}.")
        if around and name == key:
            # It is shared, and has its address from somewhere else.
            return re.sub(r"^.*\.(?=\D)", "", key)
        # A bare position says nothing, so it keeps the name of its container.
        return f"{around.rpartition('.')[2]}.{name}" if around and name[:1].isdigit() else name

    node = Node("group", f"{first.label}..{last.label}", "", "", part.start, part.stop, path)
    node.call = part.call
    if part.kind == "op":
        node.kind, node.key, node.scope = first.kind, first.label, ""
        node.title, node.subtitle = _titles(first)
        node.plumbing = _is_plumbing(first)
        if part.call is not None:
            node.module = recording.call_key(first.call)
            node.title, node.subtitle = relative(node.module), recording.module_of(first).type
    elif part.call is not None:
        node.kind, node.key, node.scope = "module", recording.call_key(part.call), str(part.call)
        node.title, node.subtitle = relative(node.key), _type_of(recording, part)
    elif part.kind == "fold":
        node.kind, node.repeats = "fold", part.repeats
        node.title, node.subtitle = relative(part.name), _type_of(recording, part)
    elif part.name:
        node.title, node.subtitle = part.name, counted(part.stop - part.start, first.kind)
    else:
        node.title, node.subtitle = f"{part.stop - part.start:,} ops", _contents(recording, part)
    if node.title[:1].isdigit() and (node.call is not None or node.repeats):
        # A position in the outermost container has no name beside it, so its class stands there.
        node.title, node.subtitle = f"{node.subtitle} {node.title}", node.module and node.key
    node.title, node.subtitle = node.title[:MAX_TEXT], node.subtitle[:MAX_TEXT]
    node.health = _health(recording, node)
    return node


def _titles(op: OpRecord) -> tuple[str, str]:
    if op.kind in ("input", "output", "opaque") and op.name:
        # The path of an output that is only a field or a key reads better as a name.
        return re.sub(r"^\.|^\['(\w+)'\]", r"\1", op.name), op.label
    return op.label, "failed" if op.kind == "failed" else ""


def _type_of(recording: Recording, part: OutlinePart) -> str:
    while part.call is None:
        part = part.parts[0]
    return recording.document.modules[recording.document.calls[part.call].module].type


def _contents(recording: Recording, group: OutlinePart) -> str:
    """The commonest types of module in a group, or else its commonest functions."""
    names = Counter(_type_of(recording, part) for part in group.parts if part.kind == "module")
    names = names or Counter([op.func for op in recording.document.ops[group.start : group.stop]])
    return ", ".join([name for name, _ in names.most_common(2)] + ["…"] * (len(names) > 2))


def _is_plumbing(op: OpRecord) -> bool:
    if op.kind != "op" or op.mutates is not None or op.intervention or len(op.parents) > 1:
        return False
    if not op.parents:
        # The empty tensor that a cache starts from.
        return 0 in (op.shape or ())
    return op.aliases is not None or op.returns_operand or op.func in _REARRANGING


def _add_totals(recording: Recording, node: Node, first_call: int) -> None:
    """Fills in what the overlays show, summed over the node's ops."""
    columns = columns_of(recording)
    own = slice(node.start, node.stop)
    first, last = columns.user.searchsorted([node.start, node.stop])
    used = np.bincount(columns.param[first:last], minlength=len(columns.sizes)) > 0
    node.params = int(columns.sizes[used].sum())
    if node.kind == "module" and node.call is not None:
        held = held_params(recording, recording.document.calls[node.call].module)
        node.held_params = None if held == node.params else held
    for metric in metrics_of(recording.document):
        if (total := columns.total(metric, node.start, node.stop, first_call)) is not None:
            setattr(node, metric.name, total)
    node.uncounted = int(np.isnan(columns.metrics[FLOPS.name][own]).sum())
    if node.uncounted and not node.flops:
        node.flops = None


def _health(recording: Recording, node: Node) -> NodeHealth:
    span, harmful = range(node.start, node.stop), verdict_of(recording).harmful
    fault = fault_of(recording)
    if (fault is not None and fault in span) or (harmful and not harmful.isdisjoint(span)):
        return "bad"
    if flow_of(recording).has("nonfinite", node.start, node.stop):
        return "quiet"
    return "unchecked" if flow_of(recording).has("unchecked", node.start, node.stop) else "finite"
