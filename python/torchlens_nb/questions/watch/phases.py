"""Where a training loop is in its step, and how long each part of the step takes."""

import time
from enum import Enum, auto
from typing import Literal

from torchlens_nb.tensors.devices import graph_capture_test

Part = Literal["data", "forward", "backward", "update"]
PARTS: tuple[Part, ...] = ("data", "forward", "backward", "update")


class Phase(Enum):
    """A step goes through the first four in turn, and through the middle two for each batch."""

    # After an update, until a model is called.
    DATA = auto()
    # After a call of a model that a backward pass may follow.
    LOSS = auto()
    # After a backward pass.
    GRADIENTS = auto()
    # In an optimizer's step.
    UPDATE = auto()
    # After a call of a model that no backward pass is expected to follow.
    EVALUATION = auto()


class Cycle:
    def __init__(self) -> None:
        self.phase = Phase.DATA
        # True in a call of a model or of torch, in a loader and in our own work. What runs there
        # is part of that, and no event of the step.
        self.is_inside = False
        # Inside a CUDA graph's capture, kernels are only recorded and a read would abort it.
        self.is_capturing_graph = graph_capture_test() or bool
        self._since = time.perf_counter()
        self._seconds = dict.fromkeys(PARTS, 0.0)

    def charge(self, part: Part | None) -> None:
        """The time since the last charge belongs to this part, or to none."""
        now = time.perf_counter()
        if part is not None:
            self._seconds[part] += now - self._since
        self._since = now

    def take_seconds(self) -> dict[Part, float]:
        seconds, self._seconds = self._seconds, dict.fromkeys(PARTS, 0.0)
        return seconds
