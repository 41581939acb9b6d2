"""Explains autograd's error that a variable "has been modified by an inplace operation".

The error gives only the tensor's shape. The records show which ops had an operand or a result
written to afterwards, and running such an op again, on zeros, shows whether it saves that tensor.
"""

import math
import re
from collections.abc import Iterator

import torch

from torchlens_nb.analysis.contributions import quantity_of
from torchlens_nb.capture.aliasing import Root, memory_roots, root_of
from torchlens_nb.internals.torch_private import shares_memory
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Failure, OpRecord, Overwrite
from torchlens_nb.rerun.invoke import invoke

_ERROR = re.compile(r"modified by an inplace operation: \[[\w.]+ \[([\d, ]*)\]\]")


def find_overwrite(recording: Recording, failure: Failure) -> Overwrite | None:
    if not (message := _ERROR.search(failure.message)):
        return None
    # What is saved may be a transposed or flattened view, so only the number of cells must agree.
    cells = math.prod(map(int, re.findall(r"\d+", message[1])))
    unconfirmed = None
    for suspect in _suspects(recording, failure, cells):
        saves = _saves(recording, recording.document.ops[suspect.saved_by], suspect.operand)
        if saves:
            return suspect
        if saves is None:
            unconfirmed = unconfirmed or suspect
    return unconfirmed


def _suspects(recording: Recording, failure: Failure, cells: int) -> Iterator[Overwrite]:
    """Tensors of this size that were written after their use, in the order of the backward pass."""
    document = recording.document
    ops = document.ops
    # A write through `.data` is hidden from autograd.
    roots = memory_roots(ops, stop_at="data")
    writes: dict[Root, list[int]] = {}
    for op in ops:
        if op.mutates is not None:
            writes.setdefault(roots[op.index], []).append(op.index)
    seeds = document.backward.seeds[-1:] if document.backward else ()
    leads_to_loss = set(ops[failure.op].parents or seeds)
    for op in reversed(ops):
        if op.index not in leads_to_loss or not (op.requires_grad or op.autograd_function):
            continue
        leads_to_loss.update(op.parents)
        used: list[tuple[int | None, Root, tuple[int, ...] | None]] = [
            (position, root_of(arg, roots), quantity_of(arg).record(recording).shape)
            for position, arg in enumerate(op.args)
            if arg.is_tensor and position != op.mutates
        ]
        for operand, root, shape in (*used, (None, roots[op.index], op.shape)):
            writer = next((index for index in writes.get(root, ()) if index > op.index), None)
            if writer is not None and op.kind == "op" and math.prod(shape or ()) == cells:
                yield Overwrite(op.index, operand, writer)


def _saves(recording: Recording, op: OpRecord, operand: int | None) -> bool | None:
    """Whether the op saves this operand, or with None its result. None when that is unknown."""
    invocation = recording.invocations.get(op.index)
    if invocation is None or op.autograd_function:
        return None
    operands: dict[int, torch.Tensor] = {}
    saved: list[torch.Tensor] = []

    def stand_in(position: int) -> torch.Tensor:
        record = quantity_of(op.args[position]).record(recording)
        dtype = getattr(torch, record.dtype)
        operands[position] = torch.zeros(
            record.shape or (),
            dtype=dtype,
            device=record.device,
            requires_grad=record.requires_grad,
        )
        return operands[position]

    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.detach()), lambda _: saved[0]
    )
    try:
        with torch.inference_mode(False), torch.enable_grad(), hooks:
            result = invoke(invocation, stand_in)[op.result]
    except (RuntimeError, TypeError, ValueError, IndexError):
        # Some functions refuse zeros.
        return None
    tensor = result if operand is None else operands.get(operand)
    return None if tensor is None else any(shares_memory(tensor, each) for each in saved)
