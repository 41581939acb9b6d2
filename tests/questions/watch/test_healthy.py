"""A healthy run is the run without the watcher, and the process comes out as it went in."""

import copy
import io
import signal
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import torchlens_nb as tl
from tests.questions.watch.loops import Log, everything, fault_of, mlp, seed, sgd, train
from torchlens_nb.internals.torch_private import CallWrapper, call_wrapper_of, function_modes

pytestmark = pytest.mark.compat


def test_a_healthy_run_is_bit_for_bit_the_plain_one():
    def outcome(watched):
        seed()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        model = nn.Sequential(layer, nn.Flatten(0, 1), mlp())
        optimizer, evaluations = torch.optim.AdamW(model.parameters()), []

        def loss_at(step):
            with torch.no_grad():
                evaluations.append(model.eval()(torch.randn(2, 3, 4)).tolist())
            return F.dropout(model.train()(torch.randn(2, 3, 4))).square().mean()

        with tl.watch(model, optimizer) if watched else nullcontext() as run:
            train(optimizer, loss_at, 7)
        assert not watched or (run.steps, run.fault, run.notices) == (7, None, ())
        return everything(model), evaluations

    assert outcome(watched=True) == outcome(watched=False)


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_nothing_stays_installed(ending):
    model = mlp()
    attributes = [set(vars(module)) for module in model.modules()]
    with pytest.raises(ending) if ending else nullcontext(), tl.watch(model) as run:
        train(sgd(model), lambda _: model(torch.randn(3, 4)).sum(), 2)
        model(torch.randn(3, 4))
        if ending:
            raise ending
    train(sgd(model), lambda _: model(torch.randn(3, 4)).sum(), 2)
    assert (run.steps, function_modes()) == (2, [])
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_ctrl_c_while_modules_are_being_wrapped_leaves_none_wrapped(ctrl_c, monkeypatch):
    model, wrap = mlp(), CallWrapper.__init__

    def wrap_and_interrupt(self, module):
        wrap(self, module)
        if module is model[1]:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(CallWrapper, "__init__", wrap_and_interrupt)
    with pytest.raises(KeyboardInterrupt), tl.watch(model):
        pass
    assert not any(map(call_wrapper_of, model.modules()))


def test_a_copy_made_in_the_block_is_its_own_model():
    model, x = nn.Sequential(nn.LSTM(2, 2)), torch.ones(1, 2)
    file = io.BytesIO()
    with tl.watch(model):
        twin = copy.deepcopy(model)
        torch.save(model, file)
        replica = model[0]._replicate_for_data_parallel()
        replica.forward = lambda x: "replica"
        assert replica(x) == "replica"
    nn.init.zeros_(twin[0].weight_ih_l0)
    assert not twin(x)[0].equal(model(x)[0])
    assert b"torchlens_nb" not in file.getvalue()


def test_captures_and_device_blocks_work_inside():
    model, x = mlp(), torch.randn(3, 4)
    optimizer = sgd(model)

    def recorded_step():
        with tl.record(model) as log:
            train(optimizer, lambda _: model(x).sum(), 1)
        return log

    def loss_at(step):
        with torch.device("cpu"):
            output = model(x)
        assert [op.label for op in tl.trace(model, x, backward=torch.sum)] == traced
        return output.sum()

    traced = [op.label for op in tl.trace(model, x, backward=torch.sum)]
    recorded = [op.label for op in recorded_step()]
    with tl.watch(model, optimizer) as run:
        log = recorded_step()
        train(optimizer, loss_at, 2)
    assert ([op.label for op in log], log.outcome) == (recorded, "complete")
    assert (run.steps, run.fault) == (3, None)
    assert np.isfinite(run.history.loss).all()
    assert torch._C._len_torch_function_stack() == 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.log, self.fc = Log(), nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.log(x))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("way", ["wrapper", "original", "in place", "sequential"])
def test_a_compiled_model_stays_compiled_and_its_fault_is_traced(way, warm):
    torch.compiler.reset()
    counters.clear()
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(1) or graph(*args)

    model = nn.Sequential(Log(), nn.Linear(4, 2)) if way == "sequential" else Net()
    called = model if way == "in place" else torch.compile(model, backend=backend, fullgraph=True)
    if way == "in place":
        model.compile(backend=backend, fullgraph=True)

    def loss_at(step):
        return called(torch.rand(3, 4) + (-2 if step == 6 else 1)).square().mean()

    if warm:
        loss_at(0)
    run = fault_of(called if way == "wrapper" else model, loss_at)
    assert (len(graphs), len(calls), counters["graph_break"]) == (1, 7 + warm, {})
    assert (run.fault.step, run.fault.trace.health.first_bad.func_name) == (6, "log")
    loss_at(0)
    assert (len(graphs), len(calls)) == (1, 8 + warm)


