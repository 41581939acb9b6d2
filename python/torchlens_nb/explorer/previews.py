"""What the browser must know of a node's value to ask for its picture along with its record.

Files hold no values to ask for, so only the kernel's scopes have these.
"""

from msgspec.structs import replace

from torchlens_nb.explorer.array_schema import Preview
from torchlens_nb.graph.schema import Node, Overview, Scope
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, Shape


class PreviewedScope(Scope):
    # By the key of the node.
    previews: dict[str, Preview]


def scope_with_previews(recording: Recording, scope: Scope) -> PreviewedScope:
    previews = {node.key: found for node in scope.nodes if (found := _preview(recording, node))}
    return PreviewedScope(scope.id, scope.nodes, scope.edges, previews)


def overview_with_previews(recording: Recording, overview: Overview) -> Overview:
    return replace(overview, scopes=[scope_with_previews(recording, it) for it in overview.scopes])


def recorded_start(op: OpRecord) -> Shape | None:
    """The op's first non-finite cell. A mask is no reason to leave the slice that was chosen."""
    return op.nonfinite.first if op.nonfinite and op.nonfinite.origins else None


def _preview(recording: Recording, node: Node) -> Preview | None:
    document = recording.document
    shown: tuple[int, ...] = () if node.scope else (node.start,)
    if node.kind == "module" and node.call is not None:
        shown = document.calls[node.call].outputs
    if not shown or (op := document.ops[shown[0]]).shape is None or 0 in op.shape:
        return None
    return Preview(op.index, op.shape, recorded_start(op))
