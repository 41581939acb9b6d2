"""How close a profile's figures are: its time to a plain call's, its peak to torch.profiler's."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

import torchlens_nb as tl
from benchmarks.common import blocks, gpt2, interleaved, print_table, resnet50

TARGET = "0.85 to 1.15"


def loss_of(output: Any) -> torch.Tensor:
    return getattr(output, "logits", output).sum()


def plain_run(model: nn.Module, x: torch.Tensor, backward: bool) -> object:
    model.zero_grad()
    output = model(x)
    if backward:
        loss_of(output).backward()
    return output


def allocator_peak(run: Callable[[], object]) -> int:
    """The most that torch's CPU allocator held at once, scratch memory included."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


def main() -> None:
    torch.manual_seed(0)
    rows = []
    for name, build in {"GPT-2": gpt2, "ResNet-50": resnet50, "500 tiny blocks": blocks}.items():
        model, x = build()
        for backward in (False, True):
            plain = partial(plain_run, model, x, backward)
            # These plain calls are not the ones that the profile makes to correct itself.
            before = interleaved({"plain": plain}, rounds=3)["plain"]
            model.zero_grad()
            start = time.perf_counter()
            log = tl.profile(model, x, backward=loss_of if backward else None)
            waited = time.perf_counter() - start
            seconds = (before + interleaved({"plain": plain}, rounds=3)["plain"]) / 2
            reported = log.seconds + (log.backward_seconds or 0)
            model.zero_grad()
            rows.append(
                [
                    name + ", with backward" * backward,
                    f"{1000 * seconds:.0f}",
                    f"{reported / seconds:.2f}",
                    TARGET if build is not blocks else "",
                    f"{log.peak_bytes / 1e6:.1f}",
                    f"{log.peak_bytes / allocator_peak(plain):.2f}",
                    f"{waited:.1f}",
                ]
            )
    header = ["Work", "plain, ms", "reported over plain", "target"]
    print_table([*header, "peak, MB", "over the allocator's", "wait, s"], rows)


if __name__ == "__main__":
    main()
