"""Checksums of what went into each step, by which two runs tell where they part, and why."""

from array import array
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from torchlens_nb.errors import FileFormatError

# Past so many steps, the first half and the latest steps are kept, in 8 MB.
MAX_STEPS = 1 << 18


class StepPrint(NamedTuple):
    """Each but `step` is a 32-bit checksum, and 0 where it could not be taken."""

    step: int
    # As they were before the update of this step, which is the first if several optimizers step.
    weights: int
    optimizer_state: int
    learning_rate: int
    # Every tensor that the model's calls and the loss code got from outside.
    data: int
    # torch's generators at the first call of the model. They may differ without any effect.
    random_state: int
    # What the step computed from all of those.
    loss: int
    gradients: int


_WIDTH = len(StepPrint._fields)


class StepPrints:
    def __init__(self) -> None:
        self._numbers = array("I")

    def __len__(self) -> int:
        return len(self._numbers) // _WIDTH

    def __getitem__(self, field: str) -> NDArray[np.uint32]:
        """One field of `StepPrint` for each kept step."""
        return np.array(self._numbers[StepPrint._fields.index(field) :: _WIDTH], np.uint32)

    def add(self, found: StepPrint) -> None:
        """A write to the weights may have been taken for the step's update, before the real one."""
        if self._numbers and self._numbers[-_WIDTH] == found.step:
            del self._numbers[-_WIDTH:]
        if len(self) == MAX_STEPS:
            del self._numbers[MAX_STEPS // 2 * _WIDTH : MAX_STEPS * 3 // 4 * _WIDTH]
        self._numbers.extend(found)

    def pack(self) -> bytes:
        return np.array(self._numbers, "<u4").tobytes()

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        if len(packed) % (4 * _WIDTH):
            raise FileFormatError("the fingerprints of the saved run are damaged")
        prints = cls()
        prints._numbers.frombytes(np.frombuffer(packed, "<u4").astype(np.uint32).tobytes())
        return prints
