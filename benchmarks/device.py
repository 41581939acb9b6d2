"""How many kernels a trace and a watched step launch, and how often they wait for the device.

The counts come from the stand-in accelerator of the tests. They say nothing of time.
"""

from collections.abc import Callable
from contextlib import redirect_stderr
from io import StringIO

import torch
from torch import nn

import torchlens_nb as tl
from benchmarks.common import print_table
from tests.device.stand_in import NAME, StandIn, load

STEPS = 40
# For the kernels of a trace with backward, as a multiple of those of a plain pass.
KERNEL_TARGET = 4


def counts(device: StandIn, run: Callable[[], object], repeats: int = 1) -> tuple[float, float]:
    """Kernels and waits for each repeat. The host also waits for a blocking copy to the device."""
    device.reset()
    for _ in range(repeats):
        run()
    return device.kernels / repeats, (device.host_reads + device.uploads) / repeats


def main() -> None:
    device = load()
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 4, "n_embd": 64, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=1000, **sizes)).to(NAME)
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(tokens: torch.Tensor) -> torch.Tensor:
        logits = model(tokens[:, :-1], use_cache=False).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def batch() -> torch.Tensor:
        return torch.randint(1000, (8, 33), device=NAME)

    def step() -> None:
        optimizer.zero_grad()
        loss(batch()).backward()
        optimizer.step()

    step()
    optimizer.zero_grad()
    pairs = {
        "`tl.trace`": (
            counts(device, lambda: loss(batch())),
            counts(device, lambda: tl.trace(loss, batch())),
        ),
        "`tl.trace(backward=True)`": (
            counts(device, lambda: loss(batch()).backward()),
            counts(device, lambda: tl.trace(loss, batch(), backward=True)),
        ),
    }
    plain = counts(device, step, STEPS)
    with redirect_stderr(StringIO()), tl.watch(model, optimizer):
        first = counts(device, step, STEPS)
        later = counts(device, step, STEPS)
    pairs[f"`tl.watch`, each of the first {STEPS} steps"] = plain, first
    pairs[f"`tl.watch`, each of the next {STEPS}"] = plain, later
    rows = [
        (name, round(plain), round(ours), f"{ours / plain:.2f}", round(waits, 2), round(more, 2))
        for name, ((plain, waits), (ours, more)) in pairs.items()
    ]
    header = ("GPT-2, 4 layers", "Kernels, plain", "Kernels", "Ratio", "Waits, plain", "Waits")
    print_table(header, rows)
    print(f"The target for a trace with backward is a ratio of {KERNEL_TARGET} or less.")


if __name__ == "__main__":
    main()
