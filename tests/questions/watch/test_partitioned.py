"""What DeepSpeed's ZeRO-3 does to a model and its optimizer."""

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.rerun.tally import Tally


def test_an_optimizer_that_steps_for_each_part_of_the_weights_in_turn():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        for step in range(9):
            model.zero_grad()
            model(torch.ones(2, 4) * (torch.nan if step == 6 else 1)).sum().backward()
            for layer in model:
                optimizer.param_groups[0]["params"] = list(layer.parameters())
                optimizer.step()

    with pytest.raises(tl.TrainingFault), tl.watch(model) as run:
        train()
    assert run.fault.step == 6


def test_a_model_whose_weights_are_gathered_as_it_runs_is_never_replayed():
    model, calls = nn.Linear(4, 1), Tally()
    model.weight.ds_id = 0
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train():
        model(torch.ones(2, 4) * torch.nan).sum().backward()
        optimizer.step()

    with pytest.raises(tl.TrainingFault), tl.watch(model) as run:
        train()
    assert (len(calls), run.fault.step, run.fault.trace) == (1, 0, None)
