"""The work that FSDP, DDP and accelerate's offloading do on a model's weights and buffers.

None of it is recorded but the collectives. A trace that kept the gathered or loaded weights would
hold the whole model, which is what those wrappers are there to avoid.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.internals.frames import WRAPPER_FRAMES, is_called_by_wrapper
from torchlens_nb.internals.reliances import NOTICE_CODE
from torchlens_nb.internals.torch_private import is_offloaded
from torchlens_nb.observe.observer import Call
from torchlens_nb.rerun.invoke import results_of
from torchlens_nb.tensors.facts import name_of


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class WrapperWork:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Whether the run may have such wrappers. Looking for their work takes time at every call.
        self.present = is_distributed()
        lacking = "The work of distributed wrappers is recorded as if it were the model's"
        if self.present and (text := WRAPPER_FRAMES.left_out(lacking)):
            recorder.notice(NOTICE_CODE, text)

    def note_modules(self, modules: Iterable[nn.Module | None]) -> None:
        self.present = self.present or any(m is not None and is_offloaded(m) for m in modules)

    def set_aside(self, call: Call) -> bool:
        """Whether the call is such work. If so, what little there is to say of it is recorded."""
        recorder, function = self._recorder, call.function
        flow, module_call = recorder.flow, recorder.stack[-1]
        if not is_called_by_wrapper(call.frame, module_call.frame):
            return False
        operands = results_of((call.args, tuple(call.kwargs.values())), ())
        if any((known := flow.known(tensor)) and known.param is None for tensor in operands):
            return False
        for tensor in function.written(call.args, call.kwargs):
            if flow.known(tensor):
                recorder.before_write(tensor).untracked = True
        if function.collective and operands:
            module = recorder.inventory.objects[module_call.module]
            shards = () if module is None else tuple(_shards_gathered_by(module))
            op = recorder.new_op(
                function.name, flow.encode(shards, {}), recorder.locate(call.frame)
            )
            received = operands[0]
            op.shape, op.nbytes = tuple(received.shape), received.nbytes
            op.dtype, op.device = name_of(received.dtype), name_of(received.device)
            op.collective, op.flops = True, 0
            for listener in recorder.listeners():
                listener.op_withheld(op)
        return True


def _shards_gathered_by(module: nn.Module) -> Iterator[nn.Parameter]:
    """The sharded weights of a module, less those that a module inside it gathers itself."""
    from torch.distributed.fsdp import FSDPModule

    yield from (weight for weight in module.parameters(False) if hasattr(weight, "placements"))
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _shards_gathered_by(child)
