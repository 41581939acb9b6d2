import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchlens_nb as tl

X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Net(nn.Module):
    def __init__(self, run, **children):
        super().__init__()
        self.run = run
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def compare(before, after, *inputs):
    before, after = (m if isinstance(m, nn.Module) else Net(m) for m in (before, after))
    return tl.compare(tl.trace(before, *inputs or (X,)), tl.trace(after, *inputs or (X,)))


def kinds(changes):
    return [(change.kind, change.subject) for change in changes]


def stack():
    return [nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)]


@pytest.mark.parametrize("at", range(6))
@pytest.mark.parametrize("make", [nn.Tanh, lambda: nn.Linear(4, 4)])
def test_one_inserted_layer_is_one_change_though_addresses_shift(at, make):
    layers = stack()
    short, long = nn.Sequential(*layers), nn.Sequential(*layers[:at], make(), *layers[at:])
    added, removed = compare(short, long), compare(long, short)
    assert kinds(added.changes) == [("added", str(at))]
    assert kinds(removed.changes) == [("removed", str(at))]
    assert not added.unmatched
    assert not added.observations
    assert ("shifted positions" in str(added)) == (at < 5)


@pytest.mark.parametrize("at", range(6))
def test_one_inserted_layer_is_one_change_with_other_weights_and_in_snapshots(at, tmp_path):
    layers = stack()
    layers.insert(at, nn.Linear(4, 4))
    logs = tl.trace(nn.Sequential(*stack()), X), tl.trace(nn.Sequential(*layers), X)
    files = [tl.export.snapshot(log, tmp_path / f"{i}.lens.json") for i, log in enumerate(logs)]
    for result in (tl.compare(*logs), tl.compare(*files), tl.compare(logs[0], files[1])):
        assert [change.kind for change in result.changes] == ["added"]
        assert not result.unmatched


def test_an_inserted_block_is_one_change_and_is_named_as_the_cause():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(4)]
    result = compare(nn.Sequential(*blocks[:1], *blocks[2:]), nn.Sequential(*blocks))
    assert kinds(result.changes) == [("added", "1")]
    assert result.changes[0].after == ["linear_2_3", "gelu_2_4"]
    assert result.first_divergence == "linear_2_3"
    assert result.diff.findings["change"].startswith("added 1")


def test_weights_tell_which_turn_of_a_loop_was_inserted():
    def run(net, x):
        for layer in net.layers:
            x = x + layer(x).relu()
        return x

    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))
    result = compare(Net(run, layers=layers[:2] + layers[3:]), Net(run, layers=layers))
    assert [c.after for c in result.changes] == [["linear_3_5"], ["relu_1_2:3", "add_1_3:3"]]
    assert not result.observations


def test_weights_tell_that_one_block_was_deleted_and_another_appended():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(5)]
    result = compare(nn.Sequential(*blocks[:4]), nn.Sequential(blocks[0], *blocks[2:]))
    assert kinds(result.changes) == [("removed", "1"), ("added", "3")]


def test_a_module_that_each_block_makes_on_the_spot_is_not_renamed_by_a_shift():
    blocks = [Net(lambda net, x: nn.Tanh()(net.fc(x)), fc=nn.Linear(4, 4)) for _ in range(3)]
    result = compare(nn.Sequential(*blocks), nn.Sequential(*blocks[1:]))
    assert kinds(result.changes) == [("removed", "0")]


def test_a_module_of_another_class_is_one_change():
    by_hand = Net(lambda _, x: (x - x.mean()) / x.std())
    result = compare(nn.Sequential(by_hand, nn.Tanh()), nn.Sequential(nn.LayerNorm(4), nn.Tanh()))
    assert [str(change) for change in result.changes] == ["replaced 0: Net → LayerNorm"]


def test_an_inserted_op_does_not_disturb_the_labels_after_it():
    result = compare(lambda _, x: (x * 2).relu() * 3, lambda _, x: (x * 5 * 2).relu() * 3)
    assert [(c.kind, c.after) for c in result.changes] == [("added", ["mul_1_1"])]
    assert result.matches["mul_3_4"] == "mul_2_3"


def test_a_module_that_runs_many_times_is_changed_once():
    def run(net, x):
        for _ in range(3):
            x = net.step(x)
        return x

    fc = nn.Linear(4, 4)
    result = compare(Net(run, step=nn.Sequential(fc)), Net(run, step=nn.Sequential(fc, nn.Tanh())))
    assert kinds(result.changes) == [("added", "step.1")]
    assert len(result.changes[0].after) == 3


