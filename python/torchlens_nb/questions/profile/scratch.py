"""The memory that a kernel takes and gives back before it returns, as torch's profiler sees it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from torchlens_nb.internals.profiler import ALLOCATIONS, Event, allocations, is_profiling, mark

# Less than this is a wrapped number or a thread's small buffer, which decides no peak.
LEAST_BYTES = 1 << 18
_START, _END = "torchlens_nb starts ", "torchlens_nb ends"


class Scratch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._events: list[Event] | None = None
        # Why it cannot be measured, as a notice.
        self.gap = ALLOCATIONS.left_out("The kernels' scratch memory is not counted")
        if not self.gap and is_profiling():
            self.gap = "The kernels' scratch memory is not counted while torch's profiler runs."

    @contextmanager
    def around(self, number: int) -> Iterator[None]:
        """Two marks, since one range would overlap those of the dispatch modes."""
        self._mark(f"{_START}{number}")
        yield
        self._mark(_END)

    def _mark(self, name: str) -> None:
        if self._events is not None:
            mark(name)

    @contextmanager
    def measured(self) -> Iterator[None]:
        is_possible = not self.gap and self._device.type in ("cpu", "cuda")
        with allocations(self._device.type == "cpu") if is_possible else nullcontext() as events:
            self._events = events
            yield

    def by_kernel(self) -> Iterator[tuple[int, int]]:
        """The number of each kernel that took any, and the most that it took."""
        number, held, most = 0, 0, 0
        for event in self._events or ():
            if isinstance(event, int):
                held += event
                most = max(most, held)
            elif event.startswith(_START):
                number, held, most = int(event.removeprefix(_START)), 0, 0
            elif event == _END and (nbytes := most - max(held, 0)) >= LEAST_BYTES:
                yield number, nbytes
