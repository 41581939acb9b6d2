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


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("weights", lambda model, optimizer, x: model[0].weight.mul_(1.01)),
        ("data", lambda model, optimizer, x: x[0].add_(1)),
        ("random_state", lambda model, optimizer, x: torch.rand(1)),
        ("learning_rate", lambda model, optimizer, x: optimizer.param_groups[0].update(lr=0.02)),
        ("optimizer_state", lambda model, optimizer, x: optimizer.state.clear()),
        ("arithmetic", lambda model, optimizer, x: setattr(model[1], "p", 0.4)),
    ],
)
def test_each_cause_is_found_at_its_step(cause, change):
    result = tl.compare(train(dropout=0.5)[0], train(at_step_7(change), dropout=0.5)[0])
    assert (result.first_step, result.cause, result.equal) == (7, cause, False)


def test_a_random_state_that_nothing_draws_from_is_no_cause():
    result = tl.compare(train()[0], train(at_step_7(lambda *_: torch.rand(1)))[0])
    assert result
    assert "the random state, to no effect" in result.notices[0]


def test_a_resumed_run_is_lined_up_by_its_weights_either_way_round():
    whole, state = train()
    resumed, forgetful = train(state=state)[0], train(state=state[:1])[0]
    assert [tl.compare(*runs).offset for runs in ((whole, resumed), (resumed, whole))] == [5, -5]
    assert tl.compare(whole, resumed)
    for runs, step in (((whole, forgetful), SAVED_AT), ((forgetful, whole), 0)):
        result = tl.compare(*runs)
        assert (result.first_step, result.cause) == (step, "optimizer_state")
    state[0]["0.weight"] += 1
    result = tl.compare(whole, train(state=state)[0])
    assert (result.first_step, result.cause) == (SAVED_AT, "weights")
