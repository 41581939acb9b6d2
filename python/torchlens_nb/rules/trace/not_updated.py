"""The rule `not_updated`: an optimizer stepped, and weights with a gradient stayed put."""

from collections.abc import Iterator
from math import prod
from typing import Any

from torchlens_nb.records.findings import FindingRecord, Update
from torchlens_nb.records.wording import counted, listed
from torchlens_nb.rules.inspection import CannotCheck, Inspection
from torchlens_nb.rules.registry import define

RULE = define(
    "not_updated",
    "trace",
    "The optimizer stepped and left weights as they were",
    "check what the optimizer holds, its rate, and the order of backward, step and zero_grad",
    order=90,
)

# A tensor counts as stuck when at most this share of its cells with a gradient moved.
STUCK_SHARE = 0.25
# A gradient this far below the largest need not move its weights, as behind a layer scale.
NEGLIGIBLE = 0.03


def is_about_the_rate(finding: FindingRecord) -> bool:
    """Whether a larger step would have moved the weights, as it may once a warm-up is over."""
    return finding.code == RULE.code and "moved" in finding.numbers


@RULE.implement
def not_updated(look: Inspection, may_have_converged: bool = False) -> Iterator[FindingRecord]:
    usage = look.usage
    if not usage.steps:
        raise CannotCheck("no optimizer step")
    if any(update.gradient is None for update in usage.updates.values()):
        raise CannotCheck("gradients are not finite")
    updates = {
        at: update for at, update in usage.updates.items() if _has_gradient(look, at, update)
    }
    held = {at: update for at, update in updates.items() if update.optimizer}
    names = listed(sorted({update.optimizer for update in usage.updates.values()} - {""}))

    def finding(
        params: list[int], why: str, more: str, advice: str, **numbers: Any
    ) -> FindingRecord:
        weights, total = _size(look, params), _size(look, list(updates))
        return look.finding(
            RULE,
            f"{RULE.text}, because {why}",
            params=params,
            evidence=f"{weights:,} of {total:,} weights with a gradient {more}",
            advice=advice,
            weights=weights,
            with_gradient=total,
            **numbers,
        )

    fixed = _fixed_models(look)
    if left_out := [
        at
        for at, update in updates.items()
        if update.had_gradient and not (update.optimizer or update.awaits_step or update.changed)
        if at not in usage.unregistered and not look.params[at].address.startswith(fixed)
    ]:
        yield finding(
            left_out,
            "it does not hold them",
            f"are not in {names or 'it'}",
            "make the optimizer from model.parameters() once the model is complete, or freeze "
            "them with requires_grad_(False)",
        )
    if idle := _without_backward(look):
        yield look.finding(
            RULE,
            f"{RULE.text}, because no backward pass ran",
            params=idle,
            evidence=f"{counted(_size(look, idle), 'weight')} had no gradient at the step",
            advice="call backward() on the loss before step()",
            weights=_size(look, idle),
        )
    elif held and _were_cleared(look, held):
        why, advice = "their gradients were cleared first", "call zero_grad() before backward()"
        yield finding(list(held), why, "had none left at the step", advice)
    elif held and all(update.rate == 0 and not update.scheduled_low for update in held.values()):
        if not any(update.changed for update in held.values()):
            yield finding(
                list(held), "its learning rate is 0", "did not move", "set the rate", moved=0
            )
    elif stuck := _rounded_away(look, held):
        moved, pushed = (sum(getattr(held[at], n) for at in stuck) for n in ("moved", "pushed"))
        dtypes = listed(sorted({look.params[at].dtype for at in stuck}))
        # In 32 bits, the updates of a model that has converged round away too. L-BFGS can
        # converge within one step.
        if "16" not in dtypes and (may_have_converged or names == "LBFGS"):
            return
        rate = held[stuck[0]].rate
        yield finding(
            stuck,
            f"the update rounded away in {dtypes}",
            f"are in tensors where {moved:,} of {pushed:,} sampled cells moved"
            + (f", at a learning rate of {rate:.3g}" if rate else ""),
            "keep the weights in float32 and use autocast" if "16" in dtypes else "raise the rate",
            moved=moved,
        )


def _size(look: Inspection, params: list[int]) -> int:
    return sum(prod(look.params[at].shape) for at in params)


def _fixed_models(look: Inspection) -> tuple[str, ...]:
    """Prefixes of the further models that are in eval mode, as the network of a perceptual loss."""
    updates = look.usage.updates
    held = [look.params[at].address for at, update in updates.items() if update.optimizer]
    # A model that is no part of the traced one is named after its class.
    prefixes = (
        f"{module.address}."
        for module in look.document.modules
        if module.address.startswith(module.type) and not module.training
    )
    return tuple(it for it in prefixes if held and not any(name.startswith(it) for name in held))


def _without_backward(look: Inspection) -> list[int]:
    """The weights that ran before a step for which nothing had a gradient."""
    updates = look.usage.updates
    if look.document.backward or any(it.had_gradient or it.changed for it in updates.values()):
        return []
    return [
        at
        for at, update in updates.items()
        if update.optimizer
        if any(user < look.usage.steps[-1] for user in look.recording.users_of[at][:1])
    ]


def _has_gradient(look: Inspection, index: int, update: Update) -> bool:
    """A `.grad` that is left over from before the capture does not count."""
    if look.document.backward is None:
        return update.pushed > 0 and bool(look.recording.users_of[index])
    grad = look.params[index].grad
    return grad is not None and grad.norm != 0


def _were_cleared(look: Inspection, held: dict[int, Update]) -> bool:
    backward = look.document.backward
    if backward is None or min(backward.seeds, default=len(look.ops)) >= look.usage.steps[-1]:
        return False
    # A sample may miss the few rows of an embedding that have a gradient.
    sure = any(
        not update.had_gradient or len(look.params[at].shape) < 2 for at, update in held.items()
    )
    return sure and not any(update.pushed for update in held.values())


def _rounded_away(look: Inspection, held: dict[int, Update]) -> list[int]:
    pushed = {
        at: update
        for at, update in held.items()
        if update.pushed and update.rate != 0 and not update.scheduled_low
    }
    matrices = [it for at, it in pushed.items() if len(look.params[at].shape) > 1]
    usual = max((it.gradient or 0 for it in matrices or pushed.values()), default=0)
    telling = [at for at, it in pushed.items() if (it.gradient or 0) >= NEGLIGIBLE * usual]
    stuck = {at for at, it in pushed.items() if it.moved <= STUCK_SHARE * it.pushed}
    if 2 * _size(look, [at for at in telling if at in stuck]) > _size(look, telling):
        return sorted(stuck)
    # In 32 bits some tensor often has too small a gradient for one step, which is no harm.
    return [
        at
        for at in telling
        if "16" in look.params[at].dtype and not pushed[at].moved and pushed[at].pushed >= 8
    ]
