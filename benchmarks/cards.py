"""What a trace's card costs, against the forward pass, and how its size follows the model's."""

import time

import torch

import torchlens_nb as tl
from benchmarks.common import blocks, gpt2, interleaved, print_table, resnet50
from torchlens_nb.records.recording import Recording
from torchlens_nb.results.trace import Trace

WORKLOADS = {
    "GPT-2, 128 tokens": gpt2,
    "ResNet-50, one image": resnet50,
    "2,000 tiny ops": blocks,
    "40,000 tiny ops": lambda: blocks(10_000),
}


@torch.no_grad()
def measure(name: str) -> list[str]:
    model, x = WORKLOADS[name]()
    log = tl.trace(model, x)
    start = time.perf_counter()
    card = log.card("log")
    first = time.perf_counter() - start

    def fresh_card() -> str:
        # A new recording of the same records has no verdict, summary or index yet.
        return Trace(Recording(log.recording.document, log.recording.values)).card("log")

    runs = {"forward": lambda: model(x), "fresh": fresh_card, "again": lambda: log.card("log")}
    seconds = interleaved(runs, rounds=3 if len(log) > 10_000 else 5)
    ratios = [part / seconds["forward"] for part in (first, seconds["fresh"], seconds["again"])]
    return [
        name,
        f"{seconds['forward'] * 1000:,.0f} ms",
        *(f"{ratio:.3f}x" for ratio in ratios),
        f"{len(card.encode()) / 1000:.1f} KB",
    ]


if __name__ == "__main__":
    print("A card's time as a share of the forward pass. Targets: 0.1x on GPT-2, and 40 KB.\n")
    header = ["workload", "forward", "one cold card", "card of a new trace", "shown again", "size"]
    print_table(header, [measure(name) for name in WORKLOADS])
