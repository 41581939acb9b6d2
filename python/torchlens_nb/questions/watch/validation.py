"""Follows the calls of a trained model that no backward pass is expected from."""

import math
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.ops.arguments import given
from torchlens_nb.ops.functions import Function, describe
from torchlens_nb.ops.table import LOSSES, canonical
from torchlens_nb.questions.watch.fingerprints import ScaleReading
from torchlens_nb.questions.watch.model_calls import ModelCall
from torchlens_nb.questions.watch.norms import Readings, cells, stacked
from torchlens_nb.questions.watch.sight import Args, Kwargs
from torchlens_nb.questions.watch.tape import CodePlace, TapedCall
from torchlens_nb.rules.training.observed import Evaluation
from torchlens_nb.tensors.containers import find_tensors

# The numbers of so many calls wait on their device, and are then read together.
WAITING_CALLS = 1024
# Outputs after these are caches and hidden states, from which the first ones were made.
CHECKED_OUTPUTS = 2
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, _BATCH_NORMS):
        return module.track_running_stats
    return isinstance(module, _DROPOUTS) and module.p > 0


class Validation:
    def __init__(self, readings: Readings, put_on_tape: Callable[[ModelCall], TapedCall]) -> None:
        # How the training makes its loss: torch's loss functions with their reductions, and the
        # line of the last op.
        self.loss_functions: dict[str, str] = {}
        self.loss_site: CodePlace | None = None
        self.is_following = False
        self._readings, self._put_on_tape = readings, put_on_tape
        self._found: Evaluation | None = None
        # Whether `handle` is still that of the first call.
        self._has_first = False
        # Of its first call: whether gradients were on, the module's id, and its mode.
        self._has_gradients, self._module, self._is_training = False, 0, False
        self._scale: ScaleReading | None = None
        # For each call, the greatest cell of its outputs and its loss.
        self._peaks: list[torch.Tensor] = []
        self._losses: list[torch.Tensor | None] = []
        self._total, self._count = 0.0, 0

    def note_training(self, entries: list[TapedCall]) -> None:
        for entry in entries if not self.loss_functions else ():
            if entry.modules is None and (name := describe(entry.func).name) in LOSSES:
                self.loss_functions[name] = entry.arguments[1].get("reduction", "mean")

    def continues_with(self, call: ModelCall, has_gradients: bool) -> bool:
        is_switched = id(call.module) == self._module and call.module.training != self._is_training
        return has_gradients == self._has_gradients and not is_switched

    def call_returned(self, call: ModelCall, output: Any, step: int) -> None:
        if self._found is None:
            self._found = Evaluation(step, call.site, is_loaded=call.is_loaded, handle=call.entry)
            self._has_first, self._has_gradients = True, torch.is_grad_enabled()
            self._module, self._is_training = id(call.module), call.module.training
        self.is_following = True
        if self._measure(call, output, self._found):
            self._found.handle = self._put_on_tape(call)

    @unobserved
    def _measure(self, call: ModelCall, output: Any, found: Evaluation) -> bool:
        """Returns whether this is known to be the first bad call."""
        if not found.calls:
            inputs = find_tensors((call.args, call.kwargs))
            self._scale = ScaleReading(self._readings, (tensor for _, tensor in inputs))
        elif len(self._peaks) == WAITING_CALLS:
            self._read(found)
        found.calls += 1
        outputs = [output] if type(output) is torch.Tensor else [t for _, t in find_tensors(output)]
        values = [
            it for it in map(cells, outputs[:CHECKED_OUTPUTS]) if it is not None and it.numel()
        ]
        peaks = [value.amax() for value in values] or [torch.zeros((), device="cpu")]
        self._peaks.append(peak := peaks[0] if len(peaks) == 1 else stacked(peaks).amax())
        loss = output.get("loss") if isinstance(output, dict) else None
        if isinstance(output, tuple) and not self.loss_functions:
            # The training calls no loss function itself, so the model returns its loss.
            scalars = [it for it in outputs if not it.ndim and it.is_floating_point()]
            loss = scalars[0] if len(scalars) == 1 else None
        has_loss = isinstance(loss, torch.Tensor) and loss.numel() == 1
        self._losses.append(loss.detach().sum() if has_loss else None)  # type: ignore[union-attr]
        found.is_scored |= has_loss
        if peak.is_cpu and self._has_first and not peak.item() < math.inf:
            self._has_first, found.place = False, call.site
            return True
        return False

    def follow(
        self, function: Function, args: Args, kwargs: Kwargs, returned: Any, frame: FrameType
    ) -> None:
        """A torch call of the loop after such a call of the model."""
        if not (self.is_following and self._found and isinstance(returned, torch.Tensor)):
            return
        name = function.name
        # A single call with a loss for each row picks or weighs the rows of the next step.
        is_score = name in LOSSES and (not returned.ndim or self._found.calls > 1)
        self._found.is_scored |= is_score or (canonical(name) == "eq" and returned.ndim > 0)
        if returned.ndim or not returned.is_floating_point() or not self._losses:
            return
        if CodePlace.of(frame) == self.loss_site and name not in LOSSES:
            self._found.is_scored, self._losses[-1] = True, returned.detach()
        elif name in self.loss_functions:
            loss, arguments = returned.detach(), given(name, args, kwargs)
            if (self.loss_functions[name], arguments.get("reduction")) == ("mean", "sum"):
                loss = loss / max(arguments["target"].numel(), 1)
            self._losses[-1] = loss if self._losses[-1] is None else self._losses[-1] + loss

    @unobserved
    def _read(self, found: Evaluation) -> None:
        scored = [at for at, loss in enumerate(self._losses) if loss is not None]
        peaks = self._readings.add(stacked(self._peaks))
        losses = self._readings.add(stacked([it for it in self._losses if it is not None]))
        self._peaks, self._losses = [], []
        self._readings.fetch()
        is_bad = ~(peaks.values < math.inf)
        is_bad[scored] |= ~np.isfinite(losses.values)
        if self._has_first and is_bad.any() and not is_bad[0]:
            # The call that is on the tape is not the bad one.
            found.handle = None
        found.bad_calls += int(is_bad.sum())
        self._total, self._count = (
            self._total + sum(losses.values.tolist()),
            self._count + len(scored),
        )

    def end(self) -> Evaluation | None:
        """This waits for the device, which the loop does for its metrics anyway."""
        if (found := self._found) is not None:
            self._read(found)
            found.loss = self._total / self._count if self._count else None
            found.scale = self._scale.value() if self._scale else None
        self.discard()
        return found

    def note_modes(self, call: ModelCall, named: Callable[[nn.Module], str]) -> None:
        if (found := self._found) is None or found.calls > 1:
            return
        if call.module.training:
            active = (it for it in call.module.modules() if it.training and depends_on_mode(it))
            if (first := next(active, None)) is not None:
                found.active_module, found.active_type = named(first), type(first).__name__
        elif call.entry is not None and call.entry.random is not None:
            found.draws_in_eval_mode = unobserved(call.entry.random.has_moved)()

    def discard(self) -> None:
        """A backward pass has followed after all."""
        self._found = self._scale = None
        self._peaks, self._losses, self._total, self._count = [], [], 0.0, 0
        self.is_following = False
