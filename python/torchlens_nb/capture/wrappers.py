"""The work that FSDP and DDP do on a model's weights and buffers, around the model's own.

None of it is recorded but the collectives. A trace that kept the gathered weights would hold the
whole model on every rank.
"""

from collections.abc import Iterator
from types import FrameType

import torch
from torch import nn

from torchlens_nb.capture.sites import TORCH_FOLDER

_FOLDERS = tuple(
    str(TORCH_FOLDER / part) for part in ("distributed/fsdp", "nn/parallel/distributed.py")
)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_called_by_wrapper(frame: FrameType | None, boundary: FrameType | None) -> bool:
    """Whether a wrapper's code lies between the running module's call and this frame."""
    while frame is not None and frame is not boundary:
        if frame.f_code.co_filename.startswith(_FOLDERS):
            return True
        frame = frame.f_back
    return False


def shards_gathered_by(module: nn.Module) -> Iterator[nn.Parameter]:
    """The sharded weights of a module, less those that a module inside it gathers itself."""
    from torch.distributed.fsdp import FSDPModule

    yield from (weight for weight in module.parameters(False) if hasattr(weight, "placements"))
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from shards_gathered_by(child)