@pytest.mark.parametrize("part", ["model", "loss", "forward and loss", "optimizer", "step"])
def test_code_compiled_in_the_block_gets_the_graphs_that_it_gets_outside(part):
    def outcome(watched):
        torch.compiler.reset()
        counters.clear()
        seed()
        graphs, model = [], Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)

        def maybe(name, func):
            backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
            return torch.compile(func, backend=backend) if name == part else func

        with tl.watch(model, optimizer) if watched else nullcontext() as run:
            called, loss = maybe("model", model), maybe("loss", lambda y: y.square().mean())
            forward = maybe("forward and loss", lambda x: loss(called(x)))
            update = maybe("optimizer", lambda: optimizer.step())

            def step(x):
                forward(x).backward()
                update()

            step = maybe("step", step)
            for _ in range(3):
                optimizer.zero_grad()
                step(torch.rand(3, 4) + 1)
        assert not watched or run.steps == 3
        return len(graphs), everything(model)

    assert outcome(watched=True) == outcome(watched=False)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it guards on the hook that finds models")
def test_a_function_compiled_before_the_block_is_not_compiled_again():
    torch.compiler.reset()
    graphs, model = [], Net()
    loss_of = torch.compile(lambda x: model(x).sum(), backend=lambda g, _: graphs.append(g) or g)
    loss_of(torch.ones(3, 4))
    run = fault_of(model, lambda step: loss_of(torch.full((3, 4), 2.5 - step)))
    assert (len(graphs), run.fault.step, run.fault.trace) == (1, 3, None)
    assert "No call of the model was seen" in run.notices[0]


def test_masks_and_observers_are_no_fault():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("least", torch.tensor(torch.inf))
            self.register_buffer("lowest", torch.full((4, 4), torch.finfo().min).triu(1))
            self.register_buffer("grown", torch.zeros(0))
            self.forbidden = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]))

        def forward(self, x):
            self.grown = torch.full((4, 4), -torch.inf).triu(1)
            return (super().forward(x) + self.lowest + self.grown + self.forbidden).softmax(-1)

    model = Masked()
    with tl.watch(model) as run:
        train(sgd(model), lambda _: model(torch.randn(4, 4)).square().sum(), 3)
    assert (run.steps, run.fault) == (3, None)
    assert np.isfinite(run.history["update_ratio"]).all()


def test_sparse_complex_double_and_lazy_weights():
    model = nn.ModuleList(
        [nn.Embedding(9, 4, sparse=True), nn.LazyLinear(2), nn.Linear(2, 2, dtype=torch.cdouble)]
    )

    def loss_at(step):
        return model[2](model[1](model[0](torch.tensor([step]))).cdouble()).abs().sum()

    with tl.watch(model) as run:
        train(sgd(model), loss_at, 3)
    assert (run.steps, run.fault, run.notices) == (3, None, ())
    assert np.isfinite(run.history["grad_norm"]).all()


def test_updates_by_hand_and_closures_are_steps():
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    with tl.watch(model) as run:
        for _ in range(4):
            model.zero_grad()
            for half in x.chunk(2):
                model(half).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.1 * weight.grad
    assert run.steps == 4
    assert (run.history["update_ratio"] > 0).all()

    optimizer, losses = torch.optim.LBFGS(model.parameters(), max_iter=3), []

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        return loss

    with tl.watch(model, optimizer) as run:
        losses = [optimizer.step(closure).item() for _ in range(2)]
    assert run.history.loss.tolist() == losses


def test_two_optimizers_of_one_loss_make_one_step():
    model = mlp()
    optimizers = [sgd(model[0]), torch.optim.Adam(model[1:].parameters())]
    with tl.watch(model, optimizers) as run:
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(5, 4)).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert (run.steps, len(run.history)) == (3, 3)
    assert (run.history["update_ratio"][:, [0, -1]] > 0).all()


def test_no_activation_or_data_set_is_held():
    model, labels = mlp(), torch.randn(50_000, 2)
    watching = tl.watch(model)
    with watching:
        output = model(torch.randn(3, 4))
        alive = weakref.ref(output)
        loss = F.l1_loss(output.detach() + model[0].bias[0], labels[torch.arange(3)])
        del output
        assert alive() is None
        assert watching._watcher.parts.tape.copied_bytes < 1000
        loss.backward()


def test_a_block_without_a_step_is_not_called_healthy():
    with tl.watch(mlp()) as run:
        pass
    assert str(run).startswith("Not checked")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": mlp}, "not a function"),
        ({"model": []}, "an empty list"),
        ({"optimizer": torch.optim.SGD}, "an optimizer, a list of them or None"),
        ({"on_fault": "ignore"}, "'ignore'"),
        ({"writer": print}, "add_scalar or log"),
        ({"path": 3}, "path"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(tl.UsageError, match=cause):
        tl.watch(**{"model": mlp()} | arguments)


def test_a_model_is_watched_once_at_a_time():
    model = mlp()
    with tl.watch(model), pytest.raises(tl.UsageError, match="already"), tl.watch(model):
        pass
