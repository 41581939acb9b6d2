"""Finds the call at which a run failed, and makes it the last op."""

import sys
from typing import NamedTuple

from torch import nn

from torchlens_nb.capture.dataflow import Arguments
from torchlens_nb.capture.nonfinite.causes import reason_for_failure
from torchlens_nb.capture.recorder import OpenCall, Recorder
from torchlens_nb.capture.sites import NOWHERE, Location, drop_own_frames, source_of_exception
from torchlens_nb.observe.observer import Args, Call, Listener
from torchlens_nb.records.schema import Failure


class FailedCall(NamedTuple):
    """A call that raised. It becomes an op only if the model lets the exception through."""

    error: BaseException
    func: str
    arguments: Arguments
    location: Location
    call: int

    def led_to(self, error: BaseException) -> bool:
        return self.error in (error, error.__cause__, error.__context__)


class FailureListener(Listener):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._failed: FailedCall | None = None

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
            arguments = recorder.flow.encode(args, {})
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
