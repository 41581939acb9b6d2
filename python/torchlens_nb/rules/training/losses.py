"""The losses of a checkup's trace, with their operands, for the rules that read them."""

from dataclasses import dataclass

import torch

from torchlens_nb.analysis.replay import operand_value
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.ops.arguments import argument, literal
from torchlens_nb.ops.table import LOSSES, canonical
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rules.training.observed import Checkup
from torchlens_nb.tensors.facts import is_dense

NO_VALUES = "the checkup had no room for the values"


@dataclass
class ClassLoss:
    """A cross entropy over classes that are given by number."""

    op: OpRecord
    targets: torch.Tensor
    ignored: int
    classes: int

    @property
    def counted(self) -> torch.Tensor:
        return self.targets != self.ignored


def operand(recording: Recording, op: OpRecord, name: str) -> torch.Tensor | None:
    if (arg := argument(op, name)) is None or not arg.is_tensor:
        return None
    try:
        value = operand_value(recording, arg)
    except ValueUnavailableError:
        return None
    return value if is_dense(value) and not value.is_meta else None


def ignored_label(op: OpRecord) -> int:
    return int(literal(op, "ignore_index") or -100)


def trained_losses(recording: Recording) -> list[OpRecord]:
    """The calls of torch's loss functions that the backward pass went through."""
    return [op for op in recording.document.ops if op.func in LOSSES and op.grad is not None]


def class_losses(checkup: Checkup) -> list[ClassLoss] | None:
    """None when the targets of one were not kept."""
    recording, found = checkup.look.recording, []
    for op in trained_losses(recording):
        scores = checkup.look.operand(op)
        if canonical(op.func) not in ("cross_entropy", "nll_loss") or not (scores and scores.shape):
            continue
        if (targets := operand(recording, op, "target")) is None:
            return None
        if not targets.is_floating_point():
            classes = scores.shape[min(1, len(scores.shape) - 1)]
            found.append(ClassLoss(op, targets.cpu(), ignored_label(op), classes))
    return found
