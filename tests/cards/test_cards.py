import re
import subprocess
import sys

import pytest
import torch
from IPython.lib.pretty import pretty
from torch import nn

import torchlens_nb as tl
from tests.cards.samples import Loop, failed, keys_in, loop, poisoned, unfolded, words
from torchlens_nb.arrays import stats
from torchlens_nb.records.schema import Notice


def everything(log):
    records = [*log.ops, *log.layers, *log.params.values(), *log.buffers.values()]
    return [*records, *log.modules.values()]


def row(shown, name):
    return re.search(rf"^ +{name} +(.*)$", str(shown), re.MULTILINE)[1]


def test_the_verdict_comes_first_and_proof_is_never_folded():
    log = loop()
    assert unfolded(log.card()).startswith("Healthy")
    proof = "PROOF recorded to the end · 8 of 8 floating ops checked · 8 values kept (400 B) · "
    assert f"{proof}not replayed by .verify()" in unfolded(log.card())
    assert "<details open" not in log.card()
    log.verify()
    assert f"{proof}verified: 6 ops replayed" in unfolded(log.card())
    assert 'save="none": no values kept' in row(loop(save="none"), "PROOF")
    tight = loop(options=tl.options.CaptureOptions(max_saved_bytes=100))
    assert "dropped past the budget of 100 B" in row(tight, "PROOF")


def test_a_nan_card_names_the_op_and_its_cause():
    card = unfolded(poisoned().card("log"))
    assert card.startswith("NaN began at linear_1_1:1 in fc")
    assert "FIRST BAD log['linear_1_1:1'] caused by log['fc.bias']" in card
    assert row(poisoned()["fc.bias"], "health") == "[2] was nan during capture"
    assert row(poisoned()["add_1"], "health").endswith("began at linear_1_1:1")


@pytest.mark.parametrize(
    ("function", "x", "advice"),
    [
        (torch.log, torch.zeros(2), "log_softmax"),
        (torch.sqrt, -torch.ones(2), "above zero"),
        (torch.acos, torch.full([2], 2.0), "inside that domain"),
        (torch.reciprocal, torch.zeros(2), "divisor"),
        (torch.mean, torch.zeros(0), "such a batch"),
        (torch.exp, torch.full([2], 20.0).half(), "bfloat16"),
        (torch.exp, torch.full([2], 200.0), "large operand"),
        (torch.relu, torch.tensor([torch.nan]), "check the data"),
        (nn.LayerNorm(2, eps=0), torch.ones(2), "raise eps"),
        (nn.Embedding(2, 2), torch.tensor([5]), "indices"),
    ],
)
def test_a_fault_says_what_to_try(function, x, advice):
    log = tl.trace(function, x, options=tl.options.CaptureOptions(on_error="return"))
    assert advice in row(log, "TRY")


def test_advice_on_a_bad_weight_points_at_training_and_a_sound_run_gets_none():
    assert "tl.watch()" in row(poisoned(), "TRY")
    assert "TRY" not in str(loop()) + str(failed())


def test_a_failure_card_lists_the_operands():
    card = unfolded(failed().card("log"))
    assert card.startswith("Failed: RuntimeError at linear_2_2 in 1")
    assert "cannot be multiplied (3x8 and 6x2)" in card
    assert "PROOF recorded up to the failure" in card
    for text in (card, words(failed().failed_op.card("log"))):
        assert "operand 0 float32[3, 8] on cpu · log['linear_1_1']" in text
        assert "operand 1 float32[2, 6] on cpu · log['1.weight']" in text
        assert "source samples.py" in text


def test_of_many_operands_the_odd_one_is_shown():
    parts = [torch.ones(2, 4 if index == 17 else 3) for index in range(30)]
    log = tl.trace(torch.cat, parts, options=tl.options.CaptureOptions(on_error="return"))
    for shown, count in ((log, 8), (log.failed_op, 4)):
        assert row(shown, r"operand 0\[17\]") == "float32[2, 4] on cpu · input_18"
        assert row(shown, "operands") == f"shown {count} of 30"
    assert len(str(log.failed_op).splitlines()) <= 11


def test_a_shard_says_whose_it_is():
    log = loop()
    document = log.recording.document
    document.conditions.rank, document.conditions.world_size = 1, 4
    log[1].record.placements = log["fc.weight"].record.placements = "(Shard(dim=0),)"
    assert "rank 1 of 4, train mode" in row(log, "RUN")
    for record in (log[1], log["fc.weight"]):
        assert row(record, "tensor").endswith("rank 1's part of (Shard(dim=0),)")


