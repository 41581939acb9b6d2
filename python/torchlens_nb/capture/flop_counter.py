"""Gives each op its FLOPs."""

import torch

from torchlens_nb.capture.dataflow import OpResult
from torchlens_nb.capture.flops import FORMULAS, count_flops
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.ops.table import MOVES_DATA, canonical


class FlopCounter(OpListener):
    def op_recorded(self, result: OpResult, tensor: torch.Tensor) -> None:
        op = result.op
        if op.func in MOVES_DATA:
            op.flops = 0
        elif canonical(op.func) in FORMULAS:
            op.flops = count_flops(op, result.arguments)
