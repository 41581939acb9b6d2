"""Lines two runs up, and finds the first step at which they part."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from torchlens_nb.questions.compare.values import Tolerance
from torchlens_nb.records.history import QUANTITIES, QUANTITY_NAMES, History
from torchlens_nb.records.run import RunState
from torchlens_nb.records.step_prints import StepPrint, StepPrints
from torchlens_nb.records.wording import listed

RunCause = Literal[
    "weights", "data", "random_state", "learning_rate", "optimizer_state", "arithmetic"
]
_NAMES = {
    "weights": "the weights",
    "optimizer_state": "the optimizer's state",
    "learning_rate": "the learning rate",
    "data": "the batch",
    "random_state": "the random state",
    "loss": "the loss",
    "gradients": "the gradients",
}


@dataclass
class Parting:
    """Steps are counted in `before`."""

    evidence: Literal["fingerprints", "histories"]
    # The step of `before` at which `after` begins. It is negative if `before` is the resumed one.
    offset: int = 0
    # How many steps were compared.
    compared: int = 0
    first_step: int | None = None
    cause: RunCause | None = None
    # What differs at that step, and what does not.
    differing: str = ""
    same: str = ""
    notices: list[str] = field(default_factory=list)


def find_parting(before: RunState, after: RunState, tolerance: Tolerance) -> Parting:
    sides = {"before": before, "after": after}
    if lacking := [name for name, state in sides.items() if not len(state.prints)]:
        losses = [np.nan_to_num(state.history.loss).astype(np.float32) for state in sides.values()]
        steps = [state.history.first_steps for state in sides.values()]
        found = _by_histories(before.history, after.history, _offset(steps, losses), tolerance)
        found.notices.append(
            f"No fingerprints were kept of {' and '.join(lacking)}, so the runs are compared by "
            "their histories, which do not tell the cause."
        )
        return found
    exact = _by_fingerprints(before.prints, after.prints)
    if tolerance.is_default or exact.first_step is None:
        return exact
    found = _by_histories(before.history, after.history, exact.offset, tolerance)
    found.notices.append(
        "With a tolerance, the runs are compared by their histories. "
        f"They stop being identical at step {exact.first_step:,}, in {exact.differing}."
    )
    found.cause = exact.cause if found.first_step is not None else None
    return found


def _by_fingerprints(before: StepPrints, after: StepPrints) -> Parting:
    steps = [prints["step"].astype(np.int64) for prints in (before, after)]
    found = Parting("fingerprints", _offset_by_weights(before, after, steps))
    shared, old, new = np.intersect1d(steps[0], steps[1] + found.offset, return_indices=True)
    known, differs = {}, {}
    for name in StepPrint._fields[1:]:
        was, now = before[name][old], after[name][new]
        known[name] = (was != 0) & (now != 0)
        differs[name] = known[name] & (was != now)
    results = differs["loss"] | differs["gradients"]
    has_results = known["loss"] | known["gradients"]
    found.compared = int((has_results | known["weights"]).sum())
    # A difference counts when it has an effect, or when the runs do not show whether it has.
    update_matters = np.append((differs["weights"] | results | ~known["weights"])[1:], True)
    drew_in_vain = np.cumsum(differs["random_state"]) > differs["random_state"]
    causes: dict[RunCause, NDArray[np.bool_]] = {
        "weights": differs["weights"],
        "data": differs["data"] & (results | ~has_results),
        "random_state": differs["random_state"] & results & ~drew_in_vain,
        "learning_rate": differs["learning_rate"] & update_matters,
        "optimizer_state": differs["optimizer_state"] & update_matters,
        "arithmetic": results,
    }
    parted = np.flatnonzero(np.any([*causes.values()], axis=0))
    at = int(parted[0]) if len(parted) else len(shared)
    if idle := [_NAMES[name] for name in _NAMES if differs[name][:at].any()]:
        found.notices.append(f"Some steps differ in {listed(idle)}, to no effect.")
    if unknown := [_NAMES[name] for name in _NAMES if not known[name][: at + 1].all()]:
        found.notices.append(f"Some steps have no fingerprint of {listed(unknown, 7)}.")
    if at == len(shared):
        return found
    found.first_step = int(shared[at])
    found.cause = next(cause for cause, holds in causes.items() if holds[at])
    found.differing = listed((_NAMES[name] for name in _NAMES if differs[name][at]), 7)
    found.same = listed((_NAMES[n] for n in _NAMES if known[n][at] and not differs[n][at]), 7)
    if found.cause == "arithmetic" and not (known["weights"][at] and known["data"][at]):
        found.cause = None
    if at and shared[at - 1] + 1 < shared[at]:
        found.notices.append(
            f"The steps after {shared[at - 1]:,} were not kept, so they may have parted there."
        )
    for name in ("data", "learning_rate"):
        if not differs[name][at] and differs[name][at:].any():
            later = shared[at + differs[name][at:].argmax()]
            found.notices.append(f"From step {later:,} on, {_NAMES[name]} differs too.")
    return found


def _offset_by_weights(before: StepPrints, after: StepPrints, steps: list[NDArray[Any]]) -> int:
    """Weights stay as they are over a skipped step, so the rest of the fingerprint breaks ties."""
    options = []
    for whole, resumed, own, sign in ((before, after, steps, 1), (after, before, steps[::-1], -1)):
        likeness = sum(whole[name] == resumed[name][0] for name in ("data", "optimizer_state"))
        rows = np.flatnonzero((whole["weights"] == resumed["weights"][0]) & (whole["weights"] != 0))
        options += [(-np.take(likeness, r), r, sign * int(own[0][r] - own[1][0])) for r in rows]
    # A run that was resumed from the wrong weights may still have gone on with the right batches.
    return min(options)[2] if options else _offset(steps, [before["data"], after["data"]])


def _offset(steps: list[NDArray[Any]], marks: list[NDArray[Any]]) -> int:
    """Where one run has the first two marks of the other in a row. Zero is no mark."""
    for (whole, resumed), own, sign in ((marks, steps[0], 1), (marks[::-1], steps[1], -1)):
        if len(resumed) > 1 and resumed[:2].all():
            for row in np.flatnonzero((whole[:-1] == resumed[0]) & (whole[1:] == resumed[1]))[:1]:
                return sign * int(own[row])
    return 0


def _by_histories(before: History, after: History, offset: int, tolerance: Tolerance) -> Parting:
    found = Parting("histories", offset)
    old_rows = {span: row for row, span in enumerate(_spans(before, 0))}
    layers = [layer for layer in after.layers if layer in before.layers]
    names = ["the loss", *(f"the {QUANTITY_NAMES[q]} of {at}" for q in QUANTITIES for at in layers)]
    old, new = (_table(history, layers) for history in (before, after))
    for now, (first, last) in zip(new, _spans(after, offset), strict=True):
        if (first, last) not in old_rows:
            continue
        was = old[old_rows[first, last]]
        # NaN stands for what was not measured.
        measured = ~(np.isnan(was) | np.isnan(now))
        found.compared += (last - first + 1) * bool(measured.any())
        near = np.isclose(now, was, tolerance.rtol or 0.0, tolerance.atol or 0.0)
        for at in np.flatnonzero(measured & ~near)[:1]:
            found.first_step = first
            found.differing = f"{names[at]}: {was[at]:.8g} in before and {now[at]:.8g} in after"
            if first < last:
                found.notices.append(f"Steps {first:,} to {last:,} are kept as one.")
            return found
    both = min(before.last_steps.max(initial=-1), after.last_steps.max(initial=-1) + offset)
    if (left := both + 1 - max(offset, 0) - found.compared) > 0:
        found.notices.append(f"The histories do not keep {left:,} of their shared steps alike.")
    return found


def _table(history: History, layers: list[str]) -> NDArray[np.float32]:
    """In float32, which is all that some files have of the loss."""
    columns = [history.layers.index(layer) for layer in layers]
    parts = [history.loss[:, None], *(history[quantity][:, columns] for quantity in QUANTITIES)]
    with np.errstate(over="ignore"):
        return np.concatenate(parts, 1, dtype=np.float32)


def _spans(history: History, offset: int) -> list[tuple[int, int]]:
    firsts, lasts = history.first_steps + offset, history.last_steps + offset
    return [*zip(firsts.tolist(), lasts.tolist(), strict=True)]
