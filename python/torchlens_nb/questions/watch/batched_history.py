"""The history of a run that goes on. Its writes wait until there are many, or until it is read.

A step of the model pushes our code out of the processor's caches. So the same writes take several
times as long when each step makes its own.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.records.history import History, PackedHistory

WAITING_WRITES = 256


class BatchedHistory(History):
    def __init__(self) -> None:
        super().__init__()
        self._waiting: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._writing = threading.Lock()

    def later(self, write: Callable[..., None], *arguments: Any) -> None:
        self._waiting.append((write, arguments))
        if len(self._waiting) >= WAITING_WRITES:
            self.catch_up()

    def catch_up(self) -> None:
        if not self._waiting:
            return
        with interrupts.deferred():
            # A write may itself read the history, and so may another thread.
            if self._writing.acquire(blocking=False):
                try:
                    while self._waiting:
                        write, arguments = self._waiting.popleft()
                        write(*arguments)
                finally:
                    self._writing.release()

    @property
    def steps(self) -> NDArray[np.int64]:
        self.catch_up()
        return super().steps

    @property
    def first_steps(self) -> NDArray[np.int64]:
        self.catch_up()
        return super().first_steps

    @property
    def last_steps(self) -> NDArray[np.int64]:
        self.catch_up()
        return super().last_steps

    def _table(self, name: str) -> NDArray[Any]:
        self.catch_up()
        return super()._table(name)

    @property
    def series(self) -> list[str]:
        self.catch_up()
        return super().series

    def __len__(self) -> int:
        self.catch_up()
        return super().__len__()

    def pack(self) -> PackedHistory:
        self.catch_up()
        return super().pack()
