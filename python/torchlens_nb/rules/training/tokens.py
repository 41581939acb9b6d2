"""How the targets of a checkup's step stand to the tokens that the model was given."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.inspection import Inspection
from torchlens_nb.rules.training.losses import NO_VALUES, ClassLoss, class_losses
from torchlens_nb.rules.training.observed import Checkup

# By chance, so many targets do not all equal their tokens.
FEWEST_TARGETS = 16


@dataclass
class TokenBatch:
    """`ids` and `targets` are by row and position. The targets may lack the last position."""

    call: int
    source: OpRecord
    ids: torch.Tensor
    loss: ClassLoss
    targets: torch.Tensor
    # True where the model's mask marks padding.
    padding: torch.Tensor | None
    # The axis of positions in the model's own input, which is the first in torch's own layers.
    axis: int = 1

    @cached_property
    def shift(self) -> int | None:
        """How many positions later each target stands in the input, if one answer fits alone."""
        shares = {shift: self.agreement(shift) for shift in range(-1, 4)}
        fitting = [shift for shift, share in shares.items() if share >= 0.99]
        is_alone = len(fitting) == 1 and sum(share > 0.9 for share in shares.values()) == 1
        return fitting[0] if is_alone else None

    def agreement(self, shift: int) -> float:
        start, stop = max(-shift, 0), min(self.targets.shape[1], self.ids.shape[1] - shift)
        targets, ids = self.targets[:, start:stop], self.ids[:, start + shift : stop + shift]
        counted = targets != self.loss.ignored
        if self.padding is not None:
            counted &= ~self.padding[:, start + shift : stop + shift]
        if counted.sum() < FEWEST_TARGETS:
            return 0.0
        return float((targets == ids)[counted].float().mean())


def tokens_of(checkup: Checkup) -> list[TokenBatch] | None:
    """One for each loss over positions and each input of tokens that has its shape."""
    look, losses = checkup.look, checkup.memo(class_losses)
    if losses is None:
        return None
    found: list[TokenBatch] = []
    for call, inputs in _model_inputs(look):
        for source, ids in inputs:
            if ids.dtype is torch.bool or ids.max() < 2:
                continue
            for loss in losses:
                if loss.op.index > source.index and ids.max() < loss.classes:
                    found += _layouts(call, source, ids, loss, inputs)
    return found


def _layouts(
    call: int,
    source: OpRecord,
    given: torch.Tensor,
    loss: ClassLoss,
    inputs: list[tuple[OpRecord, torch.Tensor]],
) -> Iterator[TokenBatch]:
    """With the positions on the second axis, and on the first."""
    for axis, ids in ((1, given), (0, given.T)):
        rows, length = ids.shape
        if loss.targets.numel() in (rows * length, rows * (length - 1)):
            targets = loss.targets.reshape(rows, -1) if axis else loss.targets.reshape(-1, rows).T
            yield TokenBatch(call, source, ids, loss, targets, _padding(ids, inputs), axis)


def _model_inputs(look: Inspection) -> Iterator[tuple[int, list[tuple[OpRecord, torch.Tensor]]]]:
    """For each outermost call, its inputs of rows by positions that hold whole numbers."""
    for index, call in enumerate(look.document.calls):
        if call.parent not in (None, 0) or (index and _is_root_called(look)):
            continue
        inputs = []
        for op in (look.ops[at] for at in call.inputs):
            slot = look.recording.slot("op", op.index)
            is_whole = op.dtype.startswith(("int", "uint", "bool")) and len(op.shape or ()) == 2
            if is_whole and not slot.missing and slot.get().numel():
                inputs.append((op, slot.get().cpu()))
        yield index, inputs


def _is_root_called(look: Inspection) -> bool:
    calls = look.document.calls
    return bool(calls[0].inputs) and not any(
        call.inputs == calls[0].inputs and call.outputs == calls[0].outputs for call in calls[1:]
    )


def whole_call(look: Inspection) -> int | None:
    """The call of a model that makes the whole forward pass, if there is just one."""
    document = look.document
    if _is_root_called(look):
        return 0
    outermost = [at for at, call in enumerate(document.calls) if call.parent == 0]
    trained = [
        at
        for at in outermost
        if any(
            op.requires_grad and any(arg.param is not None for arg in op.args)
            for op in look.ops[document.calls[at].start : document.calls[at].stop]
        )
    ]
    return trained[0] if len(trained) == 1 else None


def is_looked_up(look: Inspection, source: OpRecord) -> bool:
    """Whether the model embeds these numbers, as it does tokens and not the labels beside them."""
    reached, waiting = set(), [source]
    while waiting:
        for op in look.children(waiting.pop()):
            if op.func in ("embedding", "one_hot"):
                return True
            if op.dtype.startswith("int") and op.index not in reached:
                reached.add(op.index)
                waiting.append(op)
    return False


def _padding(ids: torch.Tensor, inputs: list[tuple[OpRecord, torch.Tensor]]) -> torch.Tensor | None:
    """Masks come in both senses. The padding is the side of one on which all tokens are alike."""
    for _, mask in inputs:
        if mask.shape == ids.shape and 0 <= mask.min() < mask.max() <= 1:
            sides = [side for side in (mask == 0, mask != 0) if len(ids[side].unique()) == 1]
            is_at_an_end = (mask.int().diff(dim=1) != 0).sum(1).max() <= 1
            if len(sides) == 1 and is_at_an_end:
                return sides[0]
    return None


def gap_in_tokens(checkup: Checkup) -> str:
    """Why the targets could not be set beside the tokens, if the model takes any."""
    look, losses = checkup.look, checkup.memo(class_losses)
    if losses is None:
        return NO_VALUES
    inputs = (source for _, found in _model_inputs(look) for source, _ in found)
    is_hidden = not losses and any(is_looked_up(look, source) for source in inputs)
    return "the loss is not torch's cross entropy" * is_hidden


def embedded_tokens(checkup: Checkup) -> list[TokenBatch] | None:
    found = checkup.memo(tokens_of)
    return found and [it for it in found if is_looked_up(checkup.look, it.source)]
