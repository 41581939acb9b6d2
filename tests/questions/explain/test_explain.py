"""What `tl.explain` says, read from its text form."""

import re

import pytest
import torch
from torch import nn

import torchlens_nb as tl


def traced(f, *values, **keywords):
    return tl.trace(f, *map(torch.tensor, values), **{"backward": True, **keywords})


def lines(log, **options):
    return [line.strip() for line in repr(tl.explain(log, **options)).splitlines()]


def f(x, y):
    return torch.log(x) + x * y


def test_the_whole_example_in_code():
    assert lines(traced(f, 2.0, -5.0), notation="code", number_format=".2f") == [
        "f(x, y) = log(x) + x * y",
        "x = 2.00",
        "y = -5.00",
        "",
        "Forward",
        "v1 = log(x) = log(2.00) = 0.69",
        "v2 = x * y = 2.00 * (-5.00) = -10.00",
        "v3 = v1 + v2 = 0.69 + (-10.00) = -9.31",
        "",
        "Backward",
        "grad_v3 = 1.00   # seed; the backward pass starts here",
        "dv3_dv2 = 1 = 1.00",
        "grad_v2_from_v3 = grad_v3 * dv3_dv2 = 1.00 * 1.00 = 1.00   # through v3",
        "grad_v2 = grad_v2_from_v3 = 1.00",
        "dv3_dv1 = 1 = 1.00",
        "grad_v1_from_v3 = grad_v3 * dv3_dv1 = 1.00 * 1.00 = 1.00   # through v3",
        "grad_v1 = grad_v1_from_v3 = 1.00",
        "dv2_dy = x = 2.00",
        "grad_y_from_v2 = grad_v2 * dv2_dy = 1.00 * 2.00 = 2.00   # through v2",
        "grad_y = grad_y_from_v2 = 2.00",
        "dv1_dx = 1 / x = 1 / 2.00 = 0.50",
        "grad_x_from_v1 = grad_v1 * dv1_dx = 1.00 * 0.50 = 0.50   # through v1",
        "dv2_dx = y = -5.00",
        "grad_x_from_v2 = grad_v2 * dv2_dx = 1.00 * (-5.00) = -5.00   # through v2",
        "grad_x = grad_x_from_v1 + grad_x_from_v2 = 0.50 + (-5.00) = -4.50",
    ]


def test_the_code_formula_computes_the_function():
    def g(x, y):
        return (2 - (x - y)) / (x * y) - (-x) ** 2 + 3 / 2 ** (x + 1) * -y

    formula = lines(traced(g, 2.0, 5.0), notation="code")[0].partition(" = ")[2]
    assert eval(formula, {"x": 2.0, "y": 5.0}) == pytest.approx(g(2.0, 5.0))


def test_indexing_comparisons_and_constants_read_as_they_were_written():
    log = traced(lambda x: (((x + 1)[1:] > 0) * x[0]).sum() + 0.001, [2.0, 3.0])
    formula = lines(log, notation="code", number_format=".1f")[0]
    assert formula == "f(x) = sum(((x + 1)[1:] > 0) * x[0]) + 0.001"


def test_a_compound_exponent_is_bracketed_in_text():
    assert "∂v₁/∂x = 3 · x^(3 − 1) = 3 · 2^(3 − 1) = 12" in lines(traced(lambda x: x**3, 2.0))


def test_the_unused_branch_of_where_is_worked_through_to_its_nan():
    text = "\n".join(lines(traced(lambda x: torch.where(x > 0, x.sqrt(), 0.0), 0.0)))
    assert "= 0 · ∞ = NaN" in text
    assert "no formula" not in text


@pytest.mark.parametrize("shape", [(2, 3), (50_000,)])
def test_a_softmax_too_large_for_one_jacobian_shows_its_number(shape):
    log = tl.trace(lambda x: x.softmax(-1).square().sum(), torch.ones(shape), backward=True)
    assert "no formula is known for softmax" in repr(tl.explain(log))


def test_a_selection_names_parameters_from_their_common_module():
    model = nn.Sequential(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)))
    text = lines(tl.trace(model, torch.ones(1)), only=tl.in_module("0.1"), notation="code")
    assert text[0] == "v1 = weight @ linear_1_1 + bias"


def test_operand_numbers_and_boundaries():
    text = "\n".join(lines(traced(lambda x: x * x + x.detach(), 3.0)))
    assert "∂v₁/∂x⁽¹⁾ = x = 3" in text
    assert "through v₁, operand 1" in text
    assert "v₂ = detach(x) = detach(3) = 3   # stop-gradient" in text
    assert "v̄₂ = 0   # stop-gradient" in text
    assert "= 3 + 3 + 0 = 6" in text


def test_an_op_without_a_rule_shows_its_number():
    [line] = [each for each in lines(traced(torch.erf, 0.0)) if "no formula is known" in each]
    assert "= 1.128" in line


