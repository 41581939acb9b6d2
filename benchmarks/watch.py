"""What watching costs in time and in peak memory, against a plain training step."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from io import StringIO

import psutil
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.debug_utils import DebugUnderflowOverflow

import torchlens_nb as tl
from benchmarks.common import print_table

# Layers, width, tokens in each of 8 rows, steps in a run, and the target.
SIZES = {"mid": (4, 256, 128, 300, 1.05), "tiny": (2, 32, 16, 3000, 1.3)}
LONG_RUN = 20_000
MEMORY_TARGET = 1.05


@contextmanager
def underflow_overflow(model: nn.Module) -> Iterator[None]:
    """It has no way to remove its hooks."""
    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():
        module._forward_hooks.clear()


WAYS: dict[str, Callable[[nn.Module], AbstractContextManager[object]]] = {
    "plain": nullcontext,
    "tl.watch": lambda model: tl.watch(),
    "DebugUnderflowOverflow": underflow_overflow,
    "anomaly mode": lambda model: torch.autograd.set_detect_anomaly(True),
}


def training(layers: int, width: int, length: int) -> tuple[nn.Module, Callable[[], None]]:
    torch.manual_seed(0)
    sizes = {"n_layer": layers, "n_embd": width, "n_head": 4, "n_positions": length}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=1000, bos_token_id=0, eos_token_id=0, **sizes))
    optimizer = torch.optim.AdamW(model.train().parameters())

    def step() -> None:
        tokens = torch.randint(1000, (8, length))
        optimizer.zero_grad()
        logits = model(tokens[:, :-1], use_cache=False).logits
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

    step()
    return model, step


def seconds_per_step(way: str, model: nn.Module, step: Callable[[], None], steps: int) -> float:
    """The whole block is timed, with its start, its checkups and its end."""
    start = time.perf_counter()
    with WAYS[way](model):
        for _ in range(steps):
            step()
    return (time.perf_counter() - start) / steps


def peak_bytes(way: str, model: nn.Module, step: Callable[[], None]) -> int:
    """Of tensors: the weights, the optimizer's state and what two ordinary steps allocate."""
    with WAYS[way](model):
        for _ in range(3):
            step()
        model.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profiler:
            step()
            step()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = int(torch.tensor([size for _, size in changes]).cumsum(0).max())
    return peak + 3 * sum(weight.nbytes for weight in model.parameters())


def growth_of_a_long_run() -> float:
    """The megabytes that the process gains over the last three quarters of the steps."""
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer, sizes = torch.optim.SGD(model.parameters(), 0.01), []
    with tl.watch():
        for step in range(LONG_RUN + 1):
            optimizer.zero_grad()
            model(torch.randn(8, 8)).square().mean().backward()
            optimizer.step()
            if step in (LONG_RUN // 4, LONG_RUN):
                sizes.append(psutil.Process().memory_info().rss)
    return (sizes[1] - sizes[0]) / 1e6


def main() -> None:
    for name, (layers, width, length, steps, target) in SIZES.items():
        model, step = training(layers, width, length)
        with redirect_stderr(StringIO()):
            memory = peak_bytes("tl.watch", model, step) / peak_bytes("plain", model, step)
            # Half of the plain run comes before the watched one, and half after it.
            before = seconds_per_step("plain", model, step, steps // 2)
            seconds = {"tl.watch": seconds_per_step("tl.watch", model, step, steps)}
            plain = (before + seconds_per_step("plain", model, step, steps // 2)) / 2
            for way in list(WAYS)[2:]:
                seconds[way] = seconds_per_step(way, model, step, steps // 30)
        rows = [
            [way, f"{1000 * each:.1f}", f"{each / plain:.2f}", target if way == "tl.watch" else ""]
            for way, each in ({"plain": plain} | seconds).items()
        ]
        rows.append(["tl.watch, peak memory", "", f"{memory:.3f}", MEMORY_TARGET])
        title = f"{name} GPT-2: {steps:,} steps, {layers} layers of width {width}, 8 × {length}"
        print_table([title, "ms a step", "times plain", "target"], rows)
    with redirect_stderr(StringIO()):
        grown = growth_of_a_long_run()
    print(f"From step {LONG_RUN // 4:,} to {LONG_RUN:,}, the process grew by {grown:.1f} MB.")


if __name__ == "__main__":
    main()
