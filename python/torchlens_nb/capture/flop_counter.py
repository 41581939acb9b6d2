"""Gives each op its FLOPs."""

import torch

from torchlens_nb.capture.dataflow import OpResult
from torchlens_nb.capture.flops import FORMULAS, MOVES_DATA, count_flops
from torchlens_nb.capture.op_listener import OpListener


class FlopCounter(OpListener):
    def op_recorded(self, result: OpResult, tensor: torch.Tensor) -> None:
        op = result.op
        if op.func in MOVES_DATA:
            op.flops = 0
        elif op.func in FORMULAS:
            op.flops = count_flops(op, result.arguments)
