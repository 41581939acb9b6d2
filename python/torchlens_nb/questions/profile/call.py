"""`profile`."""

import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from torchlens_nb.questions.profile.measure import add_costs, is_out_of_memory
from torchlens_nb.questions.profile.repeats import Repeater
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.results.trace import Trace
from torchlens_nb.results.tracing import checked_call, loss_function, trace


def profile(
    model: Callable[..., Any],
    /,
    *args: Any,
    backward: bool | Callable[[Any], torch.Tensor] | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Trace:
    """Measure the time and the memory of `model(*args, **kwargs)`, by op and by module.

    backward: True for a scalar output or one with `.loss`, or a function from output to scalar.
    input_kwargs: keywords for the model whose names clash with these two.

    The model runs several times. Its buffers, gradients and the random state end as one call would
    leave them, and the trace keeps no values. An exception from the model is raised as it is, with
    the trace so far as `partial_log`. When memory ran out, that trace has the costs so far.
    """
    __tracebackhide__ = True
    keywords = checked_call("profile", model, kwargs, input_kwargs)
    loss_of = loss_function(backward)
    with torch.enable_grad() if loss_of else nullcontext():
        repeater = Repeater(model, args, keywords, loss_of)
        # To track the inputs would make autograd save more than it does in the user's own run.
        options = CaptureOptions(track_inputs=False)
        try:
            with repeater.state.undone(only_if_interrupted=True):
                log = trace(
                    model,
                    *args,
                    save="none",
                    backward=backward,
                    options=options,
                    input_kwargs=keywords,
                )
        except Exception as error:
            if is_out_of_memory(error) and (partial_log := vars(error).get("partial_log")):
                # The frames hold the tensors that filled the memory.
                traceback.clear_frames(error.__traceback__)
                _measure(partial_log, repeater)
            raise
        _measure(log, repeater)
    return log


def _measure(log: Trace, repeater: Repeater) -> None:
    # The output's graph holds all that was saved for backward, and the repeats need that room.
    log.output = rebuild(log.output, torch.Tensor, torch.Tensor.detach)
    add_costs(log.recording, repeater)
