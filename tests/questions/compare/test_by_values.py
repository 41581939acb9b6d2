import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchlens_nb as tl
from tests.questions.compare.ports import Port, reference

IDS = torch.tensor([[3, 14, 15, 9, 26, 5, 35], [8, 9, 7, 32, 38, 46, 2]])
X = torch.linspace(-2, 3, 24).sin().reshape(4, 6)
pytestmark = pytest.mark.filterwarnings("ignore:.*different names")


@pytest.fixture(scope="module")
def model():
    return reference()


@pytest.fixture(scope="module")
def before(model):
    return tl.trace(model, IDS)


def by_values(old, new, x=X, **options):
    return tl.compare(tl.trace(old, x), tl.trace(new, x), match="values", **options)


@pytest.mark.parametrize("style", ["fused", "written out", "heads"])
def test_a_correct_port_is_equal_either_way_round(model, before, style):
    after = tl.trace(Port(model, style), IDS)
    for result in (tl.compare(before, after), tl.compare(after, before)):
        assert (result.equal, result.first_divergence, result.match) == (True, None, "values")
        assert "Structure paired only" in str(result)
    assert tl.compare(before, after, match="structure").equal is False


@pytest.mark.parametrize(
    ("style", "bug", "module", "func", "cause"),
    [
        ("fused", "transposed", "1.out", "linear", "the transpose of its partner transformer.h.1"),
        ("fused", "transposed key", "1.qkv.1", "linear", "the transpose of its share of"),
        ("heads", "not loaded", "1.qkv.1", "linear", "qkv.1.weight does not equal any weight"),
        ("fused", "no bias", "1.down", "linear", "Before reads transformer.h.1.mlp.c_proj.bias"),
        ("fused", "wrong layer", "0.up", "linear", "it equals transformer.h.0.mlp.c_fc.weight"),
        ("fused", "eps", "1.second", "add", "layer_norm(eps=1e-05) and after computes mean"),
        ("fused", "scale", "1", "scaled_dot_product_attention", "Argument scale is 1.0 in after"),
        ("fused", "mask", "1", "scaled_dot_product_attention", "Argument is_causal is False"),
        ("written out", "mask", "1", "matmul", "triu(2)"),
        (
            "fused",
            "swapped",
            "1",
            "scaled_dot_product_attention",
            "operand 0 holds before's split_5",
        ),
        ("fused", "merge", "1", "reshape", "in another order"),
        ("fused", "gelu", "1", "gelu", "GELU has an exact form"),
        ("fused", "tanh", "1", "tanh", "after computes tanh"),
    ],
)
def test_a_planted_mistake_is_found_and_explained(model, before, style, bug, module, func, cause):
    after = tl.trace(Port(model, style, bug), IDS)
    result = tl.compare(before, after)
    op = after[result.first_divergence]
    assert (op.module, op.func_name, result.equal) == (f"layers.{module}", func, False)
    assert cause in result.diff.findings["cause"]


def test_the_card_has_the_last_agreement_and_both_lines(model, before):
    findings = tl.compare(before, tl.trace(Port(model, bug="transposed"), IDS)).diff.findings
    assert findings["last agreed"].count("scaled_dot_product_attention_2") == 2
    assert findings["after"].endswith("x = x + self.out(mixed)")
    assert "in transformer.h.1.attn.c_proj" in findings["before"]
    assert "torch.addmm(" in findings["before"]


def test_a_fused_projection_in_after_is_blamed_and_not_its_split(model, before):
    result = tl.compare(tl.trace(Port(model, bug="transposed key"), IDS), before)
    assert before[result.first_divergence].module == "transformer.h.1.attn.c_attn"


def test_pairs_go_on_past_a_mistake_and_differences_are_laid_out_as_after(model, before):
    after = tl.trace(Port(model, bug="transposed"), IDS)
    result = tl.compare(before, after)
    for new, old in (("1.out", "1.attn.c_proj"), ("2.down", "2.mlp.c_proj")):
        now, was = after[f"layers.{new}"], before[f"transformer.h.{old}"]
        assert before[result.matches[now.label]].module == was.module
        assert torch.equal(result.difference(now.label), now.out.double() - was.out.double())
    assert result.diff.keys["layers.0.up"] == "transformer.h.0.mlp.c_fc"


def test_a_missing_batch_axis_and_a_loop_over_the_batch(model, before):
    port = Port(model)
    assert tl.compare(tl.trace(model, IDS[:1]), tl.trace(port, IDS[0]))
    looped = tl.compare(before, tl.trace(lambda ids: torch.stack([*map(port, ids)]), IDS))
    assert looped
    assert len(looped.errors) > 100


