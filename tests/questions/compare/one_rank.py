"""One of two processes, which save their traces in the working directory."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import torchlens_nb as tl

rank = int(os.environ["RANK"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
distributed.init_process_group("gloo", Path("store").resolve().as_uri(), rank=rank, world_size=2)
layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
model = nn.parallel.DistributedDataParallel(layers)
x = torch.linspace(-1, 1, 8).reshape(2, 4)
with torch.no_grad():
    tl.trace(model, x).save("same-{rank}.tlens")
    layers[2].bias += rank
    tl.trace(model, x).save("drifted-{rank}.tlens")
    rows = distribute_tensor(x, init_device_mesh("cpu", (2,)), [Shard(0)])
    tl.trace(lambda rows: (rows * 2).full_tensor(), rows).save("sharded-{rank}.tlens")
distributed.destroy_process_group()
