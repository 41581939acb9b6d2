"""The verdict on the backward pass, and whom it blames."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl


class Spoil(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin().cos()

    @staticmethod
    def backward(ctx, grad):
        return grad / 0


def inner(x):
    return (x.sin() + x.sqrt()).tanh()


FAULTS = {
    "sqrt at zero": (lambda x: x.sin().sqrt().tanh(), "sqrt_1"),
    "unused branch": (lambda x: torch.where(x > 0, x.log(), x * 2), "log_1"),
    "one of many uses": (lambda x: x.exp() + x.sqrt() + x.cos(), "sqrt_1"),
    "after a quiet one": (lambda x: x.sqrt() + (x - 1).relu().sqrt(), "sqrt_1"),
    "checkpoint": (lambda x: checkpoint(inner, x, use_reentrant=True), "sqrt_1"),
    "custom function": (lambda x: Spoil.apply(x) + x, "cos_1"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_names_the_op_whose_derivative_made_it(name):
    f, culprit = FAULTS[name]
    log = tl.trace(f, torch.tensor([0.0, 1.0]), backward=torch.sum)
    assert log.output.isfinite().all()
    assert log.health.ok is False
    assert log.health.first_bad.label == log[culprit].label
    assert f"gradient began at {log[culprit].label}" in str(log.health).splitlines()[0]
    assert "also began" not in str(log.health)


@pytest.mark.parametrize("name", ["sqrt at zero", "unused branch"])
def test_needs_no_saved_values(name):
    f, culprit = FAULTS[name]
    log = tl.trace(f, torch.tensor([0.0, 1.0]), backward=torch.sum, save="none")
    assert log.health.first_bad.label == log[culprit].label


def test_without_values_it_admits_to_several_suspects():
    x = torch.tensor([0.0, 1.0])
    log = tl.trace(lambda x: x.sqrt() + x.exp(), x, backward=torch.sum, save="none")
    assert any("one of sqrt_1_1, exp_1_2" in notice for notice in log.notices)


def test_a_dropped_infinity_is_only_mentioned():
    log = tl.trace(lambda x: x.relu().sqrt(), torch.tensor([-1.0, 1.0]), backward=torch.sum)
    assert log.health.ok
    assert "dropped before any parameter or input: relu_1_1" in str(log.health)


def test_gradients_without_values_are_not_called_finite():
    log = tl.trace(torch.sum, torch.empty(2, device="meta"), backward=True)
    assert "Gradients were not checked" in str(log.health)


def test_lists_parameters_without_gradient():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.cut, self.idle, self.frozen = (nn.Linear(2, 2, False) for _ in range(4))
            self.frozen.requires_grad_(False)

        def forward(self, x):
            return (self.used(x) + self.cut(x).detach() + self.frozen(x)).sum()

    log = tl.trace(Model(), torch.ones(2), backward=True)
    assert log.health.ok
    assert "No gradient reached: cut.weight, idle.weight" in str(log.health).splitlines()


def test_the_card_the_report_and_a_saved_trace_carry_it(tmp_path):
    log = tl.trace(torch.sqrt, torch.zeros(2), backward=torch.sum)
    verdict = "gradient began at sqrt_1_1"
    assert verdict in log._repr_html_()
    assert verdict in tl.export.html(log, tmp_path / "report.html").read_text()
    loaded = tl.load(log.save(tmp_path / "trace"))
    assert verdict in str(loaded.health)
    assert loaded["input_1"].grad.isinf().all()


def test_a_nan_from_the_forward_pass_is_not_put_down_to_a_derivative():
    log = tl.trace(lambda x: x.log() * x, torch.tensor(-1.0), backward=True)
    assert str(log.health).startswith("NaN began at log_1_1")
    assert str(log.health).count("began") == 1
    assert "Non-finite gradient in: x" in str(log.health)
    assert "spoiled" not in str(log.health)


def test_a_backward_pass_that_failed_is_not_called_finite():
    options = tl.options.CaptureOptions(on_error="return")
    log = tl.trace(lambda x: x.exp().add_(1), torch.tensor(1.0), backward=True, options=options)
    assert "Gradients may be incomplete" in str(log.health)


@pytest.mark.parametrize("save", ["all", "none"])
def test_a_discarded_nan_that_ruins_the_gradients_is_blamed_where_it_began(save):
    head = nn.Linear(2, 1)

    def run(scores, hidden):
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        return head(weights)[1:].sum()

    hidden = torch.tensor([[True, True], [False, True]])
    log = tl.trace(run, torch.ones(2, 2), hidden, backward=True, save=save)
    assert log.output.isfinite()
    assert (log.health.ok, log.health.first_bad.func_name) == (False, "softmax")
    assert "its cause is the mask from masked_fill_1_1" in str(log.health)
    assert str(log.health).count("began") == 1
    assert "softmax_1_2" not in log.health.quiet


def test_missing_targets_that_are_masked_too_late_are_blamed_on_the_input():
    def run(x, targets):
        return (x - targets).square()[~targets.isnan()].mean()

    log = tl.trace(run, torch.ones(2), torch.tensor([0.0, torch.nan]), backward=True)
    assert "the input targets[1] is not finite" in str(log.health).splitlines()[0]


def scaled_steps(loss_of, *, steps=1, scale=65536.0, clip=False, save="all", **settings):
    torch.manual_seed(0)
    model, scaler = nn.Linear(8, 2), torch.amp.GradScaler("cpu", scale)
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    with tl.record(model, save=save) as log:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(torch.randn(4, 8)))
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < scale
    return log


def far_off(output):
    return F.mse_loss(output, torch.full((4, 2), 9.0))


@pytest.mark.parametrize(
    "settings",
    [{}, {"clip": True}, {"fused": True}, {"steps": 6}, {"save": "none"}, {"scale": 2.0**127}],
    ids=str,
)
def test_a_step_that_the_scaler_skips_is_ok(settings, tmp_path):
    log = scaled_steps(far_off, **settings)
    for health in (log.health, tl.load(log.save(tmp_path / "step")).health):
        assert (health.ok, health.first_bad) == (True, None), str(health)
        assert "skipped" in str(health).splitlines()[0]
        assert f"at scale {settings.get('scale', 65536):.6g}" in str(health)
    assert bool(log.recording.document.notices) == ("clip" in settings)


@pytest.mark.parametrize(
    "loss_of", [lambda y: (y * 0).sqrt().sum(), Spoil.apply], ids=["unsaved", "custom"]
)
def test_a_skip_is_not_called_an_overflow_unless_that_is_known(loss_of):
    log = scaled_steps(lambda y: loss_of(y).sum(), scale=2.0, save="none")
    assert "leaves out whether a smaller loss scale would help" in str(log.health)
    assert "overflow" not in str(log.health)


def test_a_skip_does_not_excuse_a_later_backward_pass():
    model, scaler = nn.Linear(8, 2), torch.amp.GradScaler("cpu")
    with tl.record(model) as log:
        scaler.scale(model(torch.ones(8)).half().float().sum()).backward()
        scaler.step(torch.optim.SGD(model.parameters()))
        Spoil.apply(torch.ones(1, requires_grad=True)).backward()
    assert (log.health.ok, log.health.first_bad.func_name) == (False, "cos")


def test_a_hook_that_spoils_a_gradient_is_suspected():
    model = nn.Linear(2, 1)
    model.weight.register_hook(lambda grad: grad / 0)
    log = tl.trace(model, torch.ones(2), backward=True)
    assert "its derivative or a hook" in str(log.health)
    assert "look for a hook" in log.notices[0]


@pytest.mark.parametrize("asked_for", [False, True])
def test_the_gradient_of_soft_labels_is_harm_only_if_they_require_one(asked_for, tmp_path):
    model, labels = nn.Linear(2, 2), torch.eye(2).requires_grad_(asked_for)

    def run(x, labels):
        return F.kl_div(model(x).log_softmax(-1), labels, reduction="sum")

    log = tl.trace(run, torch.ones(2, 2), labels, backward=True)
    health = tl.load(log.save(tmp_path / "trace")).health
    assert health.ok is not asked_for
    assert ": labels" in str(health)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_the_norm_of_a_gradient_neither_underflows_nor_overflows(size):
    log = tl.trace(lambda x: x.sum() * size, torch.ones(9, dtype=torch.float64), backward=True)
    assert log.recording.document.ops[0].grad.norm / size == pytest.approx(3)


@pytest.mark.parametrize("save", ["all", "none"])
@pytest.mark.parametrize(
    ("loss_of", "blamed"),
    [
        (lambda y: (y - 99).log().sum(), "log"),
        (lambda y: (y * 0).float().sqrt().sum() / 1e4, "sqrt"),
    ],
    ids=["loss is NaN", "no scale would help"],
)
def test_a_skip_does_not_excuse_a_real_fault(loss_of, blamed, save):
    health = scaled_steps(loss_of, save=save).health
    assert (health.ok, health.first_bad.func_name) == (False, blamed)


@pytest.mark.parametrize("foreach", [False, True])
def test_a_bad_gradient_is_blamed_and_the_weight_that_it_ruins_is_named(foreach):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
    with tl.record(model) as log:
        for factor in (1, 0):
            optimizer.zero_grad()
            (model(torch.ones(2)).square() * factor).sqrt().backward()
            optimizer.step()
    assert log.health.first_bad.func_name == "sqrt"
    assert "parameter weight[0, 0] became nan" in str(log.health)


def gate(x):
    y = x.sigmoid()
    y += x
    return y


def operand(x):
    a, b = x + 1, x + 2
    y = a * b
    b[0].zero_()
    return y


def result_is_not_saved(x):
    a = x + 1
    y = a.sin()
    y += 1
    a.mul_(2)
    return y


@pytest.mark.parametrize("save", ["all", "none"])
@pytest.mark.parametrize(
    ("run", "saver", "tensor", "writer", "line"),
    [
        (gate, "sigmoid_1_1", "its result", "add_1_2", "y += x"),
        (operand, "mul_1_3", "add_2_2", "zero_1_5", "b[0].zero_()"),
        (result_is_not_saved, "sin_1_2", "add_1_1", "mul_1_4", "a.mul_(2)"),
    ],
)
def test_a_write_to_a_saved_tensor_is_found(run, saver, tensor, writer, line, save, tmp_path):
    options = tl.options.CaptureOptions(on_error="return")
    log = tl.trace(run, torch.ones(3), backward=torch.sum, options=options, save=save)
    lines = str(tl.load(log.save(tmp_path / "trace")).health).splitlines()
    assert lines[0].endswith(f"{writer} overwrote a tensor that {saver} had saved")
    assert f"saved {tensor} for" in lines[1]
    assert lines[3] == line


def test_a_step_between_two_backward_passes_is_found():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tl.record(model, options=tl.options.CaptureOptions(on_error="return")) as log:
        loss = model(torch.ones(1, 2)).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        loss.backward()
    lines = str(log.health).splitlines()
    assert "saved parameter 1.weight for" in lines[1]
    assert lines[3] == "optimizer.step()"
