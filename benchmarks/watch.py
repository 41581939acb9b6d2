"""What watching costs in time and in peak memory, against a plain training step."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from io import StringIO

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.debug_utils import DebugUnderflowOverflow

import torchlens_nb as tl
from benchmarks.common import print_table

# Layers, width, tokens in each of 8 rows, steps in a turn, turns, and the target.
SIZES = {"mid": (4, 256, 128, 5, 6, 1.05), "tiny": (2, 32, 16, 50, 6, 1.3)}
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
    "tl.watch": tl.watch,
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
    """A turn has a whole number of the watcher's sampling periods. Its first step is not timed."""
    with WAYS[way](model):
        step()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - start) / steps


def peak_bytes(way: str, model: nn.Module, step: Callable[[], None]) -> int:
    """Of tensors: the weights, the optimizer's state and what two steps allocate."""
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profiler, WAYS[way](model):
        step()
        step()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    peak = int(torch.tensor([size for _, size in changes]).cumsum(0).max())
    return peak + 3 * sum(weight.nbytes for weight in model.parameters())


def main() -> None:
    for name, (layers, width, length, steps, turns, target) in SIZES.items():
        model, step = training(layers, width, length)
        times: dict[str, list[float]] = {way: [] for way in WAYS}
        with redirect_stderr(StringIO()):
            for turn in range(turns):
                # The slow ways need fewer turns to be told from the plain one.
                for way in list(WAYS)[: None if turn < 2 else 2]:
                    times[way].append(seconds_per_step(way, model, step, steps))
            memory = peak_bytes("tl.watch", model, step) / peak_bytes("plain", model, step)
        seconds = {way: statistics.median(found) for way, found in times.items()}
        rows = [
            [
                way,
                f"{1000 * each:.1f}",
                f"{each / seconds['plain']:.2f}",
                target if way == "tl.watch" else "",
            ]
            for way, each in seconds.items()
        ]
        rows.append(["tl.watch, peak memory", "", f"{memory:.3f}", MEMORY_TARGET])
        title = f"{name} GPT-2: {layers} layers of width {width}, 8 × {length} tokens"
        print_table([title, "ms a step", "times plain", "target"], rows)


if __name__ == "__main__":
    main()
