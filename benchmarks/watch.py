"""What watching costs in time and in peak memory, against a plain training run.

`python -m benchmarks.watch 0.1` runs a tenth of the steps.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
)
from io import StringIO
from multiprocessing.connection import Connection

import psutil
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.debug_utils import DebugUnderflowOverflow

import torchlens_nb as tl
from benchmarks.common import print_table

# Layers, width, tokens in each of 8 rows, steps in a run, and the target.
SIZES = {"mid": (4, 256, 128, 300, 1.05), "tiny": (2, 32, 16, 3000, 1.3)}
TURNS = 30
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
        # They can be learnt, so the run is a healthy one.
        tokens = (torch.randint(1000, (8, 1)) + torch.randint(4, (8, length)).cumsum(1)) % 1000
        optimizer.zero_grad()
        logits = model(tokens[:, :-1], use_cache=False).logits
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

    step()
    return model, step


def run_in_turns(way: str, sizes: tuple[int, int, int], steps: int, turns: Connection) -> None:
    """One run, which stands still between its turns. Its start and its end are timed too."""
    model, step = training(*sizes)
    turns.send(0.0)
    with redirect_stderr(StringIO()), ExitStack() as block:
        for turn in range(TURNS):
            turns.recv()
            start = time.perf_counter()
            if turn == 0:
                block.enter_context(WAYS[way](model))
            for _ in range(turn, steps, TURNS):
                step()
            if turn == TURNS - 1:
                block.close()
            turns.send(time.perf_counter() - start)
    turns.recv()


def seconds_per_step(sizes: tuple[int, int, int], steps: dict[str, int]) -> dict[str, float]:
    """The runs take turns, so that the machine's drift is the same for all.

    Each has a process of its own, since the hooks of one would slow the others.
    """
    spawn, seconds = multiprocessing.get_context("spawn"), dict.fromkeys(steps, 0.0)
    pipes: dict[str, Connection] = {}
    for way, count in steps.items():
        pipes[way], theirs = spawn.Pipe()
        spawn.Process(target=run_in_turns, args=(way, sizes, count, theirs), daemon=True).start()
        theirs.close()
        pipes[way].recv()
    for turn in range(TURNS):
        for way in reversed(pipes) if turn % 2 else pipes:
            pipes[way].send(turn)
            seconds[way] += pipes[way].recv() / steps[way]
    for pipe in pipes.values():
        pipe.send(None)
    return seconds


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


def growth_of_a_long_run(steps: int) -> float:
    """The megabytes that the process gains over the last three quarters of the steps."""
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer, sizes = torch.optim.SGD(model.parameters(), 0.01), []
    with tl.watch():
        for step in range(steps + 1):
            optimizer.zero_grad()
            model(torch.randn(8, 8)).square().mean().backward()
            optimizer.step()
            if step in (steps // 4, steps):
                sizes.append(psutil.Process().memory_info().rss)
    return (sizes[1] - sizes[0]) / 1e6


def main(share: float) -> None:
    """share: of the steps to run. The targets are for all of them."""
    for name, (layers, width, length, steps, target) in SIZES.items():
        steps = round(share * steps)
        # The other tools cost the same in each step, so a few steps tell.
        counts = {way: steps if way in ("plain", "tl.watch") else TURNS for way in WAYS}
        seconds = seconds_per_step((layers, width, length), counts)
        model, step = training(layers, width, length)
        with redirect_stderr(StringIO()):
            memory = peak_bytes("tl.watch", model, step) / peak_bytes("plain", model, step)
        plain = seconds["plain"]
        rows = [
            [way, f"{1000 * each:.1f}", f"{each / plain:.2f}", target if way == "tl.watch" else ""]
            for way, each in seconds.items()
        ]
        rows.append(["tl.watch, peak memory", "", f"{memory:.3f}", MEMORY_TARGET])
        title = f"{name} GPT-2: {steps:,} steps, {layers} layers of width {width}, 8 × {length}"
        print_table([title, "ms a step", "times plain", "target"], rows)
    steps = round(share * LONG_RUN)
    with redirect_stderr(StringIO()):
        grown = growth_of_a_long_run(steps)
    print(f"From step {steps // 4:,} to {steps:,}, the process grew by {grown:.1f} MB.")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1.0)
