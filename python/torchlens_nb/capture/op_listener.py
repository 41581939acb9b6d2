"""The events of a recording, for the jobs that need op records and not only calls."""

import torch

from torchlens_nb.capture.dataflow import Binding, OpResult
from torchlens_nb.records.schema import OpRecord


class OpListener:
    """Override the events that you need. A block of memory is known by its `memory_of` key."""

    def op_returned(self, op: OpRecord, tensor: torch.Tensor) -> None:
        """The model is about to go on with this tensor. The record may not describe it yet."""

    def op_recorded(self, result: OpResult) -> None:
        """An op's record describes its result. Later ops may have run, but no write has."""

    def input_added(self, op: OpRecord, tensor: torch.Tensor) -> None:
        """A tensor from outside has become an input."""

    def op_withheld(self, op: OpRecord) -> None:
        """An op was recorded whose value, a gathered weight, must not be held."""

    def param_found(self, index: int, tensor: torch.Tensor, memory: int | None) -> None:
        """An op is the first to read this parameter, buffer or constant."""

    def before_write(self, tensor: torch.Tensor, binding: Binding) -> None:
        """A call is about to write to the tensor."""

    def memory_exposed(self, memory: int | None) -> None:
        """Code that we cannot see may write to this memory from now on, or free it."""

    def requires_grad_set(self, op: OpRecord, tensor: torch.Tensor) -> None:
        """The model has turned on gradients for the op's result."""

    def backward_starting(self, seeds: list[int]) -> None:
        """The user's code starts a backward pass from these ops."""

    def backward_ended(self) -> None:
        """That pass has returned or raised."""

    def make_room(self) -> bool:
        """The model has run out of memory. Free what you can, and say whether there was any."""
        return False