def test_a_longer_loop_adds_its_last_passes():
    def run(net, x):
        for _ in range(net.steps):
            x = net.fc(x).tanh()
        return x

    fc = nn.Linear(4, 4)
    result = compare(Net(run, fc=fc, steps=2), Net(run, fc=fc, steps=3))
    assert [c.after for c in result.changes] == [["linear_1_1:3"], ["tanh_1_2:3"]]
    assert str(result.changes[0]) == "added fc: Linear, one call of it"
    assert result.first_divergence == "linear_1_1:3"


def test_a_changed_argument_and_a_replaced_function():
    result = compare(
        nn.Sequential(nn.Softmax(0), nn.ReLU()), nn.Sequential(nn.Softmax(1), nn.GELU())
    )
    assert [c.kind for c in result.computation] == ["arguments", "replaced"]
    assert "0 → 1" in result.changes[0].detail
    assert result.changes[1].detail == "relu → gelu"
    assert result.first_divergence == "softmax_1_1"


def test_a_function_replaced_between_matched_ops_is_still_compared():
    result = compare(lambda _, x: F.relu(x + 1) * 2, lambda _, x: F.silu(x + 1) * 2)
    assert [c.detail for c in result.changes] == ["relu → silu"]
    assert result.first_divergence == "silu_1_2"


def test_swapped_operands_are_wiring_and_not_computation():
    result = compare(lambda _, x: x.sin() - x.cos(), lambda _, x: x.cos() - x.sin())
    assert not result.computation
    assert kinds(result.wiring) == [("rewired", "sub_1_3")]


def test_a_new_op_on_another_path_is_also_a_rewiring():
    def run(net, x):
        a, b = x.sin(), x.cos()
        return (b.abs() if net.other else a).exp(), a, b

    result = compare(Net(run, other=False), Net(run, other=True))
    assert [c.kind for c in result.changes] == ["added", "rewired"]


def test_reordered_independent_modules_are_no_change():
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}

    def backwards(net, x):
        b = net.b(x)
        return net.a(x) - b

    assert compare(Net(lambda n, x: n.a(x) - n.b(x), **parts), Net(backwards, **parts)).equal


def test_tying_and_untying_weights():
    loose = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    tied = copy.deepcopy(loose)
    tied[1].weight = tied[0].weight
    assert kinds(compare(loose, tied).changes) == [("tied", "1.weight")]
    assert kinds(compare(tied, loose).wiring) == [("untied", "1.weight")]


def test_reading_another_parameter_is_a_rewiring():
    weights = {name: nn.Parameter(torch.ones(4)) for name in "uv"}
    result = compare(Net(lambda n, x: x * n.u, **weights), Net(lambda n, x: x * n.v, **weights))
    assert [c.detail for c in result.wiring] == ["operand 1: u → v"]
    assert result.equal is False


def test_going_in_place_is_a_change_of_sharing():
    result = compare(lambda _, x: (x * 2).relu(), lambda _, x: (x * 2).relu_())
    assert kinds(result.wiring) == [("memory", "relu_1_2")]
    assert result.first_divergence is None


def test_a_rename_is_flagged():
    fc = nn.Linear(4, 2)
    result = compare(Net(lambda n, x: n.fc(x), fc=fc), Net(lambda n, x: n.head(x), head=fc))
    assert kinds(result.changes) == [("renamed", "head")]
    assert "likely a rename of fc" in str(result)
    assert result.equal is False


def test_code_moved_into_a_submodule_is_paired_by_dataflow_and_flagged():
    inner = Net(lambda _, x: x.sin().exp())
    result = compare(lambda _, x: x.sin().exp(), Net(lambda n, x: n.inner(x), inner=inner))
    assert kinds(result.changes) == [("moved", "inner")]
    assert len(result.errors) == 4


def test_a_wrapper_is_seen_through_and_the_other_name_warns():
    model = nn.Sequential(*stack())
    with pytest.warns(UserWarning, match="different names, Sequential and Net"):
        result = compare(model, Net(lambda n, x: n.module(x), module=model))
    assert kinds(result.changes) == [("wrapped", "module")]
    assert result.first_divergence is None


def test_what_has_several_candidates_is_unmatched_and_not_added_or_removed():
    result = compare(lambda _, x: x * 2, lambda _, x: x * 3 * 4)
    assert not result.changes
    assert [(c.before, c.after) for c in result.unmatched] == [
        (["mul_1_1"], []),
        ([], ["mul_1_1", "mul_2_2"]),
    ]


def test_what_a_failed_run_never_reached_is_not_removed():
    model = nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.ReLU())
    options = tl.options.CaptureOptions(on_error="return")
    result = tl.compare(tl.trace(model, X), tl.trace(model, X[:, :3], options=options))
    assert not result.changes
    assert {label for c in result.unmatched for label in c.before} == {"relu_1_3", "output_1"}


