"""`sweep`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch

from torchlens_nb.capture.interventions import Action, check_action
from torchlens_nb.errors import UsageError, warn
from torchlens_nb.export.files import progress
from torchlens_nb.questions.sweep.card import Grid
from torchlens_nb.questions.sweep.result import Sweep
from torchlens_nb.questions.sweep.sweeping import Sweeper
from torchlens_nb.questions.sweep.visiting import Runner, SiteNames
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
    tokens: a label for each index of `over`. A tensor of this name goes to the model.

    After Ctrl-C it returns what is done.
    """
    __tracebackhide__ = True
    if isinstance(tokens, torch.Tensor):
        kwargs["tokens"], tokens = tokens, None
    kwargs = checked_call("sweep", model, kwargs, input_kwargs)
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
    labels = None if tokens is None else [str(token) for token in tokens]
    if labels is not None and (over is None or len(labels) != width):
        wanted = "they need over=" if over is None else f"axis {over} has length {width}"
        raise UsageError(f"there are {len(labels)} tokens, but {wanted}")
    values = torch.full((len(row_of), width), torch.nan, dtype=torch.float64)
    done = torch.zeros_like(values, dtype=torch.bool)
    results = sweeper.results(batch_dim)
    with suppress(KeyboardInterrupt):
        for _ in progress([] if sweeper.unrepeatable else sweeper.tries, "Sweeping", "try"):
            one, result = next(results)
            cell = row_of[one.place], one.part or 0
            values[cell], done[cell] = result, True

    grid = Grid(
        action=getattr(action, "__name__", type(action).__name__),
        sites=list(sweeper.keys.values()),
        over=over,
        tokens=labels,
        values=values.to(sweeper.dtype),
        done=done,
        baseline=sweeper.baseline,
        planned=len(sweeper.tries),
        alone=sweeper.alone,
        obstacle=sweeper.obstacle,
    )
    if grid.interruption:
        warn("sweep_interrupted", grid.interruption)
    if grid.obstacle:
        warn("sweep_not_stacked", grid.stacking)
    return Sweep(grid)
