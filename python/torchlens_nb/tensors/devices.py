"""The states of an accelerator in which it cannot be read."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

# After one of these errors, CUDA, ROCm and XPU refuse every call until the process ends.
_FATAL = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "unspecified launch failure",
    "DEVICE_LOST",
)


def is_dead_device(error: BaseException | None) -> bool:
    """Whether the error, or one that led to it, says that a kernel has killed its device."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _FATAL):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def is_capturing_graph(device: torch.device) -> bool:
    """Inside `torch.cuda.graph`, kernels are only recorded, and a read aborts the capture."""
    backend = getattr(torch, device.type, None)
    is_capturing = getattr(backend, "is_current_stream_capturing", None)
    return is_capturing is not None and bool(is_capturing())


def graph_capture_test() -> Callable[[], bool] | None:
    """`is_capturing_graph` for this machine's accelerator, or None if it has no graphs.

    Neither this nor the test starts the accelerator, after which a process could not fork.
    """
    accelerator = built_accelerator()
    backend: Any = accelerator and getattr(torch, accelerator.type, None)
    if not hasattr(backend, "is_current_stream_capturing"):
        return None
    return lambda: bool(backend.is_initialized() and backend.is_current_stream_capturing())


def built_accelerator() -> torch.device | None:
    """The kind of accelerator that this torch was built for, whether or not there is one."""
    # torch 2.6 would start CUDA to find out, and raises where later versions give None.
    if torch.version.cuda and torch.__version__ < "2.7":
        return torch.device("cuda")
    with suppress(RuntimeError):
        return torch.accelerator.current_accelerator()
    return None


def wait_for(device: torch.device) -> None:
    """Until the work on the device's current stream is done."""
    with suppress(RuntimeError):
        return torch.accelerator.current_stream(device).synchronize()
    # MPS can only be waited for as a whole. Any other error comes again from this call.
    torch.accelerator.synchronize(device)
