"""How much more memory this process can take before it fails or is killed."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch

OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")
# By the controller that a line of OWN_GROUPS names, which is none in version 2 of cgroups: the
# files with the limit and with the use, and the line of `memory.stat` that counts idle file cache.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_memory(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        runtime = torch.get_device_module(device)
        cached = runtime.memory_reserved(device) - runtime.memory_allocated(device)
        return int(runtime.mem_get_info(device)[0] + cached)
    limits = [int(psutil.virtual_memory().available), *_left_in_groups(), *_left_by_ulimit()]
    return max(min(limits), 0)


def _left_in_groups() -> Iterator[int]:
    """A container or a job is killed at its limit. Slurm sets that on an ancestor of our group."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _GROUP_FILES:
            continue
        limit_file, use_file, cache_line = _GROUP_FILES[controller]
        group = PurePosixPath(path.lstrip("/"))
        for folder in (GROUPS / controller / part for part in (group, *group.parents)):
            # A group without a limit has "max" in the file, or no such file.
            with suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                yield limit - int((folder / use_file).read_text()) + _idle_cache(folder, cache_line)


def _idle_cache(folder: Path, name: str) -> int:
    """The system gives back the cache of files before it kills anything."""
    with suppress(OSError):
        for line in (folder / "memory.stat").read_text().splitlines():
            if line.startswith(f"{name} "):
                return int(line.split()[1])
    return 0


def _left_by_ulimit() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - size
