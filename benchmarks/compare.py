"""How the time of a comparison grows with the trace: `python -m benchmarks.compare`."""

import copy
from functools import partial

import torch
from torch import nn

import torchlens_nb as tl
from benchmarks.common import blocks, interleaved, print_table


def main() -> None:
    rows = []
    for ops in (1_000, 10_000, 100_000):
        model, x = blocks(ops // 4)
        longer = copy.deepcopy(model)
        longer.get_submodule("layers").insert(ops // 8, nn.Linear(16, 16))
        with torch.no_grad():
            before = tl.trace(model, x)
            runs = {
                "the same model": partial(tl.compare, before, tl.trace(model, x)),
                "one block inserted": partial(tl.compare, before, tl.trace(longer, x)),
            }
        seconds = interleaved(runs, rounds=1 if ops > 10_000 else 3)
        rows.append([f"{ops:,}", *(f"{time / ops * 1e6:.0f}" for time in seconds.values())])
    print_table(["ops", *(f"{name}, µs an op" for name in runs)], rows)


if __name__ == "__main__":
    main()
