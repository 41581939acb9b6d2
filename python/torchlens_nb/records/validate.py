"""Checks that the records of a file fit together, before anything is drawn from them.

Types and ranges are checked while decoding; these are the rules between records. The viewer makes
the same checks in js/src/viewer/validate.ts, and one set of cases tests both.
"""

from collections.abc import Hashable, Iterable

from torchlens_nb.records.errors import FileFormatError
from torchlens_nb.records.notes import MAX_MESSAGES, Notes
from torchlens_nb.records.schema import SCHEMA_ID, Document, OpRecord


def require(condition: object, cause: str) -> None:
    if not condition:
        raise FileFormatError(cause)


def check_refs(where: str, kind: str, indexes: Iterable[int | None], count: int) -> None:
    for index in indexes:
        if index is not None and not 0 <= index < count:
            raise FileFormatError(f"{where} refers to {kind} {index}, which does not exist")


def check_unique(kind: str, ids: Iterable[Hashable]) -> None:
    seen = set()
    for name in ids:
        require(name not in seen, f"duplicate {kind}: {name}")
        seen.add(name)


def check_document(document: Document, max_levels: int | None = None) -> None:
    """Raises `FileFormatError` unless ids are unique, references exist and nothing is cyclic."""
    require(
        document.schema == SCHEMA_ID,
        f"unsupported version {document.schema}; this release reads {SCHEMA_ID}",
    )
    ops, calls = document.ops, document.calls
    require(calls and calls[0].parent is None, "the first call must be the root, with no parent")
    check_unique("op label", (op.label for op in ops))
    check_unique("module address", (module.address for module in document.modules))
    for index, module in enumerate(document.modules):
        check_refs(f"module {index}", "parameter", module.params, len(document.params))
    levels: list[int] = []
    for index, call in enumerate(calls):
        where = f"call {index}"
        check_refs(where, "module", [call.module], len(document.modules))
        check_refs(where, "parent call", [call.parent], len(calls))
        check_refs(where, "op", call.outputs, len(ops))
        require(0 <= call.start <= call.stop <= len(ops), f"{where} spans ops that do not exist")
        require(index == 0 or call.parent is not None, f"{where} has no parent")
        # A parent comes first, which rules out every cycle.
        require((call.parent or -1) < index, f"{where} is in a cycle, or before its parent")
        levels.append(0 if call.parent is None else levels[call.parent] + 1)
    if max_levels is not None:
        require(max(levels) <= max_levels, f"modules nest past the limit of {max_levels} levels")
    for index, op in enumerate(ops):
        require(op.index == index, f"op {index} has the id {op.index}")
        _check_op(document, op)
    check_refs("the failure", "op", [document.failure.op] if document.failure else [], len(ops))
    check_refs(
        "the backward pass", "op", document.backward.seeds if document.backward else [], len(ops)
    )


def _check_op(document: Document, op: OpRecord) -> None:
    where = f"op {op.index}"
    feeders = [*op.parents, *(arg.op for arg in op.args if arg.op is not None)]
    feeders += [write.op for arg in op.args for write in arg.writes]
    origins: list[int | None] = [*op.harmed_by]
    params = [arg.param for arg in op.args]
    if found := op.nonfinite:
        origins += [*found.origins, found.mask]
        params.append(found.cause.param if found.cause else None)
    check_refs(where, "call", [op.call], len(document.calls))
    check_refs(where, "op", feeders + origins, len(document.ops))
    check_refs(where, "parameter", params, len(document.params))
    check_refs(where, "argument", [op.mutates, op.aliases], len(op.args))
    require(max(feeders, default=-1) < op.index, f"{where} is in a cycle, or before its parent")


def check_notes(notes: Notes, document: Document) -> None:
    """Raises `FileFormatError` unless every note is anchored in this document."""
    check_unique(
        "note id", [note.id for note in notes.views + notes.steps] + [t.id for t in notes.threads]
    )
    require(
        notes.opening is None or any(view.id == notes.opening for view in notes.views),
        f"the opening view {notes.opening} does not exist",
    )
    require(
        sum(len(thread.messages) for thread in notes.threads) <= MAX_MESSAGES,
        f"the discussions are past the limit of {MAX_MESSAGES:,} messages",
    )
    for anchor in notes.anchors():
        where = f"the note on {anchor.label}"
        lost = anchor.status in ("target missing", "target ambiguous")
        require(
            lost == (anchor.index is None), f"{where} needs either a target or a reason for none"
        )
        if anchor.kind == "call":
            check_refs(where, "call", [anchor.index], len(document.calls))
            continue
        check_refs(where, "op", [anchor.index], len(document.ops))
        if anchor.kind == "edge" and anchor.index is not None:
            parents = document.ops[anchor.index].parents
            require(anchor.source in parents, f"{where} is on an edge that does not exist")
