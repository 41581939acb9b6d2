"""The one table of the numbers that an op can have.

A row says where its number comes from, how it adds up over a module, how it prints and whether it
is private. Cards, tables, scopes, overlays and exports all read it. A new metric takes a field on
`OpRecord`, a field on `Totals` and a row in `METRICS`.
"""

# Generates TypeScript types.

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

import msgspec

from torchlens_nb.records.schema import CallRecord, Document, OpRecord

Unit = Literal["bytes", "flops", "seconds", "magnitude"]
# What a capture must include for its ops to have the metric.
Needs = Literal["nothing", "gradients", "profile"]


class Totals(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Each metric over a run of ops. None is unknown, which is not zero."""

    output_bytes: int = msgspec.field(default=0, name="nbytes")
    flops: int | None = None
    absmax: float | None = None
    grad_norm: float | None = None
    seconds: float | None = None
    backward_seconds: float | None = None
    saved_for_backward_bytes: int | None = None


@dataclass(frozen=True)
class Metric:
    # Its field in `Totals`, and its column in `to_pandas()`.
    name: str
    # Its name as an overlay, and at the head of a column of text.
    title: str
    heading: str
    unit: Unit
    adds_up_by: Literal["sum", "max"]
    # The field of `OpRecord` that it is read from.
    field: str
    # One op's number. None is unknown, and infinity means that the cells were not finite.
    of: Callable[[OpRecord], float | None]
    note: str
    needs: Needs = "nothing"
    # It is worked out from tensor values, so `share_safe` and snapshots leave it out.
    private: bool = True

    @property
    def between_ops(self) -> bool:
        """Whether `CallRecord` has the field too, for what a module spent between its ops."""
        return self.field in CallRecord.__struct_fields__

    def applies_to(self, document: Document) -> bool:
        if self.needs == "gradients":
            return document.backward is not None
        return self.needs == "nothing" or self.of_call(document.calls[0]) is not None

    def of_call(self, call: CallRecord) -> float | None:
        return getattr(call, self.field) if self.between_ops else None

    def combine(self, amounts: Iterable[float | None]) -> float | None:
        """The sum or the largest of the amounts that are known; None when none is."""
        known = [amount for amount in amounts if amount is not None]
        return (sum if self.adds_up_by == "sum" else max)(known) if known else None

    def total(self, ops: Iterable[OpRecord], calls: Iterable[CallRecord]) -> float | None:
        between = map(self.of_call, calls) if self.between_ops else ()
        return self.combine([*map(self.of, ops), *between])


def _output_bytes(op: OpRecord) -> int:
    is_view = op.aliases is not None and op.mutates is None
    return 0 if is_view or op.kind in ("input", "output") else op.nbytes


def _flops(op: OpRecord) -> int | None:
    return op.flops if op.kind in ("op", "opaque") else 0


def _grad_norm(op: OpRecord) -> float | None:
    # The stored norm covers the finite cells only, so a gradient of NaN alone would pass for zero.
    return None if op.grad is None else math.inf if op.grad.nonfinite else op.grad.norm


def _profiled(name: str, title: str, unit: Unit, note: str) -> Metric:
    return Metric(
        name=name,
        title=title,
        heading=title.lower(),
        unit=unit,
        adds_up_by="sum",
        field=name,
        of=attrgetter(name),
        note=note,
        needs="profile",
        private=False,
    )


FLOPS = Metric(
    name="flops",
    title="FLOPs",
    heading="FLOPs",
    unit="flops",
    adds_up_by="sum",
    field="flops",
    of=_flops,
    note="a multiply-add is 2",
    private=False,
)
OUTPUT_BYTES = Metric(
    name="output_bytes",
    title="Output bytes",
    heading="output bytes",
    unit="bytes",
    adds_up_by="sum",
    field="nbytes",
    of=_output_bytes,
    note="summed over a box; a view adds nothing",
    private=False,
)
MAGNITUDE = Metric(
    name="absmax",
    title="Activation size",
    heading="max |x|",
    unit="magnitude",
    adds_up_by="max",
    field="absmax",
    of=attrgetter("absmax"),
    note="largest finite magnitude, without mask values",
)
GRAD_NORM = Metric(
    name="grad_norm",
    title="Gradient norm",
    heading="gradient norm",
    unit="magnitude",
    adds_up_by="max",
    field="grad",
    of=_grad_norm,
    note="A box shows the largest norm inside it. Not finite counts as unknown.",
    needs="gradients",
)
SECONDS = _profiled("seconds", "Time", "seconds", "a box includes the Python time between its ops")
BACKWARD_SECONDS = _profiled(
    "backward_seconds",
    "Backward time",
    "seconds",
    "counted at the forward op that caused it",
)
SAVED_FOR_BACKWARD = _profiled(
    "saved_for_backward_bytes",
    "Saved for backward",
    "bytes",
    "memory counts once, at the first op that saves it; parameters are left out",
)
METRICS = (FLOPS, OUTPUT_BYTES, MAGNITUDE, GRAD_NORM, SECONDS, BACKWARD_SECONDS, SAVED_FOR_BACKWARD)

# The fields of `OpRecord` and `CallRecord` that a private file may keep for the sake of a metric.
SHAREABLE_OP_FIELDS = frozenset(metric.field for metric in METRICS if not metric.private)
SHAREABLE_CALL_FIELDS = frozenset(m.field for m in METRICS if m.between_ops and not m.private)

_TOTALS = {field.name: field for field in msgspec.structs.fields(Totals)}
# The table as the browser gets it.
TYPESCRIPT_CONSTANTS = {
    "METRICS": [
        {
            "key": _TOTALS[metric.name].encode_name,
            "default": _TOTALS[metric.name].default,
            "title": metric.title,
            "unit": metric.unit,
            "summed": metric.adds_up_by == "sum",
            "note": metric.note,
            "needs": metric.needs,
        }
        for metric in METRICS
    ]
}


def metrics_of(document: Document) -> list[Metric]:
    """The metrics that this capture measured."""
    return [metric for metric in METRICS if metric.applies_to(document)]
