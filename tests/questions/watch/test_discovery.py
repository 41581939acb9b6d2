"""`tl.watch()` finds the models and the optimizers itself, and looks at whole steps."""

import gc
import logging
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torchlens_nb as tl
from tests.questions.watch.loops import Log, everything, mlp, seed, sgd, train
from torchlens_nb.questions.watch import memory

pytestmark = pytest.mark.compat


def codes(run):
    return [finding.code for finding in run.findings]


def twice_softmax(scores):
    return F.cross_entropy(scores.softmax(-1), torch.arange(len(scores)) % 2)


@pytest.mark.parametrize("bad", [0, 2])
def test_a_fault_is_traced_from_the_very_first_call(bad):
    with pytest.raises(tl.TrainingFault), tl.watch() as run:  # noqa: PT012
        model = nn.Sequential(Log(), nn.Linear(4, 2))
        train(sgd(model), lambda i: model(input=torch.rand(3, 4) - 2 * (i == bad)).sum(), 4)
    assert (run.fault.step, run.fault.trace.health.first_bad.module) == (bad, "0")


def test_a_method_other_than_forward_gives_the_layers_their_names():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.actor, self.critic = nn.Linear(4, 2), nn.Linear(4, 1)

        def loss(self, x):
            return twice_softmax(self.actor(x)) + self.critic(x).square().mean()

    agent = Agent()
    with tl.watch() as run:
        train(sgd(agent), lambda _: agent.loss(torch.randn(6, 4)), 3)
    assert (run.history.layers, codes(run)) == (["actor", "critic"], ["double_softmax"])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loop_on_bare_tensors(by_hand):
    weight = torch.ones(4, 1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.01)
    with pytest.raises(tl.TrainingFault), tl.watch() as run:  # noqa: PT012
        for step in range(5):
            ((torch.rand(3, 4) * (step != 3)) @ weight).sqrt().sum().backward()
            with torch.no_grad():
                weight.sub_(0.01 * weight.grad) if by_hand else optimizer.step()
            weight.grad = None
    assert (run.fault.step, run.fault.trace.health.first_bad.func_name) == (3, "sqrt")
    assert weight.isfinite().all()


def test_a_loop_that_never_updates_is_a_finding():
    model = mlp()
    with tl.watch() as run:
        for x in torch.randn(5, 3, 4):
            model(x).sum().backward()
    assert (run.steps, codes(run), run.findings[0].numbers) == (0, ["not_updated"], {"passes": 5})


def test_a_model_that_the_loop_lets_go_of_is_freed_at_once():
    def fold():
        model = mlp()
        train(sgd(model), lambda _: model(torch.randn(3, 4)).sum(), 3)
        return weakref.ref(model[0].weight)

    with tl.watch() as run:
        for _ in range(3):
            weight = fold()
        fold()
        gc.collect()
        assert weight() is None
    assert (run.steps, run.history.layers) == (12, ["0", "1", "2", "4"])


class Noisy(nn.Module):
    def __init__(self, way, heard):
        super().__init__()
        self.body, self.way, self.heard = mlp(), way, heard

    def forward(self, x):
        if self.way != "compiled":
            print("forward")
        if self.way == "checkpointing":
            return checkpoint(self.body, x, use_reentrant=False)
        return self.body(x)


@pytest.mark.parametrize(
    "way", ["plain", "autocast", "scaler", "accumulation", "checkpointing", "compiled", "closure"]
)
def test_a_checkup_finds_what_record_would_and_leaves_no_mark(way, capsys, caplog):
    def outcome(watching):
        seed()
        heard = []
        model = Noisy(way, heard)
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", 4.0, enabled=way == "scaler")
        called = torch.compile(model, backend="eager") if way == "compiled" else model
        called.register_forward_hook(lambda *_: heard.append(1) or logging.warning("hook"))

        def passes():
            optimizer.zero_grad()
            for _ in range(1 + 2 * (way == "accumulation")):
                with torch.autocast("cpu", enabled=way == "autocast"):
                    loss = twice_softmax(called(torch.randn(6, 4)))
                scaler.scale(loss).backward()

        with watching as run:
            for _ in range(4):
                optimizer.step(passes) if way == "closure" else (passes(), scaler.step(optimizer))
                scaler.update()
        logged = [record.message for record in caplog.records if record.name == "root"]
        caplog.clear()
        return run, (everything(model), len(heard), capsys.readouterr().out, logged)

    run, watched = outcome(tl.watch())
    assert watched == outcome(nullcontext())[1]
    (finding,) = run.findings
    assert (finding.code, finding.step, finding.op.func_name) == (
        "double_softmax",
        1,
        "cross_entropy",
    )
    assert "not_updated" not in str(run.findings.not_checked)


