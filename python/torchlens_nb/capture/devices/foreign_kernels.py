"""Kernels that torch does not launch, as Triton's, which get the addresses of their tensors.

Such a kernel's results are made with `empty` and filled unseen. So the tensors whose addresses are
taken one after another become the operands of one opaque op, and those of them that were still
uninitialised become its results.
"""

from types import FrameType
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.sites import NOWHERE
from torchlens_nb.observe.observer import Args, Call, Kwargs, Listener
from torchlens_nb.ops.table import UNINITIALISED

_TAKES_ADDRESS = frozenset({"data_ptr", "dlpack"})


class ForeignKernels(Listener):
    """It must hear of each event before the listeners that record it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._operands: dict[int, torch.Tensor] = {}
        self._location = NOWHERE

    def call_starting(self, call: Call) -> None:
        if call.function.name in _TAKES_ADDRESS:
            self._location = self._recorder.locate(call.frame)
            if not self._location.reads_a_trace:
                self._operands[id(call.args[0])] = call.args[0]
        elif self._operands:
            self.close()

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> None:
        if self._operands:
            self.close()

    def module_returned(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        if self._operands:
            self.close()

    def close(self) -> None:
        recorder, location = self._recorder, self._location
        operands, self._operands = tuple(self._operands.values()), {}
        filled = [tensor for tensor in operands if self._is_uninitialised(tensor)]
        if not filled:
            return
        arguments = recorder.flow.encode(operands, {})
        # Whatever the memory held before says nothing of a NaN that it holds now.
        arguments.operands = [
            (position, tensor, replace(binding, bad_cells=None, twin=None))
            if any(tensor is result for result in filled)
            else (position, tensor, binding)
            for position, tensor, binding in arguments.operands
        ]
        name = f"The kernel at {location.source.brief}" if location.source else "A kernel"
        recorder.notice("opaque", f"{name} ran outside torch; it is shown as an opaque op.")
        for number, tensor in enumerate(filled):
            op = recorder.new_op("opaque", arguments, location, number, "opaque")
            op.name = name
            recorder.add_result(op, tensor, arguments, None, filled)

    def _is_uninitialised(self, tensor: torch.Tensor) -> bool:
        recorder = self._recorder
        binding = recorder.flow.known(tensor)
        if binding is None or binding.op is None or binding.memory is None or not tensor.numel():
            return False
        op = recorder.ops[binding.op]
        while op.aliases is not None and (viewed := op.args[op.aliases].op) is not None:
            op = recorder.ops[viewed]
        return op.func in UNINITIALISED and recorder.flow.is_current(tensor, binding)
