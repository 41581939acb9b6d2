"""The actions that come with the package.

Each takes `at`, anything that can index the value, such as `np.s_[:, 9]`, to change only that part.
"""

from collections.abc import Callable
from typing import Any

import torch

from torchlens_nb.capture.interventions import Action, PlacedAction, ValuePlace
from torchlens_nb.errors import UsageError, warn
from torchlens_nb.records.recording import Recording


def zero_ablate(*, at: Any = None) -> Action:
    """The action that sets cells to zero."""
    return _action("zero_ablate", at, lambda tensor, part, place: part.clone().zero_())


def scale(factor: Any, *, at: Any = None) -> Action:
    """The action that multiplies by `factor`."""
    return _action("scale", at, lambda tensor, part, place: part * factor)


def add(vector: Any, *, at: Any = None) -> Action:
    """The action that adds `vector`, broadcast to fit."""
    vector = getattr(vector, "out", vector)
    return _action(
        "add", at, lambda tensor, part, place: part + _fitted("add", vector, tensor, part, at)
    )


def mean_ablate(*, dim: int | tuple[int, ...] = 0, at: Any = None) -> Action:
    """The action that sets cells to the value's own mean along `dim`, by default its batch."""

    def mean(tensor: torch.Tensor, part: torch.Tensor, place: ValuePlace | None) -> torch.Tensor:
        means = tensor.mean(dim, keepdim=True)
        if means.shape == tensor.shape:
            warn(
                "mean_of_one",
                f"mean_ablate changes nothing, because axis {dim} has length 1; give a larger "
                "batch, or other axes as in dim=(0, 1)",
            )
        return _part(means.expand_as(tensor), at)

    return _action("mean_ablate", at, mean)


def replace_with(value: Any, *, at: Any = None) -> Action:
    """The action that puts `value`, broadcast to fit, in the op's place.

    It may be an op of another trace, or that trace, which then gives each site its own value.
    """
    value = getattr(value, "out", value)
    source = getattr(value, "recording", None)

    def replacement(
        tensor: torch.Tensor, part: torch.Tensor, place: ValuePlace | None
    ) -> torch.Tensor:
        if source is None:
            return _fitted("replace_with", value, tensor, part, at)
        # The other run may be of another length, so its own `at` is taken, as its last position.
        return _fitted("replace_with", _part(_value_at(source, place), at), part, part, None)

    return _action("replace_with", at, replacement)


def _action(
    name: str,
    at: Any,
    new_part: Callable[[torch.Tensor, torch.Tensor, ValuePlace | None], torch.Tensor],
) -> Action:
    def change(tensor: torch.Tensor, place: ValuePlace | None) -> torch.Tensor:
        # Writing into a copy keeps even a constant in the autograd graph.
        changed, new = tensor.clone(), new_part(tensor, _part(tensor, at), place)
        if at is None:
            return changed.copy_(new)
        changed[at] = new.to(tensor)
        return changed

    return PlacedAction(name, change)


def _part(tensor: torch.Tensor, at: Any) -> torch.Tensor:
    try:
        return tensor if at is None else tensor[at]
    except (IndexError, TypeError) as error:
        raise UsageError(
            f"at={at!r} does not index a value of shape {list(tensor.shape)}: {error}"
        ) from error


def _fitted(
    name: str, value: Any, whole: torch.Tensor, part: torch.Tensor, at: Any
) -> torch.Tensor:
    """The value in the shape of the part. One in the shape of the whole gives its own part."""
    given = torch.as_tensor(value, dtype=whole.dtype, device=whole.device)
    try:
        return _part(given, at) if given.shape == whole.shape else given.expand_as(part)
    except RuntimeError as error:
        raise UsageError(
            f"{name}: shape {list(given.shape)} does not fit {list(part.shape)}"
        ) from error


def _value_at(source: Recording, place: ValuePlace | None) -> torch.Tensor:
    if place is None:
        raise UsageError("replace_with(trace) works only as the action of tl.when or tl.sweep")
    index = source.memo(_ops_by_place).get(_without_position_in_run(place))
    if index is None:
        raise UsageError(f"replace_with: the other trace does not have {place}")
    return source.slot("op", index).get(f"in the other trace, {place}")


def _without_position_in_run(place: ValuePlace) -> ValuePlace:
    """The last number of a label moves when an intervention adds an op before it."""
    is_numbered = place.kind == "op" and not place.name.startswith(("input_", "output_"))
    return place._replace(name=place.name.rpartition("_")[0]) if is_numbered else place


def _ops_by_place(recording: Recording) -> dict[ValuePlace, int]:
    document = recording.document
    found = {_without_position_in_run(ValuePlace.of_op(op)): op.index for op in document.ops}
    for call in document.calls:
        address = document.modules[call.module].address
        for position, index in enumerate(call.outputs):
            found[ValuePlace("output", address, call.number, position)] = index
        for first in call.inputs[:1]:
            ops = (document.ops[at] for at in range(call.start, call.stop))
            read = next((arg for op in ops for arg in op.args if arg.op == first), None)
            # After a write through another view, no op holds the value that the module got.
            if read is None or not read.writes:
                found[ValuePlace("input", address, call.number)] = first
    return found
