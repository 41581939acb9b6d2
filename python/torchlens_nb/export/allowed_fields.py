"""The fields of the document that a snapshot and a share_safe report may hold.

A field that is not named here goes back to its default, so a new one stays out of both files until
someone decides that it gives nothing away.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from torchlens_nb.records import findings, history, metrics, run, schema

T = TypeVar("T", bound=Struct)
Fields = Mapping[type[Struct], tuple[str, ...]]
_PLAIN = frozenset({int, float, bool, type(None)})

# What the model computes. `Arg.text` and `Failure.message` may quote values, so each kind of file
# rewrites them before it applies its list.
_ARCHITECTURE: dict[type[Struct], str] = {
    schema.Document: """
        schema name outcome ops modules calls params notices conditions saving failure open_ended
    """,
    schema.OpRecord: """
        index label func call args parents shape dtype device source check kind layout result name
        mutates aliases returns_operand requires_grad autograd_function intervention placements
        collective
    """,
    schema.Arg: "name op param text writes",
    schema.Write: "op target reader",
    schema.Geometry: "shape stride offset",
    schema.Source: "file line function",
    schema.ModuleRecord: "address type params training aliases",
    schema.CallRecord: "module parent number start stop outputs inputs",
    schema.ParamRecord: """
        address kind shape dtype device nbytes requires_grad aliases placements quantized
    """,
    schema.Notice: "code text",
    schema.Failure: "type message op",
    schema.Conditions: """
        torch_version package_version training grad_mode autocast devices rank world_size tf32
    """,
    schema.Saving: "policy",
}
# Times and byte counts.
_METRICS: dict[type[Struct], str] = {
    schema.OpRecord: " ".join(metrics.SHAREABLE_OP_FIELDS),
    schema.CallRecord: " ".join(metrics.SHAREABLE_CALL_FIELDS),
    schema.Document: "profile",
    schema.Profile: """
        device forward_runs backward_runs plain_seconds memory allocator_peak_bytes
        compiled_seconds
    """,
    schema.Memory: "peak held levels gradient_bytes",
    schema.MemoryLevel: "op nbytes backward",
    schema.Held: "op held_as nbytes tensors",
}
# Where a run went wrong, as counts, positions and sentences that quote no value.
_HEALTH: dict[type[Struct], str] = {
    schema.Document: "backward surveyed bad_number",
    findings.RuleResult: "findings not_checked",
    findings.FindingRecord: "code what advice place op module params also step",
    schema.OpRecord: "nonfinite harmed_by grad reason",
    schema.Reason: "text operand cell",
    schema.ParamRecord: "grad fault",
    schema.ParamFault: "op index value written",
    schema.Failure: "overwrite explanation",
    schema.RootCause: "summary clues",
    schema.Clue: "text",
    schema.BadNumber: "value index",
    schema.Overwrite: "saved_by operand written_by",
    schema.NonFinite: "nan posinf neginf first origins mask cause",
    schema.Cause: "param index value",
    schema.Gradient: "nonfinite began_here singular",
    schema.Backward: "seeds tracked",
    schema.Saving: "saved saved_bytes spilled over_budget around_fault budget",
}
# Of a run, counts and positions. Its history and the sentences of its fault are replaced first.
_RUN: dict[type[Struct], str] = {
    run.RunRecord: """
        name steps history skipped fault later_faults findings finding_traces not_checked checkups
        skipped_batches notices is_running ending rank has_gaps
    """,
    run.FaultRecord: """
        step kind seen unexplained cause began_on verdict_there is_in_state skips trace
    """,
    run.Ending: "kind name",
    history.PackedHistory: " ".join(history.PackedHistory.__struct_fields__),
}


def _joined(*tables: dict[type[Struct], str]) -> Fields:
    return {
        kind: tuple(name for table in tables for name in table.get(kind, "").split())
        for kind in set().union(*tables)
    }


SNAPSHOT = _joined(_ARCHITECTURE, _METRICS)
SHARE_SAFE = _joined(_ARCHITECTURE, _METRICS, _HEALTH, _RUN)


def each_text(record: T, rewrite: Callable[[str], str]) -> T:
    """A copy with every field, and each string rewritten."""
    return only_allowed(record, None, rewrite)


def only_allowed(record: T, fields: Fields | None, rewrite: Callable[[str], str]) -> T:
    """A copy with the allowed fields alone, at every depth, and each string rewritten."""

    def copy(value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return rewrite(value)
        if kind is tuple or kind is list:
            return kind(map(copy, value))
        if kind is dict:
            return {copy(key): copy(item) for key, item in value.items()}
        if isinstance(value, Struct):
            kept = {}
            for name in value.__struct_fields__ if fields is None else fields[kind]:
                item = getattr(value, name)
                # Most fields are plain, and a call for each would take most of the time.
                kept[name] = copy(item) if type(item) not in _PLAIN else item
            return kind(**kept)
        return value

    allowed: T = copy(record)
    return allowed
