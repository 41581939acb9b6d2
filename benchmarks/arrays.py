"""What it costs to look at a 1 GB tensor: time, kernel memory and the largest message.

Each layout gets a process of its own, which answers the requests of a whole visit: the overview,
the statistics, and jumps to the one NaN and to the maximum. Times are in
plain `sum()`s of a contiguous gigabyte. Memory is the peak of what the process allocated beyond
the tensor; pages of a mapped file belong to the system's cache and are not counted.
"""

import json
import math
import multiprocessing
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

import torchlens_nb as tl
from benchmarks.common import print_table

SIDE = 16384
MB = 1 << 20


def planted(tensor):
    tensor[-1, -3] = math.nan
    return tensor


def dense(*shape):
    return torch.randn(1024, shape[1]).repeat(shape[0] // 1024, 1)


def sparse():
    """A gigabyte of values and indices: one cell in three is stored."""
    each = SIDE // 3
    columns, values = (torch.arange(each) * 3).repeat(SIDE), torch.randn(each).repeat(SIDE)
    values[-3] = math.nan
    rows = torch.arange(SIDE + 1) * each
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(rows, columns, values, (SIDE, SIDE))


def mapped(folder):
    path = Path(folder, "values")
    planted(dense(SIDE, SIDE)).numpy().tofile(path)
    return torch.from_file(str(path), size=SIDE * SIDE).view(SIDE, SIDE)


LAYOUTS = {
    "contiguous": lambda _: planted(dense(SIDE, SIDE)),
    "transposed": lambda _: planted(dense(SIDE, SIDE)).T,
    "bfloat16": lambda _: planted(torch.randn(1024, 2 * SIDE).bfloat16().repeat(16, 1)),
    "expanded": lambda _: planted(torch.randn(1, SIDE)).expand(SIDE, SIDE),
    "memory-mapped": mapped,
    "sparse CSR": lambda _: sparse(),
}


@contextmanager
def allocations():
    """Yields a list that fills with samples of the memory allocated since the start."""
    process, done = psutil.Process(), threading.Event()

    def allocated():
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def sample():
        while not done.wait(0.002):
            samples.append(allocated() - start)

    start, samples = allocated(), [0]
    threading.Thread(target=sample).start()
    try:
        yield samples
    finally:
        done.set()


def visit(name):
    sizes, seconds = [], {}

    def ask(step, kind, **fields):
        start = time.perf_counter()
        message = {"type": f"array_{kind}", "target": {"kind": "op", "index": 0}, **fields}
        reply, buffers = widget.answer(message)
        seconds[step] = seconds.get(step, 0) + time.perf_counter() - start
        sizes.append(len(json.dumps(reply)) + sum(map(len, buffers)))
        return reply["result"]

    with tempfile.TemporaryDirectory() as folder:
        tensor = LAYOUTS[name](folder)
        with allocations() as samples:
            widget = tl.explore(tensor)
            shape = ask("overview", "info")["shape"]
            whole = [[0, size, 1] for size in shape]
            ask("overview", "tile", box=[[0, size, size // 128] for size in shape])
            assert ask("statistics", "summary", box=whole)["stats"]["nan"]
            assert ask("find NaN", "find", box=whole, landmark="nonfinite")
            assert ask("find max", "find", box=whole, landmark="max")
    return seconds, max(samples) / MB, max(sizes) / MB


def one_sum():
    tensor = dense(SIDE, SIDE)
    start = time.perf_counter()
    tensor.sum()
    return time.perf_counter() - start


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        unit = min(pool.apply(one_sum) for _ in range(2))
        print(f"One sum takes {unit * 1000:.0f} ms. Targets: 64 MB, and 1 MiB a message.\n")
        steps = ("overview", "statistics", "find NaN", "find max")
        rows = []
        for name in LAYOUTS:
            seconds, memory, message = pool.apply(visit, [name])
            times = (f"{seconds[step] / unit:.1f}" for step in steps)
            rows.append((name, *times, f"{memory:.0f}", f"{message:.2f}"))
    print_table(("1 GB tensor", *steps, "extra MB", "message MiB"), rows)


if __name__ == "__main__":
    main()
