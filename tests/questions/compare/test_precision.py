"""Equal means equal: rounding is removed, and excuses nothing that it did not cause."""

import copy

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F

import torchlens_nb as tl

pytestmark = pytest.mark.filterwarnings("ignore:.*different names")
X = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def layer(request):
    torch.manual_seed(0)
    layer = nn.Linear(64, 64)
    layer.bias.data /= 20
    return layer.to(request.param)


def port(layer, mistake=None):
    weight = nn.Parameter(layer.weight.detach().T * (1.008 if mistake == "larger" else 1))

    def run(x):
        y = (x - x.mean(-1, True)) / (x.var(-1, mistake == "unbiased", True) + 1e-5).sqrt() @ weight
        y = y if mistake == "no bias" else y + layer.bias
        return F.gelu(y, approximate="tanh" if mistake == "gelu" else "none")

    return tl.trace(run, X.to(weight.dtype))


def original(layer):
    return tl.trace(lambda x: F.gelu(layer(F.layer_norm(x, (64,)))), X.to(layer.weight.dtype))


@pytest.mark.parametrize(
    ("mistake", "func"),
    [("unbiased", "div"), ("larger", "matmul"), ("no bias", "matmul"), ("gelu", "gelu")],
)
def test_a_mistake_that_is_smaller_than_the_tolerance(layer, mistake, func):
    result = tl.compare(original(layer), port(layer, mistake), match="values")
    if mistake == "larger":
        # Weights that differ by one rounding may have been merged or folded.
        assert result.status in ("close", "different")
    else:
        assert result.after[result.first_divergence].func_name == func
        assert result.errors[result.first_divergence].differing


def test_a_right_port_is_equal_also_to_an_original_in_float32(layer):
    assert tl.compare(original(layer), port(layer), match="values").headline.endswith("in float32")
    fine = nn.Linear(64, 64)
    coarse = copy.deepcopy(fine).to(layer.weight.dtype)
    assert tl.compare(original(fine), port(coarse), match="values")
    assert (
        tl.compare(original(fine), port(coarse, "unbiased"), match="values").status == "different"
    )


def test_larger_weights_in_a_copy(layer):
    larger = copy.deepcopy(layer)
    larger.weight.data *= 1.03
    for match in ("structure", "values"):
        result = tl.compare(original(layer), original(larger), match=match)
        assert result.first_divergence.startswith("linear")


def test_what_cannot_be_replayed_is_close_and_says_why(layer, tmp_path):
    before, after = original(layer), port(layer)
    result = tl.compare(before.save(tmp_path / "a.tl"), after, match="values")
    assert result.status == "close"
    assert "before was not captured in this process" in str(result)
    layer.bias.data += 0.01
    assert "has changed since capture" in str(tl.compare(before, after, match="values"))


def test_a_weight_that_was_rounded_after_folding_is_no_mistake():
    torch.manual_seed(0)
    first, second = (nn.Linear(64, 64, bias=False).bfloat16() for _ in range(2))
    folded = nn.Parameter(second.weight @ first.weight)
    runs = lambda x: second(first(x)).tanh(), lambda x: F.linear(x, folded).tanh()
    result = tl.compare(*(tl.trace(run, X.bfloat16()) for run in runs), match="values")
    assert (result.status, result.first_divergence) == ("close", None)
    assert "rounded when stored" in str(result)


def test_a_mistake_that_is_smaller_than_the_tolerance_of_float32():
    x = torch.randn(2, 16384, generator=torch.Generator().manual_seed(0))

    def norm(unbiased):
        return tl.trace(lambda x: (x - x.mean(-1, True)) / x.std(-1, unbiased, True), x)

    before = tl.trace(lambda x: F.layer_norm(x, (16384,), eps=0), x)
    assert tl.compare(before, norm(False), match="values")
    assert tl.compare(before, norm(True), match="values").first_divergence.startswith("div")


def test_the_same_code_has_no_rounding_to_excuse_it(layer):
    x = X.to(layer.weight.dtype)
    before = tl.trace(layer, x)
    assert tl.compare(before, tl.trace(layer, x * 1.008)).first_divergence == "input_1"
    layer.weight.data[0, 0] += torch.finfo(x.dtype).eps
    assert tl.compare(before, tl.trace(layer, x)).status == "close"
    layer.weight.data *= 1.008
    assert tl.compare(before, tl.trace(layer, x)).first_divergence == "linear_1_1"


def test_tf32_is_a_condition_by_which_rounding_is_judged():
    conv, x = nn.Conv1d(8, 8, 3), X[None]
    before, after = tl.trace(conv, x), tl.trace(conv, x)
    rounded = F.conv1d(x.half().float(), conv.weight.half().float(), conv.bias).detach()
    for index in (1, 2):
        after.recording.slot("op", index).hold(rounded)
    assert tl.compare(before, after).first_divergence == "conv1d_1_1"
    document = after.recording.document
    document.conditions = replace(document.conditions, tf32=("conv",))
    result = tl.compare(before, after)
    assert result
    assert [change.kind for change in result.conditions] == ["tf32"]
    document.conditions = replace(document.conditions, tf32=("matmul",))
    assert not tl.compare(before, after)


@pytest.mark.parametrize("match", ["structure", "values"])
@pytest.mark.parametrize(
    "result",
    [
        lambda x, k: x.sum().item() * k,
        lambda x, k: x.exp().numpy() * k,
        lambda x, k: (x.exp(), {"scores": x.sum(0).tolist()[:: int(k)]}),
        lambda x, k: (x.exp(), "yes" if k > 0 else "no"),
        lambda x, k: (x.exp(), np.float32(k)),
    ],
)
def test_results_in_python_are_compared(result, match):
    one, same, other = (tl.trace(lambda x, k=k: result(x, k), X) for k in (1, 1, -1))
    assert tl.compare(one, same, match=match)
    assert tl.compare(one, other, match=match).headline.startswith("Results in Python differ")


def test_a_file_does_not_vouch_for_the_number_that_it_did_not_keep(tmp_path):
    path = tl.trace(lambda x: x.sum().item(), X).save(tmp_path / "a.tl")
    assert tl.compare(path, path).equal is None