def test_shapes_and_conditions_are_not_changes():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    before = tl.trace(model.train(), X)
    with torch.autocast("cpu", torch.bfloat16):
        result = tl.compare(before, tl.trace(model.eval(), X[:1]))
    assert not result.changes
    assert [c.detail for c in result.observations] == ["[2, 4] → [1, 4]", "float32 → bfloat16"]
    assert {c.kind: c.detail for c in result.conditions} == {
        "mode": "train → eval",
        "autocast": "off → cpu:bfloat16",
    }
    assert result.first_divergence == "input_1"


@pytest.mark.parametrize("autocast", [False, True])
def test_casts_that_follow_the_precision_are_not_changes(autocast):
    def run(net, x):
        y = net.fc(x)
        return y.float().softmax(-1).to(y.dtype)

    model = Net(run, fc=nn.Linear(4, 4))
    before = tl.trace(model, X)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        after = tl.trace(model, X) if autocast else tl.trace(model.bfloat16(), X.bfloat16())
    assert not tl.compare(before, after).changes
    assert not tl.compare(after, before).changes


def test_the_cast_of_a_weight_that_only_one_precision_needs_is_no_change():
    model = Net(lambda net, x: x.float() * net.w.float(), w=nn.Parameter(torch.ones(4)))
    result = tl.compare(tl.trace(model, X), tl.trace(copy.deepcopy(model).bfloat16(), X))
    assert not result.changes


def test_the_mode_is_one_condition_and_is_named_as_the_cause():
    model = nn.Sequential(nn.Dropout(), nn.Dropout())
    result = tl.compare(tl.trace(model.eval(), X), tl.trace(model.train(), X))
    assert not result.changes
    assert [c.detail for c in result.conditions] == ["eval → train"]
    assert "Its module went from eval to train mode" in str(result)


def test_one_module_in_another_mode_is_not_the_whole_run():
    model = nn.Sequential(nn.Tanh(), nn.GELU()).eval()
    edited = copy.deepcopy(model)
    edited[1] = nn.GELU()
    assert kinds(compare(model, edited).conditions) == [("mode", "1")]


def test_it_says_when_the_place_of_a_removed_layer_is_a_guess(tmp_path):
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    logs = tl.trace(layers, X), tl.trace(layers[:2], X)
    assert "is a guess" not in str(tl.compare(*logs))
    assert "is a guess" in str(tl.compare(tl.export.snapshot(logs[0], tmp_path / "a"), logs[1]))
    assert "is a guess" in str(compare(layers, nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))))


def test_a_cast_that_the_code_changed_is_a_change():
    result = compare(lambda _, x: x.to(torch.float32), lambda _, x: x.to(torch.float16))
    assert [c.detail for c in result.changes] == ["argument 1: torch.float32 → torch.float16"]


def test_records_are_in_execution_order_across_both_runs():
    before = nn.Sequential(*(nn.Tanh() for _ in range(4)), nn.ReLU(), nn.ELU(), nn.SiLU())
    result = compare(before, nn.Sequential(nn.ReLU(), nn.SiLU(), nn.GELU()))
    assert [c.detail for c in result.changes][-3:] == ["Tanh", "ELU", "GELU"]


def test_inputs_are_matched_by_name():
    def run(a, b):
        return a - b

    assert tl.compare(tl.trace(run, a=X, b=X * 2), tl.trace(run, b=X * 2, a=X)).equal


def test_a_non_finite_value_on_one_side_is_named_as_the_cause():
    full, half = (tl.trace(lambda x: (x * 20).exp(), x) for x in (X.round(), X.round().half()))
    limit = "The largest float16 is 65,504."
    assert f"Infinity begins here in after only. {limit}" in str(tl.compare(full, half))
    assert f"Infinity begins here in before only. {limit}" in str(tl.compare(half, full))
    above, below = (tl.trace(torch.sqrt, torch.tensor([1.0, tiny])) for tiny in (1e-12, -1e-12))
    assert tl.compare(above, below).diff.findings["cause"] == "NaN begins here in after only."


def test_a_comparison_holds_the_traces_that_it_was_given(tmp_path):
    before, after = tl.trace(torch.tanh, -X), tl.trace(torch.tanh, X)
    comparison = tl.compare(before, after)
    assert comparison.before.output.equal((-X).tanh())
    assert comparison.after is after
    after.save(tmp_path / "after.lens")
    assert tl.compare(before, tmp_path / "after.lens").after["tanh_1"].out.equal(X.tanh())
