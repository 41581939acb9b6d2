"""A row's result moves when only other rows of the input change.

Batch norm in training is held still, since it mixes rows by design. A result with two axes of rows,
such as a matrix of similarities, may depend on both of its rows.
"""

from torchlens_nb.rules.registry import define

RULE = define(
    "batch_leak",
    "experiment",
    "One row of the batch depends on another",
    "check the axis that this works along",
    order=5,
)
