"""`collect`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch

from torchlens_nb.capture.interventions import ValuePlace
from torchlens_nb.errors import UsageError
from torchlens_nb.export.files import PathLike, progress
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.questions.sweep.collected import BatchFiles
from torchlens_nb.questions.sweep.reducing import REDUCTIONS, Reducer
from torchlens_nb.questions.sweep.visiting import Runner, SiteNames
from torchlens_nb.results.tracing import checked_call, root_module

Reduce = Callable[[torch.Tensor], torch.Tensor] | Literal["mean", "last_token"] | None
Batch = dict[str, torch.Tensor]


def collect(
    model: Callable[..., Any],
    batches: Iterable[Any],
    sites: SiteNames,
    *,
    reduce: Reduce = None,
    path: PathLike | None = None,
) -> Mapping[str, torch.Tensor]:
    """The values at each site over all the batches, on the CPU and joined along the first axis.

    batches: each is a tensor, a tuple of arguments or a dict of keywords for the model.
    sites: a selector, or an address or class as `tl.module` takes, or a list of those.
    reduce: a function of each value, or "mean" or "last_token" of the tokens that are not padding.
    path: a safetensors file to stream to. After an error or Ctrl-C it is left as it was, and the
        finished batches are beside it, in `<name>.partial.safetensors`.
    """
    __tracebackhide__ = True
    checked_call("collect", model, {}, None)
    if not (reduce is None or callable(reduce) or reduce in list(REDUCTIONS)):
        raise UsageError(f'reduce is a function, "mean" or "last_token", not {reduce!r}')
    if isinstance(batches, torch.Tensor | Mapping | str) or not _is_iterable(batches):
        raise UsageError(
            f"batches is an iterable of batches, not a {type(batches).__name__}; put a single "
            "batch in a list, or cut a tensor with .split(size)"
        )
    results = _results(model, Runner(model, root_module(model), sites), batches, reduce)
    if path is None:
        done = list(results)
        return {key: torch.cat([batch.pop(key) for batch in done]) for key in list(done[0])}
    files = BatchFiles(path)
    try:
        for batch in results:
            with interrupts.deferred():
                files.append(batch)
    except BaseException as error:
        if files.join(is_partial=True):
            error.add_note(f"The finished batches are in {files.path}.")
        raise
    return files.join()


def _is_iterable(batches: object) -> bool:
    return isinstance(batches, Iterable) or hasattr(batches, "__getitem__")


def _results(
    model: Callable[..., Any], runner: Runner, batches: Iterable[Any], reduce: Reduce
) -> Iterator[Batch]:
    __tracebackhide__ = True
    keys: dict[ValuePlace, str] = {}
    forms: dict[ValuePlace, str] = {}
    reducer = Reducer(reduce, model, runner) if isinstance(reduce, str) else reduce
    for number, batch in enumerate(progress(batches, "Collecting", "batch")):
        values = _values_of(runner, batch, reducer)
        keys = keys or runner.keys_of(list(values))
        if differing := values.keys() ^ keys.keys():
            raise UsageError(f"only one of batch 0 and batch {number} has {differing.pop()}")
        for place, value in values.items():
            form = f"{value.dtype} {list(value.shape[1:])}".removeprefix("torch.")
            if forms.setdefault(place, form) != form:
                raise UsageError(
                    f"{keys[place]!r} is ragged: each row is {forms[place]} in batch 0 and {form} "
                    f'in batch {number}; pad the batches to one size, or give reduce="mean", '
                    '"last_token" or a function that leaves one shape'
                )
        yield {key: values[place] for place, key in keys.items()}
    if not keys:
        raise UsageError("batches is empty; an iterator that was used before has nothing left")


def _values_of(
    runner: Runner, batch: Any, reduce: Reducer | Callable[[torch.Tensor], torch.Tensor] | None
) -> dict[ValuePlace, torch.Tensor]:
    __tracebackhide__ = True
    args, kwargs = (), {}
    if isinstance(batch, Mapping):
        kwargs = dict(batch)
    else:
        args = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    if isinstance(reduce, Reducer):
        reduce.begin(args, kwargs)
    values: dict[ValuePlace, torch.Tensor] = {}

    def keep(tensor: torch.Tensor, place: ValuePlace) -> torch.Tensor:
        value = tensor
        if isinstance(reduce, Reducer):
            value = reduce.apply(tensor, place)
        # The function gets a copy, so it may write in place without reaching the model.
        elif reduce is not None and not isinstance(value := reduce(tensor.clone()), torch.Tensor):
            raise UsageError(f"reduce returned a {type(value).__name__} at {place}, not a tensor")
        # A view would keep all of its base alive, and the model may yet write to the original.
        values[place] = torch.atleast_1d(value.detach()).to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
        return tensor

    try:
        runner.run(args, kwargs, keep)
    except TypeError as error:
        if len(args) > 1:
            error.add_note(
                f"The model got the {len(args)} items of a batch as its arguments. To leave out "
                "labels, give tl.collect (batch[0] for batch in batches)."
            )
        raise
    return values
