import copy
import math

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import torchlens_nb as tl
from torchlens_nb.arrays.cells import CHUNK
from torchlens_nb.arrays.layouts import cells_of
from torchlens_nb.questions.compare.values import Difference

X = torch.linspace(-1, 1, 8).reshape(2, 4)
IDS = torch.arange(6)[None]


def measure(before, after, rtol=1e-4, atol=None):
    return Difference(cells_of(before), cells_of(after)).measure(rtol, atol)


@pytest.fixture(scope="module")
def gpt():
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 32}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    return GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize("shape", [(), (3, 5), (3, CHUNK // 2 + 1)])
def test_the_error_is_that_of_plain_torch(shape):
    torch.manual_seed(0)
    before = torch.randn(shape)
    after = before.bfloat16()
    gap = (after.double() - before.double()).abs()
    error = measure(before, after, rtol=1e-3, atol=1e-4)
    assert error.max_abs == gap.max()
    assert error.relative == pytest.approx(gap.norm() / before.double().norm())
    assert error.differing == (~torch.isclose(after.double(), before.double(), 1e-3, 1e-4)).sum()


def test_non_finite_cells_and_masks_agree_with_their_like_and_hide_nothing():
    def row(dtype, last):
        return torch.tensor([math.nan, math.inf, torch.finfo(dtype).min, last], dtype=dtype)

    assert measure(row(torch.float32, 1), row(torch.float16, 1)).max_abs == 0
    error = measure(row(torch.float32, 1), row(torch.float16, 2))
    assert (error.max_abs, error.relative, error.differing) == (1, 1, 1)
    assert measure(row(torch.float32, 1), row(torch.float32, math.nan)).max_abs == math.inf
    assert measure(row(torch.float32, math.nan), row(torch.float32, 1)).differing == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (torch.tensor([2**60, 5]), torch.tensor([2**60 + 1, 5])),
        (torch.tensor([True, False]), torch.tensor([True, True])),
        (torch.tensor([0, 3], dtype=torch.uint8), torch.tensor([0, 2], dtype=torch.uint8)),
        (torch.tensor([1j, 1]), torch.tensor([1j, 1 + 1j])),
        (torch.eye(2).to_sparse(), torch.ones(2, 2).triu()),
        (torch.tensor([1.0, 2]).to(torch.float8_e4m3fn), torch.tensor([1.0, 3])),
    ],
)
def test_one_cell_off_by_one_in_any_dtype_or_layout(before, after):
    error = measure(before, after)
    assert (error.max_abs, error.differing) == (1, 1)


def test_two_runs_of_one_model_are_equal_and_no_model_is_run(gpt):
    logs = tl.trace(gpt, IDS), tl.trace(gpt, IDS)
    with gpt.register_forward_pre_hook(lambda *_: pytest.fail("the model ran")):
        result = tl.compare(*logs)
    assert result.equal is True
    assert list(result.errors) == [op.label for op in logs[1].ops]
    assert "one execution path" in str(result)


def test_eager_and_sdpa_attention_agree_within_tolerance(gpt):
    fused = copy.deepcopy(gpt)
    fused.set_attn_implementation("sdpa")
    after = tl.trace(fused, IDS)
    result = tl.compare(tl.trace(gpt, IDS), after)
    assert result.first_divergence is None
    assert result.status == "close"
    added = {after[label].func_name for change in result.changes for label in change.after}
    assert "scaled_dot_product_attention" in added
    assert not [change for change in result.wiring if change.kind == "rewired"]


def test_bfloat16_has_an_error_at_every_op_and_tolerances_decide(gpt):
    before, after = tl.trace(gpt, IDS), tl.trace(copy.deepcopy(gpt).bfloat16(), IDS)
    result = tl.compare(before, after)
    assert not result.skipped
    assert 1e-3 < result.errors["output_1"].relative < 3e-2
    assert {change.kind for change in result.observations} == {"dtype"}
    assert tl.compare(before, after, rtol=1e-4).first_divergence == "embedding_1_2"
    assert tl.compare(before, after, rtol=0, atol=1).first_divergence is None


@pytest.mark.parametrize("in_place", [False, True])
def test_an_edited_weight_is_found_and_named(gpt, in_place):
    model = copy.deepcopy(gpt)
    before = tl.trace(model if in_place else gpt, IDS)
    with torch.no_grad():
        model.transformer.h[1].mlp.c_fc.weight[3, 5] += 0.01
    after = tl.trace(model, IDS)
    result = tl.compare(before, after)
    assert not result.changes
    assert after[result.first_divergence].module == "transformer.h.1.mlp.c_fc"
    assert [c.subject for c in result.observations] == ["transformer.h.1.mlp.c_fc.weight"]
    assert "It reads transformer.h.1.mlp.c_fc.weight" in str(result)


def test_an_edit_within_the_tolerance_is_still_named():
    model = nn.Linear(4, 4).double()
    edited = copy.deepcopy(model)
    edited.bias.data[0] += 1e-13
    logs = tl.trace(model, X.double()), tl.trace(edited, X.double())
    result = tl.compare(*logs)
    assert (result.first_divergence, result.status) == (None, "close")
    assert "within tolerance, at linear_1_1" in str(result)
    assert "It reads bias, which differs in 1 of 4 cells" in str(result)
    assert tl.compare(*logs, rtol=0).first_divergence == "linear_1_1"
    assert torch.equal(result.difference("linear_1_1"), logs[1].output - logs[0].output)


def test_an_ablation_is_found_and_named(gpt):
    after = tl.trace(
        gpt, IDS, intervene=tl.when(tl.module("transformer.h.1.mlp"), tl.zero_ablate())
    )
    result = tl.compare(tl.trace(gpt, IDS), after)
    assert result.first_divergence == after["transformer.h.1.mlp"].label
    assert [change.kind for change in result.changes] == ["intervention"]
    assert result.errors[result.first_divergence].relative == 1


def test_saved_traces_compare_like_live_ones(tmp_path):
    logs = [tl.trace(nn.Linear(4, 4), X) for _ in range(2)]
    paths = [log.save(tmp_path / f"{i}.tlens") for i, log in enumerate(logs)]
    result = tl.compare(paths[0], str(paths[1]))
    assert result.first_divergence == "linear_1_1"
    assert result.errors == tl.compare(*logs).errors


def test_skipped_values_are_counted_and_explained_and_never_equal():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Tanh())
    result = tl.compare(tl.trace(model, X), tl.trace(model, X, save=tl.func("tanh")))
    assert result.equal is None
    assert "not saved" in result.skipped["linear_1_1"]
    assert f"Values skipped for {len(result.skipped)} ops: no value in after" in str(result)


