"""A position's result moves when only later positions of the input change.

Padded positions, a returned cache, an RNN's final state and an encoder may see everything.
"""

from torchlens_nb.rules.registry import define

RULE = define(
    "future_leak",
    "experiment",
    "A position depends on a later one",
    "check the axis that this works along",
    order=5,
)
