"""Selectors, as `find`, `save=` and interventions use them."""

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net, codes, labels


@pytest.fixture
def model():
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True))
    return Net(lambda s, x: s.head(s.block(x)).tanh(), block=block, head=nn.Linear(4, 2))


X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (tl.func("linear"), ["linear_1_1", "linear_2_3"]),
        (tl.module("block"), ["relu_1_2"]),
        (tl.in_module("block"), ["linear_1_1", "relu_1_2"]),
        (tl.in_module("block") & ~tl.module("block"), ["linear_1_1"]),
        (tl.label("linear_2") | tl.label("tanh_1_4"), ["linear_2_3", "tanh_1_4"]),
        (tl.where(lambda op: op.shape == (2, 2) and op.module == "head"), ["linear_2_3"]),
        (tl.where(lambda op: op.dtype == torch.float32) & tl.func("tanh"), ["tanh_1_4"]),
    ],
    ids=str,
)
def test_a_selector_picks_the_same_ops_during_and_after_capture(model, selector, expected):
    everything, some = tl.trace(model, X), tl.trace(model, X, save=selector)
    assert [op.label for op in everything.find(selector)] == expected
    assert [op.label for op in some.ops if op.has_saved_activation] == expected
    assert all(torch.equal(some[label].out, everything[label].out) for label in expected)


def test_save_none_keeps_nothing_and_says_how_to(model):
    log = tl.trace(model, X, save="none")
    assert not any(op.has_saved_activation for op in log.ops)
    assert log.health.ok
    assert not log.verify().ok
    with pytest.raises(tl.ValueUnavailableError, match='save="all"'):
        _ = log["relu_1"].out


@pytest.mark.parametrize(
    "selector", [tl.func("relu"), tl.module("block"), tl.label("relu_1")], ids=str
)
@pytest.mark.parametrize(
    ("action", "change"),
    [
        (tl.zero_ablate(), torch.zeros_like),
        (tl.scale(3), lambda h: h * 3),
        (tl.replace_with(torch.arange(4)), lambda h: torch.arange(4.0).expand(2, 4)),
        (lambda h: h.neg_(), torch.neg),
    ],
)
def test_an_intervention_changes_its_site_and_what_follows(model, selector, action, change):
    log = tl.trace(model, X, intervene=tl.when(selector, action))
    hidden = change(model.block(X))
    assert torch.equal(log.output, model.head(hidden).tanh())
    assert torch.equal(log["relu_1"].out, hidden)
    assert torch.equal(log["linear_1"].out, model.block[0](X))
    assert labels(log) == labels(tl.trace(model, X))
    assert [op.label for op in log.interventions] == ["relu_1_2"]
    proof = log.verify()
    assert (proof.ok, proof.checked, proof.skipped) == (True, 3, 1)


def test_intervening_on_a_value_that_a_module_only_hands_on_spares_its_other_users():
    model = Net(lambda self, x: self.tap(x) + x, tap=nn.Identity())
    log = tl.trace(model, X, intervene=tl.when(tl.module("tap"), tl.scale(10)))
    assert torch.equal(log.output, X * 11)
    assert torch.equal(log["tap"].out, X * 10)
    assert log.verify().ok


def test_inputs_and_single_passes_can_be_sites():
    def run(x):
        for _ in range(3):
            x = x + 1
        return x

    rules = [
        tl.when(tl.label("input_1"), tl.replace_with(1)),
        tl.when(tl.label("add_1:2"), tl.scale(10)),
    ]
    assert tl.trace(run, torch.zeros(1), intervene=rules).output.item() == 31


def test_an_intervention_that_matches_nothing_is_told(model):
    with pytest.warns(tl.TorchLensWarning, match="nearest names are 'block'"):
        log = tl.trace(model, X, intervene=tl.when(tl.module("blok"), tl.zero_ablate()))
    assert codes(log) == ["intervention_unmatched"]


@pytest.mark.parametrize("action", [torch.sum, lambda h: None, tl.replace_with(torch.ones(9))])
def test_a_bad_action_is_a_usage_error(model, action):
    with pytest.raises(tl.UsageError, match=r"shape|not a tensor"):
        tl.trace(model, X, intervene=tl.when(tl.func("relu"), action))


def test_selectors_refuse_python_logic():
    with pytest.raises(tl.UsageError, match="&"):
        _ = tl.func("a") and tl.func("b")


@pytest.mark.parametrize("selector", [tl.func("relu"), tl.module("block")], ids=str)
def test_gradients_pass_through_an_intervention_on_an_in_place_op(model, selector):
    log = tl.trace(model, X, intervene=tl.when(selector, tl.scale(-2)), backward=torch.sum)
    x = X.clone().requires_grad_()
    (expected,) = torch.autograd.grad(model.head(model.block(x) * -2).tanh().sum(), x)
    torch.testing.assert_close(log["input_1"].grad, expected)


def test_a_save_selector_that_matches_nothing_is_told(model):
    with pytest.warns(tl.TorchLensWarning, match="nearest names are 'block'"):
        assert codes(tl.trace(model, X, save=tl.module("blok"))) == ["save_unmatched"]


def test_patching_with_an_op_of_another_trace(model):
    clean = tl.trace(model, X)
    patch = tl.when(tl.module("block"), tl.replace_with(clean["block"]))
    assert torch.equal(tl.trace(model, -X, intervene=patch).output, clean.output)


def test_slips_with_selectors_and_actions_are_named(model):
    with pytest.raises(tl.UsageError, match="call it"):
        tl.when(tl.func("relu"), tl.zero_ablate)
    with pytest.raises(AttributeError, match=r"filter log\.ops"):
        tl.trace(model, X).find(tl.where(lambda op: op.out.max() > 1))


def test_a_nan_from_an_intervention_is_blamed_on_it(model):
    log = tl.trace(model, X, intervene=tl.when(tl.func("relu"), tl.scale(float("nan"))))
    assert str(log.health).splitlines()[0].endswith("after the intervention scale")
