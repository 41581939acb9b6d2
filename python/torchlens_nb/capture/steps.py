"""Notes what each optimizer step does to the weights, from a small sample of their cells.

The sample costs the same at any size and needs no saved value. It stays on its device until the
capture ends.
"""

import math
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from torchlens_nb.capture.inventory import Inventory
from torchlens_nb.internals.interpreter import living
from torchlens_nb.observe.shared_hooks import optimizer_hooks
from torchlens_nb.records.findings import Update
from torchlens_nb.tensors.facts import is_dense, value_of

SAMPLE = 256
# Below this share of its base, a scheduled learning rate is not expected to move weights.
SCHEDULED_LOW = 0.1


@dataclass
class _Sample:
    cells: torch.Tensor
    before: torch.Tensor
    update: Update = field(default_factory=Update)
    # Pairs of the weights and their gradient after a step.
    after: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


class OptimizerSteps:
    """`unobserved` keeps the sampling out of the capture."""

    def __init__(
        self,
        inventory: Inventory,
        ops: Sized,
        unobserved: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._inventory, self._ops, self._unobserved = inventory, ops, unobserved
        self._samples: dict[int, _Sample] = {}
        self._steps: list[int] = []
        self._held: set[int] = set()
        self._failed = self._optimises_input = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with optimizer_hooks(self._hook(self.before), self._hook(self.after)):
            yield

    def _hook(self, handler: Callable[[Optimizer], None]) -> Callable[..., None]:
        def hook(optimizer: Optimizer, args: object, kwargs: object) -> None:
            try:
                with self._unobserved():
                    handler(optimizer)
            except Exception:
                # The user's step must go on. The rule then says that it saw none.
                self._failed = True

        return hook

    def before(self, optimizer: Optimizer) -> None:
        inventory, sampled_cells = self._inventory, cache(_sampled_cells)
        for index, param in enumerate(inventory.params):
            tensor = inventory.tensors[index]
            if param.kind != "parameter" or not tensor.requires_grad or not math.prod(param.shape):
                continue
            # A weight that is computed from another, as in meta-learning, is not updated itself.
            is_new = tensor.is_leaf and index not in self._samples
            if is_new and _can_sample(value := value_of(tensor)):
                cells = sampled_cells(value.numel(), value.device)
                self._samples[index] = _Sample(cells, _cells_of(value, cells))
        self._note_gradients()

    def after(self, optimizer: Optimizer) -> None:
        self._steps.append(len(self._ops))
        for group in optimizer.param_groups:
            rate = None if group.get("lr") is None else float(group["lr"])
            base = float(group.get("initial_lr") or 0)
            for tensor in group["params"]:
                self._held.add(id(tensor))
                self._optimises_input |= type(tensor) is torch.Tensor and tensor.grad is not None
                if sample := self._samples.get(self._inventory.param_index.get(id(tensor), -1)):
                    update = sample.update
                    if not update.optimizer or (rate or 0) > (update.rate or 0):
                        update.optimizer, update.rate = type(optimizer).__name__, rate
                        update.scheduled_low = (rate or 0) < SCHEDULED_LOW * base
        # A step with a closure makes its gradients only now.
        self._note_gradients()

    def _note_gradients(self) -> None:
        for index, sample in self._samples.items():
            tensor = self._inventory.tensors[index]
            if (grad := tensor.grad) is not None:
                sample.update.had_gradient = True
                if _can_sample(grad := value_of(grad)):
                    sample.after.append(
                        (_cells_of(value_of(tensor), sample.cells), _cells_of(grad, sample.cells))
                    )

    def finish(self) -> tuple[tuple[int, ...], dict[int, Update]]:
        samples, self._samples = self._samples, {}
        # The observer holds the hooks, and this cycle would keep the model alive.
        self._unobserved = nullcontext
        if self._failed or not self._steps:
            return (), {}
        if self._optimises_input and not any(it.update.optimizer for it in samples.values()):
            # As in style transfer or an attack, the model is meant to stay as it is.
            return tuple(self._steps), {}
        for index, sample in samples.items():
            weights = [weights for weights, _ in sample.after]
            with suppress(RuntimeError, IndexError):
                # Code after the step may have written it, or moved it away.
                now = _cells_of(value_of(self._inventory.tensors[index]), sample.cells)
                weights.append(now.to(sample.before))
            _judge(sample, weights)
        left_out = {
            id(self._inventory.tensors[index]): sample.update
            for index, sample in samples.items()
            if sample.update.had_gradient and not (sample.update.optimizer or sample.update.changed)
        }
        for key in self._held_by_others() & left_out.keys() if left_out else ():
            left_out[key].awaits_step = True
        return tuple(self._steps), {index: sample.update for index, sample in samples.items()}

    def _held_by_others(self) -> set[int]:
        """The weights of living optimizers that share none with those that stepped, as in a GAN.

        An optimizer that overlaps is one that the user has replaced.
        """
        found: set[int] = set()
        for other in living(Optimizer):
            groups = getattr(other, "param_groups", ())
            held = {id(tensor) for group in groups for tensor in group["params"]}
            found |= held if held.isdisjoint(self._held) else set()
        return found


def _sampled_cells(count: int, device: torch.device) -> torch.Tensor:
    """A prime stride spreads the sample over rows and columns alike."""
    return torch.arange(min(count, SAMPLE), device=device) * 1_000_003 % count


def _cells_of(value: torch.Tensor, cells: torch.Tensor) -> torch.Tensor:
    """As `take`, which MPS lacks. Flattening a tensor that is not contiguous would copy it."""
    if value.is_contiguous():
        return value.view(-1).index_select(0, cells)
    return value[torch.unravel_index(cells, value.shape)]


def _can_sample(value: torch.Tensor) -> bool:
    is_plain_float = value.is_floating_point() and value.element_size() > 1
    return is_dense(value) and is_plain_float and not value.is_meta and value.numel() > 0


def _judge(sample: _Sample, weights: list[torch.Tensor]) -> None:
    gradients = [gradient for _, gradient in sample.after] or [torch.zeros_like(sample.before)]
    moved = (torch.stack([sample.before, *weights]) != sample.before).any(0)
    gradient = torch.stack(gradients).abs().amax(0).float()
    pushed = gradient != 0
    counts = torch.stack(
        [pushed.sum(), (pushed & moved).sum(), moved.any(), gradient.sum()]
    ).tolist()
    update = sample.update
    update.pushed, update.moved, update.changed = int(counts[0]), int(counts[1]), bool(counts[2])
    update.gradient = counts[3] / max(counts[0], 1) if math.isfinite(counts[3]) else None
