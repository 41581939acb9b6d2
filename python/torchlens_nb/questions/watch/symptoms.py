"""The backward passes of a step, and what is wrong in it."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from torchlens_nb.questions.watch.norms import ModelTensor
from torchlens_nb.questions.watch.tape import TapedCall, TapedResult
from torchlens_nb.rules.training.observed import Batch


@dataclass
class Pass:
    """One backward pass. `entry` is None when it cannot be replayed."""

    entry: TapedCall | None
    loss: torch.Tensor | None
    value: float | None = None
    # The loop has made this loss and then left out its backward pass.
    is_dropped: bool = False
    # The loop has read a number that is not finite after it, and so may discard its gradients.
    is_noticed: bool = False
    # The loop has read any number after it, and may have tested that in a way that we cannot tell.
    was_read: bool = False
    # False for a call of `autograd.grad`.
    accumulates: bool = True
    # Where the tape has the loss, before a scaler multiplied it.
    made_by: TapedResult | None = None
    batch: Batch = field(default_factory=Batch)

    def forget(self) -> None:
        """Let go of the copies of its batch."""
        self.entry = self.made_by = self.batch.handle = None
        self.batch.tensors = ()

    @property
    def is_bad(self) -> bool:
        return self.value is not None and not math.isfinite(self.value)


@dataclass
class Symptoms:
    """What is wrong in a step on this rank. Tensors are given by address."""

    step: int
    passes: list[Pass]
    weights: list[str] = field(default_factory=list)
    gradients: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    # The weights that an update made non-finite, and the optimizer that applied it.
    ruined: list[ModelTensor] = field(default_factory=list)
    optimizer: torch.optim.Optimizer | None = None
    # The entry of the optimizer's state, when it was ruined and the weights were not.
    state: str = ""
    # Its parameter groups at that time. A scheduler may have changed them since.
    groups: list[dict[str, Any]] = field(default_factory=list)
    # Whether the gradients of that update had been found to be finite.
    saw_gradients: bool = True
    error: BaseException | None = None
    # Whether it was found at the end of the block, after the check of the last step had passed.
    is_final: bool = False
    # How many bad batches in a row the loop has skipped, if that is the fault.
    skips: int = 0

    def __bool__(self) -> bool:
        tensors = self.weights or self.gradients or self.buffers or self.ruined
        return bool(tensors or self.error or any(each.is_bad for each in self.passes))
