"""The time of a capture with everything saved and checked, over that of a plain `no_grad` pass."""

import torch
import torchlens
from torchview import draw_graph

import torchlens_nb as tl
from benchmarks import common

WORKLOADS = {
    "GPT-2, 128 tokens": (common.gpt2, "1.4x"),
    "ResNet-50, one image": (common.resnet50, "1.5x"),
    "500 tiny blocks": (common.blocks, "10x"),
}


def against_plain(
    model: torch.nn.Module, x: torch.Tensor, tool, rounds: int
) -> tuple[float, float]:
    seconds = common.interleaved(
        {"plain": lambda: model(x), "tool": lambda: tool(model, x)}, rounds
    )
    return seconds["plain"], seconds["tool"] / seconds["plain"]


def main() -> None:
    built = {name: build() for name, (build, _) in WORKLOADS.items()}
    rows = {}
    with torch.no_grad():
        for name, (model, x) in built.items():
            plain, ratio = against_plain(model, x, tl.trace, 25)
            rows[name] = [name, f"{plain * 1e3:.1f} ms", f"{ratio:.2f}x", WORKLOADS[name][1]]
        # TorchLens comes last, because it patches torch for the rest of the process.
        for tool in (lambda model, x: draw_graph(model, x, device="cpu"), torchlens.trace):
            for name, (model, x) in built.items():
                try:
                    rows[name].append(f"{against_plain(model, x, tool, 3)[1]:.1f}x")
                except Exception as error:
                    rows[name].append(f"raised {type(error).__name__}")
    header = ["workload", "plain pass", "torchlens_nb", "target", "torchview", "TorchLens"]
    common.print_table(header, list(rows.values()))


if __name__ == "__main__":
    main()
