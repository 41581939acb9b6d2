"""Sweeps give the numbers that a loop of forward hooks gives, however the tries are run."""

import html
import json
import re

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net, assert_nothing_installed
from tests.rerun.tally import Tally

pytestmark = pytest.mark.filterwarnings("error::torchlens_nb.TorchLensWarning")

CLEAN = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
OTHER = torch.tensor([[1, 9, 3, 4], [5, 6, 0, 8]])


@pytest.fixture
def model():
    """Counts in `batches` the rows of each pass."""
    torch.manual_seed(0)

    def run(self, ids):
        self.batches.append(len(ids))
        x = self.embed(ids) + self.position(torch.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.head(x)

    def block():
        mlp = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
        return Net(lambda self, x: x.add_(self.mlp(x).cumsum(1)), mlp=mlp)

    parts = {"embed": nn.Embedding(10, 6), "position": nn.Embedding(4, 6), "head": nn.Linear(6, 3)}
    return Net(run, h=nn.ModuleList(block() for _ in range(6)), batches=Tally(), **parts)


def gap(logits):
    return logits[:, -1, 0] - logits[:, -1, 1]


@torch.no_grad()
def with_hook(model, address, hook, ids=OTHER, metric=gap):
    with model.get_submodule(address).register_forward_hook(lambda _, args, out: hook(out.clone())):
        return metric(model(ids)).mean().item()


def patched_by_hooks(model, addresses, metric=gap):
    def patched(address, position):
        kept = []
        with_hook(model, address, kept.append, CLEAN)
        index = torch.tensor([position])
        patch = kept[0][:, index]
        return with_hook(model, address, lambda out: out.index_copy(1, index, patch), OTHER, metric)

    return torch.tensor([[patched(address, at) for at in range(4)] for address in addresses])


def zeroing(model, *inputs, **settings):
    settings = {"sites": "h.*.mlp", "action": tl.zero_ablate(), "metric": gap} | settings
    return tl.sweep(model, *(inputs or [OTHER]), **settings)


@pytest.mark.parametrize("batch_dim", [None, 0])
@pytest.mark.parametrize(
    ("sites", "address"), [("h.*", "h.{}"), ("h.*.mlp", "h.{}.mlp"), (tl.func("tanh"), "h.{}.mlp")]
)
def test_patching_gives_what_hooks_give(model, sites, address, batch_dim):
    action = tl.replace_with(tl.trace(model, CLEAN))
    sweep = zeroing(model, sites=sites, action=action, over=1, batch_dim=batch_dim)
    assert (max(model.batches) > 2) == (batch_dim is not None)
    addresses = [address.format(block) for block in range(6)]
    torch.testing.assert_close(sweep.values, patched_by_hooks(model, addresses))
    assert sweep.baseline == pytest.approx(gap(model(OTHER)).mean().item(), abs=1e-6)
    assert sweep.sites[0] == (addresses[0] if isinstance(sites, str) else "tanh_1_6")
    assert_nothing_installed()


def test_stacking_spares_passes_and_earlier_modules_and_leaves_the_model_as_it_was(model):
    ran = Tally()
    model.h[0].mlp.register_forward_hook(lambda _, args, out: ran.append(len(out)))
    zeroing(model, sites="h.*", over=1, batch_dim=0)
    # The baseline, and two stacked passes of 16 tries and a control, each with its check.
    assert (model.batches[:], ran[:]) == ([2, 34, 2, 34, 2], [2, 34, 2, 2])
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_try_that_changes_nothing_needs_no_pass(model):
    action = tl.replace_with(tl.trace(model, CLEAN))
    sweep = zeroing(model, sites="embed", action=action, over=1)
    # The trace, the baseline, and the two positions at which the prompts differ.
    assert len(model.batches) == 4
    torch.testing.assert_close(sweep.values, patched_by_hooks(model, ["embed"]))


def test_a_metric_with_answers_for_each_row_still_stacks(model):
    def answers(logits):
        return logits[[0, 1], -1, [2, 0]]

    action = tl.replace_with(tl.trace(model, CLEAN))
    sweep = zeroing(model, sites=["h.2"], action=action, metric=answers, over=1, batch_dim=0)
    assert max(model.batches) == 8
    torch.testing.assert_close(sweep.values, patched_by_hooks(model, ["h.2"], answers))


def test_an_action_sees_one_try_of_a_stacked_batch(model):
    sweep = zeroing(model, sites=["h.3", "h.1"], action=tl.mean_ablate(), batch_dim=0)
    assert sweep.sites == ["h.3", "h.1"]
    expected = [with_hook(model, site, lambda h: h.mean(0).repeat(2, 1, 1)) for site in sweep.sites]
    torch.testing.assert_close(sweep.values, torch.tensor(expected))


@pytest.mark.parametrize(
    "last",
    [lambda: nn.BatchNorm1d(4), nn.Dropout, lambda: Net(lambda _, x: x.view(2, 4, 6))],
    ids=["mixes rows", "random", "fixed batch"],
)
def test_tries_run_alone_when_stacking_would_change_them(model, last):
    model.h.append(last())
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.warns(tl.TorchLensWarning, match="24 tries ran one at a time, because"):
        sweep = zeroing(model, over=1, batch_dim=0)
    assert "one at a time" in str(sweep)
    assert torch.equal(sweep.values, zeroing(model, over=1).values)
    torch.testing.assert_close(model.state_dict(), before)


def test_a_site_that_all_rows_share_is_not_stacked(model):
    settings = {"sites": ["position", "h.0"]}
    with pytest.warns(tl.TorchLensWarning, match="position has no axis that grows"):
        stacked = zeroing(model, batch_dim=0, **settings)
    assert torch.equal(stacked.values, zeroing(model, **settings).values)


def test_a_module_with_a_side_effect_is_not_skipped(model):
    def lend(self, x):
        shared.append(x.sum(-1, keepdim=True))
        return x

    shared = []
    model.h.insert(0, Net(lend))
    model.h.append(Net(lambda _, x: x + (shared.pop() if shared else 0)))
    stacked = zeroing(model, over=1, batch_dim=0)
    torch.testing.assert_close(stacked.values, zeroing(model, over=1).values)


def test_time_first_inputs_and_the_modules_inside_a_fused_layer():
    torch.manual_seed(0)
    for batch_first, batch_dim in [(False, 1), (True, 0)]:
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first).eval()
        x, sites = torch.randn(3, 3, 4), tl.module_input("linear2") | ["self_attn"]
        settings = {"sites": sites, "metric": lambda y: y[0, 0, 0], "over": -1}
        stacked, alone = (zeroing(layer, x, batch_dim=dim, **settings) for dim in (batch_dim, None))
        assert stacked.sites == ["self_attn", "linear2"]
        assert stacked.values.isnan().tolist() == [[False] * 4 + [True] * 4, [False] * 8]
        torch.testing.assert_close(stacked.values, alone.values, equal_nan=True)


