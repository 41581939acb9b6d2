"""Notices the bad batches that a loop skips, by leaving out its backward pass or its update.

A loop can skip only after it has read a value into Python, so nothing is done before such a read.
The loop has then waited for its device anyway.
"""

import math

import torch

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.norms import cells
from torchlens_nb.questions.watch.tape import Tape, TapedCall, entries_behind

# What each of torch's tests answers for a number that is not finite.
BAD_ANSWERS = {"isnan": True, "isinf": True, "isfinite": False}
# A loop that has skipped so many batches in a row will not recover.
HOPELESS_SKIPS = 64


def is_alarming(read: object, bad_answer: bool | None) -> bool:
    if isinstance(read, float):
        return not math.isfinite(read)
    return bad_answer is not None and read is bad_answer


class SuspectLoss:
    """The first scalar with a graph that was not finite when the loop read something.

    It may be a mere statistic, such as a perplexity. It counts as a loss only if the loop then
    drops the call of the model that it came from.
    """

    def __init__(self) -> None:
        # The call of the model, the entry that made the scalar, and its value.
        self._found: tuple[TapedCall, TapedCall, torch.Tensor] | None = None
        self._bad_calls: set[int] = set()
        self._next_number = 0

    def __bool__(self) -> bool:
        return self._found is not None

    @property
    def count(self) -> int:
        """How many calls of the model have given a bad scalar."""
        return len(self._bad_calls)

    @unobserved
    def look(self, tape: Tape, read: torch.Tensor) -> None:
        if (call := tape.latest_model_call) is None:
            return
        for entry, scalar in tape.scalars_since(max(call.number, self._next_number)):
            if scalar.device != read.device or (value := cells(scalar)) is None:
                continue
            self._next_number = max(self._next_number, entry.number + 1)
            if not math.isfinite(value.sum().item()):
                self._found = self._found or (call, entry, value.detach().sum())
                self._bad_calls.add(call.number)
                return

    def take(self, backward: TapedCall | None) -> tuple[TapedCall, torch.Tensor, int] | None:
        """The first loss, its entry and the count, unless this backward pass follows from it."""
        found, count, self._found, self._bad_calls = self._found, self.count, None, set()
        if found is None or (backward is not None and found[0] in entries_behind(backward)):
            return None
        return *found[1:], count
