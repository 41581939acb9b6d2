"""Finds the call at which a run failed, and makes it the last op."""

import sys
import traceback
from types import FrameType
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import nn

from torchlens_nb.capture.dataflow import Arguments
from torchlens_nb.capture.listeners.backward import (
    CHECKPOINT_FILE,
    BackwardPass,
    BackwardPasses,
    RunningNode,
    node_of,
)
from torchlens_nb.capture.nonfinite.causes import reason_for_failure
from torchlens_nb.capture.recorder import OpenCall, Recorder
from torchlens_nb.capture.sites import (
    NOWHERE,
    Location,
    drop_own_frames,
    is_called_by_us,
    source_of_exception,
)
from torchlens_nb.internals.frames import TORCH_FOLDER
from torchlens_nb.internals.torch_private import keywords_of_module_call
from torchlens_nb.observe.observer import Args, Call, Listener
from torchlens_nb.records.schema import Arg, Failure, Source
from torchlens_nb.tensors.containers import find_tensors

_AUTOGRAD, _OPTIMIZERS = (str(TORCH_FOLDER / name) for name in ("autograd", "optim"))
_CUSTOM_FUNCTIONS = torch.autograd.function.__file__
_MODES = torch.overrides.__file__


class FailureFacts(Struct):
    """What only the running process knows of a failure. `analysis.exceptions` explains it."""

    # Whether the last of `passes` raised. All that follows is known only then.
    in_backward: bool = False
    passes: list[BackwardPass] = []
    node: RunningNode | None = None
    # The line that raised, if that is not the one that started the backward pass.
    raised_at: Source | None = None
    in_hook: bool = False
    in_checkpoint: bool = False
    in_optimizer_step: bool = False
    # Each change of the grad mode, by the ops that ran before it, with the line that turned it off.
    grad_switches: dict[int, Source | None] = {}
    # The attributes of modules that hold tensors with a graph, by op and parameter.
    holders: dict[tuple[int | None, int | None], str] = {}

    def turned_grad_off(self, op: int) -> Source | None:
        return self.grad_switches.get(max((at for at in self.grad_switches if at <= op), default=0))

    def holder_of(self, arg: Arg) -> str | None:
        earlier = (it.holders[arg.op] for it in self.passes if arg.op in it.holders)
        return self.holders.get((arg.op, arg.param)) or next(earlier, None)


class FailedCall(NamedTuple):
    """A call that raised. It becomes an op only if the model lets the exception through."""

    error: BaseException
    func: str
    arguments: Arguments
    location: Location
    call: int

    def led_to(self, error: BaseException) -> bool:
        return self.error in _with_causes(error)


