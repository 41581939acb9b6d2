"""Which op is blamed. `TORCHLENS_PLANTED=500` plants that many random mistakes."""

import copy
import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import torchlens_nb as tl
from tests.questions.compare.rewrites import Attend, Block, Rotate, random_case

pytestmark = pytest.mark.filterwarnings("ignore:.*different names")
PLANTED = int(os.environ.get("TORCHLENS_PLANTED", "12"))
X = torch.linspace(-2, 3, 24).sin().reshape(4, 6)


@torch.no_grad()
def compare(old, new, *args, **options):
    return tl.compare(tl.trace(old, *args), tl.trace(new, *args), **options)


def blamed(result):
    return result.first_divergence and result.after[result.first_divergence]


# In case 291, the heads of a wrong attention are joined by `unbind` and `cat`.
@pytest.mark.parametrize("seed", sorted({*range(PLANTED), 291}))
def test_a_random_mistake_in_a_random_rewrite_is_blamed_on_its_step(seed):
    model, _, wrong, (address, mistake), x = random_case(seed)
    result = compare(model, wrong, x, match=("auto", "values")[seed % 2])
    assert result.status == "different"
    if mistake in ("no bias", "no shift") and blamed(result).module != address:
        # No op of a step that stops too early is wrong. The next is blamed, for what is missing.
        cause = result.diff.findings["cause"]
        assert cause.startswith(f"Before reads {address.partition('.parts')[0]}.")
        assert mistake.removeprefix("no ") in cause
    else:
        assert blamed(result).module == address
    assert (
        result.first_divergence not in result.errors
        or result.errors[result.first_divergence].differing
    )


