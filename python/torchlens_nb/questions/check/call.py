"""`tl.check`: a trace whose findings also cover what must not depend on what."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.questions.check.by_design import batch_statistics, held_masks, held_statistics
from torchlens_nb.questions.check.fixed_statistics import FixedStatistics
from torchlens_nb.questions.check.probes import Plan
from torchlens_nb.questions.check.search import LeakSearch
from torchlens_nb.records.findings import RuleResult
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Notice
from torchlens_nb.rerun.attributes import SavedAttributes
from torchlens_nb.results.trace import Trace
from torchlens_nb.results.tracing import trace
from torchlens_nb.rules.inspection import CannotCheck, Inspection
from torchlens_nb.tensors.containers import find_inputs, find_tensors

_RESTORING = CaptureOptions(restore_state=True)


def check(
    model: Callable[..., Any],
    /,
    *args: Any,
    batch_dim: int | None = 0,
    causal_dim: int | None = None,
    padding: torch.Tensor | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Trace:
    """Trace `model(*args, **kwargs)`, and run it a few more times to look for leaks.

    batch_dim: the input's axis of rows, none of which may depend on another; None if it has none.
    causal_dim: the input's axis of positions, none of which may depend on a later one.
    padding: by row and position, true where padded. No real result may depend on those cells.
    input_kwargs: keywords for the model whose names clash with these four.

    The model, its inputs and the random state are left as they were.
    """
    __tracebackhide__ = True
    if not callable(model) or isinstance(model, type):
        raise UsageError(f"tl.check takes a module or a function, not {type(model).__name__}")
    if not isinstance(input_kwargs, Mapping | None):
        raise UsageError(f"input_kwargs is a dict, not a {type(input_kwargs).__name__}")
    if twice := sorted(kwargs.keys() & (input_kwargs or {}).keys()):
        raise UsageError(f"given both as a keyword and in input_kwargs: {', '.join(twice)}")
    kwargs = {**kwargs, **(input_kwargs or {})}
    target = model.func if isinstance(model, functools.partial) else model
    owner = getattr(target, "__self__", target)
    decodes_labels = getattr(getattr(owner, "config", None), "is_encoder_decoder", False) is True
    inputs = find_inputs(model.forward if isinstance(model, nn.Module) else model, args, kwargs)
    plan = Plan(inputs, batch_dim, causal_dim, padding, decodes_labels)

    def run(func: Callable[..., Any], replaced: Mapping[int, torch.Tensor], **more: Any) -> Trace:
        __tracebackhide__ = True
        own_args, own_kwargs = _copied(args, kwargs, replaced)
        with SavedAttributes(owner) as saved:
            log = trace(func, *own_args, input_kwargs=own_kwargs, options=_RESTORING, **more)
            saved.restore_parameters(log.recording)
        return log

    log = run(model, {})
    document = log.recording.document
    document.surveyed = _search(log.recording, plan, model, run)
    document.notices += [
        Notice("leak_not_checked", f"Not checked: {code} ({result.not_checked}).")
        for code, result in document.surveyed.items()
        if result.not_checked
    ]
    return log


def _search(
    recording: Recording, plan: Plan, model: Callable[..., Any], run: Callable[..., Trace]
) -> dict[str, RuleResult]:
    look = Inspection(recording, None)
    masks, written_out = held_masks(look), held_statistics(look)
    try:
        statistics = batch_statistics(look)
    except ValueUnavailableError:
        unsaved = RuleResult((), "the values did not fit in memory; use a smaller input")
        return dict.fromkeys(plan.asked, unsaved)

    def with_fixed_statistics(*args: Any, **kwargs: Any) -> Any:
        with FixedStatistics(statistics):
            return model(*args, **kwargs)

    def rerun(replaced: Mapping[int, torch.Tensor], hold_masks: bool) -> Recording:
        held = [*masks, *written_out] if hold_masks else written_out
        try:
            func = with_fixed_statistics if any(statistics) else model
            return run(func, replaced, intervene=held).recording
        except Exception as error:
            raise CannotCheck(
                f"the model raised {type(error).__name__} on changed inputs"
            ) from None

    return LeakSearch(look, plan, rerun, any(statistics), bool(masks)).results()


def _copied(
    args: tuple[Any, ...], kwargs: dict[str, Any], replaced: Mapping[int, torch.Tensor]
) -> tuple[list[Any], dict[str, Any]]:
    """Arguments for one run, since a model may write to its inputs or add to a cache among them."""
    memo: dict[int, Any] = {
        id(tensor): tensor
        if isinstance(tensor, nn.Parameter)
        else tensor.detach().clone().requires_grad_(tensor.requires_grad)
        for _, tensor in find_tensors((args, kwargs))
    }
    memo.update(replaced)

    def fresh(value: Any) -> Any:
        has_state = isinstance(value, torch.Generator) or find_tensors(value)
        return copy.deepcopy(value, memo) if has_state else value

    return [fresh(value) for value in args], {name: fresh(it) for name, it in kwargs.items()}
