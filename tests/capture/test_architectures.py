"""Real architectures: the same output, no gap in the graph, no false alarm, and a replay."""

import inspect

import pytest
import torch
import transformers as hf

import torchlens_nb as tl
from tests.capture.architectures import ARCHITECTURES, build
from tests.capture.helpers import ancestors
from torchlens_nb.tensors.containers import find_tensors


def assert_faithful(log, expected):
    got, wanted = dict(find_tensors(log.output)), dict(find_tensors(expected))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert (log.outcome, log.health.ok) == ("complete", True), log.notices
    # A lost edge would show as a tensor from nowhere.
    params = log.recording.document.params
    assert [p.address for p in params if p.address.startswith("constant")] == []
    proof = log.verify()
    assert proof.ok, proof.mismatches
    assert proof.skipped <= len(log.find(tl.where(lambda op: "empty" in op.func_name)))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    model, inputs = build(name)
    helpers = vars(inspect.getmodule(model)).values()
    if any(isinstance(helper, torch.jit.ScriptFunction) for helper in helpers):
        pytest.skip("this release of transformers scripts some helpers, so the trace is partial")
    with torch.no_grad():
        log = tl.trace(model, **inputs)
        assert_faithful(log, model(**inputs))
    assert log.num_params == model.num_parameters()
    given = {op.label for op in log.ops if op.is_input}
    assert len(given) == len(inputs)
    assert given <= {label for op in log.ops if op.is_output for label in ancestors(log, op.label)}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_training_step_raises_no_false_alarm(name):
    model, inputs = build(name)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-3)
    with tl.record(model, save="none") as log:
        outputs = [tensor for _, tensor in find_tensors(model(**inputs)) if tensor.requires_grad]
        outputs[0].square().mean().backward()
        optimizer.step()
    assert log.health.ok, str(log.health)
    assert "Gradients are finite" in str(log.health)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "resnet", "mixtral"])
def test_training_mode_with_eager_attention(name):
    model, inputs = build(name, attn_implementation="eager")
    torch.manual_seed(1)
    log = tl.trace(model.train(), **inputs)
    assert log.verify().ok
    torch.manual_seed(1)
    torch.testing.assert_close(log.output[0], model(**inputs)[0], rtol=0, atol=0)
    assert log.health.ok


@pytest.mark.parametrize(
    "settings",
    [{"do_sample": True, "top_k": 5}, {"num_beams": 2}, {"cache_implementation": "static"}],
    ids=str,
)
def test_generate(settings):
    model, inputs = build("llama", hf.AutoModelForCausalLM)
    settings = settings | {"max_new_tokens": 3, "min_new_tokens": 3}
    torch.manual_seed(1)
    with tl.record(model) as log:
        tokens = model.generate(**inputs, **settings)
    torch.manual_seed(1)
    assert torch.equal(tokens, model.generate(**inputs, **settings))
    assert log["lm_head"].num_passes == 3
    assert log["lm_head:1"].label in ancestors(log, log["lm_head:3"].label)
    assert (log.outcome, log.health.ok, log.verify().ok) == ("complete", True, True)


def test_published_sizes():
    with torch.device("meta"):
        resnet = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)).eval()
        log = tl.trace(resnet, torch.empty(1, 3, 224, 224))
        assert (log.num_params, round(log.flops / 1e9, 2)) == (25_557_032, 8.18)
        gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config()).eval()
        gpt2.tie_weights()
        assert tl.trace(gpt2, torch.zeros(1, 8, dtype=torch.long)).num_params == 124_439_808
