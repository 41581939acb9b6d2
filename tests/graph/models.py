"""Small models with the shapes of graph that matter to the explorer."""

import os
import sys

import torch
from torch import nn

import torchlens_nb as tl


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))

    def forward(self, x, mask):
        return x + self.mlp(self.norm(x)).view(-1, 4).mul_(mask)


class Stack(nn.Module):
    """Repeated blocks, with a mask that feeds each of them."""

    def __init__(self, depth=6):
        super().__init__()
        self.embed = nn.Linear(2, 4)
        self.h = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(4, 5)

    def forward(self, x, mask):
        x = self.embed(x)
        for block in self.h:
            x = block(x, mask)
        return self.head(x)


def stack(depth=6, *, spoiled=None):
    """A trace of `Stack`, with a NaN in the first linear layer of block `spoiled`."""
    torch.manual_seed(0)
    model = Stack(depth)
    if spoiled is not None:
        model.h[spoiled].mlp[0].weight.data[0, 0] = torch.nan
    return tl.trace(model, torch.randn(3, 2), mask=torch.ones(3, 1))


def on_one_rank():
    """A trace with a sharded tensor and a collective, in a process group of this process alone."""
    from torch import distributed
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def step(sharded):
        local = (sharded * 2).to_local().clone()
        distributed.all_reduce(local)
        return local

    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        return tl.trace(step, DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)]))
    finally:
        distributed.destroy_process_group()
