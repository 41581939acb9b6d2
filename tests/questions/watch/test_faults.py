"""The trace of a fault says what `tl.record` of the failing step says."""

import dataclasses
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.questions.watch.loops import Log, everything, fault_of, mlp, seed, sgd, train

pytestmark = pytest.mark.compat

BAD = 3
CASES = {}


def case(func_name):
    """A case gives a model and the loss of each step, which goes wrong in step `BAD`."""
    return lambda build: CASES.setdefault(build.__name__, (build, func_name))[0]


def batch(step):
    """Positive, except in the failing step."""
    return torch.rand(6, 4) + (-2 if step == BAD else 1)


@case("log")
def in_the_model():
    model = nn.Sequential(Log(), mlp())
    return model, lambda step: model(batch(step)).square().mean()


@case("div")
def in_the_loss_code():
    model = mlp()

    def loss_at(step):
        labelled = torch.full((6, 1), float(step != BAD))
        total = (model(torch.randn(6, 4)).square() * labelled).sum()
        return total / labelled.sum()

    return model, loss_at


@case("cross_entropy")
def in_a_loss_module_with_every_label_ignored():
    model, criterion = mlp(), nn.CrossEntropyLoss()
    return model, lambda i: criterion(model(batch(0)), torch.full((6,), -100 * (i == BAD)))


@case("sqrt")
def in_the_backward_pass():
    model = nn.Linear(4, 4, bias=False)
    return model, lambda step: model(batch(0) * (step != BAD)).square().sum().sqrt()


@case("log")
def in_loss_code_that_writes_through_a_view():
    model = mlp()

    def loss_at(step):
        scores = model(batch(0)).exp().clone()
        scores[:, 0].mul_(-1 if step == BAD else 1)
        return scores.log().mean()

    return model, loss_at


class Draws(nn.Module):
    """Its result is finite only when every generator gives what it gave `expected`."""

    def __init__(self):
        super().__init__()
        self.fc, self.own = nn.Linear(4, 1), torch.Generator().manual_seed(1)

    def draw(self):
        mask = F.dropout(torch.ones(64), 0.5).cumsum(0).sum()
        return mask + torch.rand((), generator=self.own) + random.random() + np.random.rand()

    def forward(self, x, expected):
        return self.fc(x) / (self.draw() - expected)


@case("div")
def only_with_the_same_random_state():
    model = Draws()

    def loss_at(step):
        x = batch(0)
        states = torch.get_rng_state(), model.own.get_state()
        others = random.getstate(), np.random.get_state()
        expected = model.draw() + (step != BAD)
        torch.set_rng_state(states[0])
        model.own.set_state(states[1])
        random.setstate(others[0])
        np.random.set_state(others[1])
        return model(x, expected).mean()

    return model, loss_at


@case("linear")
def only_under_autocast():
    model = nn.Sequential(nn.Linear(4, 4))

    def loss_at(step):
        with torch.autocast("cpu", torch.float16):
            output = model(batch(0) * (1e6 if step == BAD else 1))
        return output.float().square().mean()

    return model, loss_at


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(4, 4), reentrant
        self.block = nn.Sequential(Log(), nn.Dropout(), nn.Linear(4, 2))

    def forward(self, x):
        return checkpoint(self.block, x + self.first(x).tanh() / 9, use_reentrant=self.reentrant)


@case("log")
def under_checkpointing():
    model = Checkpointed(reentrant=False)
    return model, lambda step: model(batch(step)).mean()


@case("log")
def under_reentrant_checkpointing():
    model = Checkpointed(reentrant=True)
    return model, lambda step: model(batch(step)).mean()


class Overwrites(nn.Linear):
    def forward(self, x):
        return super().forward(x.log_())


@case("log")
def in_a_model_that_overwrites_its_input():
    model = Overwrites(4, 2)
    return model, lambda step: model(batch(step)).mean()


@dataclasses.dataclass
class Batch:
    features: dict


class TakesBatch(nn.Linear):
    def forward(self, *, given):
        output = super().forward(given.features["x"].log())
        given.features["x"].fill_(1)
        return {"logits": output}


@case("log")
def with_a_batch_class_and_keywords():
    model = TakesBatch(4, 2)
    return model, lambda step: model(given=Batch({"x": batch(step)}))["logits"].mean()


