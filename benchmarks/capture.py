"""The time of a capture with everything saved and checked, over that of the least it must do."""

import time

import torch
import torchlens
from torch.overrides import TorchFunctionMode
from torchview import draw_graph
from transformers import GPT2Config, GPT2LMHeadModel

import torchlens_nb as tl
from benchmarks import common
from torchlens_nb.observe.observer import Listener, Observer

WORKLOADS = {
    "GPT-2, 128 tokens": (common.gpt2, "1.1x"),
    "ResNet-50, one image": (common.resnet50, "1.2x"),
    "500 tiny blocks": (common.blocks, "3.5x"),
}


class BareMode(TorchFunctionMode):
    """Keeps each value and sums it. It has no graph, and lets in-place ops spoil what it kept."""

    def __init__(self) -> None:
        self.kept: list[torch.Tensor] = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for value in result if isinstance(result, tuple) else (result,):
            if isinstance(value, torch.Tensor):
                self.kept += (value, value.sum())
        return result


def bare(model: torch.nn.Module, x: torch.Tensor) -> BareMode:
    with BareMode() as mode:
        model(x)
    return mode


class KeepsOnly(Listener):
    """Hears the events that a capture needs, and does with them what the bare mode does."""

    def __init__(self) -> None:
        self.kept: list[torch.Tensor] = []

    def module_entered(self, module, args, frame):
        pass

    def module_returned(self, module, args, kwargs, output):
        pass

    def kernel_starting(self, call):
        pass

    def call_returned(self, call, returned):
        for value in returned if isinstance(returned, tuple) else (returned,):
            if isinstance(value, torch.Tensor):
                self.kept += (value, value.sum())
        return returned


def observed(model: torch.nn.Module, x: torch.Tensor) -> KeepsOnly:
    with Observer([listener := KeepsOnly()]):
        model(x)
    return listener


def judged(log: tl.Trace) -> tl.Trace:
    """The trace is handed back so that freeing it is not timed, as with the bare mode."""
    assert log.health.ok
    return log


def shown(log: tl.Trace) -> tl.Trace:
    judged(log).card()
    return log


def against_plain(
    model: torch.nn.Module, x: torch.Tensor, tool, rounds: int
) -> tuple[float, float]:
    seconds = common.interleaved(
        {"plain": lambda: model(x), "tool": lambda: tool(model, x)}, rounds
    )
    return seconds["plain"], seconds["tool"] / seconds["plain"]


def own_times(model: torch.nn.Module, x: torch.Tensor) -> list[float]:
    runs = {
        "plain": lambda: model(x),
        "bare": lambda: bare(model, x),
        "observed": lambda: observed(model, x),
        "ours": lambda: judged(tl.trace(model, x)),
        "with its card": lambda: shown(tl.trace(model, x)),
    }
    return list(common.interleaved(runs, 20).values())


def training_step() -> list[list[str]]:
    sizes = dict(n_layer=4, n_embd=256, n_head=4, n_positions=128, vocab_size=2048)
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(2048, (8, 128))

    def step() -> None:
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    def recorded(save: str) -> tl.Trace:
        with tl.record(model, save=save) as log:
            step()
        return judged(log)

    runs = {"plain": step, "all": lambda: recorded("all"), "none": lambda: recorded("none")}
    plain, ours, unsaved = common.interleaved(runs).values()
    return [
        ["tl.record of a training step", f"{plain:.2f} s", f"{ours / plain:.2f}x", "1.6x"],
        ['the same with save="none"', f"{plain:.2f} s", f"{unsaved / plain:.2f}x", ""],
    ]


@torch.no_grad()
def first_card() -> list[str]:
    model, x = common.blocks(50_000)
    start = time.perf_counter()
    log = tl.trace(model, x)
    captured = time.perf_counter()
    log.card()
    ratio = (time.perf_counter() - captured) / (captured - start)
    return ["first card of 200,000 ops", f"{captured - start:.1f} s", f"{ratio:.2f}x", "0.2x"]


def main() -> None:
    built = {name: build() for name, (build, _) in WORKLOADS.items()}
    rows = {}
    with torch.no_grad():
        for name, (model, x) in built.items():
            plain, least, unrecorded, ours, with_card = own_times(model, x)
            over_bare = [f"{ours / least:.2f}x", WORKLOADS[name][1], f"{with_card / least:.2f}x"]
            over_bare.append(f"{unrecorded / least:.2f}x")
            rows[name] = [name, f"{plain * 1e3:.1f} ms", *over_bare, f"{ours / plain:.2f}x"]
    others = [*training_step(), first_card()]
    common.print_table(["work", "plain step, or capture", "ratio", "target"], others)
    with torch.no_grad():
        # TorchLens comes last, because it patches torch for the rest of the process.
        for tool in (lambda model, x: draw_graph(model, x, device="cpu"), torchlens.trace):
            for name, (model, x) in built.items():
                try:
                    rows[name].append(f"{against_plain(model, x, tool, 3)[1]:.1f}x")
                except Exception as error:
                    rows[name].append(f"raised {type(error).__name__}")
    header = [
        "workload",
        "plain pass",
        "over bare mode",
        "target",
        "with the first card",
        "observing alone",
        "over plain",
    ]
    common.print_table([*header, "torchview", "TorchLens"], list(rows.values()))


if __name__ == "__main__":
    main()
