"""Which tensors a report shows, and their thumbnails, within its budgets."""

import base64
from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from msgspec import Struct

from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.arrays.stats import stats_of
from torchlens_nb.arrays.thumbnail import Thumbnail, thumbnail
from torchlens_nb.cards.numbers import tensor_type
from torchlens_nb.errors import TorchLensError
from torchlens_nb.export.options import ArrayPolicy, HtmlReportOptions
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.records.selectors import Selector, select
from torchlens_nb.records.values import WHY_MISSING, ValueKind

# Statistics of the inputs and outputs are not asked for, so what they may read is bounded.
MAX_ENDS = 8
MAX_END_CELLS = 1 << 24

Site = tuple[ValueKind, int]


class EmbeddedTensor(NamedTuple):
    """One embedded tensor. `role` says why it was chosen."""

    name: str
    # The label or address of the record, which is also its name unless this is a gradient.
    key: str
    op: int | None
    type: str
    role: str
    stats: str
    picture: Thumbnail
    base64: str


class ArrayFacts(Struct):
    """`omitted` counts the chosen tensors that are not shown, by reason."""

    policy: str
    chosen: int
    shown: list[str]
    omitted: dict[str, int]
    bytes: int = 0


def figures_of(
    recording: Recording, policy: ArrayPolicy | Selector, options: HtmlReportOptions
) -> tuple[list[EmbeddedTensor], ArrayFacts]:
    sites = _choose(recording, policy)
    figures: list[EmbeddedTensor] = []
    omitted: Counter[str] = Counter()
    spent, closed = 0, "removed by share_safe" if options.share_safe else ""
    for site, role in sites.items():
        if not closed and len(figures) >= options.max_array_sites:
            closed = f"past max_array_sites={options.max_array_sites:,}"
        missing = recording.slot(*site).missing
        if reason := closed or (missing and WHY_MISSING[missing]):
            omitted[reason] += 1
            continue
        try:
            figure = _figure(recording, site, role, options.thumbnail_cells)
        except TorchLensError as error:
            omitted[str(error)] += 1
            continue
        if spent + len(figure.base64) > options.max_array_bytes:
            closed = f"past max_array_bytes={options.max_array_bytes:,}"
            omitted[closed] += 1
        else:
            spent += len(figure.base64)
            figures.append(figure)
    names = [figure.name for figure in figures]
    return figures, ArrayFacts(str(policy), len(sites), names, dict(omitted), spent)


def end_statistics(recording: Recording) -> tuple[list[tuple[OpRecord, str]], int]:
    """Summary statistics of the first inputs and outputs, and how many of those there are."""
    ends = [op for op in recording.document.ops if op.kind in ("input", "output")]
    rows, cells = [], 0
    for kind in ("input", "output"):
        for op in [op for op in ends if op.kind == kind][: MAX_ENDS // 2]:
            slot, size = recording.slot("op", op.index), prod(op.shape or ())
            if slot.missing or op.device == "meta":
                text = "no value"
            elif cells + size > MAX_END_CELLS:
                text = "not computed: too large"
            else:
                cells += size
                try:
                    text = str(stats_of(slot, op.label))
                except TorchLensError as error:
                    text = str(error)
            rows.append((op, text))
    return rows, len(ends)


def _choose(recording: Recording, policy: ArrayPolicy | Selector) -> dict[Site, str]:
    """The sites with their roles, most important first, since budgets cut from the end."""
    if isinstance(policy, Selector):
        return {("op", index): "selected" for index in select(recording, policy)}
    ops, verdict = recording.document.ops, verdict_of(recording)
    sites: dict[Site, str] = {}

    def add(indexes: Iterable[int], role: str) -> None:
        for index in indexes:
            if policy == "frontier" or (policy == "flagged" and ops[index].nonfinite):
                sites.setdefault(("op", index), role)

    if (first := verdict.first_bad) is not None:
        if not verdict.harmful and policy == "frontier":
            for index in (first, *ops[first].parents):
                if ops[index].grad:
                    sites["op_grad", index] = "as received" if index == first else "as passed back"
        add([first], "where it began")
        if verdict.cause and policy == "frontier":
            sites["param", verdict.cause.param] = "the cause"
        add(ops[first].parents, f"read by {ops[first].label}")
        add(recording.children[first], f"reads {ops[first].label}")
    add(verdict.frontier, "on the frontier")
    if policy == "flagged":
        add(sorted(verdict.harmful), "affected")
        for op in ops:
            add([op.index], f"harmless: {verdict.quiet.get(op.index)}")
    else:
        intervened = [op for op in ops if op.intervention]
        for op in intervened:
            add([op.index], f"intervened: {op.intervention}")
        for op in intervened:
            add(op.parents, f"read by {op.label}")
            add(recording.children[op.index], f"reads {op.label}")
    return sites


def _figure(recording: Recording, site: Site, role: str, cells: int) -> EmbeddedTensor:
    kind, index = site
    record = (recording.document.params if kind == "param" else recording.document.ops)[index]
    key = record.label if isinstance(record, OpRecord) else record.address
    name = f"gradient of {key}" if kind == "op_grad" else key
    slot = recording.slot(kind, index)
    if kind == "param" and not recording.slot_as_read(index).missing:
        slot = recording.slot_as_read(index)
    if slot.changed:
        role += "; changed since the capture, and shown as it is now"
    picture = thumbnail(slot.get(name), cells)
    return EmbeddedTensor(
        name,
        key,
        None if kind == "param" else index,
        tensor_type(record.dtype, record.shape),
        role,
        str(stats_of(slot, name)),
        picture,
        base64.b64encode(picture.png).decode(),
    )
