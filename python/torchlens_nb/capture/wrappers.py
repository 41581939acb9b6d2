"""The work that FSDP and DDP do on a model's weights and buffers, around the model's own.

None of it is recorded but the collectives. A trace that kept the gathered weights would hold the
whole model on every rank.
"""

from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

from torchlens_nb.capture.functions import Function
from torchlens_nb.capture.invoke import results_of
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.sites import TORCH_FOLDER
from torchlens_nb.capture.tensors import name_of
from torchlens_nb.records.values import Slot

_WRAPPER_CODE = tuple(
    str(TORCH_FOLDER / part) for part in ("distributed/fsdp", "nn/parallel/distributed.py")
)


def pass_over(
    recorder: Recorder,
    function: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    frame: FrameType,
) -> bool:
    """Whether the call is such work. If so, what little there is to say of it is recorded."""
    flow, call = recorder.flow, recorder.stack[-1]
    if not _is_called_by_wrapper(frame, call.frame):
        return False
    operands = results_of((args, tuple(kwargs.values())), ())
    if any((known := flow.known(tensor)) and known.param is None for tensor in operands):
        return False
    for tensor in function.written(args, kwargs):
        if flow.known(tensor):
            recorder.before_write(tensor).untracked = True
    if function.collective and operands:
        module = recorder.inventory.objects[call.module]
        shards = () if module is None else tuple(_shards_gathered_by(module))
        op = recorder.new_op(function.name, flow.encode(shards, {}), recorder.locate(frame))
        received = operands[0]
        op.shape, op.nbytes = tuple(received.shape), received.nbytes
        op.dtype, op.device = name_of(received.dtype), name_of(received.device)
        op.collective, op.flops = True, 0
        recorder.saver.slots[op.index] = Slot(reason="gathered")
    return True


def _is_called_by_wrapper(frame: FrameType | None, boundary: FrameType | None) -> bool:
    while frame is not None and frame is not boundary:
        if frame.f_code.co_filename.startswith(_WRAPPER_CODE):
            return True
        frame = frame.f_back
    return False


def _shards_gathered_by(module: nn.Module) -> Iterator[nn.Parameter]:
    """The sharded weights of a module, less those that a module inside it gathers itself."""
    from torch.distributed.fsdp import FSDPModule

    yield from (weight for weight in module.parameters(False) if hasattr(weight, "placements"))
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _shards_gathered_by(child)
