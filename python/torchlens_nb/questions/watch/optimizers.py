"""The optimizers of a run, and where each of their steps begins and ends."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from torchlens_nb.internals.interpreter import living
from torchlens_nb.internals.torch_private import outside_compiler
from torchlens_nb.questions.watch.models import Models
from torchlens_nb.questions.watch.own_errors import OwnErrors, guarded
from torchlens_nb.questions.watch.phases import Cycle, Phase
from torchlens_nb.questions.watch.sight import Args, Kwargs, Sight
from torchlens_nb.tensors.containers import weights_of


@dataclass
class WeightUpdate:
    """One call of an optimizer's `step`, or an update that the loop applies by hand."""

    optimizer: Optimizer | None
    step: int
    # The ids of its weights. None for all.
    weights: set[int] | None = None
    # How many optimizers of other weights have stepped before it in this step.
    position: int = 0
    # Tells this optimizer from every other of the run.
    series: int = 0
    # How often its gradients have been checked. L-BFGS makes them several times.
    checks: int = 0
    is_skipped_by_scaler: bool = False


class UpdateEvents(Protocol):
    def update_starting(self) -> int:
        """Returns the number of the steps that have ended."""

    def gradients_ready(self, update: WeightUpdate) -> None: ...
    def update_done(self, update: WeightUpdate) -> None: ...


class Optimizers:
    def __init__(
        self,
        named: Sequence[Optimizer] | None,
        models: Models,
        cycle: Cycle,
        sight: Sight,
        events: UpdateEvents,
        changed: Callable[[], None],
        errors: OwnErrors,
    ) -> None:
        self.errors = errors
        self._are_named = named is not None
        self._models, self._cycle, self._sight = models, cycle, sight
        self._events, self._changed = events, changed
        self._series: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)
        # Those that have stepped in the latest step, and the ids of their weights.
        self._stepped: weakref.WeakKeyDictionary[Optimizer, set[int]] = weakref.WeakKeyDictionary()
        self._running: WeightUpdate | None = None
        # An optimizer may call the `step` of its base class, or that of one which it wraps.
        self._depth = 0
        self._is_in_closure = False
        for optimizer in named or ():
            self._add(optimizer)

    @property
    def all(self) -> list[Optimizer]:
        return list(self._series)

    def __len__(self) -> int:
        return len(self._series)

    @property
    def have_all_stepped(self) -> bool:
        return len(self._stepped) >= len(self._series)

    @staticmethod
    def any_holds(weights: list[torch.Tensor]) -> bool:
        """Of all in the process, also those that have not stepped yet."""
        ids = set(map(id, weights))
        made = (it for it in living(Optimizer) if hasattr(it, "param_groups"))
        return any(not ids.isdisjoint(map(id, weights_of(it))) for it in made)

    def loop_goes_on(self) -> None:
        """torch calls no hook when a step raises, so that shows only now."""
        if not self._is_in_closure:
            self._depth = 0

    def _add(self, optimizer: Optimizer) -> None:
        self._series[optimizer] = next(self._numbers)
        changed = weakref.WeakMethod(self._changed)
        weakref.finalize(optimizer, lambda: (tell := changed()) and tell())

    @outside_compiler
    def before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        if not self._sight.is_open:
            return None
        if self._depth:
            self._depth += 1
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        has_own_pass = callable(closure) or self._cycle.phase is not Phase.DATA
        if (update := self._begin(optimizer, has_own_pass)) is None:
            return None
        if not callable(closure):
            self._check(update)
            self._running, self._depth = update, 1
            return None
        self._running, self._depth = update, 1

        @outside_compiler
        def checked_closure(*args: Any, **kwargs: Any) -> Any:
            """Lightning and L-BFGS run the forward and backward passes inside the step."""
            __tracebackhide__ = True
            self._is_in_closure = True
            try:
                if self._cycle.phase is Phase.UPDATE:
                    self._cycle.phase = Phase.DATA
                self._sight.restore()
                loss = closure(*args, **kwargs)
                self._check(update)
            except BaseException:
                self._depth = 0
                raise
            finally:
                self._is_in_closure = False
            return loss

        if len(args) > 1:
            return (args[0], checked_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": checked_closure}

    def _check(self, update: WeightUpdate) -> None:
        __tracebackhide__ = True
        self._sight.lift()
        try:
            self._events.gradients_ready(update)
        except BaseException:
            self._cycle.phase = Phase.DATA
            self._sight.restore()
            raise
        self._cycle.phase = Phase.UPDATE

    @guarded
    def _begin(self, optimizer: Optimizer, has_own_pass: bool) -> WeightUpdate | None:
        if optimizer not in self._series and not self._adopt(optimizer):
            return None
        self._sight.lift()
        steps = self._events.update_starting()
        ids = set(map(id, weights_of(optimizer)))
        # Optimizers of other weights that step in turn, as the two of a GAN do, make one step.
        # The loop may have given this one new weights, as when it adds points to a scene.
        is_repeated = has_own_pass and optimizer in self._stepped
        if is_repeated or not all(map(ids.isdisjoint, self._stepped.values())):
            self._stepped.clear()
        position = len(self._stepped)
        # DeepSpeed's ZeRO-3 calls one optimizer for each part of the weights in turn.
        self._stepped[optimizer] = self._stepped.get(optimizer, set()) | ids
        return WeightUpdate(
            optimizer, max(steps - bool(position), 0), ids, position, self._series[optimizer]
        )

    def _adopt(self, optimizer: Optimizer) -> bool:
        if self._are_named:
            return False
        if self._models.are_named:
            ours = {id(weight) for root in self._models.roots for weight in root.parameters()}
            if ours.isdisjoint(map(id, weights_of(optimizer))):
                return False
        else:
            self._models.adopt_owners(weights_of(optimizer))
        self._add(optimizer)
        self._changed()
        return True

    @outside_compiler
    def after_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
        __tracebackhide__ = True
        if not self._sight.is_open or (update := self._running) is None:
            return
        self._depth = max(self._depth - 1, 0)
        if self._depth or optimizer is not update.optimizer:
            return
        self._running, self._cycle.phase = None, Phase.DATA
        try:
            self._events.update_done(update)
        finally:
            self._sight.restore()