def test_stacks_keep_to_the_free_memory(model, monkeypatch):
    monkeypatch.setattr("torchlens_nb.questions.sweep.sweeping.free_memory", lambda _: 90_000)
    sweep = zeroing(model, over=1, batch_dim=0)
    assert 2 < max(model.batches) <= 10
    torch.testing.assert_close(sweep.values, zeroing(model, over=1).values)


def test_a_function_around_a_model_leaves_its_buffers_too():
    norm = nn.BatchNorm1d(4)
    sweep = zeroing(lambda ids: norm(ids.float()), sites=nn.BatchNorm1d, metric=torch.sum)
    assert (sweep.sites, sweep.values.tolist()) == (["BatchNorm1d"], [0])
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize("sites", ["h.*.mlp", tl.func("tanh")])
def test_an_interrupt_keeps_what_is_done(model, sites):
    def interrupt(module, args):
        if len(model.batches) == 7:
            raise KeyboardInterrupt

    model.head.register_forward_pre_hook(interrupt)
    with pytest.warns(tl.TorchLensWarning, match="after 5 of 24"):
        sweep = zeroing(model, sites=sites, over=1)
    assert_nothing_installed()
    assert not sweep.complete
    assert "Interrupted after 5 of 24 tries" in str(sweep)
    assert torch.equal(sweep.values.flatten()[:5], zeroing(model, over=1).values.flatten()[:5])
    assert sweep.values.flatten()[5:].isnan().all()
    assert len(sweep.to_pandas()) == 5


