"""`tl.sweep` against a loop of forward hooks, and `tl.collect` against the plain passes."""

import tempfile
import time
from pathlib import Path

import torch

import torchlens_nb as tl
from benchmarks.common import gpt2, interleaved, print_table

POSITIONS = 14


def gap(output):
    return output.logits[:, -1, 5335] - output.logits[:, -1, 1757]


def patch_with_hooks(model, other, clean):
    values = torch.empty(len(model.transformer.h), POSITIONS)
    for row, block in enumerate(model.transformer.h):
        source = clean[f"transformer.h.{row}"].out
        for position in range(POSITIONS):

            def patch(module, args, output, at=position, source=source):
                output[:, at] = source[:, at]

            with block.register_forward_hook(patch):
                values[row, position] = gap(model(other)).mean()
    return values


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def sweeping(model):
    """A loop takes many seconds, so each way is timed once, after the trace has warmed it up."""
    ids = torch.randint(50257, (1, POSITIONS))
    clean = tl.trace(model, ids, save=["transformer.h.*"])
    settings = {"sites": "transformer.h.*", "action": tl.replace_with(clean), "metric": gap}
    rows = []
    # Patches before the first difference change nothing, and a sweep does not run those.
    for position in (9, 0):
        other = ids.index_fill(1, torch.tensor([position]), 5335)
        expected, hooks = timed(patch_with_hooks, model, other, clean)
        sweep, ours = timed(tl.sweep, model, other, over=1, batch_dim=0, **settings)
        times = [f"{hooks:.1f} s", f"{ours:.1f} s", f"{hooks / ours:.1f}"]
        error = (sweep.values - expected).abs().max()
        rows.append([f"prompts differ at position {position}", *times, f"{error:.1e}"])
    header = ["Patching GPT-2 at 12 blocks × 14 positions", "A loop of hooks", "tl.sweep"]
    print_table([*header, "Times faster", "Largest difference"], rows)


def collecting(model, folder):
    batches = torch.randint(50257, (24, POSITIONS)).split(8)
    site, path = "transformer.h.6", folder / "values.safetensors"

    def plain():
        for batch in batches:
            model(batch)

    seconds = interleaved(
        {
            "plain": plain,
            "one block": lambda: tl.collect(model, batches, site),
            'every block, "mean"': lambda: tl.collect(model, batches, "*.h.*", reduce="mean"),
            "one block, to a file": lambda: tl.collect(model, batches, site, path=path),
        },
        rounds=7,
    )
    plain_seconds = seconds.pop("plain")
    print_table(
        ["tl.collect on GPT-2, batches of 8 × 14", "Time over the plain passes"],
        [[name, f"{taken / plain_seconds:.2f}"] for name, taken in seconds.items()],
    )


@torch.no_grad()
def main():
    torch.manual_seed(0)
    model, _ = gpt2()
    sweeping(model)
    with tempfile.TemporaryDirectory() as folder:
        collecting(model, Path(folder))


if __name__ == "__main__":
    main()
