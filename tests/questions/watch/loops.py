"""Small models and loops for the tests of `tl.watch`."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import torchlens_nb as tl


class Log(nn.Module):
    def forward(self, x):
        return x.log()


def mlp():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 2)
    )


def seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)


def sgd(model, lr=0.01):
    return torch.optim.SGD(model.parameters(), lr=lr)


def train(optimizer, loss_at, steps):
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()


def fault_of(model, loss_at, steps=8, optimizer=None, **options):
    """The run of a loop that must raise."""
    optimizer = optimizer or sgd(model)
    with pytest.raises(tl.TrainingFault) as caught, tl.watch(model, optimizer, **options):
        train(optimizer, loss_at, steps)
    return caught.value.run


def everything(model):
    """All that a replay must leave alone, in a form that compares NaN as equal."""
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    return (
        [None if t is None else t.detach().numpy().tobytes() for t in tensors],
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        [module.training for module in model.modules()],
    )
