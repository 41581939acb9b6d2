"""How much memory the job uses, and how much of the rest a checkup may take."""

import os
import sys
from functools import cache

import psutil
import torch

from torchlens_nb.capture.values.free_memory import free_memory

# The values of a checkup take at most so much, and at most this share of what the job leaves free.
MOST_BYTES, SHARE_OF_ROOM = 1 << 30, 0.25
# Measuring a gradient takes a copy of it, so with less room than this share of what the step
# itself needs, there is no checkup.
LEAST_ROOM = 0.5

# To make one takes longer than to ask it.
_process = cache(psutil.Process)


def memory_in_use(devices: set[torch.device]) -> int:
    """That of the tensors on the accelerators or, without any, that of the process."""
    used = [found for device in devices if (found := _allocated(device, "")) is not None]
    return sum(used) if used else int(_process(os.getpid()).memory_info().rss)


def room_for_values(devices: set[torch.device]) -> int | None:
    """In bytes. None when even a capture without values might not fit."""
    budget = MOST_BYTES
    for device in devices - {torch.device("meta")}:
        now, peak = _allocated(device, ""), _allocated(device, "max_")
        if now is None or peak is None:
            now, peak = memory_in_use(set()), _peak_of_process()
        needed = max(peak - now, 0)
        room = free_memory(device) - needed
        if room < min(LEAST_ROOM * needed, MOST_BYTES):
            return None
        budget = min(budget, int(room * SHARE_OF_ROOM))
    return budget


def _allocated(device: torch.device, prefix: str) -> int | None:
    if device.type in ("cpu", "meta"):
        return None
    measure = getattr(torch.get_device_module(device), f"{prefix}memory_allocated", None)
    return None if measure is None else int(measure(device))


def _peak_of_process() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