def test_the_sample_of_keys_has_each_function_and_the_outer_modules():
    body = nn.Sequential(*(nn.ReLU() for _ in range(40)))
    log = tl.trace(nn.Sequential(body, nn.Tanh()), torch.ones(2))
    assert {"input_1", "tanh_1_41", "output_1", "0", "1"} <= set(keys_in(log.card()))
    assert "Lookup keys · shown 32 of 85" in unfolded(log.card())
    assert max(map(len, log.card().text.partition("output_1")[2].splitlines())) <= 100


def test_masks_gradients_and_later_changes_are_on_the_card():
    def attend(x):
        return x.masked_fill(torch.eye(2, dtype=torch.bool), -torch.inf).softmax(-1)

    log = tl.trace(attend, torch.ones(2, 2))
    assert row(log, "NO ALARM").startswith("intended mask: 1 op")
    assert row(log["masked_fill_1"], "stats").startswith("mean 1, std 0")
    assert "mode" not in row(log, "RUN")

    spoiled = tl.trace(lambda x: x.sqrt().sum(), torch.zeros(2, requires_grad=True), backward=True)
    assert unfolded(spoiled.card()).startswith("NaN or infinite gradient began at sqrt_1_1")

    log = loop()
    log["fc.bias"].value.add_(1)
    log["add_1"].out.add_(1)
    assert "1 parameter or buffer has changed since capture, first fc.bias" in unfolded(log.card())
    assert "1 saved value was overwritten" in unfolded(log.card())
    assert "fc.bias (changed since)" in row(log[1], "call")
    assert "changed since capture" in str(log["fc.bias"])
    assert "mismatch log['linear_1_1:1'] · fc.bias has changed" in words(log.verify().card("log"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: loop(5, backward=lambda y: y.sum()),
        lambda: poisoned(backward=lambda y: y.sum()),
        failed,
        lambda: loop(save="none"),
    ],
)
def test_a_record_card_is_its_text_in_html(make):
    for record in everything(make()):
        html, text = record._repr_html_(), str(record)
        assert "unavailable" not in text
        assert words(html) == " ".join(text.split())
        assert html.count("<tr") == len(text.splitlines()) - 1 <= 10
        assert "<img" not in html


def test_an_op_card_has_the_call_as_written_and_keys_for_its_weights():
    log = tl.trace(nn.Sequential(nn.Linear(2, 2), nn.Softmax(-1)), torch.ones(2))
    assert row(log["0"], "reads") == "0.weight 0.bias"
    assert row(log["1"], "call") == "softmax(linear_1_1, dim=-1, dtype=None)"


def test_a_scalar_shows_its_value_and_a_meta_tensor_none():
    assert row(tl.trace(torch.sum, torch.full((3,), 0.5))["sum_1"], "stats") == "value 1.5"
    assert "meta device" in row(tl.trace(torch.relu, torch.ones(2, device="meta"))[1], "stats")