@case("log")
def when_only_submodules_are_called():
    model = nn.ModuleDict({"frozen": nn.Sequential(Log()), "head": nn.Linear(4, 2)})

    def loss_at(step):
        with torch.no_grad():
            features = model["frozen"](batch(step))
        return model["head"](features.flip(1)).mean()

    return model, loss_at


class SideLoss(nn.Linear):
    def forward(self, x):
        self.penalty = (self.weight.square().mean() * x).log().mean()
        return super().forward(x)


@case("log")
def in_a_side_loss_kept_as_an_attribute():
    model = SideLoss(4, 2)
    return model, lambda step: model(batch(step)).mean() + model.penalty


@case("sqrt")
def in_a_loss_on_features_from_a_hook():
    model, seen = mlp(), {}
    model[0].register_forward_hook(lambda module, args, output: seen.update(features=output))

    def loss_at(step):
        loss = model(batch(0)).mean()
        return loss + (seen["features"].square().sum() * (step != BAD)).sqrt()

    return model, loss_at


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, divisor):
        ctx.divisor = divisor
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.divisor, None


@case("mul")
def in_a_custom_function_of_the_loss_code():
    model = mlp()
    return model, lambda step: Scaled.apply(model(batch(0)), float(step != BAD)).mean()


class Average(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.level.mul_(0.9).add_(x.log().mean())
        return super().forward(x)


@case("log")
def in_a_buffer_while_the_loss_is_finite():
    model = Average()
    return model, lambda step: model(batch(step)).mean()


@case("linear")
def in_a_weight_that_the_loop_writes():
    model = mlp()
    cells = model[4].weight.detach().numpy()

    def loss_at(step):
        if step == BAD:
            cells[1, 2] = np.nan
        return model(batch(0)).mean()

    return model, loss_at


@case("sqrt")
def in_a_gradient_penalty():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())

    def loss_at(step):
        x = (batch(0) * (step != BAD)).requires_grad_()
        scores = model(x).square().sum() + model(batch(0)).sum()
        (slope,) = torch.autograd.grad(scores, x, create_graph=True)
        return slope.square().sum().sqrt()

    return model, loss_at


@case("log")
def behind_a_scripted_model():
    model = torch.jit.script(mlp())
    return model, lambda step: (model(batch(0)).exp() * (1 - 2 * (step == BAD))).log().mean()


def facts(log):
    op = log.health.first_bad
    cause = log.health.verdict.headline.partition("): ")[2]
    return op.func_name, str(op.source), cause


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CASES)
def test_the_trace_is_that_of_record(name):
    build, func_name = CASES[name]
    if "scripted" in name and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    seed()
    model, loss_at = build()
    train(sgd(model), loss_at, BAD)
    model.zero_grad()
    with tl.record(model) as expected:
        loss_at(BAD).backward()
    after_a_plain_step = everything(model)

    seed()
    model, loss_at = build()
    run = fault_of(model, loss_at)
    assert (run.fault.step, run.fault.reproduced) == (BAD, True), str(run)
    assert facts(run.fault.trace) == facts(expected)
    assert run.fault.trace.health.first_bad.func_name == func_name
    assert everything(model) == after_a_plain_step


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_micro_batch_is_found_though_the_loader_reuses_its_buffers(in_backward):
    model = nn.Linear(4, 1, bias=False)
    optimizer, inputs, weights = sgd(model), np.ones((2, 4), "f"), np.ones((2, 1), "f")
    x, weight = torch.from_numpy(inputs), torch.from_numpy(weights)

    def loop():
        for step in range(5):
            optimizer.zero_grad()
            for part in range(4):
                inputs[:] = 10 * step + part + 1
                weights[:] = (0 if in_backward else -1) if (step, part) == (2, 1) else 1
                (model(x).square() * weight).sqrt().mean().backward()
            optimizer.step()

    with pytest.raises(tl.TrainingFault), tl.watch(model, optimizer) as run:
        loop()
    assert (run.fault.step, run.fault.micro_batch) == (2, 1)
    assert run.fault.trace.health.first_bad.func_name == "sqrt"
    assert run.fault.trace["input_1"].out.eq(22).all()


def test_a_write_to_memory_that_was_freed_is_no_part_of_the_loss():
    model = nn.Linear(4, 1)

    def loss_at(step):
        out = model(torch.ones(2, 4))
        for _ in range(10):
            out.exp().neg_()
            out = out.sin()
        return out.sum() / (step != 3)

    ran = [op.func_name for op in fault_of(model, loss_at).fault.trace.ops]
    assert ran == ["input", "linear", *["sin"] * 10, "sum", "div", "output"]


