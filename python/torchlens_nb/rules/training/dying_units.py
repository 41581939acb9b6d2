"""The rule `dead_units` over time: a layer that was alive has nearly no live unit left.

Half of a healthy ReLU's units may be off for a small batch, and one odd batch may turn off more.
So the share must have been below 60%, and at 90% or more in each of the last three samples.
"""

from collections.abc import Iterator

import numpy as np

from torchlens_nb.analysis.trends import layer_name
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import History
from torchlens_nb.rules.registry import define

RULE = define(
    "dead_units",
    "run",
    "Nearly all units of a layer have died during training",
    "lower the learning rate or warm it up, or use an activation such as LeakyReLU",
    order=70,
)

ALIVE, DEAD = 0.6, 0.9
DEAD_SAMPLES = 3


def dying_units(history: History) -> Iterator[FindingRecord]:
    died: list[tuple[int, int, float, float]] = []
    for position, column in enumerate(history["dead_share"].T):
        shares, steps = column[np.isfinite(column)], history.steps[np.isfinite(column)]
        alive = np.flatnonzero(shares < DEAD)
        outputs = history["activation"][np.isfinite(column), position]
        # Weights that put out nothing but zeros are fed by the layer that died.
        if np.isfinite(history["weight_norm"][:, position]).any() and not outputs[-1:].any():
            continue
        if len(alive) and shares.min() < ALIVE and len(shares) - alive[-1] > DEAD_SAMPLES:
            died.append((int(steps[alive[-1] + 1]), position, shares.min(), shares[-1]))
    if not died:
        return
    # A dead layer passes no gradient, so the layers before it seem dead as well.
    since = min(died)[0]
    _, position, least, latest = max(each for each in died if each[0] == since)
    layer, others = history.layers[position], len(died) - 1
    yield RULE.finding(
        place=layer_name(layer, history.layer_types[position]),
        evidence=f"{latest:.0%} of its units are dead, up from {least:.0%}, and have been since "
        f"step {since:,}" + (f"; others like it: {others:,}" if others else ""),
        numbers={"since_step": since, "dead_share": float(latest)},
        module=layer,
        step=since,
    )
