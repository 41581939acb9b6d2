"""Makes the user's call in each way that the check needs, and leaves nothing changed."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from torchlens_nb.analysis.replay import widest_float
from torchlens_nb.internals.compiler import (
    Intermediary,
    compiled_afresh,
    eager_random_numbers,
    met_so_far,
)
from torchlens_nb.internals.torch_private import force_eager, without_autocast
from torchlens_nb.ops.table import RANDOM
from torchlens_nb.questions.check.compiled.judging import Key, Results
from torchlens_nb.questions.check.compiled.widening import Widened
from torchlens_nb.records.recording import Recording
from torchlens_nb.rerun.invoke import random_state
from torchlens_nb.rerun.undo import State
from torchlens_nb.rules.inspection import CannotCheck
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.facts import is_dense, memory_of

Arguments = tuple[Any, dict[str, Any]]


class Runs:
    """`recording` is the eager trace, and `arguments` gives copies of the call's arguments."""

    def __init__(
        self,
        recording: Recording,
        model: Callable[..., Any],
        arguments: Callable[[], Arguments],
        state: State,
        loss_of: Callable[[Any], torch.Tensor] | None,
    ) -> None:
        self._recording, self._model, self._arguments = recording, model, arguments
        self._state, self._loss_of = state, loss_of
        ops = recording.document.ops
        floats = {getattr(torch, op.dtype) for op in ops if "float" in op.dtype} | {torch.float32}
        # The step of the narrowest float. One of 8 bits is a way to quantize, and no rounding.
        self.rounding = max(torch.finfo(dtype).eps for dtype in floats if dtype.itemsize > 1)
        self.draws = False
        self._met = met_so_far()

    def eager(self) -> Results:
        """This comes first, because it finds out what the call writes to and whether it draws."""
        calls = self._recording.invocations.values()
        sources = {call.random[0] for call in calls if call.random}
        with self._state.undone(), force_eager():
            before = {source: random_state(source) for source in sources}
            results = self._call()
            self.draws = any(not random_state(it).equal(state) for it, state in before.items())
        return results

    def compiled(self, intermediary: Intermediary) -> Results:
        held = eager_random_numbers() if self.draws else nullcontext()
        with self._state.undone(guarded=False), compiled_afresh(intermediary, self._met), held:
            return self._call()

    def cached(self) -> Results:
        """Runs what the user has compiled before, where that fits, and compiles nothing."""
        with self._state.undone(guarded=False), torch.compiler.set_stance("eager_on_recompile"):
            return self._call()

    def wide(self, seed: int | None) -> Results:
        ops = self._recording.document.ops
        wide = min((widest_float(op.device) for op in ops), key=lambda dtype: dtype.itemsize)
        drawing = [op for op in ops if op.func in RANDOM and not op.result] if self.draws else []
        mode = Widened(
            wide, [getattr(torch, op.dtype) if "float" in op.dtype else wide for op in drawing]
        )
        if seed is not None:
            mode.with_noise(self.rounding / 2, seed)
        try:
            with self._state.undone(), force_eager(), without_autocast():
                return self._call(mode)
        except Exception as error:
            reason = f"the model raised {type(error).__name__} in a wider float"
            raise CannotCheck(f"results differ, maybe by rounding, and {reason}") from None

    def _call(self, mode: AbstractContextManager[Any] | None = None) -> Results:
        args, kwargs = self._arguments()
        leaves = self._leaves((args, kwargs)) if self._loss_of else {}
        for leaf in leaves.values():
            leaf.grad = None
        with torch.enable_grad() if self._loss_of else nullcontext(), mode or nullcontext():
            output = self._model(*args, **kwargs)
            found = {Key(False, f"output{path}"): it for path, it in find_tensors(output)}
            if self._loss_of and (loss := self._loss_of(output)).requires_grad:
                # Given a tensor, torch would turn the mode off for a checkpoint's recomputation.
                torch.autograd.backward([get_gradient_edge(loss)], [torch.ones_like(loss)])
        found |= {Key(True, name): it.grad for name, it in leaves.items() if it.grad is not None}
        # The copies are on the CPU, where they take no room from the next run.
        return {key: _plain(value) for key, value in found.items() if not value.is_meta}

    def _leaves(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        """By name, the weights that the trace read and the inputs that need a gradient."""
        recording = self._recording
        slots = (
            (it, recording.slot("param", at)) for at, it in enumerate(recording.document.params)
        )
        names = {_identity(slot.get()): param.address for param, slot in slots if not slot.missing}
        reached = (it for it in self._state.objects.values() if isinstance(it, torch.Tensor))
        leaves = {
            names[_identity(it)]: it for it in reached if _is_leaf(it) and _identity(it) in names
        }
        given = find_tensors((*arguments[0], *arguments[1].values()))
        return leaves | {f"input{path}": it for path, it in given if _is_leaf(it)}


def _is_leaf(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad


def _identity(tensor: torch.Tensor) -> object:
    return (memory_of(tensor), tensor.storage_offset()) if is_dense(tensor) else id(tensor)


def _plain(value: torch.Tensor) -> torch.Tensor:
    value = value.detach().to_dense().to("cpu", copy=True)
    return value.float() if value.is_floating_point() and value.element_size() == 1 else value
