import copy

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import torchlens_nb as tl
from torchlens_nb.analysis.matching.match import match
from torchlens_nb.analysis.matching.side import Side

X = torch.linspace(-1, 1, 16).reshape(2, 8)
pytestmark = pytest.mark.filterwarnings("ignore:.*(different names|quantiz|fan_in_fan_out)")


def blocks(count=4):
    torch.manual_seed(0)
    return [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU()) for _ in range(count)]


def trace(layers):
    return tl.trace(nn.Sequential(*layers), X)


def guessed(before, after):
    found = match(Side(before.recording), Side(after.recording))
    sides = zip((found.before, found.after), found.guessed, strict=True)
    return [sorted(side.name(call) for call in calls) for side, calls in sides]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("at", range(4))
def test_weights_tell_which_of_the_blocks_that_start_alike_is_gone(at, trained):
    whole, rest = blocks(), blocks()
    del rest[at]
    for block in rest if trained else ():
        block[1].weight.data += 1e-4 * torch.randn(8, 8)
        block[1].bias.data += 0.01
    logs = trace(whole), trace(rest)
    assert [str(c) for c in tl.compare(*logs).changes] == [f"removed {at}: Sequential"]
    assert [str(c) for c in tl.compare(*logs[::-1]).changes] == [f"added {at}: Sequential"]
    assert guessed(*logs) == [[], []]


def test_without_weights_that_differ_the_whole_row_is_a_guess(tmp_path):
    row = [["0", "1", "2"], ["0", "1"]]
    snapshot = tl.load(tl.export.snapshot(trace(blocks(3)), tmp_path / "a.lens.json"))
    assert guessed(snapshot, trace(blocks(2))) == row
    clones = [copy.deepcopy(blocks(1)[0]) for _ in range(3)]
    assert guessed(trace(clones), trace(clones[:2])) == row
    assert guessed(snapshot, trace(blocks(3))) == [[], []]


def test_a_guess_ends_at_a_module_that_is_sure(tmp_path):
    first, *rest = blocks(3)
    logs = trace([first, nn.Tanh(), *rest]), trace([first, nn.Tanh(), rest[1]])
    snapshot = tl.load(tl.export.snapshot(logs[0], tmp_path / "a.lens.json"))
    assert guessed(snapshot, logs[1]) == [["2", "3"], ["2"]]


@pytest.mark.parametrize("trained", [False, True])
def test_a_peft_model_is_one_wrapper_and_its_adapters(trained):
    peft = pytest.importorskip("peft")
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 32}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=not trained)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    before, after = (tl.trace(m, torch.arange(6)[None]) for m in (model, adapted))
    result = tl.compare(before, after)
    layers = [f"base_model.model.transformer.h.{i}.attn.c_attn" for i in range(2)]
    assert [(c.kind, c.subject) for c in result.changes] == [
        ("wrapped", "base_model.model"),
        *(("added", layer) for layer in layers),
    ]
    assert "lora_A.default, lora_B.default" in result.changes[1].detail
    assert {op.label for op in before.ops} <= {*result.matches.values()}
    assert [c.kind for c in tl.compare(after, before).changes] == ["wrapped", "removed", "removed"]
    if trained:
        assert after[result.first_divergence].module.startswith(layers[0])
        assert "an adapter around base_layer" in str(result)
        merged = tl.trace(copy.deepcopy(adapted).merge_and_unload(), torch.arange(6)[None])
        outputs = tl.compare(after, merged).errors[merged["transformer.h.0.attn.c_attn"].label]
        assert not outputs.differing
    else:
        assert (result.first_divergence, result.status) == (None, "close")


def test_quantized_layers_pair_with_their_float_originals():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)).eval()
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    after = tl.trace(quantized, X)
    result = tl.compare(tl.trace(model, X), after)
    assert result.matches[result.first_divergence] == "linear_1_1"
    assert [(c.kind, c.subject) for c in result.changes] == [("quantized", "0"), ("quantized", "2")]
    assert "quantized only in after" in result.diff.findings["cause"]
    assert tl.compare(tl.trace(quantized, X), after)