def test_snapshots_and_redacted_arguments_are_partial_evidence(tmp_path):
    def run(x):
        return torch.div(x, 2, rounding_mode="floor")

    log = tl.trace(run, X)
    path = tl.export.snapshot(log, tmp_path / "a.lens.json")
    assert tl.compare(path, path).equal is None
    path.write_text(path.read_text().replace("'floor'", "<redacted>"))
    result = tl.compare(log, path)
    assert (result.equal, result.changes, result.first_divergence) == (None, [], None)
    assert "1 redacted argument" in str(result)


def test_uninitialised_memory_is_no_divergence():
    def run(x):
        buffer = torch.empty(2, 4)
        buffer[0] = x[0]
        buffer[1] = x[1]
        return buffer * 2

    result = tl.compare(tl.trace(run, X), tl.trace(run, X))
    assert result.first_divergence is None
    assert "uninitialised" in result.skipped["empty_1_1"]
    assert "mul_1_6" in result.errors


@pytest.mark.parametrize("is_filled", [True, False])
def test_a_nan_in_a_buffer_is_a_difference_only_once_it_is_used(is_filled):
    def holding(garbage):
        def run(x):
            buffer = torch.empty(2, 4, out=garbage)
            buffer[0] = x[0]
            buffer[int(is_filled)] = x[1]
            return buffer * 2

        return tl.trace(run, X)

    result = tl.compare(holding(torch.zeros(2, 4)), holding(torch.full((2, 4), math.nan)))
    assert ("NaN or infinity only in after" in str(result)) == (not is_filled)


@pytest.mark.parametrize("tolerance", [-1, math.nan, math.inf, "1e-3"])
def test_a_bad_tolerance_is_refused(tolerance):
    log = tl.trace(torch.relu, X)
    with pytest.raises(tl.TorchLensError, match="atol must be"):
        tl.compare(log, log, atol=tolerance)


def test_a_model_is_refused():
    with pytest.raises(tl.TorchLensError, match="not a ReLU"):
        tl.compare(nn.ReLU(), nn.ReLU())


def test_a_comparison_is_true_only_when_it_is_equal():
    log = tl.trace(torch.relu, X)
    assert tl.compare(log, log)
    assert not tl.compare(log, tl.trace(torch.relu, -X))
    assert not tl.compare(log, tl.trace(torch.relu, X, save="none"))


def test_a_buffer_that_is_filled_before_it_is_read_leaves_no_doubt():
    def unsort(x):
        order = x.flatten().argsort(descending=True)
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(8)
        return x.flatten()[inverse]

    assert tl.compare(tl.trace(unsort, X), tl.trace(unsort, X))


def test_compiled_code_that_did_not_run_is_no_evidence():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    compiled = copy.deepcopy(model)
    compiled.compile(backend="eager")
    result = tl.compare(tl.trace(model, X), tl.trace(compiled, X))
    assert not result
    assert result.diff.headline.endswith("compiled code was not run")
    assert "parts of after were traced eagerly" in str(result)


def test_operands_of_another_shape_are_not_said_to_agree():
    logs = (tl.trace(nn.Linear(4, width), X) for width in (2, 3))
    cause = tl.compare(*logs).diff.findings["cause"]
    assert "[2, 4] to [3, 4]" in cause or "[2, 4] → [3, 4]" in cause


@pytest.mark.filterwarnings("ignore:.*different names")
def test_outputs_that_agree_do_not_speak_for_a_loss_that_differs():
    model = nn.Linear(4, 4)

    def block(target):
        with tl.record(model) as log:
            (model(X) - target).square().mean()
        return log

    traced = (tl.trace(model, X, backward=lambda y, t=t: (y - t).square().mean()) for t in (1, 2))
    for logs in (traced, (block(1), block(2))):
        result = tl.compare(*logs)
        assert result.first_divergence.startswith("sub")
        assert "outputs differ by" not in result.diff.headline


@pytest.mark.parametrize("match", ["structure", "values"])
def test_a_crash_is_in_the_headline(match):
    def run(x, width):
        return x.exp().reshape(width, -1).sum()

    options = tl.options.CaptureOptions(on_error="return")
    logs = [tl.trace(run, X, width, options=options) for width in (2, 3)]
    for name, sides in (("After", logs), ("Before", logs[::-1])):
        result = tl.compare(*sides, match=match)
        assert result.diff.headline.startswith(f"{name} crashed at reshape_1_2")
        assert result.equal is False
