"""The rule `growing`: a layer's weights, outputs or gradients grow at a rate that does not slow.

That ends in an overflow. A model that learns from small weights also grows a few times over, but
ever more slowly. So modest growth counts only when it is even and fast, and growth that healthy
training does not reach counts when it is roughly even. Modest growth from the very first step is
left alone if the loss has halved, since a short run may end before that growth has slowed.
"""

from collections.abc import Iterator

import numpy as np

from torchlens_nb.analysis.trends import Growth, by_onset, growths, layer_name
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import QUANTITY_NAMES, History, Quantity
from torchlens_nb.rules.registry import define

RULE = define(
    "growing",
    "run",
    "A layer grows steadily and is not slowing",
    "lower the learning rate, add weight decay, or normalise what the layer puts out",
    order=70,
)

ALARMING: dict[Quantity, float] = {"weight_norm": 4, "activation": 10, "grad_norm": 100}
# Short of so many times that factor, it must also be even, and double within so many steps.
BEYOND_DOUBT, FAST_DOUBLING = 5, 40
# The latest rate over the greatest. A value that climbs towards a new target, as a Q-value does
# once rewards arrive, keeps about a third of its rate, and noise can double that.
ROUGHLY_EVEN, EVEN = 0.75, 0.9


def growing(history: History) -> Iterator[FindingRecord]:
    last = int(history.last_steps.max(initial=0))
    losses = history.loss[np.isfinite(history.loss)]
    has_learnt = bool(len(losses)) and abs(np.median(losses[-5:])) < losses[0] / 2
    found = by_onset(it for it in growths(history, last, ALARMING) if _is_alarming(it, has_learnt))
    if not found:
        return
    # What follows a growing layer grows with it, so the first stands for all.
    growth, others = found[0], len(found) - 1
    yield RULE.finding(
        f"The {QUANTITY_NAMES[growth.quantity]} of a layer grows steadily and is not slowing",
        place=layer_name(growth.layer, growth.layer_type),
        evidence=f"It went from {growth.before:.3g} at step {growth.since:,} to {growth.after:.3g} "
        f"at step {growth.until:,}, doubling every {growth.doubling_steps:.3g} steps"
        + (f"; others like it: {others:,}" if others else ""),
        numbers={"since_step": growth.since, "factor": growth.factor},
        module=growth.layer,
        step=growth.since,
    )


def _is_alarming(growth: Growth, has_learnt: bool) -> bool:
    if growth.factor >= ALARMING[growth.quantity] * BEYOND_DOUBT:
        return growth.evenness > ROUGHLY_EVEN
    if has_learnt and growth.since == 0:
        return False
    return growth.evenness > EVEN and growth.doubling_steps <= FAST_DOUBLING
