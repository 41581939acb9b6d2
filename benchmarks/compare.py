"""How comparisons and snapshots grow with the trace: `python -m benchmarks.compare`."""

import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

import torchlens_nb as tl
from benchmarks.common import blocks, interleaved, print_table


def main() -> None:
    rows = []
    for ops in (1_000, 40_000):
        model, x = blocks(ops // 4)
        longer = copy.deepcopy(model)
        longer.get_submodule("layers").insert(ops // 8, nn.Linear(16, 16))
        with torch.no_grad(), TemporaryDirectory() as folder:
            before, path = tl.trace(model, x), Path(folder, "model.lens.json")
            runs = {
                "compare, same model": partial(tl.compare, before, tl.trace(model, x)),
                "compare, one block inserted": partial(tl.compare, before, tl.trace(longer, x)),
                "write a snapshot": partial(tl.export.snapshot, before, path),
                "load it": partial(tl.load, path),
            }
            seconds = interleaved(runs, rounds=1 if ops > 1_000 else 5)
            times = (f"{time / ops * 1e6:.0f} µs" for time in seconds.values())
            rows.append([f"{ops:,}", *times, f"{path.stat().st_size // ops} B"])
    print("For each op. Target: flat as the trace grows.")
    print_table(["ops", *runs, "snapshot size"], rows)


if __name__ == "__main__":
    main()