class FailureListener(Listener):
    def __init__(self, recorder: Recorder, backward: BackwardPasses) -> None:
        self._recorder = recorder
        self._backward = backward
        self._grad_switches: dict[int, Source | None] = {}
        self._failed: FailedCall | None = None

    def grad_mode_setting(self, enabled: bool, frame: FrameType) -> None:
        if enabled != torch.is_grad_enabled():
            # The end of an `enable_grad` block only puts back what some earlier line has set.
            is_cause = not (enabled or frame.f_code.co_name == "__exit__" or is_called_by_us(frame))
            source = self._recorder.locate(frame).source if is_cause else None
            self._grad_switches[len(self._recorder.ops)] = source

    def call_raised(self, call: Call, error: Exception) -> None:
        recorder, function = self._recorder, call.function
        arguments = recorder.flow.encode(call.args, call.kwargs, function.reflected)
        location, index = recorder.locate(call.frame), recorder.stack[-1].index
        self._failed = FailedCall(error, function.name, arguments, location, index)

    def module_raised(self, module: nn.Module, args: Args, error: BaseException | None) -> None:
        """When no torch call raised, the innermost module's own call is the one that failed."""
        recorder = self._recorder
        call = recorder.stack[-1]
        if recorder.inventory.objects[call.module] is not module:
            return
        if error is not None and not (self._failed and self._failed.led_to(error)):
            keywords = keywords_of_module_call(call.frame) if call.frame else {}
            arguments = recorder.flow.encode(args, keywords)
            self._failed = FailedCall(error, "forward", arguments, NOWHERE, call.index)

    def add_failed_op(self, error: BaseException) -> Failure:
        recorder, failed = self._recorder, self._failed
        if failed is None or not failed.led_to(error):
            failed = FailedCall(error, "call", Arguments(), NOWHERE, recorder.stack[-1].index)
        for call in recorder.stack:
            recorder.calls[call.index].stop = len(recorder.ops)
        # Clean-up code may have run ops since; the failed op goes where it is still the last.
        index: int | None = failed.call
        while index and recorder.calls[index].stop != len(recorder.ops):
            index = recorder.calls[index].parent
        recorder.stack[:] = [OpenCall(index or 0, recorder.calls[index or 0].module, None)]
        op = recorder.new_op(failed.func, failed.arguments, failed.location, kind="failed")
        caller = recorder.locate(sys._getframe()).source
        op.source = op.source or source_of_exception(error.__traceback__) or caller
        op.reason = reason_for_failure(recorder.ops, op, failed.arguments, failed.error)
        drop_own_frames(error)
        while index is not None:
            recorder.calls[index].stop = len(recorder.ops)
            index = recorder.calls[index].parent
        # A file name that is not valid text arrives with lone surrogates, which JSON cannot hold.
        message = str(error).encode(errors="backslashreplace").decode()
        return Failure(type(error).__name__, message, op.index)

    def facts(self, error: BaseException) -> FailureFacts:
        backward = self._backward
        if backward.error is None or backward.error not in _with_causes(error):
            return FailureFacts()
        entries = traceback.walk_tb(backward.error.__traceback__)
        # `autograd.grad` and `autograd.backward` come by way of torch's search for a mode.
        files = [file for frame, _ in entries if (file := frame.f_code.co_filename) != _MODES]
        raised_at = source_of_exception(backward.error.__traceback__)
        is_inner = raised_at not in (backward.passes[-1].source, self._recorder.ops[-1].source)
        after_start = files[
            next((at for at, f in enumerate(files) if f.startswith(_AUTOGRAD)), -1) :
        ]
        by_python = not all(file.startswith(_AUTOGRAD) for file in after_start[1:])
        return FailureFacts(
            in_backward=True,
            passes=backward.passes,
            node=backward.running_node(),
            raised_at=raised_at if is_inner and by_python else None,
            in_hook=by_python and {_CUSTOM_FUNCTIONS, CHECKPOINT_FILE}.isdisjoint(after_start),
            in_checkpoint=CHECKPOINT_FILE in after_start,
            in_optimizer_step=any(file.startswith(_OPTIMIZERS) for file in files),
            grad_switches=self._grad_switches,
            holders=self._holders(),
        )

    def _holders(self) -> dict[tuple[int | None, int | None], str]:
        inventory, known = self._recorder.inventory, self._recorder.flow.known
        # A tensor that a module held when it was first read has that address already.
        found: dict[tuple[int | None, int | None], str] = {
            (None, index): inventory.params[index].address
            for record in inventory.modules
            for index in record.params
        }
        for record, module in zip(inventory.modules, inventory.objects, strict=True):
            held = (
                {} if module is None else vars(module) | dict(module.named_buffers(recurse=False))
            )
            for name, value in held.items():
                # Hooks and wrappers lead to whatever watches the model, which is not its state.
                if callable(value) or name.endswith("_hooks"):
                    continue
                for path, tensor in find_tensors(value, f"{record.address}.{name}"):
                    if node_of(tensor) is not None and (binding := known(tensor)):
                        found.setdefault((binding.op, binding.param), path.removeprefix("."))
        return found


def _with_causes(error: BaseException) -> tuple[BaseException | None, ...]:
    return error, error.__cause__, error.__context__
