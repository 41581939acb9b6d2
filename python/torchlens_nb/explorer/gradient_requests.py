"""Answers the browser's questions about gradients. No answer holds a tensor's cells."""

# Generates TypeScript types.

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from torchlens_nb.analysis.contributions import Kind, Quantity, contributions_to, quantity_of
from torchlens_nb.capture.gradient_sizes import size_of
from torchlens_nb.errors import UsageError
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Gradient

PAGE_BYTES = 48_000
MAX_SHARES = 40

_Index = Annotated[int, Meta(ge=0)]


class RowsRequest(Struct, tag="gradient_rows"):
    """Answered by the `Row` of the op at `start`, and of as many after it as fit in a page."""

    start: _Index


class SharesRequest(Struct, tag="gradient_shares"):
    """Answered by `Shares`. It replays the consumers, so it is sent only on a click."""

    param: bool
    index: _Index


class Row(Struct, omit_defaults=True):
    """What the overlay, the plot and the focus need of one op."""

    label: str
    module: str
    parents: tuple[int, ...]
    params: list[int]
    absmax: float | None = None
    grad: Gradient | None = None
    autograd_function: str = ""


class Share(Struct):
    consumer: str
    operand: int
    kind: Kind
    size: Gradient


class Shares(Struct):
    shown: list[Share]
    total: int


def handle(recording: Recording, message: dict[str, Any]) -> tuple[object, Sequence[bytes]]:
    request = msgspec.convert(message, RowsRequest | SharesRequest)
    if isinstance(request, RowsRequest):
        return _rows(recording, request.start), []
    return _shares(recording, request), []


def _rows(recording: Recording, start: int) -> list[Row]:
    rows: list[Row] = []
    spent = 0
    document = recording.document
    for op in document.ops[start:]:
        module = document.modules[document.calls[op.call].module].address
        params = [arg.param for arg in op.args if arg.param is not None]
        rows.append(
            Row(op.label, module, op.parents, params, op.absmax, op.grad, op.autograd_function)
        )
        spent += len(msgspec.json.encode(rows[-1]))
        if spent > PAGE_BYTES:
            break
    return rows


def _shares(recording: Recording, request: SharesRequest) -> Shares:
    document = recording.document
    if request.index >= len(document.params if request.param else document.ops):
        raise UsageError(f"there is no record {request.index}")
    quantity = Quantity("param" if request.param else "op", request.index)
    if not request.param and (op := document.ops[request.index]).kind == "output":
        quantity = quantity_of(op.args[0])
    parts = contributions_to(recording, quantity)
    shown = [
        Share(part.consumer, part.operand, part.kind, size_of(part.value))
        for part in parts[:MAX_SHARES]
    ]
    return Shares(shown, len(parts))
