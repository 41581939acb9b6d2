"""What a report and a saved trace cost: against a forward pass, and as the trace grows."""

import tempfile
from functools import partial
from pathlib import Path

import torch

import torchlens_nb as tl
from benchmarks.common import blocks, gpt2, interleaved, print_table, resnet50


def real_model(name: str, model: torch.nn.Module, x: torch.Tensor, folder: Path) -> list[str]:
    log = tl.trace(model, x)
    report, saved = folder / "report.html", log.save(folder / "run.tl")
    # A report works on a copy of the records, so a later round reuses nothing but statistics.
    slots = [slot for table in log.recording.values.values() for slot in table.values()]

    def write() -> None:
        for slot in slots:
            slot.cache = None
        tl.export.html(log, report)

    runs = {"forward": lambda: model(x), "report": write, "load": lambda: tl.load(saved)}
    seconds = interleaved(runs, rounds=7)
    return [
        name,
        f"{len(log.ops):,}",
        f"{report.stat().st_size / 1e3:,.0f} KB",
        f"{seconds['report'] * 1e3:,.0f} ms",
        f"{seconds['report'] / seconds['forward']:.2f}",
        f"{saved.stat().st_size / 1e6:,.0f} MB",
        f"{seconds['load'] * 1e3:,.0f} ms",
    ]


def real_models(folder: Path) -> list[list[str]]:
    model, tokens = gpt2()
    rows = [real_model("GPT-2, 128 tokens", model, tokens, folder)]
    model.transformer.h[7].mlp.c_fc.weight[5, 100] = torch.nan
    rows.append(real_model("GPT-2 with a NaN weight", model, tokens, folder))
    return [*rows, real_model("ResNet-50", *resnet50(), folder)]


def growth(folder: Path) -> list[list[str]]:
    logs = {folder / f"{count}.html": tl.trace(*blocks(count)) for count in (1, 250, 1000, 2500)}
    runs = {str(path): partial(tl.export.html, log, path) for path, log in logs.items()}
    seconds = interleaved(runs, rounds=5)
    # The smallest stands for what every report costs, such as the script.
    base, *larger = logs
    rows = []
    for path in larger:
        ops, size, time = len(logs[path].ops), path.stat().st_size, seconds[str(path)]
        per_op = (size - base.stat().st_size) / ops, (time - seconds[str(base)]) / ops
        totals = [f"{ops:,}", f"{size / 1e3:,.0f} KB", f"{time * 1e3:,.0f} ms"]
        rows.append([*totals, f"{per_op[0]:,.0f} B", f"{per_op[1] * 1e6:,.0f} µs"])
    return rows


@torch.no_grad()
def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print("Target: GPT-2's report is under 1,000 KB and takes under 2 forward passes.\n")
        header = ["model", "ops", "report", "time", "in forward passes", "saved trace", "load"]
        print_table(header, real_models(folder))
        print("Target: size and time per op are level up to 10,000 ops.\n")
        print_table(["ops", "report", "time", "size per op", "time per op"], growth(folder))


if __name__ == "__main__":
    main()