def test_a_users_rule_is_applied_once_and_saved_with_its_trace(tmp_path, capsys):
    @tl.rule("drawn")
    def drawn(log):
        """A rule that draws random numbers"""
        yield log.ops[-1], f"it drew {torch.rand(()) < 2}"

    def weights(watching):
        seed()
        model = mlp()
        with watching as run:
            train(sgd(model), lambda _: model(torch.randn(6, 4)).square().mean(), 26)
        return run, everything(model)

    try:
        run, watched = weights(tl.watch(path=tmp_path / "run.tl"))
    finally:
        drawn.undo()
    assert watched == weights(nullcontext())[1]
    assert (run.state.checkups, capsys.readouterr().err.count("drawn (step 1)")) == ([1, 24], 1)
    (finding,) = tl.load(tmp_path / "run.tl").findings
    assert (finding.step, finding.trace["input_1"].out.shape, run.passed) == (1, (6, 4), False)


def test_a_checkup_without_room_is_left_out_and_says_so(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: -1)
    model = mlp()
    with tl.watch() as run:
        train(sgd(model), lambda _: twice_softmax(model(torch.randn(6, 4))), 3)
    assert (codes(run), run.steps) == ([], 3)
    assert "double_softmax" in next(it for it in run.findings.not_checked if "no memory" in it)


def test_a_scripts_own_watch_takes_over():
    model = mlp()
    optimizer = sgd(model)
    with tl.watch() as outer:
        train(optimizer, lambda _: model(torch.randn(3, 4)).sum(), 2)
        with tl.watch(model) as inner:
            train(optimizer, lambda _: model(torch.randn(3, 4)).sum(), 3)
        train(optimizer, lambda _: model(torch.randn(3, 4)).sum(), 2)
    assert (outer.steps, inner.steps) == (4, 3)


def test_the_history_has_rates_validation_and_norms_before_clipping():
    seed()
    model, logged, norms, held_out = mlp(), [], [], []
    groups = [{"params": model[:4].parameters()}, {"params": model[4].parameters(), "lr": 0.5}]
    optimizer = torch.optim.SGD(groups, 0.25)

    class Log:
        log = staticmethod(logged.append)

    with tl.watch(writer=Log()) as run:
        for x in DataLoader(torch.randn(24, 4), 6):
            optimizer.zero_grad()
            (100 * F.l1_loss(model.train()(x), x[:, :2])).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
            with torch.no_grad():
                losses = [F.l1_loss(model.eval()(half), half[:, :2]) for half in x.chunk(2)]
            held_out.append(np.mean(losses))
    history = run.history
    np.testing.assert_allclose(np.nansum(history["grad_norm"] ** 2, 1) ** 0.5, norms, rtol=1e-5)
    np.testing.assert_allclose(history["validation_loss"], held_out, rtol=1e-5)
    assert (history["learning_rate"][0], history["learning_rate/1"][0]) == (0.25, 0.5)
    assert all((history[f"seconds/{part}"] > 0).all() for part in ("forward", "backward", "update"))
    assert history["memory"][0] > 1e6
    assert (logged[2]["watch_step"], logged[2]["loss"]) == (2, history.loss[2])


def test_each_optimizer_has_its_own_loss():
    first, second = nn.Linear(4, 1), nn.Linear(4, 1)
    optimizers = sgd(first), sgd(second)
    with tl.watch() as run:
        for _ in range(3):
            train(optimizers[0], lambda _: first(torch.zeros(4)).sum() * 0 + 2, 1)
            train(optimizers[1], lambda _: second(torch.zeros(4)).sum() * 0 + 5, 1)
    assert (run.history.loss.tolist(), run.history["loss_2"].tolist()) == ([2] * 3, [5] * 3)


def test_a_checkup_says_that_it_lacks_compiled_loss_code():
    def opaque(graph, inputs):
        def kernel(*args):
            with torch._C.DisableTorchFunction():
                return graph.forward(*args)

        return kernel

    model, loss = nn.Linear(4, 2), torch.compile(twice_softmax, backend=opaque)
    with tl.watch() as run:
        train(sgd(model), lambda _: loss(model(torch.randn(6, 4))), 3)
    assert (codes(run), len(run.notices)) == ([], 1)
    assert "the checkups lack that part" in run.notices[0]


def test_a_replayed_checkup_has_the_loss_of_its_own_trace():
    """Compiled dropout gives another loss than the replay does, which would skew the level."""

    def off_by_a_factor(graph, inputs):
        return lambda *args: [8 * it for it in graph(*args)]

    model = nn.Sequential(nn.Linear(4, 2))
    compiled = torch.compile(model, backend=off_by_a_factor)
    seed()
    with tl.watch() as run:
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        train(
            optimizer, lambda _: F.mse_loss(compiled(torch.randn(32, 4)), torch.randn(32, 2)), 200
        )
    (found,) = (it for it in run.findings if it.code == "not_learning")
    assert found.numbers["loss"] == pytest.approx(run.history.loss[100:].mean(), rel=1e-3)


def test_an_optimizer_that_is_given_new_weights_goes_on_counting_its_steps():
    points, losses = nn.Parameter(torch.randn(4, 2)), []
    optimizer = torch.optim.SGD([points], 0.1)
    with tl.watch() as run:
        for step in range(12):
            (loss := points.square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step % 4 == 3:
                points = nn.Parameter(torch.cat([points.detach(), torch.randn(2, 2)]))
                optimizer.param_groups[0]["params"] = [points]
    assert run.history["loss"].tolist() == losses