@pytest.mark.parametrize("seed", range(PLANTED // 4))
def test_a_random_rewrite_is_equal_in_any_precision(seed):
    model, right, _, _, x = random_case(seed)
    dtype = (torch.float32, torch.bfloat16)[seed % 2]
    assert compare(model.to(dtype), right.to(dtype), x.to(dtype), match="values")


def with_spellings(kind, spelling, mistake=None):
    sizes = {"heads": 2, "width": 16, "rotary": True, "hidden": 16}

    def choose(step, name):
        return step(spelling, mistake) if step is kind else step(0)

    return Block(sizes, torch.Generator().manual_seed(0), choose)


@pytest.mark.parametrize(
    ("kind", "mistake", "module"),
    [(Attend, "no mask", "attend"), (Rotate, "other pairing", "rotate")],
)
@pytest.mark.parametrize("spellings", [(0, 1), (1, 0)])
def test_with_as_many_tokens_as_a_head_is_wide(kind, mistake, module, spellings):
    x = torch.randn(1, 8, 16, generator=torch.Generator().manual_seed(0))
    models = with_spellings(kind, spellings[0]), with_spellings(kind, spellings[1], mistake)
    op = blamed(compare(*models, x, match="values"))
    assert op.module == module
    assert op.func_name != "transpose"


def test_a_wrong_reshape_is_not_blamed_on_a_bias_that_is_there(tmp_path):
    layer, x = nn.Linear(6, 6), X.reshape(2, 4, 3)

    def theirs(x):
        return layer(x.exp().transpose(0, 1).reshape(4, 6)).tanh()

    def mine(x):
        return (x.exp().reshape(4, 6) @ layer.weight.T + layer.bias).tanh()

    logs = tl.trace(theirs, x), tl.trace(mine, x)
    paths = [log.save(tmp_path / f"{at}.tl", parameters=True) for at, log in enumerate(logs)]
    for result in (tl.compare(*sides, match="values") for sides in (logs, paths)):
        assert blamed(result).func_name == "reshape"
        assert result.errors[result.first_divergence].differing


def test_an_op_that_structure_cannot_match_is_not_passed_over():
    def run(act):
        return lambda x: act(x.exp()).cumsum(0).cos()

    result = compare(run(torch.relu), run(lambda x: x * x.sigmoid()), X, match="structure")
    assert result.first_divergence.startswith("mul")


def test_an_adapter_against_its_merged_copy():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
    config = peft.LoraConfig(r=2, target_modules=["0", "2"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    merged = copy.deepcopy(adapted).merge_and_unload()
    assert compare(merged, adapted, X)
    assert compare(adapted, merged, X)
    nn.init.normal_(model[2].lora_B.default.weight)
    result = compare(merged, adapted, X)
    assert blamed(result).module == "base_model.model.2"
    assert "lora_B" in result.diff.findings["cause"]
    assert blamed(compare(adapted, merged, X)).module == "2"


@pytest.mark.parametrize("step", [1, -1])
def test_a_wrong_adapter_behind_one_that_was_rounded_when_merged(step):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).bfloat16()
    config = peft.LoraConfig(r=8, target_modules=["0", "2"], init_lora_weights=False)
    adapted, x = peft.get_peft_model(model, config).eval(), torch.randn(8, 64).bfloat16()
    models = (copy.deepcopy(adapted).merge_and_unload(), adapted)[::step]
    right = compare(*models, x)
    assert (right.status, "rounded when stored" in str(right)) == ("close", True)
    model[2].lora_B.default.weight.data *= 1.04
    wrong = compare(*models, x)
    assert blamed(wrong).module.endswith("2")
    assert "do not add up" in wrong.diff.findings["cause"]


def test_a_difference_that_does_not_last_is_not_the_answer():
    def run(shift, scale):
        return lambda x: (x + shift).softmax(-1).mul(scale).exp()

    assert compare(run(1, 2), run(2, 3), X).first_divergence == "mul_1_3"
    result = compare(run(1, 2), run(2, 2), X)
    assert (result.status, result.first_divergence) == ("close", None)
    assert compare(run(1, 2), run(2, 2), X, rtol=0).first_divergence == "add_1_1"


@pytest.mark.parametrize("match", ["auto", "values"])
def test_it_says_which_outputs_agree(match):
    def run(shift, factor=1):
        return lambda x: {"probs": (y := x.exp() + shift).softmax(-1), "kept": y, "z": x * factor}

    result = compare(run(1), run(2), X, match=match)
    assert (result.status, result.first_divergence) == ("close", None)
    assert "['probs'], ['z'] agree; ['kept'] differs" in result.headline
    result = compare(run(1), run(1, 2), X, match=match)
    assert result.first_divergence.startswith("mul")
    assert "['z'] differs" in result.diff.findings["outputs"]


def accumulated(model, pieces, divisor, sizes=None):
    model.zero_grad()
    with tl.record(model) as log:
        for x in X.split(sizes) if sizes else X.chunk(pieces):
            (F.mse_loss(model(x), x[:, :2]) / divisor).backward()
    return log


def test_accumulation_is_judged_by_the_gradients_of_the_weights():
    model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))
    whole = accumulated(model, 1, 1)
    assert tl.compare(whole, accumulated(model, 2, 2)).headline.startswith("Equal by the gradients")
    assert tl.compare(accumulated(model, 4, 4), accumulated(model, 2, 2))
    assert tl.compare(whole, accumulated(model, 2, 1)).headline.startswith("Every gradient is 2 ")
    uneven = tl.compare(whole, accumulated(model, 2, 2, sizes=[1, 3]))
    assert uneven.status == "different"
    assert "its share of the rows" in str(uneven)
    model[1] = nn.BatchNorm1d(4)
    result = tl.compare(accumulated(model, 1, 1), accumulated(model, 2, 2))
    assert blamed(result).func_name == "batch_norm"


@pytest.mark.parametrize("change", ["added", "removed"])
@pytest.mark.parametrize("at", [0, 2, 3])
@pytest.mark.parametrize("kind", ["plain", "llama"])
def test_a_block_more_or_less_is_not_taken_for_badly_loaded_weights(kind, at, change):
    torch.manual_seed(0)
    if kind == "plain":
        longer = nn.Sequential(*[nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)])
        shorter, x, block = copy.deepcopy(longer), X, f"{at}: Sequential"
        del shorter[at]
    else:
        from transformers import LlamaConfig, LlamaModel

        sizes = dict(vocab_size=9, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        longer = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False))
        shorter, x = copy.deepcopy(longer), torch.arange(8)[None]
        block = f"layers.{at}: LlamaDecoderLayer"
        del shorter.layers[at]
    result = compare(*((shorter, longer) if change == "added" else (longer, shorter)), x)
    assert (result.status, result.diff.findings["change"]) == ("different", f"{change} {block}")
    assert "loaded" not in result.diff.findings["try"]


@pytest.mark.parametrize("match", ["auto", "values"])
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_pruned_weight_is_named_by_the_op_that_makes_it(side, match):
    whole = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
    pruned = copy.deepcopy(whole)
    prune.l1_unstructured(pruned[2], "weight", 0.3)
    result = compare(*((whole, pruned) if side == "after" else (pruned, whole)), X, match=match)
    assert (blamed(result).module, blamed(result).func_name) == ("2", "linear")
    assert result.diff.findings["cause"].startswith(f"In {side} it depends on mul_1_3 in 2 ")


def test_a_module_that_was_written_out_is_not_taken_for_removed():
    class Scaled(nn.Module):
        factor = 2.0

        def forward(self, x):
            return (x * self.factor).sin()

    model = nn.Sequential(nn.Linear(6, 6), Scaled(), nn.Linear(6, 6), Scaled(), nn.Linear(6, 2))
    other = copy.deepcopy(model)
    other[1].factor = 3.0
    assert blamed(compare(model, torch.fx.symbolic_trace(other), X)).func_name == "mul"
