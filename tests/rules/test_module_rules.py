"""`unregistered` and `train_mode`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.rules.silent_bugs import Net, codes, mlp, only

X = torch.linspace(-1, 1, 32).view(8, 4)


def both_ways(model):
    with tl.record(model) as recorded:
        model(X)
    with tl.record() as unnamed:
        model(X)
    return tl.trace(model, X), tl.trace(lambda x: model(x), X), recorded, unnamed


@pytest.mark.parametrize(
    ("function", "held", "weights"),
    [
        (lambda m, x: m.held[1](m.held[0](x)), [nn.Linear(4, 4), nn.Linear(4, 1)], 25),
        (lambda m, x: m.held["a"](x), {"a": mlp(4, 4, 1)}, 25),
        (lambda m, x: x @ m.held[0], [nn.Parameter(torch.ones(4, 2))], 8),
        (lambda m, x: nn.Linear(4, 1)(x), None, 5),
    ],
)
def test_weights_that_the_model_does_not_own(function, held, weights):
    for log in both_ways(nn.Sequential(Net(function, held=held))):
        assert only(log, "unregistered").numbers == {"weights": weights}


def late(m, x):
    if not hasattr(m, "made"):
        m.made = nn.Linear(4, 4)
    return m.made(x)


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (lambda m, x: m.held[0](x), {"held": nn.ModuleList([nn.Linear(4, 4)])}),
        (lambda m, x: m.held[0](x), {"held": [nn.Linear(4, 4).requires_grad_(False)]}),
        (lambda m, x: m.held[0](x), {"held": [shared := nn.Linear(4, 4)], "owned": shared}),
        (lambda m, x: nn.Sequential(m.a, nn.ReLU())(x), {"a": nn.Linear(4, 4)}),
        (lambda m, x: m.a(x), {"a": nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))}),
        (lambda m, x: m.a(x), {"a": nn.LazyLinear(4)}),
        (late, {}),
    ],
)
def test_weights_that_it_does_own(function, parts):
    model = Net(function, **parts)
    assert codes(tl.trace(model, X)) == []
    assert not any(map(codes, both_ways(model)))


def test_a_second_model_beside_the_first():
    model, head = nn.Linear(4, 4), nn.Linear(4, 1)
    with tl.record(model) as log:
        head(model(X))
    assert codes(log) == codes(tl.trace(model, X, backward=lambda y: head(y).sum())) == []


@pytest.mark.parametrize(
    ("function", "func"),
    [
        (lambda m, x: F.dropout(x, 0.2), "dropout"),
        (lambda m, x: F.dropout1d(x[None], 0.2), "dropout1d"),
        (lambda m, x: torch.dropout(x, 0.2, True), "dropout"),
        (lambda m, x: nn.Dropout(0.2)(x), "dropout"),
        (lambda m, x: m.held[0](x), "dropout"),
        (lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.2), "scaled_dot"),
        (lambda m, x: F.batch_norm(x, torch.zeros(4), torch.ones(4), training=True), "batch_norm"),
        (lambda m, x: m.norm(x), "batch_norm"),
    ],
)
def test_training_behaviour_in_eval_mode(function, func):
    norm = nn.BatchNorm1d(4, track_running_stats=False)
    model = Net(function, held=[nn.Dropout(0.2)], norm=norm)
    assert not any(map(codes, both_ways(model.train())))
    for log in (*both_ways(model.eval()), tl.trace(model.forward, X)):
        assert only(log, "train_mode").op.func_name.startswith(func)


def test_what_is_right_in_eval_mode():
    def standardised(m, x):
        weight = F.batch_norm(m.a.weight.view(1, 4, 4), None, None, training=True)
        return F.dropout(F.dropout(x @ weight[0], 0.5, m.training), 0.0)

    model = nn.Sequential(Net(standardised, a=nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout())
    assert not any(map(codes, both_ways(model.eval())))
    assert codes(tl.trace(model, X, backward=lambda y: F.dropout(y).sum())) == []
    # Monte Carlo dropout switches that one module back on.
    model[2].train()
    assert not any(map(codes, both_ways(model)))
    with tl.record(model.eval()) as switched:
        model(F.dropout(X))
        model.train()(X)
    assert codes(switched) == []
