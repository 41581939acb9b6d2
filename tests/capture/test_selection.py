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


class Scaled(nn.Linear):
    pass


@pytest.fixture
def layers():
    """Two residual blocks, each given its input by keyword, and a head that runs twice."""
    torch.manual_seed(0)

    def block():
        return Net(lambda s, x: x + s.mlp(input=x), mlp=nn.Sequential(nn.Linear(3, 3), nn.Tanh()))

    def run(self, x):
        return self.head(self.head(self.h[1](self.h[0](x))))

    return Net(run, h=nn.ModuleList([block(), block()]), head=Scaled(3, 3))


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (tl.module("h.*.mlp"), ["tanh_1_2", "tanh_2_5"]),
        (tl.module("h.*"), ["add_1_3", "add_2_6"]),
        (tl.module("*.[1-9].m*"), ["tanh_2_5"]),
        (tl.module(nn.Linear), ["linear_1_1", "linear_2_4", "linear_3_7:1", "linear_3_7:2"]),
        (tl.module(Scaled), ["linear_3_7:1", "linear_3_7:2"]),
        (tl.module("head:2"), ["linear_3_7:2"]),
        (tl.in_module("head:1"), ["linear_3_7:1"]),
        (tl.in_module("*.1") & tl.func("tanh"), ["tanh_2_5"]),
        (tl.in_module("h") & ["head", "h.0"], ["add_1_3"]),
        (tl.module_input("h.*.mlp"), ["input_1", "add_1_3"]),
        (tl.module_input("head:2"), ["linear_3_7:1"]),
        (["h.1", nn.Tanh], ["tanh_1_2", "tanh_2_5", "add_2_6"]),
    ],
    ids=str,
)
def test_modules_are_named_alike_during_capture_after_it_and_in_a_file(
    layers, selector, expected, tmp_path
):
    log = tl.trace(layers, X, save=selector)
    assert [op.label for op in log.ops if op.has_saved_activation] == expected
    for trace in (log, tl.load(log.save(tmp_path / "log.tl"))):
        assert [op.label for op in trace.find(selector)] == expected


@pytest.mark.parametrize("key", ["*", "a:1", "[a]"])
def test_an_exact_address_wins_over_a_pattern(key):
    parts = nn.ModuleDict({"a": nn.ReLU(), key: nn.Tanh()})
    log = tl.trace(Net(lambda s, x: s.parts[key](s.parts["a"](x)), parts=parts), X)
    assert [op.label for op in log.find(tl.module(f"parts.{key}"))] == ["tanh_1_2"]


def test_a_class_is_not_confused_with_another_of_its_name():
    other = type("Linear", (nn.Tanh,), {})
    log = tl.trace(nn.Sequential(other(), nn.Linear(3, 1)), X)
    assert [op.label for op in log.find(tl.module(nn.Linear))] == ["linear_1_2"]


def test_a_module_lists_its_inputs_call_after_call(layers):
    log = tl.trace(layers, X)
    assert [op.label for op in log.modules["head"].inputs] == ["add_2_6", "linear_3_7:1"]
    assert [op.label for op in log.modules["h.1.mlp"].inputs] == ["add_1_3"]
    assert [op.label for op in log.modules[""].inputs] == ["input_1"]


def test_changing_an_input_spares_the_residual_beside_it(layers):
    log = tl.trace(layers, X, intervene=tl.when(tl.module_input("h.0.mlp"), tl.scale(2)))
    assert torch.equal(log["h.0"].out, X + layers.h[0].mlp(2 * X))
    assert torch.equal(log.modules["h.0.mlp"].inputs[0].out, 2 * X)
    assert torch.equal(log["input_1"].out, X)
    assert log.verify().ok


def test_modules_that_share_an_input_each_get_their_own_change():
    model = Net(lambda s, x: s.a(x) + s.b(x) + x, a=nn.Identity(), b=nn.Identity())
    log = tl.trace(model, X, intervene=tl.when(tl.module_input("*"), tl.scale(10)))
    assert torch.equal(log.output, 21 * X)


COLUMN = (slice(None), 1)


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (tl.zero_ablate(at=COLUMN), [[0, 0, 2], [3, 0, 5]]),
        (tl.scale(2, at=1), [[0, 1, 2], [6, 8, 10]]),
        (tl.add([1, 2, 3]), [[1, 3, 5], [4, 6, 8]]),
        (tl.add([10, 20], at=COLUMN), [[0, 11, 2], [3, 24, 5]]),
        (tl.replace_with(-X, at=(..., [0, 2])), [[0, 1, -2], [-3, 4, -5]]),
        (tl.replace_with(9, at=X > 3), [[0, 1, 2], [3, 9, 9]]),
        (tl.mean_ablate(at=COLUMN), [[0, 2.5, 2], [3, 2.5, 5]]),
        (tl.mean_ablate(dim=1), [[1, 1, 1], [4, 4, 4]]),
    ],
)
def test_an_action_changes_only_its_part(action, expected):
    log = tl.trace(torch.clone, X, intervene=tl.when(tl.func("clone"), action))
    assert log.output.tolist() == expected


def test_a_mean_of_one_row_warns_and_a_bad_index_is_named():
    with pytest.warns(tl.TorchLensWarning, match="changes nothing"):
        tl.mean_ablate()(X[:1])
    with pytest.raises(tl.UsageError, match=r"at=7 does not index a value of shape \[2, 3\]"):
        tl.zero_ablate(at=7)(X)


@pytest.mark.parametrize(
    "selector",
    [tl.module("h.*.mlp"), tl.module_input("h.*.mlp"), tl.func("tanh"), ["h.0.mlp", "h.1.mlp"]],
    ids=str,
)
def test_a_trace_gives_each_site_its_own_value(layers, selector):
    clean = tl.trace(layers, X)
    patched = tl.trace(layers, -X, intervene=tl.when(selector, tl.replace_with(clean)))
    torch.testing.assert_close(patched["h.1"].out, clean["h.1"].out - 2 * X)


def test_a_trace_of_another_length_gives_its_own_last_row_and_one_without_the_value_says_so(layers):
    patch = tl.when(["head:2"], tl.replace_with(clean := tl.trace(layers, X), at=-1))
    output = tl.trace(layers, torch.zeros(5, 3), intervene=patch).output
    assert torch.equal(output[-1], clean.output[-1])
    assert torch.equal(output[:-1], layers(torch.zeros(5, 3))[:-1])
    for other, cause in [
        (tl.trace(layers, X, save="none"), "the output of head has no value"),
        (tl.trace(torch.relu, X), "does not have the output of head"),
    ]:
        with pytest.raises(tl.TorchLensError, match=cause):
            tl.trace(layers, X, intervene=tl.when(["head"], tl.replace_with(other)))


def test_an_input_that_was_written_through_a_view_is_not_patched_with_its_older_value():
    def run(self, x):
        x = x + 1
        x[0].zero_()
        return self.act(x)

    model = Net(run, act=nn.Tanh())
    patch = tl.when(tl.module_input("act"), tl.replace_with(tl.trace(model, X)))
    with pytest.raises(tl.UsageError, match="does not have the input of act"):
        tl.trace(model, X, intervene=patch)


def test_a_sparse_value_can_be_scaled_and_zeroed():
    for action, expected in [(tl.scale(2), 2 * X), (tl.zero_ablate(), 0 * X)]:
        rule = tl.when(tl.func("to_sparse"), action)
        log = tl.trace(lambda x: x.to_sparse().to_dense(), X, intervene=rule)
        assert torch.equal(log.output, expected)
