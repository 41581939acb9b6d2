"""The rule `vanishing_gradient`: gradients shrink layer by layer, so early layers do not learn."""

from collections import defaultdict
from collections.abc import Iterator

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.rules.depth import (
    activation_sizes,
    climb_finding,
    gradient_sizes,
    spans_enough,
    steepest_climb,
)
from torchlens_nb.rules.inspection import Inspection
from torchlens_nb.rules.registry import define

RULE = define(
    "vanishing_gradient",
    "trace",
    "The gradient vanishes on its way back",
    "add residual connections or normalisation, or initialise with a larger gain",
    order=65,
)


@RULE.implement
def vanishing_gradient(look: Inspection) -> Iterator[FindingRecord]:
    if climb := steepest_climb(look, _best_use(look, gradient_sizes(look)), forward=True):
        yield climb_finding(look, RULE, RULE.text, "Its norm", climb, False)
    elif climb := steepest_climb(look, _best_use(look, activation_sizes(look)), forward=False):
        what = "Activations vanish with depth, and with them the gradients of the weights"
        yield climb_finding(look, RULE, what, "The largest", climb, False)
    else:
        look.seeds()


def _best_use(look: Inspection, sizes: dict[int, float]) -> dict[int, float]:
    """A recurrent layer forgets its early steps, and still learns from the late ones."""
    if not spans_enough(sizes):
        return {}
    weights = {index: look.weight_of(look.ops[index]) for index in sizes}
    best: dict[int | None, float] = defaultdict(float)
    for index, weight in weights.items():
        best[weight] = max(best[weight], sizes[index])
    return {at: sizes[at] if weight is None else best[weight] for at, weight in weights.items()}
