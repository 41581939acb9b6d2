"""`tl.check`: a trace whose findings also cover what must not depend on what."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torchlens_nb.capture.actions import replace_with
from torchlens_nb.capture.interventions import Intervention
from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.questions.check.compiled.call import check_compiled
from torchlens_nb.records.findings import RuleResult
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Notice, OpRecord
from torchlens_nb.records.selectors import label
from torchlens_nb.rerun.fixed_statistics import with_statistics
from torchlens_nb.rerun.iterators import moved
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.rerun.undo import State
from torchlens_nb.results.trace import Trace
from torchlens_nb.results.tracing import checked_call, loss_function, trace
from torchlens_nb.rules.inspection import CannotCheck, Inspection
from torchlens_nb.rules.leaks import by_design
from torchlens_nb.rules.leaks.probes import Plan
from torchlens_nb.rules.leaks.search import LeakSearch
from torchlens_nb.tensors.containers import find_inputs


def check(
    model: Callable[..., Any],
    /,
    *args: Any,
    backward: bool | Callable[[Any], torch.Tensor] | None = None,
    batch_dim: int | None = 0,
    causal_dim: int | None = None,
    padding: torch.Tensor | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Trace:
    """Trace `model(*args, **kwargs)`, and run it a few more times to look for leaks.

    backward: as for `tl.trace`, so that the rules about gradients apply too.
    batch_dim: the input's axis of rows, none of which may depend on another; None if it has none.
    causal_dim: the input's axis of positions, none of which may depend on a later one.
    padding: by row and position, true where padded. No real result may depend on those cells, or on
        their number. By default it is read from an `attention_mask` or a `key_padding_mask`.
    input_kwargs: keywords for the model whose names clash with these five.

    Compiled code is also run for real, against the eager pass. The model, its inputs and the random
    state are left as they were.
    """
    __tracebackhide__ = True
    kwargs = checked_call("check", model, kwargs, input_kwargs)
    target = model.func if isinstance(model, functools.partial) else model
    owner = getattr(target, "__self__", target)
    decodes_labels = getattr(getattr(owner, "config", None), "is_encoder_decoder", False) is True
    inputs = find_inputs(model.forward if isinstance(model, nn.Module) else model, args, kwargs)
    plan = Plan(inputs, batch_dim, causal_dim, padding, decodes_labels)

    _refuse_lazy(owner)
    state = State(model, args, kwargs)

    def run(
        func: Callable[..., Any],
        replaced: Mapping[int, torch.Tensor],
        in_eval_mode: bool = False,
        **more: Any,
    ) -> Trace:
        __tracebackhide__ = True
        own_args, own_kwargs = _copied((args, kwargs), replaced)
        with state.undone():
            state.make_dropout_repeatable()
            for module in state.instances(nn.Module) if in_eval_mode else ():
                module.training = False
            return trace(func, *own_args, input_kwargs=own_kwargs, **more)

    log = run(model, {}, backward=backward)
    document = log.recording.document
    if obstacle := moved(state.positions):
        document.surveyed |= dict.fromkeys(plan.asked, RuleResult((), obstacle))
    else:
        document.surveyed |= _search(log.recording, plan, model, run)
    arguments = functools.partial(_copied, (args, kwargs), {})
    loss_of = loss_function(backward)
    document.surveyed |= check_compiled(log.recording, model, arguments, state, loss_of)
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
    masks = _held(recording, by_design.masks(look))
    written_out = _held(recording, by_design.written_out_statistics(look))
    try:
        statistics = list(by_design.batch_statistics(look).values())
    except ValueUnavailableError:
        unsaved = RuleResult((), "the values did not fit in memory; use a smaller input")
        return dict.fromkeys(plan.asked, unsaved)

    def attempt(*args: Any, **kwargs: Any) -> Recording:
        try:
            return run(*args, **kwargs).recording
        except Exception as error:
            raise CannotCheck(
                f"the model raised {type(error).__name__} on changed inputs"
            ) from None

    def rerun(replaced: Mapping[int, torch.Tensor], hold_masks: bool) -> Recording:
        func = with_statistics(model, statistics) if any(statistics) else model
        return attempt(func, replaced, intervene=masks * hold_masks + written_out)

    search = LeakSearch(look, plan, rerun, any(statistics), bool(masks))
    return search.results(lambda replaced: attempt(model, replaced, in_eval_mode=True))


def _held(recording: Recording, ops: list[OpRecord]) -> list[Intervention]:
    values = (recording.slot("op", op.index).get() for op in ops)
    return [
        Intervention(label(op.label), replace_with(value))
        for op, value in zip(ops, values, strict=True)
    ]


def _refuse_lazy(owner: object) -> None:
    for module in owner.modules() if isinstance(owner, nn.Module) else ():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise UsageError(
                f"{type(module).__name__} has not made its weights yet; call the model once"
            )


def _copied(arguments: Any, replaced: Mapping[int, torch.Tensor]) -> Any:
    """The trace keeps what the model writes to its inputs, so those must not be put back."""
    copies = dict(replaced)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies and not isinstance(tensor, nn.Parameter):
            copies[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return copies.get(id(tensor), tensor)

    return rebuild(arguments, torch.Tensor, own, depth=64)
