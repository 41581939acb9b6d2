"""What the whole run has shown of its models and weights, which a single pass cannot tell."""

import weakref
from typing import Any

import torch
from torch import nn

from torchlens_nb.analysis.trends import typical_updates
from torchlens_nb.capture.gradients import accumulators_behind
from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.check import Checker
from torchlens_nb.questions.watch.layers import Layers, named_modules
from torchlens_nb.questions.watch.models import Models
from torchlens_nb.questions.watch.optimizers import Optimizers
from torchlens_nb.questions.watch.tape import TapedCall, entries_behind
from torchlens_nb.questions.watch.validation import depends_on_mode
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import History
from torchlens_nb.rules.trace.not_updated import is_about_the_rate
from torchlens_nb.tensors.containers import weights_of

# Updates that have grown so many times over, to this share of the weights, were those of a warm-up.
WARM_UP_GROWTH, LEAST_UPDATE = 3, 1e-7


class Knowledge:
    def __init__(
        self,
        models: Models,
        optimizers: Optimizers,
        layers: Layers,
        checker: Checker,
        history: History,
    ) -> None:
        self._models, self._optimizers = models, optimizers
        self._layers, self._checker, self._history = layers, checker, history
        self._leaves: list[weakref.ref[torch.Tensor]] = []
        self._has_trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def loose_weights(self) -> dict[str, torch.Tensor]:
        """All that is trained, under a name for those that belong to no measured model."""
        found: dict[str, torch.Tensor] = {}
        for number, optimizer in enumerate(self._optimizers.all):
            name = type(optimizer).__name__ + f"_{number + 1}" * bool(number)
            found |= {f"{name}.params[{at}]": it for at, it in enumerate(weights_of(optimizer))}
        leaves = (leaf for alive in self._leaves if (leaf := alive()) is not None)
        return found | {f"weights[{at}]": leaf for at, leaf in enumerate(leaves)}

    @unobserved
    def note_leaves(self, losses: list[torch.Tensor]) -> bool:
        """The weights of a loop that has neither modules nor an optimizer."""
        if self._layers.weights:
            return False
        nodes: list[Any] = accumulators_behind([loss.grad_fn for loss in losses if loss.grad_fn])
        self._leaves = [weakref.ref(node.variable) for node in nodes]
        return bool(self._leaves)

    def address_of(self, wanted: nn.Module) -> str:
        named = named_modules(self._models.roots)
        return next((address for address, it in named if it is wanted), "") or type(wanted).__name__

    def learn_from(self, entries: list[TapedCall]) -> bool:
        """Returns whether a model that had been in train mode was in eval mode in these calls."""
        has_left = False
        for entry in entries:
            model = self._models.model_of(entry.func) if entry.modules else None  # type: ignore[arg-type]
            root = model.root() if model else None
            if not (model and entry.modules and entry.context.grad_enabled) or root is None:
                continue
            model.learns = model.learns or any(it.requires_grad for it in root.parameters())
            model.learns_in_train_mode = root.training
            if root.training:
                self._has_trained.add(root)
            elif root in self._has_trained and any(map(depends_on_mode, root.modules())):
                has_left |= self._is_updated(root)
        return has_left

    @staticmethod
    def has_targets_from_a_model(entries: list[TapedCall]) -> bool:
        """As from a target network. A frozen backbone feeds the trained model and not its loss."""
        calls = [entry for entry in entries if entry.modules]
        fixed = {call for call in calls if not call.context.grad_enabled}
        for call in calls if fixed else ():
            if call.context.grad_enabled:
                fixed.difference_update(entries_behind(call))
        return bool(fixed)

    def updated_weights(self) -> set[int]:
        """The ids of the weights of the optimizers that have stepped."""
        return {id(it) for optimizer in self._optimizers.all for it in weights_of(optimizer)}

    def _is_updated(self, root: nn.Module) -> bool:
        """A critic may be put in eval mode for the generator's pass, and frozen later."""
        held = self.updated_weights()
        trained = [id(it) for it in root.parameters() if it.requires_grad]
        return len(self._optimizers) < 2 and bool(trained) and (not held or trained[0] in held)

    def _have_updates_grown(self, since: int) -> bool:
        typical = typical_updates(self._history, since)
        return bool(len(typical) and typical[-1] > max(WARM_UP_GROWTH * typical[0], LEAST_UPDATE))

    def bears_out(self, finding: FindingRecord) -> bool:
        """Whether weights that one pass left out are left out by the run, and not on purpose."""
        if finding.code not in ("no_gradient", "not_updated") or not finding.params:
            return True
        if is_about_the_rate(finding) and self._have_updates_grown(finding.step or 0):
            return False
        weights = {held.address: held.get() for held in self._layers.weights}
        modules = dict(named_modules(self._models.roots))
        held = self.updated_weights()
        is_any_training = any(module.training for module in modules.values())
        for address in filter(weights.__contains__, finding.params):
            weight, owner = weights[address], modules.get(address.rpartition(".")[0])
            # A backbone or a teacher that is in eval mode beside what is trained is frozen.
            is_frozen = owner is not None and is_any_training and not owner.training
            if finding.code == "no_gradient":
                is_meant_to_learn = id(weight) in held or not held
                is_left_out = is_meant_to_learn and id(weight) not in self._checker.ever_graded
                if is_left_out and not is_frozen:
                    return True
            elif id(weight) in held or not is_frozen:
                return True
        return finding.code == "not_updated" and weights.keys().isdisjoint(finding.params)