def test_large_tensors_and_parameters():
    model = nn.Linear(4, 2)
    text = lines(tl.trace(model, torch.ones(9, 4), backward=torch.sum), notation="code")
    assert "input = ⟨9×4, norm 6⟩" in text
    assert "grad_bias = grad_bias_from_v1 = [9, 9]" in text
    assert not any("no formula" in line for line in text)


def test_forward_only():
    assert "Backward" not in lines(traced(f, 2.0, 5.0), mode="forward")
    assert any("backward=True" in line for line in lines(traced(f, 2.0, 5.0, backward=None)))


def test_a_long_computation_asks_for_a_selector():
    def doubling(x, times=59):
        for _ in range(times):
            x = x + x
        return x.sin()

    assert len(repr(tl.explain(traced(doubling, 1.0)))) < 40_000
    log = traced(lambda x: doubling(x, 60), 0.0)
    with pytest.raises(tl.TorchLensError, match=r"at most 60 ops.*only="):
        tl.explain(log)
    text = lines(log, only=tl.func("sin"))
    assert "v₁ = sin(add_1_1:60) = sin(0) = 0" in text
    assert any(line.startswith("Shown 1 of 61 ops") for line in text)


def test_a_loaded_trace_and_one_without_values(tmp_path):
    log = traced(f, 2.0, 5.0)
    assert lines(tl.load(log.save(tmp_path / "trace"))) == lines(log)
    assert "not saved" in repr(tl.explain(traced(f, 2.0, 5.0, save="none")))


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("<img src=x>", nn.Linear(1, 1))
    html = tl.explain(tl.trace(model, torch.ones(1), backward=torch.sum))._repr_html_()
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html


@pytest.mark.parametrize(
    "options",
    [{"notation": "tex"}, {"mode": "up"}, {"number_format": "d"}, {"only": tl.func("tan")}],
)
def test_bad_options_are_named(options):
    with pytest.raises(tl.TorchLensError, match=next(iter(options))):
        tl.explain(traced(f, 2.0, 5.0), **options)


def headline(run, x):
    return str(tl.explain(tl.trace(run, x))).splitlines()[0]


def test_the_results_of_one_call_are_told_apart():
    assert headline(lambda x: torch.sub(*x), torch.ones(2)).endswith(
        "unbind(x, 0)[0] \N{MINUS SIGN} unbind(x, 0)[1]"
    )


@pytest.mark.parametrize("then", [torch.sum, lambda y: y])
def test_a_write_through_a_view_is_in_the_formula(then):
    def run(x):
        y = x.exp()
        y[:1].sin_()
        return then(y)

    assert "updated(exp(x), sin(exp(x)[:1]))" in headline(run, torch.ones(2))


@pytest.mark.parametrize(
    ("size", "dtype"), [(1e-30, torch.float32), (1e30, torch.float32), (1e-200, torch.float64)]
)
def test_a_norm_neither_underflows_nor_overflows(size, dtype):
    log = tl.trace(torch.neg, torch.full((9,), size, dtype=dtype))
    assert f"norm {3 * size:.4g}" in str(tl.explain(log))


def test_a_weight_written_through_data_is_refused_without_gradients_too():
    model = torch.nn.Linear(2, 1)
    log = tl.trace(model, torch.ones(2))
    model.weight.data += 1
    with pytest.raises(tl.ValueUnavailableError, match="has changed since capture"):
        tl.explain(log)


@pytest.mark.parametrize("loaded", [False, True])
def test_nothing_flows_back_through_an_update(loaded, tmp_path):
    model, x = torch.nn.Linear(1, 1, bias=False), torch.tensor([2.0])
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.0625)
    with tl.record(model) as log:
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    text = str(tl.explain(tl.load(log.save(tmp_path / "a.tl")) if loaded else log, notation="code"))
    # The weight is 1, 1/2 and 1/4 in turn, and its gradient is 8 times that.
    for name, gradient in [("weight", 8), ("v4", 4), ("v8", 2)]:
        assert re.search(rf"^  grad_{name} = .* = \[\[{gradient}\]\]$", text, re.MULTILINE), name
    assert "grad_weight_from_v4 = 0 " in text
    assert "grad_input = 0   # it needs no gradient" in text
    assert "autograd's" not in text
    assert "stop-gradient" not in text


def test_a_small_network_is_shown_in_real_matrices():
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    steps = tl.explain(tl.trace(model, torch.ones(4, 2), backward=torch.sum))
    assert "norm" not in str(steps)
    assert "repeat(4,auto)" in steps._repr_html_()


def test_a_default_device_changes_nothing():
    log = tl.trace(lambda x: (2 * x).tanh().mean(), torch.ones(2), backward=True)
    expected = str(tl.explain(log))
    with torch.device("meta"):
        assert str(tl.explain(log)) == expected


def test_a_trace_from_a_gpu_is_explained_without_one(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    log = tl.trace(model, torch.ones(1, 2), backward=torch.sum)
    expected = str(tl.explain(tl.load(log.save(tmp_path / "cpu.tl"))))
    for record in (*log.recording.document.ops, *log.recording.document.params):
        record.device = "cuda:7"
    assert str(tl.explain(tl.load(log.save(tmp_path / "gpu.tl")))) == expected
