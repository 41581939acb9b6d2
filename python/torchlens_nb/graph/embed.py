"""Everything the explorer needs to work from a file, with no kernel behind it."""

from collections import deque

from torchlens_nb.graph.overview import overview_of
from torchlens_nb.graph.schema import Embedded
from torchlens_nb.graph.scopes import scope_of
from torchlens_nb.records.recording import Recording


def embed(recording: Recording, max_ops: int | None = 20_000) -> Embedded:
    """All scopes and records; past `max_ops`, no records and only the outer scopes."""
    document = recording.document
    overview = overview_of(recording)
    limit = max_ops if max_ops is not None and len(document.ops) > max_ops else None
    shown = {scope.id for scope in overview.scopes}
    boxes = (node.scope for scope in overview.scopes for node in scope.nodes if node.scope)
    waiting = deque(box for box in boxes if box not in shown)
    scopes, nodes = [], 0
    while waiting and (limit is None or nodes < limit):
        scope = scope_of(recording, waiting.popleft())
        scopes.append(scope)
        nodes += len(scope.nodes)
        waiting += (node.scope for node in scope.nodes if node.scope)
    return Embedded(overview, scopes, document if limit is None else None, len(waiting))
