"""Raises at a call whose kernel would assert, so that the device and the trace both survive."""

from typing import Any, NoReturn

from torchlens_nb.capture.devices.asserts import can_assert, valid_ranges
from torchlens_nb.internals.torch_private import without_autocast
from torchlens_nb.observe.observer import Call, Listener
from torchlens_nb.tensors.devices import is_capturing_graph


class AssertGuard(Listener):
    """It costs one wait for the device for each operand that it checks."""

    def call_starting(self, call: Call) -> None:
        name = call.function.name
        if not can_assert(name):
            return
        for valid in valid_ranges(name, call.args, call.kwargs):
            if is_capturing_graph(valid.operand.device):
                return
            with without_autocast():
                error = valid.error_for(*valid.extremes().tolist())
            if error is not None:
                call.func = _Refusal(error)
                return


class _Refusal:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        __tracebackhide__ = True
        self._error.add_note(
            "The kernel was not launched, because it would have left the device unusable."
        )
        raise self._error
