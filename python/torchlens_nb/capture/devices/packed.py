"""Keeps the check away from packed weights, whose bytes may spell NaN in their float dtype."""

import torch

from torchlens_nb.capture.dataflow import OpResult
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.ops.table import REARRANGES
from torchlens_nb.tensors.facts import holds_packed_bytes


class PackedWeights(OpListener):
    """It must hear of each op and weight before the checks do."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.params: set[int] = set()
        self._ops: set[int] = set()

    def param_found(self, index: int, tensor: torch.Tensor, memory: int | None) -> None:
        recorder = self._recorder
        if holds_packed_bytes(tensor, recorder.inventory.objects[recorder.stack[-1].module]):
            self.params.add(index)

    def op_recorded(self, result: OpResult) -> None:
        op = result.op
        if self.params and op.args and op.func in REARRANGES:
            source = op.args[0]
            if source.op in self._ops or (source.op is None and source.param in self.params):
                self._ops.add(op.index)
                op.check = "not_float"
