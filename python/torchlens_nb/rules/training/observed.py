"""What the watcher tells the rules of a run, and what they may ask of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch.optim import Optimizer

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.recording import Recording
from torchlens_nb.rules.inspection import Inspection

T = TypeVar("T")


class Scale(NamedTuple):
    """Of a model's first float input: its mean, and its cells' mean distance from that."""

    mean: float
    spread: float


@dataclass(slots=True, eq=False)
class Batch:
    """One backward pass, and the calls that led to it."""

    loss: float | None = None
    # Of every tensor that came from outside, and 0 when the calls were not seen.
    checksum: int = 0
    # The length of the first axis of the model's first input.
    rows: int = 0
    # Whether a DataLoader that has other batches too has handed one out since the pass before.
    is_newly_loaded: bool = False
    # Whether the loop threw its gradients away before a later pass of the step.
    is_discarded: bool = False
    # Whether a model with dropout or batch norm, which had been in train mode, was in eval mode.
    left_train_mode: bool = False
    # The line that called the model. `str()` gives its text.
    place: object = ""
    # Copies of the tensors from outside. They are let go after the step.
    tensors: Sequence[torch.Tensor] = ()
    # Measured in some steps only.
    scale: Scale | None = None
    # What the watcher needs to make the calls again.
    handle: Any = None


@dataclass(slots=True)
class Step:
    """One optimizer's part of a step, just before its update."""

    number: int
    # None for an update that the loop applies by hand.
    optimizer: Optimizer | None
    # The same in all steps of one optimizer, and never that of another.
    series: int
    loss: float | None
    # All its backward passes. Those of a saliency map or an attack are among them.
    batches: list[Batch]
    rates: tuple[float, ...]
    # A weight that still had a gradient from the step before whenever a backward pass began.
    kept_gradient: str
    # Since the step before: the time spent waiting for a DataLoader, and all time but validation.
    loader_seconds: float
    seconds: float

    @property
    def learnt_from(self) -> list[Batch]:
        """The passes that have a loss, and whose gradients go into the update."""
        return [it for it in self.batches if it.loss is not None and not it.is_discarded]


@dataclass(slots=True)
class Evaluation:
    """Calls of a trained model in a row that no backward pass followed."""

    # The latest step before it.
    step: int
    place: object
    calls: int = 0
    # The calls whose output or loss was not finite.
    bad_calls: int = 0
    loss: float | None = None
    # Whether its outputs were compared with targets, as they are not when a policy acts.
    is_scored: bool = False
    # Whether its inputs came from a DataLoader.
    is_loaded: bool = False
    # A dropout or batch norm that was in train mode.
    active_module: str = ""
    active_type: str = ""
    # Whether its first call drew random numbers, although the model was in eval mode.
    draws_in_eval_mode: bool = False
    scale: Scale | None = None
    # Of its first bad call, or else of its first.
    handle: Any = None


@dataclass
class Checkup:
    """A trace of one pass and its backward pass, with the weights as they were then."""

    look: Inspection
    # The loss that the backward pass began from, without a scaler's factor.
    loss: float | None
    # How many checkups came before it.
    number: int
    _memo: dict[Any, Any] = field(default_factory=dict)

    def memo(self, compute: "Callable[[Checkup], T]") -> T:
        if compute not in self._memo:
            self._memo[compute] = compute(self)
        return cast(T, self._memo[compute])


class Kept(NamedTuple):
    """What one line made from a model's outputs in a sampled step, and is still alive."""

    place: str
    step: int
    # The bytes of the tensors, and 0 for an autograd graph.
    nbytes: int
    # How many epochs had begun at that time.
    epoch: int


class RankReport(NamedTuple):
    """What one rank of a data-parallel job had in a step."""

    checksum: int
    weight_norms: dict[str, float]


class WatchedRun(Protocol):
    # Why a rule that follows each optimizer by itself has not looked yet.
    too_few_steps: str

    @property
    def steps(self) -> int: ...
    @property
    def epochs(self) -> int:
        """How often the training has begun with a DataLoader's first batch."""

    @property
    def has_loader(self) -> bool: ...
    @property
    def has_moving_target(self) -> bool:
        """As in a GAN or in reinforcement learning, where the loss need not fall."""

    def update_ratios(self) -> tuple[float, float]:
        """The size of the latest updates and of the largest, as shares of a typical layer."""

    def report(self, finding: FindingRecord, trace: Recording | None = None) -> None:
        """Only the first finding with one code at one place counts."""

    def withdraw(self, code: str) -> None: ...
    def trace(self, made: Batch | Evaluation) -> Recording | None:
        """A replay with the weights of now. None when none can be made."""

    def loss_now(self, batch: Batch) -> float | None:
        """The loss of that batch with the weights of now."""

    def changed_code(self, batch: Batch, earlier: Batch) -> str:
        """The first line that the earlier pass did not run, or ran with other Python numbers."""

    def indices_of(self, batch: Batch) -> list[int] | None:
        """The data set's index of each row."""

    def is_loaded(self, tensor: torch.Tensor) -> bool:
        """Whether it is a tensor of a DataLoader's batch, with a row for each index."""

    def most_changed_layer(self) -> tuple[int, str, str, float] | None:
        """Of the latest updates: the step, the layer, its type and the ratio of the largest."""

    def most_overwritten_layer(self) -> tuple[str, str, float] | None:
        """The same for what other code has done to the weights since the latest update."""


class RunRule:
    """Override the events that you need. There is one instance for each run."""

    def __init__(self, run: WatchedRun) -> None:
        self.run = run

    def before_update(self, step: Step) -> None: ...
    def backward_done(self, passes_since_update: int) -> None: ...
    def step_ended(self, number: int, is_skipped_by_scaler: bool) -> None: ...
    def evaluated(self, evaluation: Evaluation) -> None: ...
    def checked_up(self, checkup: Checkup) -> None:
        """What is reported here gets the checkup's step and trace."""

    def memory_audited(self, step: int, kept: list[Kept]) -> None: ...
    def ranks_reported(self, step: int, reports: dict[int, RankReport]) -> None: ...
    def let_go(self) -> None:
        """A model or an optimizer has come or gone, and a kept batch would keep its model alive."""

    def ended(self) -> None:
        """The block has come to its end without a fault or an exception."""

    def not_checked(self) -> str:
        """Why the rule has not looked although it might apply. That quotes no value."""
        return ""
