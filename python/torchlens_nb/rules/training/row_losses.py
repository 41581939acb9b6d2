"""The share of each row of a batch in its loss, from the trace of its step."""

import torch
from msgspec.structs import replace

from torchlens_nb.analysis.replay import operand_value
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.table import LOSSES, TOTALS
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rerun.invoke import invoke


def row_losses(recording: Recording, rows: int) -> list[float] | None:
    if not rows or (terms := loss_terms(recording)) is None:
        return None
    # Positions are flattened after their rows. With several axes, the rows must be the first.
    if terms.shape[0] != rows and (terms.ndim > 1 or terms.shape[0] % rows):
        return None
    found: list[float] = terms.reshape(rows, -1).sum(1).abs().tolist()
    return found


def loss_terms(recording: Recording) -> torch.Tensor | None:
    """It goes back from the loss through its largest parts, to the op that reduced the batch."""
    backward, ops = recording.document.backward, recording.document.ops
    if backward is None or not backward.seeds:
        return None
    op = ops[backward.seeds[0]]
    try:
        while scalars := [
            ops[at] for at in op.parents if ops[at].requires_grad and not ops[at].shape
        ]:
            op = max(scalars, key=lambda it: abs(float(recording.slot("op", it.index).get())))
        terms = _terms(recording, op)
    except ValueUnavailableError:
        return None
    return None if terms is None or not terms.numel() else torch.atleast_1d(terms.detach().float())


def _terms(recording: Recording, op: OpRecord) -> torch.Tensor | None:
    invocation = recording.invocations.get(op.index)
    if op.func in LOSSES and invocation is not None and "reduction" in invocation.kwargs:
        unreduced = replace(invocation, kwargs=invocation.kwargs | {"reduction": "none"})
        return invoke(unreduced, lambda position: operand_value(recording, op.args[position]))[0]
    return operand_value(recording, op.args[0]) if op.func in TOTALS else None
