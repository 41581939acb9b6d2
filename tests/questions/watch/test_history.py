"""The numbers of a run's history, and the findings that only time shows."""

import numpy as np
import pytest
import torch
from torch import nn

import torchlens_nb as tl
from tests.questions.watch.loops import fault_of, seed, sgd, train
from torchlens_nb.analysis.trends import growth_before
from torchlens_nb.records.history import MAX_ROWS, RECENT_ROWS, History


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()


def test_each_quantity_has_its_exact_value():
    seed()
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    model[0].bias.data[:2] = -100
    optimizer, expected, tags = torch.optim.Adam(model.parameters(), 0.01), [], {}

    class Writer:
        def add_scalar(self, tag, value, step):
            tags[tag, step] = value

    with tl.watch(model, optimizer, writer=Writer()) as run:
        for _ in range(6):
            x, layer = torch.randn(256, 4), list(model[0].parameters())
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            before = [weight.detach().clone() for weight in layer]
            largest = (x @ before[0].T + before[1]).abs().max().item()
            optimizer.step()
            moved = norm(new - old for new, old in zip(layer, before, strict=True))
            grads = norm(weight.grad for weight in layer)
            expected.append([loss.item(), grads, norm(before), moved / norm(before), largest, 0.25])
    columns = ["loss", "grad_norm", "weight_norm", "update_ratio", "activation", "dead_share"]
    frame = run.to_pandas()
    first = frame[frame.layer == "0"]
    expected = np.array(expected)
    expected[1:5, 4:] = np.nan
    assert first.step.tolist() == [*range(6)]
    np.testing.assert_allclose(first[columns], expected, rtol=1e-5)
    assert frame[frame.layer == "1"].dead_share.dropna().tolist() == [0.25, 0.25]
    assert tags["loss", 3] == pytest.approx(expected[3, 0])
    assert tags["update_ratio/0", 5] == pytest.approx(expected[5, 3])


def test_the_update_of_a_large_weight_is_estimated_closely():
    seed()
    model = nn.Conv2d(64, 64, 4, bias=False).to(memory_format=torch.channels_last)
    before = model.weight.detach().clone()
    with tl.watch(model) as run:
        train(sgd(model), lambda _: model(torch.randn(8, 64, 5, 5)).square().sum(), 1)
    exact = norm([model.weight - before]) / norm([before])
    assert run.history["update_ratio"][0, 0] == pytest.approx(exact, rel=0.05)


def test_old_steps_thin_out_and_keep_their_peaks():
    history, steps = History(), 40_000
    history.add_layers(["a"])
    for step in range(steps):
        history.set(step, "loss", 9 if step == 1234 else 1)
        if step % 5 == 0:
            history.set_layers(step, "activation", np.array([7.0 if step == 20_005 else 2.0]))
    assert RECENT_ROWS < len(history) <= MAX_ROWS
    assert (history.first_steps[1:] == history.last_steps[:-1] + 1).all()
    assert history.steps[-RECENT_ROWS:].tolist() == [*range(steps - RECENT_ROWS, steps)]
    assert (history.loss.max(), history.steps[history.loss.argmax()]) == (9, 1234)
    peak = np.nanargmax(history["activation"])
    assert history["activation"][peak] == 7
    spike = history.loss.argmax()
    width = history.last_steps[spike] - history.first_steps[spike] + 1
    assert (history.mean("loss")[spike], history.least("loss")[spike]) == (1 + 8 / width, 1)
    assert history.first_steps[peak] <= 20_005 <= history.last_steps[peak]
    assert (history.last_steps - history.first_steps).max() < 128


def test_a_scaler_that_skips_every_step_is_a_finding():
    model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    with tl.watch(model) as run:
        for step in range(26):
            optimizer.zero_grad()
            scaler.scale((model(torch.ones(4)) * (step < 2)).square().sum().sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (run.fault, run.steps, run.skipped_steps) == (None, 26, 24)
    assert [(f.code, f.numbers["since_step"]) for f in run.findings] == [("steps_skipped", 2)]


def test_steady_growth_is_a_finding_and_explains_the_fault():
    seed()
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))

    def loss_at(step):
        model[1].weight.data *= 1.2 if step > 10 else 1
        return model(torch.randn(8, 4)).exp().mean()

    run = fault_of(model, loss_at, 200, sgd(model, 0))
    assert "1 began to grow at step 10, and feeds exp_1_4: its weight norm" in str(run.fault)
    (finding,) = [each for each in run.findings if each.code == "growing"]
    assert (finding.module, round(finding.numbers["since_step"] / 2)) == ("1", 5)


