"""Sees the batches that DataLoaders hand out: how long each took, and which rows it has."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from torchlens_nb.internals.torch_private import outside_compiler, unobserved
from torchlens_nb.internals.training import Loaded, loaders_wrapped
from torchlens_nb.observe.shared_hooks import SharedHooks
from torchlens_nb.questions.watch.phases import Cycle
from torchlens_nb.questions.watch.sight import Sight
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.facts import is_dense

# A trainer loads all batches of a step, and one more, before it calls the model.
RECENT_BATCHES = 16
# Labels are this small, and are kept to recognise their batch. The rest is not kept alive.
KEPT_BYTES = 1 << 16


@SharedHooks["Loaders"]
@contextmanager
def _watching() -> Iterator[None]:
    with loaders_wrapped(_around):
        yield


@outside_compiler
def _around(load: Callable[[], Loaded]) -> Loaded:
    __tracebackhide__ = True
    for loaders in _watching.members:
        if loaders.sight.thread == threading.get_ident() and loaders.sight.is_open:
            return loaders.load(load)
    return load()


class Loaders:
    def __init__(
        self,
        cycle: Cycle,
        sight: Sight,
        out_of_checkup: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.sight = sight
        self.epochs = 0
        # Whether the training, and not only an evaluation, has had a batch from a DataLoader.
        self.feeds_training = False
        self._cycle, self._out_of_checkup = cycle, out_of_checkup
        self._recent: deque[tuple[list[int], list[Callable[[], torch.Tensor | None]]]]
        self._recent = deque(maxlen=RECENT_BATCHES)
        # Of the batches since a model was last called. Only that call tells whom they were for.
        self._waited, self._has_any, self._has_new, self._begins_epoch = 0.0, False, False, False
        self._seconds, self._is_new = 0.0, False

    def installed(self) -> AbstractContextManager[None]:
        return _watching.joined(self)

    def load(self, load: Callable[[], Loaded]) -> Loaded:
        __tracebackhide__ = True
        self.sight.lift()
        self._cycle.is_inside, began = True, time.perf_counter()
        try:
            with self._out_of_checkup():
                loaded = load()
                self._note(loaded)
        finally:
            self._waited += time.perf_counter() - began
            self._cycle.is_inside = False
            self.sight.restore()
        return loaded

    def _note(self, loaded: Loaded) -> None:
        self._has_any = True
        self._has_new |= loaded.has_others
        self._begins_epoch |= loaded.is_first_of_epoch
        if loaded.indices is not None and isinstance(loaded.indices[0], int):
            tensors = [it for _, it in find_tensors(loaded.batch)[:8] if is_dense(it)]
            held: list[Callable[[], torch.Tensor | None]] = [
                _constant(it) if it.nbytes <= KEPT_BYTES else weakref.ref(it) for it in tensors
            ]
            self._recent.append((loaded.indices, held))

    def model_called(self, for_training: bool) -> bool:
        """Returns whether a batch has been loaded since the call before."""
        had_any = self._has_any
        if for_training and had_any:
            self.feeds_training = True
            self._seconds += self._waited
            self._is_new |= self._has_new
            self.epochs += self._begins_epoch
        self._waited, self._has_any, self._has_new, self._begins_epoch = 0.0, False, False, False
        return had_any

    def take_seconds(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def take_is_new(self) -> bool:
        is_new, self._is_new = self._is_new, False
        return is_new

    @unobserved
    def indices_of(self, used: Sequence[torch.Tensor], rows: int) -> list[int] | None:
        """Those of the one batch that has a tensor equal to one that the step has used."""
        found = [
            indices
            for indices, tensors in self._recent
            if len(indices) == rows
            if any(_is_same(held(), tensor) for held in tensors for tensor in used)
        ]
        return found[0] if found and all(other == found[0] for other in found) else None


def _constant(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: tensor


def _is_same(loaded: torch.Tensor | None, used: torch.Tensor) -> bool:
    if loaded is None or not is_dense(used) or loaded.numel() != used.numel() or not used.numel():
        return False
    cells = loaded.to(used).flatten()
    # A mask of ones is the same in every batch.
    return bool((cells != cells[0]).any()) and cells.equal(used.flatten())
