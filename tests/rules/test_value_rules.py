"""The rules that go by magnitudes: dead units, sizes that change with depth, and overflow."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from tests.rules.silent_bugs import Net, codes, mlp, only


class WrittenOutGELU(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))


@pytest.mark.parametrize(
    "activation", [nn.ReLU, lambda: nn.ReLU(inplace=True), nn.GELU, nn.SiLU, WrittenOutGELU]
)
@pytest.mark.parametrize(("units", "dead"), [(64, 40), (16, 14), (8, 8)])
def test_dead_units_are_counted(activation, units, dead):
    model = mlp(8, units, 2, activation=activation)
    model[0].bias.data[:dead] = -10
    finding = only(tl.trace(model, torch.randn(4, 16, 8)), "dead_units")
    assert finding.numbers == {"stuck": dead, "units": units, "rows": 64}
    assert (finding.module, finding.params) == ("1", ("0.weight", "0.bias"))


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Sigmoid])
def test_saturated_units(activation):
    model = mlp(8, 32, 2, activation=activation)
    assert "are saturated" in str(only(tl.trace(model, 200 * torch.randn(64, 8)), "dead_units"))
    assert codes(tl.trace(model, 3 * torch.randn(64, 8))) == []


def test_dead_units_with_biases_far_apart():
    model = mlp(8, 64, 2)
    model[0].bias.data[:50] = torch.linspace(-8, -40, 50)
    assert only(tl.trace(model, torch.randn(40, 8)), "dead_units").numbers["stuck"] == 50


def test_dead_channels_behind_a_norm():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    assert codes(tl.trace(model, x := torch.randn(2, 3, 8, 8))) == []
    model[1].bias.data[:14] = -6
    assert only(tl.trace(model, x), "dead_units").numbers["stuck"] == 14


def test_units_that_a_large_learning_rate_killed():
    model, x = mlp(8, 64, 64, 1), torch.randn(128, 8)
    optimizer = torch.optim.Adam(model.parameters(), 1.0)
    for _ in range(40):
        optimizer.zero_grad()
        F.mse_loss(model(x), x[:, :1].sin()).backward()
        optimizer.step()
    assert "dead_units" in codes(tl.trace(model, x))


def test_silence_that_proves_nothing():
    model = mlp(8, 64, 2)
    model[0].bias.data[:60] = -10
    assert codes(tl.trace(model, torch.randn(4, 8))) == []
    # One call in many, or one row in a thousand, wakes them.
    x = torch.randn(1000, 8)
    x[777] = 100
    model[0].weight.data.abs_()
    assert codes(tl.trace(model, x)) == []
    assert codes(tl.trace(lambda x: [model(part) for part in x.chunk(5)], x)) == []
    sparse = mlp(32, 256, 2)
    sparse[0].bias.data[:] = -1.5
    assert codes(tl.trace(sparse, torch.randn(32, 32))) == []
    assert codes(tl.trace(sparse, torch.randn(1, 32).expand(64, 32) * 1.5)) == []
    # As in T5: a branch beside a residual, whose units are far apart and mostly silent.
    sparse[0].bias.data = torch.randn(256) - 3.5
    assert codes(tl.trace(lambda x: x + sparse(x).sum(1, True), torch.randn(128, 32))) == []
    confident = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())
    assert codes(tl.trace(confident, 200 * torch.randn(64, 8))) == []


@pytest.mark.parametrize("width", [8, 16, 64])
def test_untrained_networks_whose_rows_look_alike(width):
    for _ in range(5):
        assert codes(tl.trace(mlp(*[width] * 9), torch.randn(64, width), backward=torch.sum)) == []


def stack(depth, activation, gain=None, bias=True):
    layers = [nn.Linear(32, 32, bias) for _ in range(depth)]
    for layer in layers if gain else ():
        nn.init.normal_(layer.weight, std=gain / 32**0.5)
    return nn.Sequential(*(nn.Sequential(layer, activation()) for layer in layers))


@pytest.mark.parametrize(
    ("model", "backward", "code", "what", "start"),
    [
        ((10, nn.Sigmoid), torch.sum, "vanishing_gradient", "gradient vanishes", "7.0"),
        ((12, nn.Tanh, 0.2), torch.sum, "vanishing_gradient", "gradient vanishes", "9.0"),
        ((12, nn.Tanh, 0.2, False), None, "vanishing_gradient", "Activations vanish", "2.0"),
        ((12, nn.ReLU, 6), None, "exploding", "Activations explode", "2.0"),
        (
            (30, lambda: Net(lambda m, x: x.sin()), 4),
            torch.sum,
            "exploding",
            "gradient expl",
            "26.0",
        ),
    ],
)
def test_sizes_that_change_with_depth(model, backward, code, what, start):
    finding = only(tl.trace(stack(*model), torch.randn(8, 32), backward=backward), code)
    assert what in str(finding)
    assert finding.module == start


def test_depth_that_does_no_harm():
    def residual(m, x):
        for block in m.blocks:
            x = x + 1e-8 * block(x)
        return x

    def recurrent(m, x):
        state = None
        for _ in range(60):
            state = torch.tanh(m.read(x) + (0 if state is None else m.carry(state)))
        return state

    for model, loss in [
        (stack(24, nn.ReLU, 2**0.5), torch.sum),
        (stack(3, nn.Sigmoid), lambda y: 1e-12 * y.sum()),
        (Net(residual, blocks=stack(12, nn.Sigmoid)), torch.sum),
        (Net(recurrent, read=nn.Linear(32, 32), carry=nn.Linear(32, 32)), torch.sum),
        (nn.Sequential(stack(2, nn.ReLU), nn.LayerNorm(32)), torch.sum),
    ]:
        assert codes(tl.trace(model, torch.randn(8, 32), backward=loss)) == []


def test_untrained_batch_norm_in_eval_mode():
    model, x = stack(12, lambda: nn.BatchNorm1d(32), 0.1, False).eval(), torch.randn(8, 32)
    log = tl.trace(model, x)
    assert codes(log) == []
    assert "batch norm has no statistics yet" in str(log)


def test_uninitialised_memory_is_no_overflow():
    garbage = tl.when(tl.func("empty_like"), tl.replace_with(torch.tensor([3e38, 1, -2e38])))
    log = tl.trace(lambda x: torch.empty_like(x).copy_(x), torch.ones(3), intervene=garbage)
    assert codes(log) == []


SCORES = torch.linspace(-40, 40, 16).view(4, 4)
HIDDEN = torch.ones(4, 4, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("function", "func"),
    [
        (lambda x: (x * 1500).T + 1, "mul"),
        (lambda x: -(x.abs() * 1200), "mul"),
        (lambda x: x.abs() * -1200, "mul"),
        (lambda x: (x * 5).square().masked_fill(HIDDEN, -65504), "square"),
        (lambda x: (x.float() * 1500).half(), "half"),
        (lambda x: (x.float() * 2.21).exp(), "exp"),
        (lambda x: (x * 800) + (x * 800), "add"),
    ],
)
def test_a_value_near_the_limit(function, func):
    finding = only(tl.trace(function, SCORES.half()), "near_overflow")
    assert finding.op.func_name == func
    assert finding.numbers["largest"] > finding.numbers["limit"] / 2


@pytest.mark.parametrize(
    ("dtype", "share"), [(torch.float16, 1), (torch.float16, 0.9), (torch.float32, 1)]
)
@pytest.mark.parametrize(
    "masked",
    [
        lambda m, x, mask, low: x.masked_fill(HIDDEN, low),
        lambda m, x, mask, low: torch.where(HIDDEN, low, x),
        lambda m, x, mask, low: x.abs() + HIDDEN.to(x.dtype) * low,
        lambda m, x, mask, low: x.abs() - HIDDEN.to(x.dtype) * -low,
        lambda m, x, mask, low: x.abs() + torch.full_like(x, low).triu(1),
        lambda m, x, mask, low: x.abs() + mask[None],
        lambda m, x, mask, low: x.abs() + m.stored[:4],
        lambda m, x, mask, low: (x.abs().float() + mask.float()).to(x.dtype),
        lambda m, x, mask, low: torch.baddbmm(mask, x[None].abs(), x[None].abs() / 40),
        lambda m, x, mask, low: (x.abs() + m.stored).log_softmax(-1),
        lambda m, x, mask, low: -x.masked_fill(HIDDEN, low),
        lambda m, x, mask, low: x.masked_fill(HIDDEN, -torch.inf).clamp(min=low),
    ],
)
def test_masks_are_large_on_purpose(dtype, share, masked):
    low = torch.finfo(dtype).min * share
    mask = torch.zeros(4, 4, dtype=dtype).masked_fill(HIDDEN, low)
    model = Net(lambda *args: masked(*args).softmax(-1), stored=mask.clone())
    assert codes(tl.trace(model, SCORES.to(dtype), mask, low)) == []


OVERFLOWING = {
    "normalize": (F.normalize, 2000, torch.float16),
    "normalize p=1": (lambda x: F.normalize(x, p=1), 40, torch.float16),
    "normalize of a view": (lambda x: F.normalize(x[:1].T, dim=0), 1e20, torch.bfloat16),
    "cosine": (lambda x: torch.cosine_similarity(x, x), 2000, torch.float16),
    "cosine loss": (lambda x: F.cosine_embedding_loss(x, x, torch.ones(2)), 3e9, torch.float32),
    "rms_norm": (lambda x: F.rms_norm(x, (4096,)), 1e20, torch.float32),
    "renorm": (lambda x: x.renorm(2, 0, 1.0), 1e20, torch.float32),
    "widest": (F.normalize, 1e200, torch.float64),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_a_norm_that_overflows_inside_its_kernel(name):
    function, scale, dtype = OVERFLOWING[name]
    x = torch.randn(2, 4096, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    log = tl.trace(function, (x * scale).to(dtype))
    assert only(log, "hidden_overflow").op == log.ops[-2]
    assert not str(log).startswith("Healthy")
    assert str(tl.trace(function, x.to(dtype))).startswith("Healthy")


def test_one_row_or_one_weight_that_overflows_is_enough():
    x = torch.ones(3, 4096, dtype=torch.float16)
    x[1] = 2000
    assert only(tl.trace(F.normalize, x), "hidden_overflow").numbers == {"largest": 2000}
    model = Net(lambda net, y: F.normalize(net.table) * y, table=nn.Parameter(x))
    only(tl.trace(model, torch.ones(1).half()), "hidden_overflow")


def test_a_large_operand_that_the_kernel_handles_is_no_overflow():
    x = torch.full((4096, 4), 2000.0).half()
    assert codes(tl.trace(F.normalize, x)) == []
    unsaved = tl.trace(F.normalize, x, save="none")
    assert any("hidden_overflow" in line for line in unsaved.findings.not_checked)
    only(tl.trace(F.normalize, x.T, save="none"), "hidden_overflow")
