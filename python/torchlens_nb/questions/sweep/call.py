"""`sweep`."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn

from torchlens_nb.capture.interventions import Action, check_action
from torchlens_nb.errors import UsageError, warn
from torchlens_nb.export.files import progress
from torchlens_nb.questions.sweep.grid import Grid
from torchlens_nb.questions.sweep.result import Sweep
from torchlens_nb.questions.sweep.sweeping import Sweeper
from torchlens_nb.questions.sweep.visiting import Runner, SiteNames
from torchlens_nb.records.wording import counted
from torchlens_nb.results.tracing import checked_call, root_module


def sweep(
    model: Callable[..., Any],
    /,
    *args: Any,
    sites: SiteNames,
    action: Action,
    metric: Callable[[Any], Any],
    over: int | None = None,
    batch_dim: int | None = None,
    tokens: Iterable[object] | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Sweep:
    """Apply `action` at each site in turn, and measure `model(*args, **kwargs)` each time.

    sites: a selector, or an address or class as `tl.module` takes, or a list of those.
    metric: from the output to one number for each row of the batch. Their mean is the result.
    over: an axis of the sites' values, to change one index of it at a time.
    batch_dim: the batch axis of the inputs, along which tries are then stacked to save time.
    tokens: a label or an id for each index of `over`. A tensor goes to the model instead if that
        still lacks an argument of this name.

    The model, its inputs and the random state are left as they were. After Ctrl-C it returns what
    is done.
    """
    __tracebackhide__ = True
    if _is_for_model(tokens, model, args):
        kwargs["tokens"], tokens = tokens, None
    kwargs = checked_call("sweep", model, kwargs, input_kwargs)
    labels = None if tokens is None else _labels(tokens)
    check_action(action)
    if not callable(metric):
        raise UsageError(f"metric is a function of the model's output, not {metric!r}")
    for name, axis in (("over", over), ("batch_dim", batch_dim)):
        if axis is not None and type(axis) is not int:
            raise UsageError(f"{name} is the number of an axis, not {axis!r}")
    root = root_module(model)
    sweeper = Sweeper(Runner(model, root, sites), model, (args, kwargs), action, metric, over)

    row_of = {place: row for row, place in enumerate(sweeper.keys)}
    width = max(((one.part or 0) + 1 for one in sweeper.tries), default=0)
    if labels is not None and (over is None or len(labels) != width):
        wanted = "that needs over=" if over is None else f"axis {over} has length {width}"
        raise UsageError(f"tokens has {counted(len(labels), 'label')}, but {wanted}")
    cells: list[list[str | None]] = [[None] * width for _ in row_of]
    results = sweeper.results(batch_dim)
    with suppress(KeyboardInterrupt):
        for _ in progress([] if sweeper.unrepeatable else sweeper.tries, "Sweeping", "try"):
            one, result = next(results)
            cells[row_of[one.place]][one.part or 0] = repr(result)

    grid = Grid(
        action=getattr(action, "__name__", type(action).__name__),
        sites=list(sweeper.keys.values()),
        over=over,
        tokens=labels,
        dtype="float64" if sweeper.dtype is torch.float64 else "float32",
        cells=cells,
        baseline_text=repr(sweeper.baseline),
        planned=len(sweeper.tries),
        alone=sweeper.alone,
        obstacle=sweeper.obstacle,
        unrepeatable=sweeper.unrepeatable,
    )
    for code, text in grid.warnings.items():
        warn(code, text)
    return Sweep(grid)


def _is_for_model(tokens: object, model: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether it is a tensor, and the model has an unfilled argument of that name."""
    if isinstance(tokens, torch.Tensor):
        with suppress(TypeError, ValueError):
            signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
            unfilled = signature.parameters.keys() - signature.bind_partial(*args).arguments
            return "tokens" in unfilled
    return False


def _labels(tokens: Iterable[object]) -> list[str]:
    if isinstance(tokens, torch.Tensor | np.ndarray):
        if prod(tokens.shape[:-1]) != 1 or not tokens.shape:
            raise UsageError(
                f"tokens labels each index of over, and has shape {list(tokens.shape)}; give one "
                "row, or pass the model's own `tokens` in input_kwargs"
            )
        tokens = tokens.flatten().tolist()
    return [str(it.item() if isinstance(it, torch.Tensor) else it) for it in tokens]
