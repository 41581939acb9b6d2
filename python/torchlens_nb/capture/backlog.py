"""Hands results to the op listeners, many at a time where that changes nothing for them.

Python takes one short step for a hundred ops nearly twice as fast as it takes all the steps for
each op in turn. So small results wait here, provided that the trace will keep them anyway. Whoever
needs more of an op than its edges calls `work_off` first, and so does whoever writes to a tensor.
"""

from collections.abc import Callable

from torchlens_nb.capture.dataflow import OpResult
from torchlens_nb.tensors.facts import name_of

MAX_OPS = 128


class Backlog:
    """on_error: gets the exceptions of listeners, which may belong to an op long past."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.listeners: list[Callable[[OpResult], None]] = []
        # Gives how many more bytes of results on the CPU are sure to be kept.
        self.ask_for_room: Callable[[], int] = lambda: 0
        self._on_error = on_error
        self._results: list[OpResult] = []
        self._room = 0

    def add(self, result: OpResult) -> None:
        """For a small, dense result on the CPU, whose record lacks its shape and dtype."""
        size = result.op.nbytes = result.value.nbytes
        if size >= self._room:
            self.work_off()
            self._room = self.ask_for_room()
        self._results.append(result)
        self._room -= size
        if self._room <= 0 or len(self._results) >= MAX_OPS:
            self.work_off()

    def tell_now(self, result: OpResult) -> None:
        """For a result whose record describes it already."""
        self.work_off()
        for listener in self.listeners:
            listener(result)

    def work_off(self) -> None:
        if not self._results:
            return
        results, self._results, self._room = self._results, [], 0
        for result in results:
            op, value = result.op, result.value
            op.shape, op.dtype = tuple(value.shape), name_of(value.dtype)
        for listener in self.listeners:
            for result in results:
                try:
                    listener(result)
                except Exception as error:
                    self._on_error(error)
