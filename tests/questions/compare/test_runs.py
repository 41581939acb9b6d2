import copy
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchlens_nb as tl
from torchlens_nb.records.step_prints import StepPrints

STEPS, SAVED_AT = 12, 5


def train(change=lambda step, model, optimizer, x: None, state=None, dropout=0.0, stop=STEPS):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1))
    data, optimizer = torch.randn(STEPS, 8, 4), torch.optim.Adam(model.parameters(), 0.01)
    for owner, saved in zip((model, optimizer), state or (), strict=False):
        owner.load_state_dict(copy.deepcopy(saved))
    checkpoint = None
    with tl.watch(model) as run:
        for step in range(SAVED_AT if state else 0, stop):
            if step == SAVED_AT:
                checkpoint = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            x = data[step].clone()
            with torch.no_grad():
                change(step, model, optimizer, x)
            optimizer.zero_grad()
            F.mse_loss(model(x), x[:, :1]).backward()
            optimizer.step()
    return run, checkpoint


def at_step_7(change):
    return lambda step, *rest: step == 7 and change(*rest)


def without_fingerprints(run):
    run.state.prints = StepPrints()
    return run


def test_runs_without_fingerprints_are_compared_by_their_histories(tmp_path):
    whole, state = train()
    other = train(at_step_7(lambda model, optimizer, x: x.add_(1)))[0]
    path = without_fingerprints(whole).save(tmp_path / "whole.tl")
    result = tl.compare(path, other)
    assert (result.status, result.first_step, result.cause) == ("different", 7, None)
    assert "by their histories" in result.notices[0]
    resumed = tl.compare(path, train(state=state)[0])
    assert (resumed.status, resumed.offset) == ("equal", SAVED_AT)


def test_a_comparison_of_runs_is_a_result(tmp_path):
    whole, other = train()[0], train(at_step_7(lambda model, optimizer, x: x.add_(1)), stop=9)[0]
    result = tl.compare(whole, other)
    assert isinstance(result, tl.Comparison)
    assert json.loads(json.dumps(result.to_dict()))["first_step"] == 7
    table = result.to_pandas()
    assert (table.loss_before == table.loss_after).tolist() == [True] * 7 + [False] * 5
    assert "part at step 7" in tl.export.html(result, tmp_path / "runs.html").read_text()
    assert tl.compare(whole, other, rtol=1e6, atol=1)


def test_what_cannot_be_compared_is_not_equal():
    run, empty = train(stop=2)[0], train(stop=0)[0]
    assert tl.compare(run, empty).equal is None
    with pytest.raises(tl.UsageError, match="not one of each"):
        tl.compare(run, tl.trace(torch.relu, torch.ones(2)))
    with pytest.raises(tl.UsageError, match="not of runs"):
        tl.compare(run, run, match="values")