@pytest.mark.parametrize("cause", ["ignored labels", "empty mask", "bad input", "masked row"])
def test_growth_is_not_offered_for_a_fault_that_it_cannot_explain(cause):
    seed()
    model = nn.Linear(4, 4)

    def loss_at(step):
        model.weight.data *= 1.2
        now = cause if step == 12 else ""
        scores = model(torch.randn(8, 4) * (torch.nan if now == "bad input" else 1))
        scores = scores.masked_fill(torch.tensor(now == "masked row"), -torch.inf).softmax(-1)
        labels = torch.full((8,), -100 if now == "ignored labels" else 1)
        return nn.functional.cross_entropy(scores, labels) / torch.tensor(now != "empty mask").sum()

    run = fault_of(model, loss_at, 20)
    assert growth_before(run.history, 12)
    assert "began to grow" not in str(run.fault)


@pytest.mark.parametrize("as_module", [True, False])
def test_a_layer_that_dies_is_a_finding(as_module):
    seed()
    model = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)])
    relu = model[2] if as_module else torch.relu

    def loss_at(step):
        model[1].bias.data -= 50 * (step == 12)
        return model[3](relu(model[1](model[0](torch.randn(64, 4))))).square().mean()

    with tl.watch(model) as run:
        train(sgd(model), loss_at, 30)
    (finding,) = run.findings
    assert (finding.code, finding.module) == ("dead_units", "2" if as_module else "1")
    assert finding.numbers["since_step"] == 15
    assert str(run).startswith("No NaN or infinity in 30 steps, but 1 finding: dead_units")


@pytest.mark.parametrize("zeroing", ["never", "to none", "in place", "after the forward pass"])
def test_gradients_that_are_never_zeroed_are_a_finding(zeroing):
    model = nn.Linear(4, 1)
    optimizer = sgd(model)
    with tl.watch(model) as run:
        for _ in range(6):
            for part in range(2):
                loss = model(torch.randn(8, 4)).square().mean()
                if zeroing == "after the forward pass" and part == 0:
                    optimizer.zero_grad(set_to_none=False)
                loss.backward()
            optimizer.step()
            if zeroing == "to none":
                optimizer.zero_grad()
            for weight in model.parameters() if zeroing == "in place" else ():
                weight.grad.data.zero_()
    assert [each.code for each in run.findings] == ["never_zeroed"] * (zeroing == "never")


@pytest.mark.parametrize(("fall", "codes"), [(0.9, []), (1, ["growing"])])
def test_modest_growth_from_the_start_is_learning_if_the_loss_falls(fall, codes):
    model = nn.Linear(4, 1, bias=False)

    def loss_at(step):
        model.weight.data *= 1.08
        return model(torch.ones(4)).sum() * 0 + fall**step

    with tl.watch() as run:
        train(sgd(model), loss_at, 22)
    assert [it.code for it in run.findings if it.code == "growing"] == codes


@pytest.mark.parametrize("fate", ["discarded", "moved away", "combined by the loop"])
def test_the_loss_leaves_out_passes_whose_gradients_were_discarded(fate):
    model, expected = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if fate == "moved away":
        # As a sharded optimizer does, for which every pass counts.
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda it: setattr(it, "grad", None))
    with tl.watch(model, optimizer) as run:
        for batches in torch.randn(4, 5, 8, 4):
            losses = []
            for number, x in enumerate(batches):
                if number in (0, 3):
                    optimizer.zero_grad()
                losses.append(model(x).square().mean())
                losses[-1].backward()
            if fate == "combined by the loop":
                model.weight.grad = model.weight.grad / 2
            optimizer.step()
            expected.append(sum(losses[3:] if fate == "discarded" else losses).item())
    assert run.history.loss.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("steps", "ending"), [(5, "from 0 to 4."), (30, "from 0 to 28, the mean of the last 3 steps.")]
)
def test_the_account_says_when_its_last_loss_is_a_mean(steps, ending, capsys):
    model = nn.Linear(1, 1)
    with tl.watch():
        train(sgd(model), lambda step: 0 * model(torch.ones(1)).sum() + step, steps)
    assert f"The loss went {ending}" in capsys.readouterr().err
