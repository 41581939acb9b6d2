"""What the benchmarks share: the workloads, interleaved timing and the table."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn


class Blocks(nn.Module):
    """Four tiny ops a block, so that nothing but the cost of recording an op shows."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + 0.01 * torch.relu(layer(x))
        return x


def blocks(count: int = 500) -> tuple[nn.Module, torch.Tensor]:
    model = Blocks(count).eval()
    for weight in model.parameters():
        # Or else the sum of many thousands of blocks overflows.
        weight.data *= min(1, 500 / count)
    return model, torch.randn(4, 16)


def gpt2() -> tuple[nn.Module, torch.Tensor]:
    """GPT-2 on 128 tokens. Random weights take the same time and need no download."""
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config()).eval(), torch.randint(50257, (1, 128))


def resnet50() -> tuple[nn.Module, torch.Tensor]:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return model.eval(), torch.randn(1, 3, 224, 224)


def interleaved(runs: Mapping[str, Callable[[], object]], rounds: int = 15) -> dict[str, float]:
    """The median seconds of each function. They take turns, after one round of warm-up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            gc.collect()
            start = time.perf_counter()
            result = run()
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
