"""The rule `exploding`: sizes grow layer by layer, so the first update wrecks the weights."""

from collections.abc import Iterator

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.rules.depth import activation_sizes, climb_finding, gradient_sizes, steepest_climb
from torchlens_nb.rules.inspection import Inspection
from torchlens_nb.rules.registry import define

RULE = define(
    "exploding",
    "trace",
    "Activations or gradients explode with depth",
    "add normalisation, or initialise with a smaller gain",
    order=60,
)


@RULE.implement
def exploding(look: Inspection) -> Iterator[FindingRecord]:
    look.require_magnitudes()
    if climb := steepest_climb(look, activation_sizes(look), forward=True):
        what = "Activations explode with depth"
        yield climb_finding(look, RULE, what, "The largest", climb, True)
    elif climb := steepest_climb(look, gradient_sizes(look), forward=False):
        what = "The gradient explodes on its way back"
        yield climb_finding(look, RULE, what, "Its norm", climb, True)