def test_the_error_comes_before_the_update_and_its_message_is_the_verdict():
    model, loss_at = in_the_backward_pass()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(tl.TrainingFault) as caught, tl.watch(model) as run:
        train(optimizer, loss_at, 8)
    assert caught.value.run is run
    assert str(caught.value).startswith(f"Step 3: {run.fault.trace.health.verdict.headline}")
    assert model.weight.isfinite().all()
    assert optimizer.state[model.weight]["step"] == BAD
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_continuing_warns_once_and_changes_nothing():
    def final_state(watched):
        seed()
        model, loss_at = in_the_model()
        if not watched:
            train(sgd(model), loss_at, 8)
            return everything(model)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            with tl.watch(model, on_fault="continue") as run:
                train(sgd(model), loss_at, 8)
        assert [warning.message.code for warning in seen] == ["training_fault"]
        assert (run.steps, run.fault.step) == (8, BAD)
        return everything(model)

    assert final_state(watched=True) == final_state(watched=False)


def test_a_loop_that_catches_the_fault_is_guarded_again():
    model = nn.Sequential(Log(), nn.Linear(4, 1))
    optimizer, steps = sgd(model), []
    with tl.watch(model, optimizer) as run:
        for sign in (1, -1, 1, -1, 1):
            try:
                train(optimizer, lambda _, x=sign: model(torch.full((2, 4), 2.0 * x)).sum(), 1)
            except tl.TrainingFault as error:
                steps.append(error.fault.step)
    assert (steps, run.fault.step, run.steps) == ([1, 3], 1, 5)
    assert model[1].weight.isfinite().all()


def test_a_fault_that_does_not_come_again_is_said_to_be_so():
    class Counts(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) / (self.calls - 3)

    model = Counts(4, 1)
    run = fault_of(model, lambda step: model(batch(0)).sum())
    assert (run.fault.step, run.fault.reproduced, model.calls) == (2, False, 3)
    assert "did not reproduce" in str(run.fault).splitlines()[0]
    assert "the loss is" in str(run.fault)
    assert "did not reproduce" in run.fault.trace.notices[0]


def test_a_bad_input_is_said_to_come_from_code_that_is_not_replayed():
    model = nn.Linear(4, 1)
    run = fault_of(model, lambda step: model(batch(step).log()).sum())
    assert run.fault.trace.health.first_bad.label == "input_1"
    assert "the code that made it is not replayed" in str(run.fault)


def test_a_weight_that_is_used_before_the_call_is_not_said_to_lack_a_gradient():
    model = nn.ModuleDict({"layer": nn.Linear(4, 1)})
    model.scale = nn.Parameter(torch.ones(4))
    run = fault_of(model, lambda step: model.layer(model.scale * 2).sum() / (step != 3))
    assert run.fault.trace.health.first_bad.func_name == "div"
    assert model.scale.grad is not None
    assert ("No gradient" in str(run.fault), list(run.fault.trace.findings)) == (False, [])


def test_a_fault_born_in_the_optimizer_names_the_weight_and_eps():
    model = nn.Sequential(nn.Linear(4, 2)).half()
    optimizer = torch.optim.Adam(model.parameters())
    run = fault_of(model, lambda _: model(torch.zeros(2, 4).half()).sum(), optimizer=optimizer)
    assert (run.fault.step, run.fault.kind, run.fault.parameter) == (0, "optimizer", "0.weight")
    assert "eps=1e-08 is zero in float16" in str(run.fault)
    assert "0.weight" in str(run.fault.trace.health)
    assert "eps" in str(run.fault.trace.health)
    assert model[0].weight.isnan().all()
    assert optimizer.state[model[0].weight]["step"] == 1


