"""A real position or a pooled result moves with what the padding holds, or with how much there is.

A mask that the model makes from its input, such as `ids != 0`, is held still.
"""

from torchlens_nb.rules.registry import define

RULE = define(
    "padding_leak",
    "experiment",
    "Padding affects real results",
    "leave the padded positions out of this, with the mask",
    order=5,
)
