"""What torch's allocators report to its profiler.

This is the profiler from before Kineto, which writes to standard error whenever it starts or stops.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from torchlens_nb.internals.reliances import Reliance

# The name of a range that begins, or a change in the bytes that are held.
Event = str | int
_autograd: Any = torch.autograd


def is_profiling() -> bool:
    return bool(_autograd._profiler_enabled())


def mark(name: str) -> None:
    with torch._C._profiler._RecordFunctionFast(name):
        pass


@contextmanager
def allocations(on_cpu: bool) -> Iterator[list[Event]]:
    """The list is filled when the block ends, one thread after another."""
    from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

    events: list[Event] = []
    _autograd._enable_profiler_legacy(
        ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    )
    try:
        yield events
    finally:
        for thread in _autograd._disable_profiler_legacy():
            for event in thread:
                if (kind := event.kind()) == "memory_alloc":
                    events.append(event.cpu_memory_usage() if on_cpu else event.cuda_memory_usage())
                elif kind == "push":
                    events.append(event.name())


def _sees_an_allocation() -> bool:
    is_profiling()
    with allocations(on_cpu=True) as events:
        mark("probe")
        torch.empty(5, dtype=torch.uint8, device="cpu")
    return events[:3] == ["probe", "aten::empty", 5]


ALLOCATIONS = Reliance("how its profiler reports memory", _sees_an_allocation)
