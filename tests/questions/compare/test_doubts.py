"""Runs whose outputs agree, and that pairing by values must still not call equal."""

import copy

import pytest
import torch
from torch import nn

import torchlens_nb as tl

X = torch.linspace(-2, 3, 24).sin().reshape(4, 6)
pytestmark = pytest.mark.filterwarnings("ignore:.*different names")


def by_values(old, new, x=X, y=None, **options):
    logs = tl.trace(old, x, **options), tl.trace(new, x if y is None else y, **options)
    return tl.compare(*logs, match="values")


def with_logged(statistic):
    return lambda x: (x.exp(), statistic(x).item() and None)


@pytest.mark.parametrize(
    ("old", "new", "y", "caveat"),
    [
        (torch.square, torch.square, -X, "The runs had different inputs"),
        (lambda x: x * 2 * 0, lambda x: x * 2 * 0.0, X, "only zeros or NaN"),
        (lambda x: (x.exp(), (x - 2).log()), lambda x: (x.exp(), (x - 2).sqrt()), X, "NaN in [1]"),
        (lambda x: x.exp().tolist() and None, lambda x: x.exp().tolist() and None, X, "No tensor"),
        (with_logged(torch.mean), with_logged(torch.sum), X, "mean_1_2 of before and sum_1_2 of"),
    ],
)
def test_outputs_that_prove_little(old, new, y, caveat):
    result = by_values(old, new, X, y)
    assert result.equal is None
    assert caveat in result.diff.caveats[0]


def test_one_run_may_compute_more_than_it_needs():
    result = by_values(with_logged(torch.mean), torch.exp)
    assert result
    assert "with no equal in the other run: mean_1_2 of before" in str(result)


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        (nn.LayerNorm(6), nn.LayerNorm(6, eps=1.1e-5), "eps is 1.1e-05 in after and 1e-05"),
        (nn.BatchNorm1d(6), nn.BatchNorm1d(6, momentum=0.9), "momentum is 0.9 in after"),
        (lambda x: (x.exp(), x.sum(0)), lambda x: (x.sum(0), x.exp()), "before returns as [1]"),
    ],
)
def test_a_difference_that_no_value_shows_is_close(old, new, text):
    result = by_values(old, new)
    assert (result.status, result.first_divergence) == ("close", None)
    assert text in result.diff.headline


def test_a_large_neighbour_hides_no_error():
    def run(scale):
        return lambda x: (x * scale).masked_fill(X > 0, -1e8)

    assert by_values(run(2), run(3)).first_divergence == "mul_1_1"


@pytest.mark.parametrize("match", ["structure", "values"])
def test_the_gradient_of_a_weight_that_is_read_through_other_ops(match):
    layer = nn.Linear(6, 6)

    def port(share):
        weight = layer.weight
        return lambda x: (x @ torch.lerp(weight.detach(), weight, share).T + layer.bias).sum()

    before = tl.trace(lambda x: layer(x).sum(), X, backward=True)
    right, wrong = (
        tl.compare(before, tl.trace(port(share), X, backward=True), match=match) for share in (1, 2)
    )
    assert right.first_divergence is None
    assert wrong.diff.headline.startswith("Gradients first diverge")


def test_the_gradients_of_split_weights_are_compared_by_norm():
    fused, halves = nn.Linear(6, 4, bias=False), [nn.Linear(6, 2, bias=False) for _ in range(2)]
    for half, weight in zip(halves, fused.weight.chunk(2), strict=True):
        half.load_state_dict({"weight": weight})
    runs = (
        lambda x: fused(x).exp().sum(),
        lambda x: torch.cat([half(x) for half in halves], -1).exp().sum(),
    )
    assert by_values(*runs, backward=True)
    halves[1].requires_grad_(False)
    assert "No gradient reaches" in by_values(*runs, backward=True).diff.caveats[0]


def test_rounding_in_bfloat16_gradients_is_no_divergence():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 8, 3))
    x, options = torch.randn(4, 3, 8, 8), {"backward": lambda y: y.square().mean()}
    before = tl.trace(net, x, **options)
    after = tl.trace(copy.deepcopy(net).bfloat16(), x.bfloat16(), **options)
    assert tl.compare(before, after, match="values").diff.headline.endswith("the gradients agree")


def test_the_wrong_one_of_two_right_values_is_returned():
    def run(position):
        return lambda x: (x.exp(), (y := x.cos(), y.sum(0))[position])

    result = by_values(run(0), run(1))
    assert result.equal is None
    assert "The runs return different things" in result.diff.caveats[0]


def test_empty_and_ragged_results_are_no_divergence():
    def detect(x):
        return x.exp(), x[x > 9]

    assert by_values(detect, detect)
    ragged = torch.nested.nested_tensor([X, X[:2]], layout=torch.jagged)
    result = by_values(torch.exp, torch.exp, ragged)
    assert (result.equal, result.first_divergence) == (None, None)


def test_values_that_were_not_saved_are_neither_blamed_nor_cleared():
    runs = lambda x: x.exp().cos().sum(), lambda x: x.exp().sin().sum()
    result = by_values(*runs, save=tl.func("output"))
    assert result.first_divergence.startswith("sum")
    assert "may have begun earlier" in result.diff.findings["cause"]
    logs = (tl.trace(run, X, save="none", backward=True) for run in runs)
    assert "no forward value that was compared does" in tl.compare(*logs).diff.headline