def test_what_the_run_itself_wrote_is_not_called_a_later_change():
    model = nn.BatchNorm1d(2)
    log = tl.trace(model, torch.randn(3, 2))
    assert "NOTICE" not in str(log)
    assert row(log["running_mean"], "changed").startswith("changed during or since capture")
    with tl.record(model) as step:
        model(torch.randn(3, 2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    assert "2 parameters or buffers have changed during or since capture" in str(step)


def test_a_picture_is_drawn_when_asked_for():
    assert '<img src="data:image/png;base64,iVBOR' in loop()[1].card(picture=True)
    assert "no value to draw" in loop(save="none")[1].card(picture=True)


def test_a_layer_keeps_three_passes_apart():
    layer = loop(5)["fc"]
    for number in (1, 2, 3):
        assert row(layer, f"pass {number}").endswith(str(layer.ops[number - 1].stats()))
    assert "pass 4" not in str(layer)
    assert "shown 3 of 5" in str(layer)


def test_statistics_are_computed_once_and_only_where_that_is_cheap(monkeypatch, tmp_path):
    scanned = []
    compute = stats.compute_stats
    monkeypatch.setattr(stats, "compute_stats", lambda t: scanned.append(t.shape) or compute(t))
    log = loop()
    str(log)
    assert scanned == []
    assert row(log[1], "stats") == row(log[1], "stats") == str(compute(log[1].out))
    assert len(scanned) == 1
    on_disk = tl.load(log.save(tmp_path / "log.tlnb"))[1]
    monkeypatch.setattr(stats, "STATS_GATE", 11)
    for record in (log[2], log["fc.weight"], on_disk):
        assert row(record, "stats").startswith("values not computed")
        assert str(record.stats()) == row(record, "stats")
    log["fc.weight"].value.add_(1)
    assert row(log["fc.weight"], "stats").startswith("values not computed")


class Awkward(nn.Module):
    """Names that are markup, quotes, escapes and the labels of other ops."""

    NAMES = (
        "<img src=x onerror=alert(1)>",
        'it\'s "so"\\',
        "a\nb\x1b[0m",
        "add_1",
        "add_1_1",
        "$x$",
    )

    def __init__(self):
        super().__init__()
        for name in self.NAMES:
            self.add_module(name, nn.Linear(2, 2))
        self.mul_1 = nn.Parameter(torch.ones(2))

    def forward(self, x):
        x = (x + 1) * self.mul_1
        for module in self.children():
            x = module(x)
        return x


@pytest.mark.parametrize(
    "make", [loop, failed, poisoned, lambda: tl.trace(Awkward(), torch.ones(2))]
)
def test_every_key_evaluates_and_names_stay_text(make):
    log = make()
    for shown in (log, log.health, log.summary(), *everything(log)):
        card = shown.card(root="runs[0]")
        found = [eval(key, {"runs": [log]}) for key in keys_in(card)]
        assert "<img" not in card
        assert "\x1b" not in card.text
        if shown not in (log, log.health, log.summary()):
            key = re.search(r"^ +key +(.*)$", card.text, re.MULTILINE)[1]
            assert eval(key, {"runs": [log]}) == shown
            assert shown in found


def test_without_a_root_keys_are_bare_and_the_reason_shows():
    log = loop()
    assert keys_in(log["add_1"].card())[0] == "add_1_3"
    assert "bare keys: %load_ext torchlens_nb" in unfolded(log.card())
    assert "bare keys" in poisoned().health.card()
    assert "bare" not in log.card("log")


def test_cards_stay_small_whatever_the_model():
    long = "&\u20ac" * 60
    model = nn.Sequential()
    for index in range(300):
        model.add_module(f"{long}{index}x", nn.Linear(2, 2))
    model[5].bias.data.fill_(torch.inf)
    with tl.record(model, options=tl.options.CaptureOptions(on_error="return")) as log:
        torch.cat([module(torch.ones(2)) for module in model], dim=3)
    log.recording.document.notices += [Notice("long", "word " * 500)] * 40
    card = log.card("log")
    assert len(card.encode()) < 40_000
    assert "shown 8 of 40" in unfolded(card)
    log = tl.trace(model, torch.ones(2))
    assert len(log.card("log").encode()) < 40_000
    assert "shown 16 of 301 rows" in unfolded(log.card("log"))
    wide = tl.trace(lambda x: torch.cat([x + step for step in range(500)]), torch.ones(2))
    for record in (log[6], wide[0], wide["cat_1"], log.modules[""]):
        assert len(record.card("log").encode()) < 20_000
    assert row(wide["cat_1"], "parents").endswith("(shown 6 of 500)")


def test_a_card_never_raises():
    log = loop()
    op = log[1]
    log.recording.document.calls.clear()
    for shown in (log, op):
        assert (
            words(shown._repr_html_()) == str(shown) == "card unavailable: list index out of range"
        )


def test_a_terminal_gets_the_card_alone_and_one_line_in_a_list():
    log = loop()
    assert pretty(log) == str(log)
    assert pretty([log[1]]) == "[<Op linear_1_1:1 float32[3, 4] in fc>]"


def test_showing_does_not_run_the_model():
    model = Loop()
    log = tl.trace(model, torch.ones(1, 4))
    calls = []
    model.fc.register_forward_hook(lambda *_: calls.append(1))
    assert all(shown.card() for shown in (log, log.summary(), *everything(log)))
    assert calls == []


def test_a_card_needs_no_notebook_library():
    program = """
import sys, torch, torchlens_nb as tl
log = tl.trace(torch.nn.Linear(2, 2), torch.ones(2))
cards = [shown._repr_html_() for shown in (log, log[1], log["weight"], log.summary(), log.verify())]
assert not any("unavailable" in card for card in cards)
print(sorted({"IPython", "anywidget", "treescope", "jinja2", "pygraphviz"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (nn.ReLU, "eval mode"),
        (lambda: lambda x: nn.MSELoss()(x, x), "eval mode"),
        (nn.Dropout, "train mode"),
        (lambda: nn.BatchNorm1d(4), "train mode"),
    ],
)
def test_a_module_made_in_forward_sets_the_mode_only_if_it_has_a_use_for_one(make, mode):
    class Head(nn.Linear):
        def forward(self, x):
            return make()(super().forward(x))

    assert mode in row(tl.trace(Head(4, 4).eval(), torch.ones(2, 4)), "RUN")
