import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import torchlens_nb as tl
from tests.questions.compare.ports import reference

IDS = torch.tensor([[3, 14, 15, 9, 26, 5, 35, 1], [8, 9, 7, 32, 38, 46, 2, 4]])
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture(scope="module", params=["sdpa", "eager"])
def model(request):
    return reference(request.param, layers=2)


def step(model, start, stop, past=IDS, **kwargs):
    with torch.no_grad():
        cache = model(past[:, :start]).past_key_values
    return tl.trace(model, IDS[:, start:stop], past_key_values=cache, **kwargs)


@pytest.mark.parametrize(("start", "stop"), [(7, 8), (4, 5), (2, 6)])
def test_a_right_cached_step_equals_its_part_of_the_full_pass(model, start, stop):
    before, after = tl.trace(model, IDS), step(model, start, stop)
    result = tl.compare(before, after, part=(1, slice(start, stop)))
    assert result.diff.headline.startswith(f"Equal by values on input_ids[:, {start}:{stop}]")
    assert len(result.errors) > 0.8 * len(after.ops)
    expected = after.output.logits.double() - before.output.logits[:, start:stop].double()
    assert torch.equal(result.difference("output_1"), expected)


def test_a_wrong_step_says_what_is_wrong(model):
    before = tl.trace(model, IDS)
    after = step(model, 7, 8, position_ids=torch.zeros(1, 1, dtype=torch.long))
    result = tl.compare(before, after, part=(1, -1))
    assert after[result.first_divergence].module == "transformer.wpe"
    after = step(model, 7, 8, past=IDS.flip(1))
    result = tl.compare(before, after, part=(1, -1))
    assert after[result.first_divergence].module == "transformer.h.0.attn"
    assert "which matches nothing in before" in result.diff.findings["cause"]
    assert tl.compare(before, step(model, 7, 8), part=(1, 6)).first_divergence == "input_1"


def test_a_padded_row_against_the_bare_one(model):
    mask = (torch.arange(8) >= torch.tensor([[0], [3]])).long()
    positions = (mask.cumsum(1) - 1).clamp(0)
    bare = tl.trace(model, IDS[1:, 3:])

    def against(**kwargs):
        return tl.compare(tl.trace(model, IDS, **kwargs), bare, part=[(0, 1), (1, slice(3, None))])

    assert against(attention_mask=mask, position_ids=positions)
    assert "[0, 1, 2, 3, 4] where before has [3, 4, 5, 6, 7]" in str(against(attention_mask=mask))
    unmasked = against(position_ids=positions)
    assert bare[unmasked.first_divergence].module == "transformer.h.0.attn"
    assert "look at the mask" in str(unmasked)


def test_a_row_against_its_batch_leaves_out_the_loss(model):
    logs = (tl.trace(model, ids, labels=ids) for ids in (IDS, IDS[1:]))
    result = tl.compare(*logs, part=(0, slice(1, 2)))
    assert result
    assert "which in before covers more than the part" in str(result)


def test_statistics_over_the_batch_are_a_divergence():
    net, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(6, 4)
    for training in (True, False):
        logs = tl.trace(net.train(training), x), tl.trace(net, x[::2])
        first = tl.compare(*logs, part=(0, slice(None, None, 2))).first_divergence
        assert (first and logs[1][first].func_name) == ("batch_norm" if training else None)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (slice(1), "part must be"),
        ((2, slice(1)), "cannot take axis 2"),
        ([(0, 1), (0, 2)], "named once"),
        ((0, slice(9, 10)), "selects no stretch"),
        ((0, 9), "selects no stretch"),
        ((0, slice(3)), r"of shape \[3, 4\], but after's first input has shape \[2, 4\]"),
    ],
)
def test_a_bad_part_is_refused(part, message):
    logs = (tl.trace(torch.relu, torch.ones(rows, 4)) for rows in (6, 2))
    with pytest.raises(tl.TorchLensError, match=message):
        tl.compare(*logs, part=part)


def test_the_stretch_before_the_named_one_does_not_pass_for_it():
    x = torch.linspace(-2, 3, 16).sin().reshape(4, 4)
    before = tl.trace(torch.exp, x)
    for rows, part in ((x[:1], (0, 1)), (x[:2], (0, slice(2, 4)))):
        result = tl.compare(before, tl.trace(torch.exp, rows), part=part)
        assert result.first_divergence == "input_1"
    assert not tl.compare(before, tl.trace(torch.exp, x[:, 2]), part=(0, 2))

    def with_positions(x):
        return torch.arange(1.0, 1 + len(x)).outer(torch.arange(4.0)) + 0 * x

    logs = (tl.trace(with_positions, rows) for rows in (x, x[2:]))
    assert tl.compare(*logs, part=(0, slice(2, 4))).equal is False


def test_a_bare_row_may_give_a_scalar():
    x = torch.linspace(-2, 3, 24).reshape(4, 6)
    assert tl.compare(*(tl.trace(lambda x: x.exp().sum(-1), y) for y in (x, x[2])), part=(0, 2))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_shifted_rotary_positions_are_not_to_blame_for_a_padded_row(attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 50}
    config = LlamaConfig(
        **sizes, num_hidden_layers=2, initializer_range=0.2, attn_implementation=attention
    )
    model, mask = LlamaForCausalLM(config).eval(), (torch.arange(8) >= 3).long()[None]
    bare, part = tl.trace(model, IDS[:1, 3:]), (1, slice(3, None))
    right = tl.compare(tl.trace(model, IDS[:1], attention_mask=mask), bare, part=part)
    assert (right.status, right.first_divergence) == ("close", None)
    assert right.headline.startswith("Of the outputs, ['logits']")
    wrong = tl.compare(tl.trace(model, IDS[:1]), bare, part=part)
    assert bare[wrong.first_divergence].func_name in ("scaled_dot_product_attention", "softmax")
    assert "look at the mask" in str(wrong)