def test_rounding_in_bfloat16_is_not_taken_for_the_mistake(model, before):
    assert tl.compare(before, tl.trace(Port(model).bfloat16(), IDS))
    after = tl.trace(Port(model, bug="transposed").bfloat16(), IDS)
    assert after[tl.compare(before, after).first_divergence].module == "layers.1.out"


def test_sequence_first_attention_against_batch_first():
    torch.manual_seed(0)
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(3, 5, 8)

    def theirs(x):
        x = x.transpose(0, 1)
        return layer(x, x, x)[0].transpose(0, 1)

    def mine(x):
        qkv = F.linear(x, layer.in_proj_weight, layer.in_proj_bias).view(3, 5, 3, 2, 4)
        heads = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        return layer.out_proj(heads.transpose(1, 2).flatten(2))

    result = by_values(theirs, mine, x)
    assert result
    assert result.matches["linear_1_1"].startswith("linear_1")
    assert result.difference("linear_1_1").abs().max() < 1e-5


def test_rows_in_the_wrong_order_are_blamed_where_they_are_mixed():
    layer = nn.Linear(3, 3)

    def run(*axes):
        return lambda x: x + layer(x.exp().permute(axes).reshape(x.shape))

    result = by_values(run(0, 1, 2), run(1, 0, 2), X.reshape(2, 4, 3))
    assert result.after[result.first_divergence].func_name in ("permute", "reshape")


def test_a_gate_and_its_input_swapped():
    def run(order):
        return lambda x: F.silu((halves := x.exp().chunk(2, -1)[::order])[0]) * halves[1]

    assert by_values(run(1), run(-1)).first_divergence.startswith("silu")


def test_dropout_that_was_left_on_is_named():
    result = by_values(torch.tanh, nn.Sequential(nn.Tanh(), nn.Dropout()))
    assert result.first_divergence.startswith("dropout")
    assert "call .eval()" in result.diff.findings["cause"]


def test_a_norm_folded_into_its_convolution_is_equal():
    torch.manual_seed(0)
    conv, norm = nn.Conv2d(2, 3, 2).eval(), nn.BatchNorm2d(3).eval()
    norm.running_var *= 1.3
    folded = nn.utils.fuse_conv_bn_eval(conv, norm)
    models = nn.Sequential(conv, norm, nn.ReLU()), nn.Sequential(folded, nn.ReLU())
    assert by_values(*models, torch.randn(2, 2, 4, 4))


def test_a_difference_that_cancels_is_no_divergence():
    result = by_values(lambda x: (x * 2).softmax(-1), lambda x: (x * 2 + 0.01).softmax(-1))
    assert (result.equal, result.first_divergence) == (True, None)


def test_an_error_that_a_large_term_hides_is_still_found():
    result = by_values(lambda x: 1e4 * x + F.gelu(x) / 9, lambda x: 1e4 * x + F.silu(x) / 9)
    assert result.first_divergence.startswith("silu")
    assert "the outputs differ by" in result.diff.headline


def test_a_reader_that_is_blind_to_the_mistake_does_not_excuse_it():
    def run(shift):
        return lambda x: (y := x.exp() + shift) + y.softmax(-1)

    result = by_values(run(0.5), run(0.6))
    assert result.first_divergence == "add_1_2"


def test_an_index_that_agrees_by_luck_does_not_excuse_it():
    result = by_values(lambda x: F.gelu(x).argmax(-1), lambda x: F.silu(x).argmax(-1))
    assert result.first_divergence == "silu_1_1"


def test_a_large_mask_hides_no_error():
    def run(scale):
        return lambda x: (x * scale).masked_fill(X > 0.9, -1e9)

    assert by_values(run(2), run(3)).errors["output_1"].relative == pytest.approx(0.5)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: (x[:, :4].exp().T, x[:, :4].cos()),
        lambda x: (x[:, :4].cos(), x[:, :4].exp()),
        lambda x: (x[:, :4].exp(), x[:, :4].cos().log()),
        lambda x: (x[:, :4].exp(), x[:, :4]),
        lambda x: (x[:, :4].exp(), x[:, :4].cos().sum()),
        lambda x: (x[:, :4].exp(), torch.zeros(4, 4)),
        lambda x: x[:, :4].exp().sum(),
    ],
)
def test_the_right_numbers_on_the_way_do_not_make_wrong_outputs_equal(wrong):
    def right(x):
        return x[:, :4].exp(), x[:, :4].cos()

    assert not by_values(right, wrong)
    assert not by_values(wrong, right)


def test_what_was_not_checked_is_never_equal(model, before):
    port = Port(model)
    last_row = tl.compare(before, tl.trace(lambda ids: port(ids)[:, -1], IDS))
    assert (last_row.equal, last_row.first_divergence) == (None, None)
    with_loss = tl.compare(tl.trace(model, IDS, labels=IDS), tl.trace(port, IDS))
    assert (with_loss.equal, with_loss.first_divergence) == (None, None)
    assert "loss" in with_loss.diff.caveats[0]
    unsaved = tl.compare(before, tl.trace(port, IDS, save=tl.func("linear")), match="values")
    assert (unsaved.equal, unsaved.first_divergence) == (None, None)


