import copy

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.questions.compare.ports import Port, reference

X = torch.linspace(-1, 2, 8).reshape(2, 4)
IDS = torch.tensor([[3, 14, 15, 9, 26]])


def loss(output):
    return getattr(output, "logits", output).square().mean()


def doubled(slope, x=X, **options):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * slope

    return tl.trace(lambda x: Double.apply(x.exp().sin()).sum(), x, backward=True, **options)


@pytest.mark.parametrize("match", ["structure", "values"])
def test_a_wrong_backward_is_found_where_it_is_first_felt(match):
    result = tl.compare(doubled(2), doubled(200), match=match)
    assert result.equal is False
    assert result.first_divergence == result.first_gradient_divergence == "sin_1_2"
    assert result.gradient_errors["sin_1_2"].relative == pytest.approx(99)
    assert result.diff.headline.startswith("Gradients first diverge at sin_1_2")
    assert "100 times that in before. It comes from the backward of Double" in str(result)
    assert "the gradients agree" in tl.compare(doubled(2), doubled(2), match=match).diff.headline


def test_the_same_forward_pass_leaves_no_rounding_to_excuse_a_gradient():
    x = X.bfloat16()
    assert tl.compare(doubled(2, x), doubled(2, x))
    assert tl.compare(doubled(2, x), doubled(2.06, x)).first_divergence == "sin_1_2"
    layer = nn.Linear(4, 4).bfloat16()
    before = tl.trace(layer, x, backward=loss)
    layer.weight.register_hook(lambda grad: grad * 1.03)
    assert tl.compare(before, tl.trace(layer, x, backward=loss)).first_divergence == "linear_1_1"


def test_a_cut_gradient_in_half_precision_is_not_vouched_for():
    x, weights = torch.randn(2, 2, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()

    def run(norm):
        return tl.trace(lambda x: (norm(x) * weights).sum(), x, backward=True)

    def by_hand(cut):
        return run(lambda x: (x - cut(x.mean(-1, True))) / (x.var(-1, False, True) + 1e-5).sqrt())

    fused = run(lambda x: nn.functional.layer_norm(x, (4096,)))
    assert tl.compare(fused, by_hand(lambda mean: mean), match="values")
    result = tl.compare(fused, by_hand(torch.detach), match="values")
    assert result.status == "close"
    assert "detach_1_2 in after sets its own derivative" in str(result)


def test_norms_tell_where_gradients_were_not_kept():
    assert tl.compare(doubled(2), doubled(200, save="none")).first_divergence == "sin_1_2"
    assert tl.compare(doubled(2), doubled(-2, save="none")).equal is not True


def test_a_parameters_gradient_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    assert tl.compare(*(tl.trace(model, X, backward=loss) for _ in range(2)))
    frozen = copy.deepcopy(model)
    frozen[0].bias.requires_grad_(False)
    result = tl.compare(*(tl.trace(m, X, backward=loss) for m in (model, frozen)))
    assert result.first_divergence == "linear_1_1"
    assert [str(c) for c in result.observations] == [
        "gradient 0.bias: no gradient reaches it in after"
    ]


def test_gradients_on_one_side_are_said_to_be_unchecked():
    logs = (tl.trace(torch.sum, X, backward=backward) for backward in (True, None))
    assert "only before has them" in str(tl.compare(*logs))


def test_the_gradients_of_a_port():
    model = reference(layers=2)
    before, port = tl.trace(model, IDS, backward=loss), Port(model, "written out")
    assert tl.compare(before, tl.trace(port, IDS, backward=loss))
    port.layers[0].up.register_forward_hook(lambda _, __, output: output.detach())
    after = tl.trace(port, IDS, backward=loss)
    first = after[tl.compare(before, after).first_divergence]
    assert (first.module, first.func_name) == ("layers.0", "gelu")


def test_a_gradient_that_is_zero_on_paper_is_no_divergence():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    x = torch.randn(16, 4)
    logs = (
        tl.trace(copy.deepcopy(model).to(t), x.to(t), backward=loss)
        for t in (torch.double, torch.float)
    )
    result = tl.compare(*logs)
    assert result.first_divergence is None
    assert "mere rounding error: 1 gradient" in str(result)
