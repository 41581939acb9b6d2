"""The error that each op adds, and quantized models."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import torchlens_nb as tl

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    """One weight of the third layer is huge, and reads a unit that is dead."""
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(32, 32), nn.ReLU()))).eval()
    model[2].weight.data[5], model[2].bias.data[5], model[4].weight.data[:, 5] = 0, -1, 60
    return model


def dynamic(model):
    return quantization.quantize_dynamic(model, {nn.Linear})


def static(model):
    wrapped = quantization.QuantWrapper(copy.deepcopy(model))
    wrapped.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(wrapped, inplace=True)(X)
    return quantization.convert(wrapped).eval()


def torchao(model):
    library = pytest.importorskip("torchao.quantization")
    library.quantize_(model := copy.deepcopy(model), library.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize("quantize", [dynamic, static, torchao])
def test_the_headline_names_the_layer_that_adds_most(model, quantize, tmp_path):
    logs = tl.trace(model, X), tl.trace(quantize(model), X)
    paths = [log.save(tmp_path / f"{at}.tl", parameters=True) for at, log in enumerate(logs)]
    for sides in (logs, logs[::-1], (logs[0], paths[1]), paths):
        result = tl.compare(*sides)
        worst = max(result.errors, key=lambda label: result.errors[label].added)
        assert result.after[worst].module.endswith("4")
        assert result.headline.startswith(f"Quantization adds most error at {worst}")
    assert "estimated" in str(result)
    assert "Error added" in str(result)


@pytest.mark.parametrize("quantize", [dynamic, torchao])
def test_added_is_the_error_of_the_layer_alone(model, quantize):
    quantized = quantize(model)
    result = tl.compare(tl.trace(model, X), tl.trace(quantized, X))
    given = quantized[:6](X)
    exact = model[6](given)
    error = next(e for at, e in result.errors.items() if result.after[at].module == "6")
    assert error.added == pytest.approx(
        ((quantized[6](given) - exact).norm() / exact.norm()).item()
    )
    assert error.added < error.relative / 5
    assert result.errors[result.after["7"].label].added == 0


def test_any_comparison_has_it(model):
    edited = copy.deepcopy(model)
    edited[2].bias.data += 0.1
    result = tl.compare(tl.trace(model, X), tl.trace(edited, X))
    assert [label for label, error in result.errors.items() if error.added] == ["linear_2_3"]
    assert result.to_pandas().added.max() == result.errors["linear_2_3"].relative