def test_blank_outputs_prove_nothing_and_another_shape_is_recorded():
    assert not by_values(
        lambda x: x.exp().sum(0).cos() * 0, lambda x: x[0].neg().neg()[:, None] * 0
    )
    (record,) = by_values(lambda x: x.exp(), lambda x: x.T.exp()).observations
    assert record.detail == "[4, 6] → [6, 4], with its axes in another order"


def test_other_inputs_and_a_nan_are_named(model, before):
    assert tl.compare(before, tl.trace(Port(model), IDS.flip(1))).first_divergence == "input_1"
    result = by_values(lambda x: x.abs().sqrt() * 2, lambda x: x.sqrt() * 2)
    assert result.first_divergence == "sqrt_1_1"
    assert "NaN or infinity in after" in result.diff.findings["cause"]


def test_hints_pair_modules_whose_values_say_nothing(model, before):
    port = Port(model)
    for parameter in port.parameters():
        nn.init.normal_(parameter)
    after = tl.trace(port, IDS)
    result = tl.compare(before, after, modules={"h.*": "layers.*", "ln_f": "last"})
    assert "words.weight does not equal its partner" in result.diff.findings["cause"]
    for new, old in (("layers.2", "transformer.h.2"), ("last", "transformer.ln_f")):
        assert result.matches[after[new].label] == before[old].label
        assert result.diff.keys[new] == old


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": "value"}, "match must be"),
        ({"modules": {"blocks.*": "h.*"}}, "no module of before matches 'blocks.*'"),
        ({"modules": {"h.*": "h.0"}}, "as many"),
        ({"modules": ["h"]}, "must map addresses"),
        ({"modules": {"h": "h"}, "match": "structure"}, "pair ops by values"),
    ],
)
def test_bad_options_are_refused(before, options, message):
    with pytest.raises(tl.TorchLensError, match=message):
        tl.compare(before, before, **options)


def test_files_compare_like_live_traces_and_a_snapshot_has_no_values(model, before, tmp_path):
    after = tl.trace(Port(model, bug="transposed"), IDS)
    paths = before.save(tmp_path / "a.tl"), after.save(tmp_path / "b.tl")
    saved, live = tl.compare(*paths).to_dict(), tl.compare(before, after).to_dict()
    for name in ("headline", "findings", "matches", "records"):
        assert saved[name] == live[name]
    assert any("was not tested" in notice for notice in saved["notices"])
    snapshot = tl.export.snapshot(after, tmp_path / "b.lens.json")
    assert tl.compare(before, snapshot).match == "structure"
    with pytest.raises(tl.TorchLensError, match="after is a snapshot"):
        tl.compare(before, snapshot, match="values")


@pytest.mark.parametrize(
    "run",
    [
        lambda x: torch.fft.fft(x).conj() * 2,
        lambda x: (x.to_sparse() * 2).to_dense(),
        lambda x: (x[:0].sum(), x.to(torch.float8_e4m3fn).float(), x > 0),
        lambda x: x.reshape(2, 1, 2, 1, 2, 3).expand(2, 2, 2, 2, 2, 3).sum(1),
        lambda x: x.clone().mul_(2)[1].add_(1),
        lambda x: (x / 0, x.log(), x * 1e30, x * 1e-30),
    ],
)
def test_any_run_equals_itself(run):
    assert by_values(run, run)


def test_a_table_and_plain_values():
    result = by_values(lambda x: x.abs().sqrt(), lambda x: x.neg().neg().sqrt())
    table = result.to_pandas().set_index("label")
    assert table.loc["sqrt_1_3", ["before", "diverges"]].tolist() == ["sqrt_1_2", True]
    assert table.loc["input_1", "relative"] == 0
    assert len(table) == len(result.after.ops)
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (plain["equal"], plain["first_divergence"]) == (False, "sqrt_1_3")
    assert plain["errors"]["sqrt_1_3"]["max_abs"] == "inf"


def test_auto_turns_to_values_for_one_layer_that_was_rewritten():
    def run(layer):
        def model(x):
            for _ in range(20):
                x = x.tanh() + x
            return layer(x)

        return tl.trace(model, X)

    # Both give the magnitude. Structure pairs their products, which play different parts.
    logs = (
        run(lambda x: (x * 4).abs().sqrt().square().exp().log().div(4)),
        run(lambda x: (x * 2).neg().relu().add(x).clamp(min=0).T.t()),
    )
    assert tl.compare(*logs, match="structure").first_divergence is not None
    result = tl.compare(*logs)
    assert (result.match, result.equal) == ("values", True)