def test_an_update_that_overflows_is_named():
    model = nn.Linear(4, 1)
    run = fault_of(model, lambda _: model(batch(0)).sum() * 1e10, optimizer=sgd(model, 1e30))
    assert "with lr=1e+30 overflowed float32" in str(run.fault)


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_steps_count_and_only_the_loss_is_a_fault_under_a_scaler(fused):
    seed()
    model, scaler = nn.Sequential(Log(), nn.Linear(4, 2)), torch.amp.GradScaler("cpu", 2.0**19)
    optimizer, losses = torch.optim.Adam(model.parameters(), fused=fused), []

    def loop():
        for step in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch(BAD if step == 9 else 0)).float().square().mean() * 9
            losses.append(loss.item())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    with pytest.raises(tl.TrainingFault), tl.watch(model, optimizer) as run:
        loop()
    assert (run.fault.step, run.fault.trace.health.first_bad.func_name) == (9, "log")
    assert run.skipped_steps == np.log2(2**19 / scaler.get_scale()) > 1
    assert run.history.loss[:9].tolist() == losses[:9]
    assert np.nanmax(run.history["grad_norm"][:9]) < 100


def test_an_exception_of_the_model_leaves_its_trace():
    model = nn.Sequential(nn.Embedding(5, 2))
    with pytest.raises(IndexError), tl.watch(model) as run:
        train(sgd(model), lambda step: model(torch.tensor([2 * step])).sum(), 8)
    assert (run.fault.step, run.fault.trace.failed_op.func_name) == (3, "embedding")


def test_an_exception_of_the_loss_code_leaves_its_trace():
    model = nn.Linear(4, 2)
    with pytest.raises(IndexError), tl.watch(model) as run:
        train(sgd(model), lambda step: F.nll_loss(model(batch(0)), torch.full((6,), step)), 8)
    assert (run.fault.step, run.fault.trace.failed_op.func_name) == (2, "nll_loss")


def test_a_loop_that_asserts_a_finite_loss_gets_the_diagnosis_as_a_note():
    model, loss_at = in_the_model()

    def checked(step):
        loss = loss_at(step)
        assert loss.isfinite()
        return loss

    with pytest.raises(AssertionError) as caught, tl.watch(model) as run:
        train(sgd(model), checked, 8)
    assert run.fault.step == BAD
    assert "NaN began at log_1_1" in caught.value.__notes__[0]


def test_an_unrelated_exception_is_no_fault():
    model = mlp()

    def loop():
        model(batch(0)).sum()
        raise KeyError

    with pytest.raises(KeyError), tl.watch(model) as run:
        loop()
    assert run.fault is None


def test_a_gan_has_one_step_for_both_optimizers_and_its_generator_in_the_trace():
    class Generator(nn.Linear):
        def forward(self, z):
            return super().forward(z).square().sqrt()

    generator, critic = Generator(4, 4, bias=False), nn.Linear(4, 1)
    optimizers = sgd(critic), sgd(generator)

    def loop():
        for step in range(8):
            fake = generator(batch(0) * (step != BAD))
            train(optimizers[0], lambda _, fake=fake: critic(fake.detach()).mean(), 1)
            train(optimizers[1], lambda _, fake=fake: -critic(fake).mean(), 1)

    with pytest.raises(tl.TrainingFault), tl.watch([generator, critic]) as run:
        loop()
    assert (run.fault.step, run.fault.trace.health.first_bad.func_name) == (BAD, "sqrt")
    assert run.history.layers == ["Generator", "Linear"]
    assert np.isfinite(run.history["update_ratio"][:BAD]).all()
    assert run.findings_over_time() == []


@pytest.mark.parametrize(("kind", "address"), [("weight", "0.bias"), ("buffer", "1.running_var")])
def test_what_goes_bad_after_the_last_update_is_a_fault(kind, address):
    model = mlp()

    def loop():
        train(sgd(model), lambda _: model(batch(0)).sum(), 3)
        model.state_dict()[address][0] = torch.nan

    with pytest.raises(tl.TrainingFault, match="end of the block"), tl.watch(model) as run:
        loop()
    assert (run.fault.step, run.fault.kind, run.fault.parameter) == (2, kind, address)
    assert run.steps == 3


def test_a_bad_loss_has_its_op_although_a_hook_refuses_a_second_backward_pass():
    model, passes = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def only_once(grad):
        if passes:
            raise ValueError("one backward pass for each step")
        passes.append(grad)

    model.bias.register_hook(only_once)

    def loop():
        for step, x in enumerate(torch.randn(6, 8, 4)):
            (model(x).square().mean() * (step != 4)).log().backward()
            optimizer.step()
            optimizer.zero_grad()
            passes.clear()

    with pytest.raises(tl.TrainingFault), tl.watch() as run:
        loop()
    assert (run.fault.reproduced, run.fault.trace.health.first_bad.func_name) == (True, "log")
