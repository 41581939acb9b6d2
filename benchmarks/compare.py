"""What comparisons and snapshots cost: `python -m benchmarks.compare`."""

import copy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import torchlens_nb as tl
from benchmarks.common import blocks, gpt2, interleaved, print_table


class Layer(nn.Module):
    """A block of GPT-2 with other names, split projections, and a fused activation."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.first, self.second = block.ln_1, block.ln_2
        fused = block.attn.c_attn
        self.qkv = nn.ModuleList(map(linear, fused.weight.chunk(3, 1), fused.bias.chunk(3)))
        others = block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
        self.out, self.up, self.down = (linear(other.weight, other.bias) for other in others)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.first(x)
        q, k, v = (layer(y).unflatten(-1, (12, -1)).transpose(1, 2) for layer in self.qkv)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x)), approximate="tanh"))


class Port(nn.Module):
    def __init__(self, body: Any) -> None:
        super().__init__()
        self.words, self.places, self.last = body.wte, body.wpe, body.ln_f
        self.layers = nn.Sequential(*map(Layer, body.h))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        return F.linear(self.last(self.layers(x)), self.words.weight)


def linear(weight: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


@torch.no_grad()
def ports() -> None:
    model, ids = gpt2()
    before, port = tl.trace(model, ids), Port(model.transformer)
    right = tl.trace(port, ids)
    square = port.get_submodule("layers.6.out")
    square.weight = nn.Parameter(square.weight.T.contiguous())
    wrong = tl.trace(port, ids)
    step = tl.trace(model, ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values)
    runs = {
        "itself, by values": partial(tl.compare, before, tl.trace(model, ids), match="values"),
        "a correct port": partial(tl.compare, before, right),
        "a port with a transposed weight": partial(tl.compare, before, wrong),
        "a cached step, with `part=`": partial(tl.compare, before, step, part=(1, -1)),
    }
    seconds = interleaved({"forward": partial(model, ids), **runs}, rounds=3)
    rows = []
    for name, run in runs.items():
        result = run()
        found = result.first_divergence and result.after[result.first_divergence].module
        rows.append([name, f"{seconds[name] / seconds['forward']:.1f}", found or result.status])
    print("GPT-2 on 128 tokens. Target: at most 5 forward passes.")
    print_table(["GPT-2 against", "forward passes", "answer"], rows)


@torch.no_grad()
def growth_by_values() -> None:
    rows = []
    for ops in (1_000, 8_000):
        model, x = blocks(ops // 4)
        run = partial(tl.compare, tl.trace(model, x), tl.trace(model, x), match="values")
        seconds = interleaved({"values": run}, rounds=1)["values"]
        rows.append([f"{ops:,}", f"{seconds / ops * 1e6:.0f} µs"])
    print("For each op. Target: flat as the trace grows.")
    print_table(["ops", "compare by values"], rows)


def growth() -> None:
    rows = []
    for ops in (1_000, 40_000):
        model, x = blocks(ops // 4)
        longer = copy.deepcopy(model)
        longer.get_submodule("layers").insert(ops // 8, nn.Linear(16, 16))
        with torch.no_grad(), TemporaryDirectory() as folder:
            before, path = tl.trace(model, x), Path(folder, "model.lens.json")
            runs = {
                "compare, same model": partial(tl.compare, before, tl.trace(model, x)),
                "compare, one block inserted": partial(tl.compare, before, tl.trace(longer, x)),
                "write a snapshot": partial(tl.export.snapshot, before, path),
                "load it": partial(tl.load, path),
            }
            seconds = interleaved(runs, rounds=1 if ops > 1_000 else 5)
            times = (f"{time / ops * 1e6:.0f} µs" for time in seconds.values())
            rows.append([f"{ops:,}", *times, f"{path.stat().st_size // ops} B"])
    print("For each op. Target: flat as the trace grows.")
    print_table(["ops", *runs, "snapshot size"], rows)


def main() -> None:
    ports()
    growth_by_values()
    growth()


if __name__ == "__main__":
    main()
