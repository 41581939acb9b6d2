"""Chooses the first picture: the way down to the fault, or else the backbone of the model."""

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.graph.edges import fault_of
from torchlens_nb.graph.marks import marked_findings
from torchlens_nb.graph.places import op_place
from torchlens_nb.graph.schema import MAX_TEXT, ROOT, MemoryColumn, Node, Overview, Place, Scope
from torchlens_nb.graph.scopes import root_node, scope_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.rules.survey import headline_of

# A module is opened when it holds this share of all ops and the picture stays this small.
BACKBONE_SHARE = 0.37
READABLE_NODES = 24
# The way to a fault in a very deep model is finished by the browser, a scope at a time.
MAX_SCOPES = 16


def overview_of(
    recording: Recording, selected: Place | None = None, totals: bool = True
) -> Overview:
    document, verdict = recording.document, verdict_of(recording)
    if selected is None and (fault := fault_of(recording)) is not None:
        selected = op_place(recording, fault)
    scopes = [scope_of(recording, ROOT, totals)]
    # The list grows as it is walked, which opens the boxes level by level.
    for scope in scopes:
        for node in scope.nodes:
            if node.scope and len(scopes) < MAX_SCOPES:
                scopes += _opened(recording, node, selected, scopes, totals)
    return Overview(
        document.name,
        verdict.status,
        headline_of(recording),
        len(document.ops),
        document.backward is not None,
        root_node(recording, totals),
        scopes,
        selected,
        _memory_columns(recording),
        lacks_totals=not totals,
        findings=marked_findings(recording),
    )


def _memory_columns(recording: Recording) -> list[MemoryColumn]:
    document, columns = recording.document, []
    memory = document.profile and document.profile.memory
    for level in memory.levels if memory else ():
        op = document.ops[level.op]
        label, module = op.label[:MAX_TEXT], recording.module_of(op).address[-MAX_TEXT:]
        columns.append(MemoryColumn(level.op, label, module, level.nbytes, level.backward))
    return columns


def _opened(
    recording: Recording, node: Node, selected: Place | None, shown: list[Scope], totals: bool
) -> list[Scope]:
    if selected:
        holds = node.start <= selected.start and selected.stop <= node.stop
        holds = holds and node.key != selected.key
        return [scope_of(recording, node.scope, totals)] if holds else []
    share = (node.stop - node.start) / len(recording.document.ops)
    if node.kind != "module" or share < BACKBONE_SHARE:
        return []
    scope = scope_of(recording, node.scope, totals)
    count = sum(len(each.nodes) - 1 for each in (*shown, scope))
    return [scope] if count < READABLE_NODES else []
