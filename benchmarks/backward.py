"""What recording gradients costs, against a plain forward and backward pass."""

import torch

import torchlens_nb as tl
from benchmarks.common import gpt2, interleaved, print_table

TARGET = 1.6


def main() -> None:
    torch.manual_seed(0)
    model, tokens = gpt2()

    def plain() -> None:
        model(tokens, labels=tokens).loss.backward()
        model.zero_grad()

    def recorded() -> tl.Trace:
        with tl.record(model) as log:
            model(tokens, labels=tokens).loss.backward()
        model.zero_grad()
        assert log.health.ok
        return log

    def traced(save: str) -> tl.Trace:
        log = tl.trace(model, tokens, labels=tokens, backward=True, save=save)
        assert log.health.ok
        return log

    seconds = interleaved(
        {
            "plain forward and backward": plain,
            "trace(backward=True)": lambda: traced("all"),
            'the same with save="none"': lambda: traced("none"),
            "record around loss.backward()": recorded,
        },
        rounds=7,
    )
    base = seconds["plain forward and backward"]
    print_table(
        ["GPT-2, 128 tokens", "ms", "times plain", "target"],
        [
            [name, f"{1000 * time:.0f}", f"{time / base:.2f}", TARGET if "=True" in name else ""]
            for name, time in seconds.items()
        ],
    )


if __name__ == "__main__":
    main()
