"""The registry of rules. A rule is a function from an `Inspection` to findings with its code.

Causes come before their symptoms, which is the order in which findings are shown.
"""

from torchlens_nb.rules.cuts import no_gradient
from torchlens_nb.rules.depth import exploding, vanishing_gradient
from torchlens_nb.rules.inspection import Rule
from torchlens_nb.rules.losses import broadcast, double_softmax
from torchlens_nb.rules.modules import train_mode, unregistered
from torchlens_nb.rules.overflow import near_overflow
from torchlens_nb.rules.units import dead_units
from torchlens_nb.rules.updates import not_updated

RULES: dict[str, Rule] = {
    "unregistered": unregistered,
    "double_softmax": double_softmax,
    "broadcast": broadcast,
    "train_mode": train_mode,
    "no_gradient": no_gradient,
    "exploding": exploding,
    "vanishing_gradient": vanishing_gradient,
    "near_overflow": near_overflow,
    "dead_units": dead_units,
    "not_updated": not_updated,
}
# These take more than one trace: `tl.check` finds the first, and `tl.watch` the second.
LEAK_CODES = ("batch_leak", "future_leak", "padding_leak")
RUN_CODES = ("growing", "never_zeroed", "steps_skipped")
CODES = (*LEAK_CODES, *RULES, *RUN_CODES)
