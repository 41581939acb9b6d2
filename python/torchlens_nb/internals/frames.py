"""Recognises the frames of torch and of other libraries, where they have no hook to ask."""

import inspect
import os
import sys
from importlib import import_module
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from torchlens_nb.internals.interpreter import with_subclasses
from torchlens_nb.internals.reliances import probed, reliance

TORCH_FOLDER = Path(torch.__file__).parent
ACCELERATE_HOOKS = os.path.join("accelerate", "hooks.py")
_WRAPPER_CODE = tuple(
    str(TORCH_FOLDER / part) for part in ("distributed/fsdp", "nn/parallel/distributed.py")
)


def is_called_by_wrapper(frame: FrameType | None, boundary: FrameType | None) -> bool:
    """Whether FSDP, DDP or accelerate's offloading is at work between the two frames."""
    while frame is not None and frame is not boundary:
        code = frame.f_code
        if code.co_filename.startswith(_WRAPPER_CODE):
            return True
        if code.co_name.endswith("_forward") and code.co_filename.endswith(ACCELERATE_HOOKS):
            # The hook's third function, `new_forward`, calls the module's own code.
            return code.co_name in ("pre_forward", "post_forward")
        frame = frame.f_back
    return False


@reliance("where the code of FSDP and DDP lies")
def WRAPPER_FRAMES() -> bool:
    kinds = [nn.parallel.DistributedDataParallel]
    if "torch.distributed.fsdp" in sys.modules:
        kinds.append(import_module("torch.distributed.fsdp").FullyShardedDataParallel)
    return all(kind.forward.__code__.co_filename.startswith(_WRAPPER_CODE) for kind in kinds)


def autograd_function_of(code: CodeType) -> str:
    """The name of the custom autograd function that has this code as its `forward`."""
    if code.co_name != "forward" or code.co_varnames[:1] == ("self",):
        return ""
    for kind in with_subclasses(torch.autograd.Function):
        if getattr(inspect.unwrap(kind.forward), "__code__", None) is code:
            return kind.__name__
    return ""


def _module_is_found(module_called_by: Any) -> bool:
    class Asking(nn.Module):
        def forward(self) -> list[object]:
            frames = [frame.frame for frame in inspect.stack(0)]
            return [found for frame in frames if (found := module_called_by(frame))]

    module = Asking()
    return bool(module() == [module])


@probed("the frames of a module's call", _module_is_found)
def module_called_by(frame: FrameType) -> nn.Module | None:
    """The module, for exactly one of the frames that torch runs for its call."""
    return frame.f_locals["self"] if frame.f_code.co_name == "_call_impl" else None


def call_wrapped_by_torchlens(frame: FrameType) -> dict[str, Any] | None:
    """`func`, `args` and `kwargs`, if this is the frame of TorchLens's wrapper around a call."""
    return dict(frame.f_locals) if frame.f_code.co_name == "wrapped_func" else None


def is_tracer(frame: FrameType) -> bool:
    """The hook of a debugger or a profiler is given the frame that it has stopped."""
    code = frame.f_code
    arguments = code.co_varnames[: code.co_argcount]
    return frame.f_back is not None and any(
        frame.f_locals.get(name) is frame.f_back for name in arguments
    )
