"""What a report and a saved trace cost: against a forward pass, and as the trace grows."""

import tempfile
from pathlib import Path

import torch

import torchlens_nb as tl
from benchmarks.common import blocks, gpt2, interleaved, print_table, resnet50


def real_model(name: str, model: torch.nn.Module, x: torch.Tensor, folder: Path) -> list[str]:
    log = tl.trace(model, x)
    report, saved = folder / "report.html", log.save(folder / "run.tl")
    # A report works on a copy of the records, so a later round reuses nothing but statistics.
    slots = log.recording.values["op"].values()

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


def growth(folder: Path) -> list[list[str]]:
    logs = {folder / f"{count}.html": tl.trace(*blocks(count)) for count in (1, 250, 1000, 2500)}
    runs = {str(path): lambda path=path: tl.export.html(logs[path], path) for path in logs}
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
        models = {"GPT-2, 128 tokens": gpt2, "ResNet-50": resnet50}
        print_table(
            ["model", "ops", "report", "time", "in forward passes", "saved trace", "load"],
            [real_model(name, *build(), folder) for name, build in models.items()],
        )
        print_table(["ops", "report", "time", "size per op", "time per op"], growth(folder))


if __name__ == "__main__":
    main()
