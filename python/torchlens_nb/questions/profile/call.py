"""`profile`."""

import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from torchlens_nb.internals.torch_private import version_of
from torchlens_nb.questions.profile.measure import add_costs, add_single_run
from torchlens_nb.questions.profile.repeats import Repeater
from torchlens_nb.questions.profile.timing import Stopwatch, clock_for
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.rerun.iterators import moved
from torchlens_nb.rerun.snapshots import rebuild
from torchlens_nb.results.trace import Trace
from torchlens_nb.results.tracing import checked_call, loss_function, root_module, trace
from torchlens_nb.tensors.facts import is_out_of_memory

_CPU = torch.device("cpu")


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

    The model runs several times, and all that it can reach ends as one call would leave it. The
    trace keeps no values. An exception from the model is raised as it is, with the trace so far as
    `partial_log`. When memory ran out, that trace has the costs so far.
    """
    __tracebackhide__ = True
    keywords = checked_call("profile", model, kwargs, input_kwargs)
    loss_of = loss_function(backward)
    # To track the inputs would make autograd save more than it does in the user's own run.
    options = CaptureOptions(track_inputs=False)
    settings: dict[str, Any] = {"backward": backward, "options": options, "input_kwargs": keywords}
    with torch.enable_grad() if loss_of else nullcontext():
        repeater = Repeater(model, args, keywords, loss_of)
        iterators, tensors = repeater.state.positions, repeater.state.instances(torch.Tensor)
        device = next((it.device for it in tensors if not (it.is_cpu or it.is_meta)), _CPU)
        stopwatch = Stopwatch(repeater.root, tensors, clock_for(device))
        del tensors
        # A call that may use up an iterator may have only this run in which to be timed.
        timed = _timed(model, stopwatch) if iterators else model
        allocator = _Allocator(device)
        try:
            with repeater.state.undone(only_if_interrupted=True):
                log = trace(timed, *args, save="none", **settings)
        except Exception as error:
            partial_log = vars(error).get("partial_log")
            if is_out_of_memory(error) and partial_log and not moved(iterators):
                # The frames hold the tensors that filled the memory.
                traceback.clear_frames(error.__traceback__)
                _measure(partial_log, repeater)
            raise
        document, peak = log.recording.document, allocator.peak()
        if obstacle := moved(iterators):
            add_single_run(document, stopwatch, obstacle)
        else:
            _measure(log, repeater)
    if document.profile and document.profile.device == str(device):
        document.profile.allocator_peak_bytes = peak
    return log


def _timed(model: Callable[..., Any], stopwatch: Stopwatch) -> Callable[..., Any]:
    """A function in which a trace finds the model's name, its module and its arguments' names."""

    def timed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return stopwatch.time(partial(model, *args, **kwargs), by_line=True)

    named = model.forward if isinstance(model, nn.Module) else model
    timed.__name__ = getattr(model, "__name__", type(model).__name__)
    vars(timed).update(__wrapped__=named, __self__=root_module(model))
    return timed


class _Allocator:
    """Those of CUDA and XPU keep a peak. It is the user's too, so it is read and never reset."""

    def __init__(self, device: torch.device) -> None:
        backend = torch.get_device_module(device)
        self._highest = partial(getattr(backend, "max_memory_allocated", lambda _: 0), device)
        self._earlier = self._highest()
        self._before = backend.memory_allocated(device) if self._earlier else 0

    def peak(self) -> int | None:
        """None if the peak is still an earlier one."""
        highest: int = self._highest()
        return highest - self._before if highest > self._earlier else None


def _measure(log: Trace, repeater: Repeater) -> None:
    # The output's graph holds all that was saved for backward, and the repeats need that room.
    log.output = rebuild(log.output, torch.Tensor, torch.Tensor.detach)
    intact = [slot for slot in log.recording.values.get("param", {}).values() if not slot.changed]
    add_costs(log.recording, repeater)
    # torch counts the writes of the repeats, although they have been undone.
    for slot in intact:
        if slot.tensor is not None:
            slot.version = version_of(slot.tensor)
