"""Each fault of a training loop is found, at its step, with its evidence."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import torchlens_nb as tl
from tests.rules.training.healthy_loops import classify, mlp, points, update
from torchlens_nb.rules.training import slow_data


def classifier(fault, epochs):
    """Epochs of 16 batches, each followed by a validation."""
    x, y = points(512, torch.randn(8, 4))
    loader = DataLoader(TensorDataset(x, y), 32, shuffle=fault != "restarted")
    if fault == "slow":
        loader.collate_fn = lambda rows, plain=loader.collate_fn: time.sleep(0.02) or plain(rows)
    model, kept = mlp(8, 4, nn.Dropout(0.1)), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-9 if fault == "tiny rate" else 2e-2)
    schedule = {
        "decay": lambda: lr_scheduler.StepLR(optimizer, 1, 0.3),
        "idle": lambda: lr_scheduler.CosineAnnealingLR(optimizer, 100),
        "warm-up": lambda: lr_scheduler.LambdaLR(optimizer, lambda i: (i + 1) / 5000),
    }.get(fault, bool)()
    for epoch in range(epochs):
        model.train(not epoch or fault != "eval")
        for at, (inputs, labels) in enumerate(loader):
            if fault == "restarted":
                inputs, labels = next(iter(loader))
            if fault == "shuffled":
                labels = labels[torch.randperm(32)]
            if (fault, epoch, at) == ("rows", 5, 3):
                labels[20:] = (labels[20:] + 2) % 4
            if (fault, epoch) == ("rate", 4):
                optimizer.param_groups[0]["lr"] = 20.0
            update(optimizer, loss := F.cross_entropy(scores := model(inputs), labels))
            if fault in ("decay", "warm-up"):
                schedule.step()
            kept += {"graphs": [loss], "outputs": [scores.detach().repeat(999, 1)]}.get(fault, [])
        model.train(fault == "train")
        with torch.no_grad():
            F.cross_entropy(model(x[:64] / (4 if fault == "unscaled" else 1)), y[:64])
    return x, y


def found_in(loop, *arguments):
    torch.manual_seed(0)
    with tl.watch() as run:
        returned = loop(*arguments)
    return {finding.code: finding for finding in run.findings}, returned


@pytest.mark.parametrize(
    ("fault", "epochs", "code", "step", "words"),
    [
        ("eval", 2, "eval_mode", 16, "test_planted_faults.py"),
        ("train", 1, "train_mode", 15, "Dropout 1 was active"),
        ("unscaled", 1, "input_shift", 15, "spread of 0.2"),
        ("restarted", 3, "repeated_data", 47, "47 of 48"),
        ("decay", 4, "learning_rate", 8, "decayed to nothing"),
        ("idle", 4, "learning_rate", 49, "CosineAnnealingLR is still at its start"),
        ("warm-up", 4, "learning_rate", 63, "1.3% of 0.02"),
        ("rate", 5, "loss_spike", 65, "rose from 0.02 to 20 from step 64"),
        ("shuffled", 13, "not_learning", 199, "may not explain the labels"),
        ("tiny rate", 13, "not_learning", 199, "raise the learning rate"),
        ("graphs", 7, "memory_growth", 104, "graph of each step"),
        ("outputs", 7, "memory_growth", 104, "0.511 MB"),
    ],
)
def test_a_classifier(fault, epochs, code, step, words):
    finding = found_in(classifier, fault, epochs)[0][code]
    assert finding.step == step
    assert words in str(finding)


def test_the_wait_for_a_loader_is_measured(monkeypatch):
    """The rest of a step takes however long it does here, so the rule is given a fixed rest."""
    plain = slow_data.SlowData.before_update

    def with_a_fixed_rest(rule, step):
        step.seconds = 0
        plain(rule, step)

    monkeypatch.setattr(slow_data.SlowData, "before_update", with_a_fixed_rest)
    assert found_in(classifier, "slow", 4)[0]["slow_data"].numbers["seconds"] > 0.018


@pytest.mark.parametrize("change", ["a factor", "a term", "the labels"])
def test_a_spike_is_not_laid_on_the_batch_alone_when_the_loss_code_has_changed(change):
    def loop():
        model, rule = mlp(8, 4), torch.randn(8, 4)
        optimizer = torch.optim.Adam(model.parameters(), 2e-2)
        for step in range(82):
            (x, y), now = points(64 + step % 3, rule), change if step >= 80 else None
            y = (y + 1) % 4 if now == "the labels" else y
            loss = F.cross_entropy(scores := model(x).view(len(x), 4), y)
            loss = loss + (now == "a factor") * scores.square().mean()
            if now == "a term":
                loss = loss + scores.abs().sum()
            update(optimizer, loss)

    said = str(found_in(loop)[0]["loss_spike"])
    line = loop.__code__.co_firstlineno + (7 if change == "a factor" else 9)
    assert ("or the loss code" in said) == (change != "the labels")
    assert (f"look at test_planted_faults.py:{line}," in said) == (change != "the labels")


def test_a_spike_names_its_rows_and_where_the_data_set_has_them():
    found, (x, _) = found_in(classifier, "rows", 6)
    spike = found["loss_spike"]
    rows, indices = spike.numbers["rows"], spike.numbers["indices"]
    assert (spike.step, min(rows) >= 20, len(rows) > 6) == (83, True, True)
    assert spike.trace["input_1"].out[rows].equal(x[indices])


def test_a_loss_that_climbs_and_stays():
    def loop():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.02, maximize=True)
        for x in torch.randn(90, 64, 4):
            update(optimizer, model(x).square().mean())

    assert "has climbed and stays" in str(found_in(loop)[0]["loss_spike"])


class Decoder(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.words, self.head, self.fault = nn.Embedding(20, 8), nn.Linear(8, 20), fault

    def forward(self, ids, mask):
        x = self.words(ids)
        seen = torch.ones(12, 12).tril(int(self.fault == "future")) * mask[:, None]
        return self.head(x + seen @ x / 4)


def language_model(fault):
    optimizer = torch.optim.Adam((model := Decoder(fault)).parameters())
    for _ in range(3):
        optimizer.zero_grad()
        for longest in (5, 13) if fault in ("uneven", "weighted") else (13,):
            lengths = torch.randint(longest - 3, longest, (16, 1))
            mask = torch.arange(12) < lengths
            ids = torch.randint(1, 20, (16, 12)) * mask
            if fault == "end":
                ids = ids * (torch.arange(12) != lengths - 1)
            labels = ids if fault == "pads" else ids.masked_fill(ids == 0, -100)
            shift = {"copy": 0, "twice": 2}.get(fault, 1)
            targets = F.pad(labels[:, shift:], (0, shift), value=-100)
            loss = F.cross_entropy(model(ids, mask).flatten(0, 1), targets.flatten())
            (loss * (mask.sum() / 230 if fault == "weighted" else 1)).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        (None, None, ""),
        ("weighted", None, ""),
        ("future", "future_leak", "matmul"),
        ("copy", "target_leak", "100% of"),
        ("twice", "bad_targets", "shifted twice"),
        ("pads", "bad_targets", "Padding counts"),
        ("end", "bad_targets", "also the pad token"),
        ("uneven", "uneven_accumulation", "Step 1 has 2 of them"),
    ],
)
def test_a_language_model(fault, code, words):
    found = found_in(language_model, fault)[0]
    assert list(found) == [code] * bool(code)
    assert not code or (found[code].step == 1 and words in str(found[code]))


def test_a_recurrent_layer_that_runs_along_the_batch():
    def loop():
        model = nn.GRU(3, 4)
        optimizer = torch.optim.Adam(model.parameters())
        for x in DataLoader(torch.randn(24, 5, 3), 8):
            update(optimizer, model(x)[0].square().mean())

    assert found_in(loop)[0]["batch_leak"].op.func_name == "gru"


@pytest.mark.parametrize(("shift", "seen", "code"), [(1, 1, "future_leak"), (0, 0, "target_leak")])
def test_a_language_model_with_its_positions_first(shift, seen, code):
    class TimeFirst(Decoder):
        def forward(self, ids):
            x = self.words(ids)
            return self.head(x + torch.einsum("ts,sbw->tbw", torch.ones(12, 12).tril(seen), x) / 4)

    def loop():
        optimizer = torch.optim.Adam((model := TimeFirst(None)).parameters())
        for ids in torch.randint(20, (3, 13, 8)):
            targets = ids[shift : 12 + shift].flatten()
            update(optimizer, F.cross_entropy(model(ids[:12]).flatten(0, 1), targets))

    assert list(found_in(loop)[0]) == [code]


def test_a_spike_behind_a_frozen_backbone_with_a_loss_inside_the_model():
    class Head(nn.Linear):
        def forward(self, x, y):
            return (scores := super().forward(x)), F.cross_entropy(scores, y)

    def loop():
        backbone, head, rule = nn.Linear(8, 8), Head(8, 4), torch.randn(8, 4)
        optimizer = torch.optim.Adam(head.parameters(), 0.05)
        for step in range(64):
            x, y = points(32, rule)
            with torch.no_grad():
                features = backbone(x)
                for _ in range(40 * (step == 30)):
                    head(features.clone(), y)
            optimizer.param_groups[0]["lr"] = 50 if step == 60 else 0.05
            update(optimizer, head(features, y)[1])

    assert found_in(loop)[0]["loss_spike"].step == 61


def test_an_optimizer_that_never_steps():
    def loop():
        maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.Adam(each.parameters()) for each in (maker, critic)]
        for x in torch.randn(194, 8, 2):
            optimizers[0].zero_grad()
            update(optimizers[1], critic(maker(x)).square().mean())

    assert found_in(loop)[0]["not_updated"].params == ("Linear.weight", "Linear.bias")


def test_a_kept_loss_of_which_a_trainer_takes_a_share():
    def loop():
        model, kept = nn.Linear(4, 1), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in torch.randn(105, 8, 4):
            kept.append(loss := model(x).square().mean())
            update(optimizer, loss / 2)

    place = found_in(loop)[0]["memory_growth"].record.place
    assert place == f"test_planted_faults.py:{loop.__code__.co_firstlineno + 4}"


def test_a_validation_just_before_the_update_leaves_eval_mode_on():
    def loop():
        model, rule = mlp(8, 4, nn.Dropout(0.1)), torch.randn(8, 4)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(14):
            x, y = points(32, rule)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if step == 3:
                with torch.no_grad():
                    F.cross_entropy(model.eval()(x[:8]), y[:8])
            optimizer.step()

    assert found_in(loop)[0]["eval_mode"].step == 4


def test_a_rate_that_has_killed_the_model_is_not_called_too_low():
    def loop():
        model, rule = nn.Sequential(mlp(8, 4), nn.ReLU()), torch.randn(8, 4)
        optimizer = torch.optim.Adam(model.parameters(), 3.0, betas=(0.7, 0.999))
        for _ in range(200):
            x, y = points(32, rule)
            update(optimizer, F.cross_entropy(model(x), y))

    assert found_in(loop)[0]["not_learning"].record.advice == "lower the learning rate"


def test_the_variance_of_the_targets_is_that_of_many_batches():
    def loop():
        model = nn.Linear(4, 16)
        optimizer = torch.optim.SGD(model.parameters(), 0.2)
        for step, x in enumerate(torch.randn(200, 16, 4)):
            # The latest checkup meets a batch that is wider than the others.
            noise = torch.randn(16, 16) * (1.1 if step == 192 else 1)
            update(optimizer, F.mse_loss(model(x), noise))

    assert found_in(loop)[0]["not_learning"].numbers["guess"] == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("cause", ["weights", "harder data"])
def test_a_loss_that_slowly_loses_what_it_had_gained(cause):
    def loop():
        model, rule = nn.Linear(8, 4), torch.randn(8, 4)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        for step in range(160):
            x, y = points(64, rule)
            past = min(max(step - 60, 0) / 30, 1)
            if cause == "weights":
                optimizer.param_groups[0]["weight_decay"] = 8 * past
            else:
                x = x * 0.02**past
            update(optimizer, F.cross_entropy(model(x), y))

    found = found_in(loop)[0]
    assert list(found) == ["loss_spike"] * (cause == "weights")
    assert not found or "has climbed back and stays high" in str(found["loss_spike"])


def test_a_leap_is_not_laid_at_updates_that_moved_nothing():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with tl.watch() as run:
        for step, x in enumerate(torch.randn(32, 64, 4)):
            model.weight.data *= 100 if step == 30 else 1
            update(optimizer, model(x).square().mean())
    [spike] = [finding for finding in run.findings if finding.code == "loss_spike"]
    assert "other code has moved the model by 9" in str(spike)


def by_token(scores, targets, **options):
    return F.cross_entropy(scores.mT, targets, **options)


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(
    ("loss", "is_found"),
    [
        (by_token, True),
        (lambda z, y: by_token(z, y, ignore_index=0), False),
        (lambda z, y: by_token(z, y, weight=torch.arange(20.0).sign()), False),
        (lambda z, y: (by_token(z, y, reduction="none") * (y != 0)).mean(), False),
        (lambda z, y: -z.log_softmax(-1).gather(2, y[..., None]).mean(), None),
    ],
)
def test_padding_in_the_loss_however_it_is_marked_and_left_out(has_mask, loss, is_found):
    class Bigrams(nn.Embedding):
        def forward(self, ids, mask=None):
            return super().forward(ids)

    torch.manual_seed(0)
    model = Bigrams(20, 20)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    is_real = torch.arange(12) < torch.arange(5, 13)[:, None]
    with tl.watch() as run:
        for ids in torch.randint(1, 20, (3, 8, 12)) * is_real:
            scores = model(ids[:, :-1], is_real[:, :-1] if has_mask else None)
            update(optimizer, loss(scores, ids[:, 1:]))
    assert [finding.code for finding in run.findings] == ["bad_targets"] * bool(is_found)
    for code in ("bad_targets", "target_leak", "future_leak"):
        assert (code in str(run.findings.not_checked)) == (is_found is None)


def test_a_scheduler_that_is_stepped_late_is_cleared():
    model = nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-2)
    schedule = lr_scheduler.StepLR(optimizer, 1)
    with tl.watch() as run:
        for step, x in enumerate(torch.randn(520, 4, 8)):
            update(optimizer, (model(x) - x[:, :1]).square().mean())
            if step == 510:
                schedule.step()
    assert list(run.findings) == []
    assert "learning_rate was withdrawn" in run.notices[0]


@pytest.mark.parametrize("how", ["to None", "in place", "through data"])
def test_zeroing_between_micro_batches(how):
    def loop():
        model = mlp(8, 4)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for at, (x, y) in enumerate(DataLoader(TensorDataset(*points(256, torch.randn(8, 4))), 16)):
            if how == "through data" and at:
                for weight in model.parameters():
                    weight.grad.data.zero_()
            else:
                optimizer.zero_grad(set_to_none=how == "to None")
            F.cross_entropy(model(x), y).backward()
            if at % 4 == 3:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()

    found, _ = found_in(loop)
    assert [(it.code, it.step) for it in found.values()] == [("discarded_gradients", 0)]
    assert found["discarded_gradients"].numbers == {"discarded": 3, "passes": 4}


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(
    "put",
    [
        lambda weight, total: setattr(weight, "grad", total.clone()),
        lambda weight, total: setattr(weight.grad, "data", total.clone()),
        lambda weight, total: weight.grad.copy_(total),
        lambda weight, total: weight.grad.zero_().add_(total),
    ],
    ids=["assigned", "as data", "copied", "added"],
)
def test_gradients_that_the_loop_adds_up_itself_are_not_discarded(put, set_to_none):
    model, losses = mlp(8, 4), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    totals = {weight: torch.zeros_like(weight) for weight in model.parameters()}
    with tl.watch() as run:
        for at, (x, y) in enumerate(DataLoader(TensorDataset(*points(256, torch.randn(8, 4))), 16)):
            optimizer.zero_grad(set_to_none)
            losses.append(F.cross_entropy(model(x), y))
            losses[-1].backward()
            for weight, total in totals.items():
                total += weight.grad.clamp(-1, 1)
                if at % 4 == 3:
                    put(weight, total)
                    total.zero_()
            if at % 4 == 3:
                optimizer.step()
    assert not run.findings
    assert run.history["loss"][0] == pytest.approx(sum(losses[:4]).item())


class Forgetful(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.25))


def test_a_dropout_function_that_eval_does_not_reach():
    def loop():
        model, (x, y) = Forgetful(8, 4), points(64, torch.randn(8, 4))
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for step in range(12):
            update(optimizer, F.cross_entropy(model.train()(x), y))
            if step % 4 == 3:
                with torch.no_grad():
                    F.cross_entropy(model.eval()(x + 0.1), y)

    found, _ = found_in(loop)
    assert [(it.code, it.step) for it in found.values()] == [("train_mode", 3)]
    assert found["train_mode"].op.source.text == "return super().forward(F.dropout(x, 0.25))"


def test_a_softmax_over_one_class_teaches_nothing():
    def loop():
        model = mlp(8, 1)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for x in torch.randn(12, 32, 8):
            update(optimizer, F.cross_entropy(model(x), (x[:, :1] > 0).float()))

    found, _ = found_in(loop)
    assert list(found) == ["no_gradient"]
    assert "it becomes 0 at cross_entropy" in str(found["no_gradient"])


@pytest.mark.parametrize("write", ["load", "reset", "prune"])
def test_a_leap_after_other_code_wrote_the_weights_is_not_laid_on_the_rate(write):
    def loop():
        model, rule = mlp(8, 4), torch.randn(8, 4)
        first = {name: weight.clone() for name, weight in model[-1].state_dict().items()}
        optimizer = torch.optim.Adam(model.parameters(), 2e-2)
        for step in range(122):
            if step == 120:
                {
                    "load": lambda: model[-1].load_state_dict(first),
                    "reset": model[-1].reset_parameters,
                    "prune": model[-1].weight.data.zero_,
                }[write]()
            x, y = points(64, rule)
            update(optimizer, F.cross_entropy(model(x), y))
        return len(model) - 1

    found, last = found_in(loop)
    spike = found["loss_spike"]
    assert (spike.step, "learning rate" in str(spike)) == (120, False)
    assert f"other code has moved Linear {last}" in str(spike)
    assert spike.numbers["overwritten_ratio"] == pytest.approx(0.9, abs=0.2)


@pytest.mark.parametrize(
    ("make", "steps", "loads", "is_found"),
    [
        (torch.optim.Adam, 1, False, True),
        (lambda weights: torch.optim.SGD(weights, momentum=0.9), 1, False, True),
        (torch.optim.SGD, 1, False, False),
        (torch.optim.Adam, 2, False, False),
        (torch.optim.Adam, 1, True, False),
    ],
)
def test_a_new_optimizer_in_each_step(make, steps, loads, is_found):
    model = nn.Linear(4, 1)
    with tl.watch() as run:
        for batches in torch.randn(24, steps, 8, 4):
            if loads:
                model.load_state_dict(nn.Linear(4, 1).state_dict())
            optimizer = make(model.parameters())
            for x in batches:
                update(optimizer, model(x).square().mean())
    assert [(it.code, it.step) for it in run.findings] == [("optimizer_reset", 0)] * is_found
    assert run.state.not_checked["loss_spike"] == "too few steps with one optimizer"


def test_a_segmentation_that_cannot_be_learnt_has_the_entropy_of_all_its_labels():
    def loop():
        model = nn.Conv2d(1, 2, 1)
        optimizer = torch.optim.Adam(model.parameters(), 5e-2)
        for x in torch.randn(200, 4, 1, 24, 24):
            labels = torch.zeros(4, 24, 24).long()
            labels[:, 12:] = torch.rand(4, 12, 24) > 0.5
            update(optimizer, F.cross_entropy(model(x), labels))

    # A quarter of the cells are of the second class.
    assert found_in(loop)[0]["not_learning"].numbers["guess"] == pytest.approx(0.562, abs=0.015)


def test_the_scale_of_a_table_is_that_of_all_its_columns():
    model = nn.Linear(15, 1)
    optimizer = torch.optim.Adam(model.parameters())
    sizes = torch.tensor([1e3] + [1.0] * 14)
    with tl.watch() as run:
        for x in torch.randn(6, 2048, 15) * sizes:
            update(optimizer, F.mse_loss(model(x), x[:, 1:2]))
        with torch.no_grad():
            x = torch.randn(16_384, 15) * sizes
            F.mse_loss(model.eval()(x), x[:, 1:2])
    assert (list(run.findings), "input_shift" in run.state.not_checked) == ([], False)


@pytest.mark.parametrize(
    ("dtype", "rate", "words"),
    [(torch.bfloat16, 1e-5, "rounded away in bfloat16"), (torch.float32, 0, "rate is 0")],
)
def test_updates_that_stay_too_small(dtype, rate, words):
    def loop():
        model = mlp(8, 4).to(dtype)
        optimizer = torch.optim.Adam(model.parameters(), rate)
        for x in torch.randn(30, 32, 8, dtype=dtype):
            update(optimizer, model(x).square().mean())

    finding = found_in(loop)[0]["not_updated"]
    assert (finding.step, words in str(finding)) == (1, True)


def test_a_loss_that_barely_falls_is_not_laid_on_the_labels_alone():
    finding = found_in(classify, 5e-4, None, 220, 32, torch.optim.SGD)[0]["not_learning"]
    assert "the rate may be low" in str(finding)
