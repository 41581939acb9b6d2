"""`trace` and `record`."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from types import TracebackType
from typing import Any

import torch
from torch import nn

from torchlens_nb.analysis.adjoints import complete
from torchlens_nb.analysis.exceptions.explain import explain_failure
from torchlens_nb.capture.interventions import Intervention
from torchlens_nb.capture.notices import ALSO_WARNED
from torchlens_nb.capture.session import Session
from torchlens_nb.capture.values.keeping import SavePolicy
from torchlens_nb.errors import NotScalarError, TorchLensError, UsageError, warn
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.results.trace import Trace

Interventions = Intervention | Iterable[Intervention] | None


def trace(
    model: Callable[..., Any],
    /,
    *args: Any,
    save: SavePolicy = "all",
    intervene: Interventions = None,
    backward: bool | Callable[[Any], torch.Tensor] | None = None,
    options: CaptureOptions | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Trace:
    """Call `model(*args, **kwargs)` and record every op.

    save: "all", "none" or a selector for the values to keep. Every op is checked either way.
    intervene: `tl.when(selector, action)`, or a list of them.
    backward: True for a scalar output or one with `.loss`, or a function from output to scalar.
    input_kwargs: keywords for the model whose names clash with these five.

    An exception from the model is raised as it is, with the trace so far as `partial_log`.
    """
    __tracebackhide__ = True
    keywords = checked_call("trace", model, kwargs, input_kwargs)
    options = _checked(options)
    loss_of = loss_function(backward)
    target = model.func if isinstance(model, functools.partial) else model
    models = [] if (root := root_module(model)) is None else [root]
    name = getattr(target, "__name__", type(target).__name__).strip("<>")
    log = Trace(None)
    with torch.enable_grad() if loss_of else nullcontext():
        session = Session(models, name, save, intervene, options, gradients=loss_of is not None)
        try:
            session.run(model, args, keywords, sys._getframe(), loss_of)
        except BaseException as error:
            for setting in kwargs.keys() & vars(options).keys():
                error.add_note(
                    f"{setting} went to the model; ours is in options=CaptureOptions(...)"
                )
            if not _finish(session, log, error, options):
                raise
        else:
            _finish(session, log, None, options)
    return log


class record:
    """Record whatever runs in a `with` block, such as `generate` or a training step.

    The block's trace is filled when it ends. Naming the models gives their modules the addresses
    that they have in them.
    """

    def __init__(
        self,
        *models: nn.Module,
        save: SavePolicy = "all",
        intervene: Interventions = None,
        options: CaptureOptions | None = None,
    ) -> None:
        for model in models:
            if not isinstance(model, nn.Module):
                raise UsageError(f"tl.record takes modules, not a {type(model).__name__}")
        self._options = _checked(options)
        self._begin = functools.partial(
            Session,
            models,
            "block",
            save,
            intervene,
            self._options,
            open_ended=True,
            gradients=True,
        )

    def __enter__(self) -> Trace:
        self._session, self._log = self._begin(), Trace(None)
        self._session.start(sys._getframe(1))
        return self._log

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        session, log = self._session, self._log
        del self._session, self._log
        return _finish(session, log, error, self._options)


def _finish(
    session: Session, log: Trace, error: BaseException | None, options: CaptureOptions
) -> bool:
    """Fill the trace, and say whether the error is dealt with."""
    with interrupts.deferred():
        recording, final = session.finish(error)
        log.recording, log.output = recording, session.output
    if session.failure_facts:
        explain_failure(recording, session.failure_facts)
    if recording.document.backward:
        complete(recording, session.keep_gradient)
    if final is None:
        for notice in recording.document.notices:
            if notice.code in ALSO_WARNED:
                warn(notice.code, notice.text)
        return False
    vars(final)["partial_log"] = log
    if final is not error:
        raise final
    is_the_models = isinstance(final, Exception) and not isinstance(final, TorchLensError)
    return options.on_error == "return" and is_the_models


def checked_call(
    function: str, model: object, kwargs: dict[str, Any], input_kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Check what `tl.<function>` was given to call, and return all the keywords for the model."""
    if not callable(model):
        raise UsageError(
            f"tl.{function} takes a module or a function, not a {type(model).__name__}"
        )
    if isinstance(model, type) and issubclass(model, nn.Module):
        raise UsageError(f"tl.{function} takes a model, not its class; pass {model.__name__}(...)")
    if not isinstance(input_kwargs, Mapping | None):
        raise UsageError(f"input_kwargs is a dict, not a {type(input_kwargs).__name__}")
    if twice := sorted(kwargs.keys() & (input_kwargs or {}).keys()):
        raise UsageError(f"given both as a keyword and in input_kwargs: {', '.join(twice)}")
    return {**kwargs, **(input_kwargs or {})}


def root_module(model: object) -> nn.Module | None:
    """The module that is called, also through a method of it or a partial."""
    target = model.func if isinstance(model, functools.partial) else model
    owner = getattr(target, "__self__", target)
    return owner if isinstance(owner, nn.Module) else None


def _checked(options: CaptureOptions | None) -> CaptureOptions:
    if not isinstance(options, CaptureOptions | None):
        raise UsageError(
            f"options is a tl.options.CaptureOptions, not a {type(options).__name__}; "
            "pass the model's own `options` in input_kwargs"
        )
    return options or CaptureOptions()


def loss_function(backward: object) -> Callable[[Any], torch.Tensor] | None:
    if backward is None or backward is False:
        return None
    if not (backward is True or callable(backward)):
        raise UsageError(f"backward is True or a function of the output, not {backward!r}")
    if torch.is_inference_mode_enabled():
        raise UsageError("backward= cannot work under torch.inference_mode")

    def loss_of(output: Any) -> torch.Tensor:
        if callable(backward):
            loss = backward(output)
        elif isinstance(output, Mapping):
            loss = output.get("loss")
        else:
            loss = getattr(output, "loss", output)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
            got = f"shape {list(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
            error = NotScalarError(
                f"backward= needs a scalar tensor or an output with .loss, and got {got}; "
                "pass backward=lambda output: <scalar>"
            )
            error.got = got
            raise error
        return loss

    return loss_of
