"""The work of grouped and low-precision products, and the weights of quantized layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.nn import quantized
from torch.ao.quantization import float_qparams_weight_only_qconfig, quantize_dynamic
from torch.nn.attention.flex_attention import flex_attention

import torchlens_nb as tl

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*quantiz.*deprecated")
needs_grouped_mm = pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="needs F.grouped_mm")


@needs_grouped_mm
@pytest.mark.parametrize(
    ("left", "right", "offsets", "products"),
    [
        ((16, 32), (2, 32, 64), [8, 16], 16 * 32 * 64),
        ((16, 32), (32, 64), [16, 32], 16 * 32 * 64),
        ((2, 16, 32), (32, 64), [32, 64], 16 * 32 * 64),
        ((2, 16, 32), (2, 32, 64), None, 2 * 16 * 32 * 64),
    ],
)
def test_a_grouped_product_counts_each_row_once(left, right, offsets, products):
    offs = offsets and torch.tensor(offsets, dtype=torch.int32)
    log = tl.trace(F.grouped_mm, torch.ones(left), torch.ones(right), offs=offs)
    assert log.flops == 2 * products


@needs_grouped_mm
def test_grouped_experts_do_the_same_work_as_a_loop_over_them():
    from transformers import MixtralConfig, MixtralModel

    sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_key_value_heads=2)
    model = MixtralModel(MixtralConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    flops = {}
    for way in ("eager", "grouped_mm", "batched_mm"):
        model.set_experts_implementation(way)
        flops[way] = tl.trace(model, torch.arange(6)[None]).flops
    assert flops["grouped_mm"] == flops["batched_mm"] == flops["eager"] > 6 * 2 * 2 * 3 * 16 * 32


@pytest.mark.parametrize(
    ("run", "shapes", "products"),
    [
        (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 2 * 3 * 4 * 5),
        (torch.tensordot, [(2, 3, 4), (3, 4, 5)], 2 * 3 * 4 * 5),
        (torch.inner, [(2, 4), (3, 4)], 2 * 3 * 4),
        (torch.linalg.matmul, [(2, 4), (4, 3)], 2 * 3 * 4),
    ],
)
def test_other_products(run, shapes, products):
    assert tl.trace(run, *map(torch.ones, shapes)).flops == 2 * products


@pytest.mark.parametrize(
    ("equation", "left", "right", "products"),
    [
        ("ij,jk", (2, 3), (3, 5), 2 * 3 * 5),
        ("...ij,...jk", (7, 2, 3), (1, 3, 5), 7 * 2 * 3 * 5),
        ("b...i,b...j->ij", (2, 7, 3), (2, 7, 4), 2 * 7 * 3 * 4),
        ("...i,...j->ij", (2, 7, 3), (7, 4), 7 * 3 * 4),
        ("ijx,jk->ik", (2, 3, 9), (3, 5), 2 * 3 * 5),
    ],
)
def test_einsum_counts_the_axes_that_both_operands_sum(equation, left, right, products):
    log = tl.trace(torch.einsum, equation, torch.ones(left), torch.ones(right))
    assert log.flops == 2 * products


@pytest.mark.parametrize(
    ("run", "dtype", "scales"),
    [(torch._int_mm, torch.int8, 0), (torch._scaled_mm, torch.float8_e4m3fn, 2)],
)
def test_low_precision_products(run, dtype, scales):
    with torch.device("meta"):
        left, right = torch.empty(32, 16, dtype=dtype), torch.empty(48, 16, dtype=dtype).T
        assert tl.trace(run, left, right, *[torch.ones(())] * scales).flops == 2 * 32 * 16 * 48


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_counts_both_of_its_products():
    query, key = torch.ones(1, 2, 8, 16), torch.ones(1, 2, 4, 16)
    assert tl.trace(flex_attention, query, key, key).flops == 2 * 2 * (2 * 8 * 4 * 16)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.cell = nn.Embedding(5, 8), nn.LSTM(8, 4), nn.GRUCell(4, 4)
        self.head = nn.Linear(4, 3, bias=False)

    def forward(self, ids):
        return self.head(self.cell(self.lstm(self.embed(ids)[:, None])[0][:, 0]))


def test_a_quantized_model_has_the_parameters_that_it_had_before(tmp_path):
    plain = Tagger()
    model = quantize_dynamic(plain)
    model = quantize_dynamic(model, {nn.Embedding: float_qparams_weight_only_qconfig})
    model.also_head = model.head
    assert not list(model.parameters())
    log = tl.trace(model, torch.arange(2))
    assert {name: param.shape for name, param in log.params.items()} == {
        name: param.shape for name, param in plain.named_parameters()
    }
    assert (log.summary().trainable_params, log.modules["head"].num_params) == (0, 12)
    assert log.flops == 2 * 2 * 4 * 3
    assert log.health.ok
    assert tl.load(log.save(tmp_path / "quantized.tl")).num_params == log.num_params


def test_statically_quantized_layers_count():
    model = nn.Sequential(quantized.Conv2d(2, 3, 1), nn.Flatten(), quantized.Linear(12, 5))
    log = tl.trace(model, torch.quantize_per_tensor(torch.ones(1, 2, 2, 2), 0.1, 0, torch.quint8))
    assert log.num_params == 2 * 3 + 3 + 12 * 5 + 5
    assert log.flops == 2 * 12 * 2 + 2 * 12 * 5


@pytest.mark.parametrize(
    "name", ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d"]
)
def test_a_quantized_convolution_does_the_work_of_a_plain_one(name):
    x = torch.ones(2, 4, *[5] * int(name[-2]))
    plain, packed = (getattr(kind, name)(4, 6, 3, groups=2) for kind in (nn, quantized))
    log = tl.trace(packed, torch.quantize_per_tensor(x, 0.1, 0, torch.quint8))
    assert log.flops == tl.trace(plain, x).flops > 0
    assert log.ops[1].record.args[1].text == "<ScriptObject>"
