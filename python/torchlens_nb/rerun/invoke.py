"""Makes a recorded call again, on other tensors, without changing anything outside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import UnionType
from typing import Any

import torch

from torchlens_nb.internals.torch_private import without_autocast
from torchlens_nb.ops.functions import describe
from torchlens_nb.records.recording import Invocation, Operand
from torchlens_nb.records.schema import Geometry, Write

RandomSource = torch.Generator | torch.device


def random_state(source: RandomSource) -> torch.Tensor:
    if isinstance(source, torch.Generator):
        return source.get_state()
    state: torch.Tensor = torch.get_device_module(source).get_rng_state(source)
    return state


def set_random_state(source: RandomSource, state: torch.Tensor) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(state)
    else:
        torch.get_device_module(source).set_rng_state(state, source)


@contextmanager
def _drawing_from(source: RandomSource, state: torch.Tensor) -> Iterator[None]:
    current = random_state(source)
    set_random_state(source, state)
    try:
        yield
    finally:
        set_random_state(source, current)


def substitute(value: Any, change: Callable[[Any], Any], kind: type | UnionType) -> Any:
    """The arguments with `change` applied to every instance of `kind` in them."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(substitute(item, change, kind) for item in value)
    if type(value) is dict:
        return {key: substitute(item, change, kind) for key, item in value.items()}
    if type(value) is slice:
        return slice(*substitute((value.start, value.stop, value.step), change, kind))
    return value


def bind(
    invocation: Invocation, operand: Callable[[int], torch.Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call's arguments, with `operand(position)` for each tensor."""
    arguments = (invocation.args, invocation.kwargs)
    args, kwargs = substitute(arguments, lambda marker: operand(marker.position), Operand)
    return args, kwargs


def results_of(returned: object, written: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensor results of a call: what it returned, and then what else it filled."""
    results = _flatten(returned)
    seen = {id(tensor) for tensor in results}
    return results + [tensor for tensor in written if id(tensor) not in seen]


def _flatten(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _flatten(item)]
    return []


def invoke(invocation: Invocation, operand: Callable[[int], torch.Tensor]) -> list[torch.Tensor]:
    """The results of the call on these operands. Those that it would write are copied first."""
    function = describe(invocation.func)
    args, kwargs = bind(invocation, operand)
    targets = function.written(args, kwargs) + function.side_written(args, kwargs)
    if copies := {id(tensor): tensor.clone() for tensor in targets}:
        args, kwargs = substitute((args, kwargs), lambda t: copies.get(id(t), t), torch.Tensor)
    with ExitStack() as stack:
        # On other values, a call that drew no random numbers may draw some, as `rrelu` does.
        stack.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        if invocation.random:
            stack.enter_context(_drawing_from(*invocation.random))
        if invocation.autocast:
            stack.enter_context(torch.autocast(*invocation.autocast, cache_enabled=False))
        else:
            stack.enter_context(without_autocast())
        return results_of(invocation.func(*args, **kwargs), function.written(args, kwargs))


def extent(geometry: Geometry) -> int:
    """One past the last element of the storage that the tensor touches."""
    steps = zip(geometry.shape, geometry.stride, strict=True)
    return geometry.offset + sum(max(size - 1, 0) * stride for size, stride in steps) + 1


def overlay(base: torch.Tensor, write: Write, written: torch.Tensor) -> torch.Tensor:
    """What a reader of `base` sees once `written` has gone through another view of its memory."""
    size = max(extent(write.reader), extent(write.target))
    cells = torch.arange(size, device=base.device)
    reader, target = (
        cells.as_strided(view.shape, view.stride, view.offset)
        for view in (write.reader, write.target)
    )
    origin = torch.full_like(cells, -1)
    origin[target.flatten()] = torch.arange(target.numel(), device=base.device)
    origin = origin[reader]
    return torch.where(origin >= 0, written.flatten()[origin.clamp(min=0)], base)
