"""The states of an accelerator in which it cannot be read."""

from contextlib import suppress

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


def wait_for(device: torch.device) -> None:
    """Until the work on the device's current stream is done."""
    with suppress(RuntimeError):
        return torch.accelerator.current_stream(device).synchronize()
    # MPS can only be waited for as a whole. Any other error comes again from this call.
    torch.accelerator.synchronize(device)
