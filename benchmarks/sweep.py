"""`tl.sweep` against a loop of forward hooks, and `tl.collect` against the plain passes."""

import tempfile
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


def sweeping(model):
    ids = torch.randint(50257, (1, POSITIONS))
    other = ids.index_fill(1, torch.tensor([9]), 5335)
    clean = tl.trace(model, ids, save=["transformer.h.*"])
    settings = {"sites": "transformer.h.*", "action": tl.replace_with(clean), "metric": gap}
    ways = {
        "a loop of hooks": lambda: patch_with_hooks(model, other, clean),
        "batch_dim=0": lambda: tl.sweep(model, other, over=1, batch_dim=0, **settings).values,
    }
    results = {}
    seconds = interleaved(
        {name: lambda name=name: results.update({name: ways[name]()}) for name in ways}, rounds=1
    )
    hooks, stacked = seconds.values()
    error = (results["a loop of hooks"] - results["batch_dim=0"]).abs().max()
    print_table(
        ["GPT-2, 12 blocks × 14 positions", "Hooks", "tl.sweep", "Times faster", "Largest error"],
        [
            [
                "patching",
                f"{hooks:.1f} s",
                f"{stacked:.1f} s",
                f"{hooks / stacked:.1f}",
                f"{error:.1e}",
            ]
        ],
    )


def collecting(model, folder):
    batches = torch.randint(50257, (32, POSITIONS)).split(8)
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
