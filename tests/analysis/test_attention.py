import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import torchlens_nb as tl
from torchlens_nb.analysis import attention
from torchlens_nb.analysis.attention import FUSED, Attention, attention_pattern
from torchlens_nb.errors import UsageError, ValueUnavailableError

RANDOM = torch.Generator().manual_seed(0)
Q, K = (torch.randn(2, 4, length, 8, generator=RANDOM) for length in (5, 7))
ALLOWED = torch.rand(2, 1, 5, 7, generator=RANDOM) > 0.4
ALLOWED[0, 0, 2] = False
BIAS = torch.randn(5, 7, generator=RANDOM).masked_fill(~ALLOWED[1, 0], -math.inf)
sdpa = F.scaled_dot_product_attention


def patterns(log):
    return [attention_pattern(log.recording, op.index) for op in log.find(tl.func(FUSED))]


def identity(key):
    """With these values, what the fused kernel returns is its own pattern."""
    return torch.eye(key.shape[-2], dtype=key.dtype).expand(*key.shape[:-1], -1)


CALLS = {
    "plain": lambda q, k: sdpa(q, k, identity(k)),
    "causal": lambda q, k: sdpa(q, k, identity(k), is_causal=True),
    "positional": lambda q, k: sdpa(q, k, identity(k), None, 0.0, True),
    "keywords": lambda q, k: sdpa(value=identity(k), key=k, query=q, scale=1 / 3),
    "NumPy scale": lambda q, k: sdpa(q, k, identity(k), scale=1 / np.sqrt(3)),
    "lower right": lambda q, k: sdpa(q, k, identity(k), causal_lower_right(5, 7)),
    "upper left": lambda q, k: sdpa(q, k, identity(k), attn_mask=causal_upper_left(5, 7)),
    "boolean mask": lambda q, k: sdpa(q, k, identity(k), ALLOWED),
    "additive mask": lambda q, k: sdpa(q, k, identity(k), attn_mask=BIAS),
    "grouped heads": lambda q, k: sdpa(q, k[:, :2], identity(k[:, :2]), enable_gqa=True),
    "shared key": lambda q, k: sdpa(q, k[:1, :1], identity(k[:1, :1])),
    "shared query": lambda q, k: sdpa(q[0], k, identity(k)),
    "no heads": lambda q, k: sdpa(q[0, 0], k[0, 0], identity(k[0, 0])),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_pattern_is_the_one_that_the_kernel_used(name, monkeypatch, tmp_path):
    monkeypatch.setattr(attention, "CHUNK", 14)
    log = tl.trace(CALLS[name], Q, K)
    torch.testing.assert_close(patterns(log), [log.output])
    torch.testing.assert_close(patterns(tl.load(log.save(tmp_path / "log.tlnb"))), [log.output])


def test_a_tile_is_cut_from_whole_rows():
    log = tl.trace(CALLS["causal"], Q, K)
    cells = Attention(log.recording, log.find(tl.func(FUSED))[0].index)
    tile = cells.read((range(1, 2), range(2, 4), range(3, 5), range(1, 3)))
    torch.testing.assert_close(tile, log.output[1:2, 2:4, 3:5, 1:3])


@pytest.mark.parametrize("padded", [False, True])
def test_it_matches_eager_attention_in_a_real_architecture(padded):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 9}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, **heads)).eval()
    inputs = {"input_ids": torch.randint(9, (2, 6)), "attention_mask": torch.ones(2, 6)}
    inputs["attention_mask"][1, 4:] = not padded
    log = tl.trace(model, **inputs)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(patterns(log), model(**inputs, output_attentions=True).attentions)


def test_what_cannot_be_reconstructed_says_why():
    with pytest.raises(ValueUnavailableError, match="not saved"):
        patterns(tl.trace(lambda q: sdpa(q + 1, q, q), Q, save=tl.func(FUSED)))
    with pytest.raises(UsageError, match="relu_1_1 is not"):
        attention_pattern(tl.trace(torch.relu, Q).recording, 1)


def test_a_pattern_that_does_not_give_the_saved_output_is_refused():
    log = tl.trace(CALLS["causal"], Q, K)
    op = log.find(tl.func(FUSED))[0].record
    op.args = tuple(arg for arg in op.args if arg.name != "is_causal")
    with pytest.raises(ValueUnavailableError, match="does not give its saved output"):
        patterns(log)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [0.1, 30])
def test_rounding_is_no_reason_to_refuse(dtype, size):
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        log = tl.trace(lambda q, k: sdpa(q, k, k), Q * size, K * size)
    torch.testing.assert_close(patterns(log)[0].sum(-1), torch.ones(2, 4, 5))


def test_a_pattern_that_cannot_be_checked_says_so():
    log = tl.trace(lambda q, k: sdpa(q, k, k, dropout_p=0.5), Q, K)
    assert "not checked" in Attention(log.recording, log.find(tl.func(FUSED))[0].index).note
