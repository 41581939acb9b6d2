"""Checks that the records of a file fit together, before anything is drawn from them.

Types and ranges are checked while decoding; these are the rules between records.
"""

from collections.abc import Hashable, Iterable

from torchlens_nb.errors import FileFormatError
from torchlens_nb.records.findings import RuleResult
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import SCHEMA_ID, Document, OpRecord

MAX_VIEWS = MAX_STEPS = 50
MAX_THREADS = 200
MAX_MESSAGES = 1_000
MAX_CHARACTERS = 4_000


def require(condition: object, cause: str) -> None:
    if not condition:
        raise FileFormatError(cause)


def check_limit(count: int, limit: int, unit: str) -> None:
    require(count <= limit, f"{count:,} {unit}, past the limit of {limit:,}")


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
        check_refs(where, "op", (*call.inputs, *call.outputs), len(ops))
        require(0 <= call.start <= call.stop <= len(ops), f"{where} spans ops that do not exist")
        require(index == 0 or call.parent is not None, f"{where} has no parent")
        # A parent comes first, which rules out every cycle.
        require((call.parent or -1) < index, f"{where} is in a cycle, or before its parent")
        levels.append(0 if call.parent is None else levels[call.parent] + 1)
    if max_levels is not None:
        check_limit(max(levels), max_levels, "levels of modules")
    for index, op in enumerate(ops):
        require(op.index == index, f"op {index} has the id {op.index}")
        _check_op(document, op)
    check_refs("the failure", "op", [document.failure.op] if document.failure else [], len(ops))
    if overwrite := document.failure and document.failure.overwrite:
        check_refs("the failure", "op", [overwrite.saved_by, overwrite.written_by], len(ops))
        check_refs(
            "the failure", "argument", [overwrite.operand], len(ops[overwrite.saved_by].args)
        )
    faults = (param.fault.op for param in document.params if param.fault)
    check_refs("a parameter", "op", faults, len(ops))
    check_refs(
        "the backward pass", "op", document.backward.seeds if document.backward else [], len(ops)
    )
    if memory := document.profile and document.profile.memory:
        parts = [part.op for part in (memory.peak, *memory.held, *memory.levels) if part]
        check_refs("the profile", "op", parts, len(ops))
    check_findings(document.surveyed, document)
    if usage := document.usage:
        params = [*usage.unregistered, *usage.updates]
        check_refs("the usage", "parameter", params, len(document.params))


def check_findings(results: dict[str, RuleResult], document: Document) -> None:
    for code, result in results.items():
        for finding in result.findings:
            check_refs(f"the finding {code}", "op", [finding.op, *finding.also], len(document.ops))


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
    check_refs(
        where,
        "argument",
        [op.mutates, op.aliases, op.reason.operand if op.reason else None],
        len(op.args),
    )
    require(max(feeders, default=-1) < op.index, f"{where} is in a cycle, or before its parent")


def check_notes(notes: Notes, document: Document) -> None:
    """Raises `FileFormatError` unless the notes are within limits and anchored in this document."""
    if notes == Notes():
        return
    views = notes.views + notes.steps
    messages = [message for thread in notes.threads for message in thread.messages]
    texts = [text for view in views for text in (view.title, view.note)]
    texts += [text for message in messages for text in (message.author, message.text)]
    check_limit(len(notes.views), MAX_VIEWS, "views")
    check_limit(len(notes.steps), MAX_STEPS, "steps")
    check_limit(len(notes.threads), MAX_THREADS, "threads")
    check_limit(len(messages), MAX_MESSAGES, "messages")
    check_limit(max(map(len, texts), default=0), MAX_CHARACTERS, "characters")
    check_unique("note id", [view.id for view in views] + [thread.id for thread in notes.threads])
    require(
        notes.opening is None or any(view.id == notes.opening for view in notes.views),
        f"the opening view {notes.opening} does not exist",
    )
    targets = targets_of(Recording(document))
    for anchor in notes.anchors():
        if not anchor.lost:
            index = targets[anchor.kind].get(anchor.key)
            if index is not None and anchor.kind == "edge":
                found = targets["op"].get(anchor.source) in document.ops[index].parents
            else:
                found = index is not None
            require(found, f"a note is on the {anchor.kind} {anchor.label}, which does not exist")


def targets_of(recording: Recording) -> dict[str, dict[str, int]]:
    """For each kind of anchor, the position of the record that each key names."""
    document = recording.document
    return {
        "op": recording.by_label,
        "edge": recording.by_label,
        "call": {recording.call_key(call): call for call in range(len(document.calls))},
        "param": {param.address: index for index, param in enumerate(document.params)},
    }