def test_the_card_and_the_table_name_sites_and_tokens():
    model, x = nn.Sequential(nn.Identity(), nn.ReLU()), torch.tensor([[-4.0, 1, 2]])
    settings = {"sites": "*", "action": tl.scale(-1), "metric": lambda y: y.sum(1), "over": 1}
    sweep = tl.sweep(model, x, tokens=["<b>", "cat", "sat"], **settings)
    assert sweep.values.tolist() == [[7, 2, 1], [3, 1, -1]]
    assert sweep.to_pandas().iloc[5].to_dict() == dict(
        site="1", index=2, token="sat", value=-1, effect=-4
    )
    assert re.match(r"Largest effect: (\+4 at 0, index 0 '<b>'|-4 at 1, index 2 'sat')", str(sweep))
    assert "'<b>'" not in sweep.card()
    cells = re.findall(
        r'<td title="([^"]+)"[^>]*rgba\([\d,]+,([\d.]+)\)[^>]*>(.?)</td>', sweep.card()
    )
    assert html.unescape(cells[1][0]) == "0, index 1 'cat': 2, effect -1"
    assert [float(cell[1]) for cell in cells] == pytest.approx(
        [1, 0.32, 0.55, 0.1, 0.55, 1], abs=0.011
    )
    assert [cell[2] for cell in cells if cell[2]] == ["●"]

    broken = tl.sweep(model, x, **settings | {"action": tl.scale(torch.nan)})
    assert str(broken).startswith("No result")
    assert "not finite in 6 tries" in str(broken)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"sites": "mlp"}, r"matches module\('mlp'\); modules that ran include 'h.0.mlp'"),
        ({"sites": ["h.0", "hed"]}, r"matches module\('hed'\); .* 'head'"),
        ({"sites": tl.func("gelu")}, r"matches func\('gelu'\)"),
        ({"action": tl.mean_ablate}, "call it"),
        ({"action": torch.sum, "batch_dim": 0}, "returned shape"),
        ({"metric": lambda logits: logits}, "one number for each row"),
        ({"action": torch.sum, "sites": tl.func("tanh")}, "at tanh_1_6 returned shape"),
        ({"metric": lambda logits: None}, "NoneType"),
        ({"over": 3}, r"over=3, but the output of h.0.mlp has shape \[2, 4, 6\]"),
        ({"batch_dim": 2}, "no tensor among the inputs"),
        ({"over": 1, "tokens": ["a"]}, "axis 1 has length 4"),
    ],
)
def test_mistakes_are_named(model, settings, cause):
    with pytest.raises(tl.UsageError, match=cause):
        zeroing(model, **settings)
    assert_nothing_installed()


def test_tokens_as_ids_are_labels_unless_the_model_needs_them(model):
    for ids in (OTHER[0], OTHER[:1], list(OTHER[0]), OTHER[0].numpy()):
        assert zeroing(model, sites="h.0", over=1, tokens=ids).to_dict()["tokens"] == list("1934")
    with pytest.raises(tl.UsageError, match="give one row"):
        zeroing(model, over=1, tokens=OTHER)
    settings = {"sites": nn.Tanh, "action": tl.scale(1), "metric": gap}
    assert tl.sweep(lambda tokens: model(tokens), tokens=OTHER, **settings).ok


@pytest.mark.parametrize("over", [None, 1])
def test_a_sweep_is_saved_and_exported(model, over, tmp_path):
    sweep = zeroing(model, sites=["h.0", "head"], action=tl.scale(torch.inf), over=over)
    loaded = tl.load(sweep.save(tmp_path / "sweep.tl"))
    torch.testing.assert_close(loaded.values, sweep.values, rtol=0, atol=0, equal_nan=True)
    assert (loaded.card(), loaded.baseline, loaded.ok) == (sweep.card(), sweep.baseline, False)
    facts = json.loads(json.dumps(loaded.to_dict(), allow_nan=False))
    assert (facts["sites"], facts["notices"]) == (["h.0", "head"], list(sweep.notices))
    assert "not finite" in tl.export.html(loaded, tmp_path / "sweep.html").read_text()


def test_a_call_that_uses_up_an_iterator_is_measured_once(model):
    batches = iter([CLEAN, OTHER, OTHER])
    settings = {"sites": nn.Tanh, "action": tl.zero_ablate(), "metric": gap}
    with pytest.warns(tl.TorchLensWarning, match="Only the baseline was measured"):
        sweep = tl.sweep(lambda: model(next(batches)), **settings)
    assert (sweep.complete, sweep.ok, len(list(batches))) == (False, None, 2)
    assert sweep.baseline == pytest.approx(gap(model(CLEAN)).mean().item())


def test_a_site_whose_rows_interleave_the_tries_is_not_stacked():
    def run(self, x):
        hidden = self.first(x)
        return hidden + self.flat(hidden.flatten(0, 1)).view_as(hidden) / 100

    torch.manual_seed(0)
    model = Net(run, first=nn.Linear(4, 4), flat=nn.Linear(4, 4))
    time_first = torch.randn(6, 2, 4)
    options = dict(sites=nn.Linear, action=tl.zero_ablate(), metric=lambda y: y[-1, :, 0])
    with pytest.warns(tl.TorchLensWarning, match="differ at the output of flat"):
        stacked = tl.sweep(model, time_first, batch_dim=1, **options)
    assert torch.equal(stacked.values, tl.sweep(model, time_first, **options).values)


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 0.1), (torch.float64, 1e9)])
def test_values_and_the_baseline_have_the_precision_of_the_metric(dtype, offset):
    x = torch.tensor([[0, 1], [0, 1], [0, 2]], dtype=dtype)
    options = dict(sites="", action=tl.zero_ablate(), metric=lambda y: y.sum(1) + offset, over=1)
    effects = tl.sweep(nn.Identity(), x, **options).to_pandas().effect.tolist()
    assert effects == [0, pytest.approx(-4 / 3)]
