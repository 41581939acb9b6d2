"""What the rules and `tl.check` cost, against a plain trace."""

import time

import torch

import torchlens_nb as tl
from benchmarks.common import blocks, interleaved, print_table, resnet50


def small_gpt2(layers: int, width: int) -> tuple[torch.nn.Module, torch.Tensor]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=layers, n_embd=width, n_head=4, vocab_size=1000, use_cache=False)
    return GPT2LMHeadModel(config), torch.randint(1000, (4, 64))


def measure(name: str, model: torch.nn.Module, x: torch.Tensor, **options: object) -> list[str]:
    rules = []

    def trace_and_find() -> None:
        log = tl.trace(model, x)
        start = time.perf_counter()
        len(log.findings)
        rules.append(time.perf_counter() - start)

    runs = {
        "trace": lambda: tl.trace(model, x),
        "check": lambda: tl.check(model, x, **options),
        "find": trace_and_find,
    }
    seconds = interleaved(runs, rounds=3)
    found = ", ".join(finding.code for finding in tl.check(model, x, **options).findings)
    ratios = (min(rules) / seconds["trace"], seconds["check"] / seconds["trace"])
    return [name, f"{seconds['trace'] * 1000:,.0f} ms", *(f"{r:.2f}x" for r in ratios), found]


if __name__ == "__main__":
    print("Times over a plain trace. Target: 10x for tl.check.\n")
    right = torch.arange(64) >= torch.tensor([64, 40, 50, 60])[:, None]
    clean, leaking = ({"causal_dim": 1, "padding": it} for it in (right, right.flip(1)))
    rows = [
        measure("GPT-2, 4 layers of 256, all three leaks", *small_gpt2(4, 256), **clean),
        measure("the same, with padding that it attends to", *small_gpt2(4, 256), **leaking),
        measure("GPT-2, 2 layers of 32, all three leaks", *small_gpt2(2, 32), **clean),
        measure(
            "ResNet-50 in training, 2 images", resnet50()[0].train(), torch.randn(2, 3, 64, 64)
        ),
        measure("2,000 tiny ops", blocks()[0], torch.randn(32, 16)),
    ]
    print_table(["workload", "trace", "log.findings", "tl.check", "found"], rows)
