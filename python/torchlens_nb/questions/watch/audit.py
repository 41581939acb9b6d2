"""Finds what a loop keeps of its models' outputs, by following it through a step now and then."""

import weakref
from collections import deque
from types import FrameType
from typing import Any, NamedTuple

import torch

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.ops.functions import Function
from torchlens_nb.questions.watch.sight import Args, Kwargs
from torchlens_nb.questions.watch.tape import CodePlace
from torchlens_nb.rerun.invoke import results_of
from torchlens_nb.rules.training.observed import Kept
from torchlens_nb.tensors.facts import is_dense, memory_of

AUDIT_EVERY = 24
# So many survivors of earlier audits are followed further, the oldest among them.
FOLLOWED, MARKED_NODES = 512, 32


class _Made(NamedTuple):
    # Of a tensor's memory, which `.numpy()` also keeps, or of a mark in an autograd graph.
    alive: weakref.ref[Any]
    site: CodePlace
    step: int
    nbytes: int
    epoch: int


class _Mark:
    pass


class MemoryAudit:
    def __init__(self) -> None:
        self.is_running = False
        self.step = self._epoch = 0
        self._next_step = 8
        # By their memory: what the running audit has seen, and what is left of earlier ones.
        self._fresh: dict[int, _Made] = {}
        self._older: dict[int, _Made] = {}
        # For each audit, the latest nodes of its graph in the order in which they were made.
        self._graphs: list[deque[_Made]] = []
        # The lines whose results the loop reads in later steps, as it does a queue of negatives.
        self._in_use: set[CodePlace] = set()

    def is_due(self, step: int) -> bool:
        return step >= self._next_step

    def begin(self, step: int, epoch: int) -> list[Kept]:
        """Returns what is left of the earlier audits."""
        self.is_running, self.step, self._epoch = True, step, epoch
        self._next_step = step + AUDIT_EVERY
        living = [(key, it) for key, it in self._older.items() if it.alive() is not None]
        self._older = dict(living[: FOLLOWED // 2] + living[FOLLOWED // 2 :][-FOLLOWED // 2 :])
        # A node keeps those before it, so the last that is alive is of what the loop has kept.
        kept = [
            last
            for nodes in self._graphs
            for last in [it for it in nodes if it.alive() is not None][-1:]
        ][:FOLLOWED]
        self._graphs = [*(deque([it]) for it in kept), deque(maxlen=MARKED_NODES)]
        made = [it for it in self._older.values() if it.site not in self._in_use] + kept
        return [Kept(str(it.site), it.step, it.nbytes, it.epoch) for it in made]

    def end_if_over(self, step: int) -> None:
        if self.is_running and step > self.step:
            self._older |= self._fresh
            self._fresh, self.is_running = {}, False

    @unobserved
    def note(self, tensors: list[torch.Tensor], site: CodePlace) -> None:
        for tensor in filter(is_dense, tensors):
            storage = tensor.untyped_storage()
            made = _Made(weakref.ref(storage), site, self.step, storage.nbytes(), self._epoch)
            self._fresh[memory_of(tensor) or 0] = made
            self.mark_graph(tensor, site)

    @unobserved
    def mark_graph(self, tensor: torch.Tensor, site: CodePlace) -> None:
        node: Any = tensor.grad_fn
        if node is not None and _Mark not in node.metadata:
            node.metadata[_Mark] = mark = _Mark()
            self._graphs[-1].append(_Made(weakref.ref(mark), site, self.step, 0, self._epoch))

    @unobserved
    def follow(
        self, function: Function, args: Args, kwargs: Kwargs, returned: Any, frame: FrameType
    ) -> None:
        is_derived = False
        for key in map(memory_of, results_of(args, ())):
            if (made := self._fresh.get(key or 0)) and made.alive() is not None:
                is_derived = True
            elif (made := self._older.get(key or 0)) and made.alive() is not None:
                self._in_use.add(made.site)
        if is_derived:
            self.note(results_of(returned, ()), CodePlace.of(frame))
