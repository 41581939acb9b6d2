"""`no_gradient` and `not_updated`: weights that do not learn, by mistake and on purpose."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl
from tests.rules.silent_bugs import Net, codes, mlp, only, step

X = torch.linspace(-1, 1, 32).view(8, 4).sin()


def two_parts(between):
    return Net(lambda m, x: m.head(between(m.body, x)), body=mlp(4, 4, 4), head=nn.Linear(4, 1))


def without_grad(body, x):
    with torch.no_grad():
        return body(x)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("between", "cause", "func"),
    [
        (lambda body, x: body(x).detach(), "detach", "detach"),
        (lambda body, x: body(x).detach().tanh() * 2 + x, "detach", "detach"),
        (lambda body, x: body(x).data, ".data", "data"),
        (lambda body, x: torch.tensor(body(x)), "torch.tensor", "tensor"),
        (lambda body, x: torch.from_numpy(body(x).detach().numpy() * 2), "detach", "detach"),
        (lambda body, x: F.one_hot(body(x).argmax(1), 4).float(), "argmax", "argmax"),
        (lambda body, x: (body(x) > 0).float(), "gt", "gt"),
        (lambda body, x: body(x).round() + 1, "round", "round"),
        (lambda body, x: body(x).detach().requires_grad_(), "detach", "detach"),
        (lambda body, x: torch.tensor(body(x), requires_grad=True), "torch.tensor", "tensor"),
        (lambda body, x: body(x).sigmoid().bernoulli(), "bernoulli", "bernoulli"),
        (without_grad, "no_grad", "linear"),
        (lambda body, x: torch.inference_mode()(body)(x).clone(), "no_grad", "linear"),
        (lambda body, x: checkpoint(body, x, use_reentrant=True), "a reentrant", "linear"),
    ],
)
@pytest.mark.parametrize("recorded", [False, True])
def test_the_cut_is_named(between, cause, func, recorded):
    model = two_parts(between)
    if recorded:
        log = step(model, torch.optim.SGD(model.parameters(), 0.1), X)
    else:
        log = tl.trace(model, X, backward=torch.sum)
    finding = only(log, "no_gradient")
    assert f"reaches body.*, because {cause}" in str(finding)
    assert finding.op.func_name == func
    assert finding.params == ("body.0.weight", "body.0.bias", "body.2.weight", "body.2.bias")


@pytest.mark.parametrize(
    "between",
    [
        lambda body, x: x,
        lambda body, x: (body(x), x)[1],
        lambda body, x: (y := body(x)) + (y.round() - y).detach(),
        lambda body, x: (y := body(x)) - y.detach().amax(),
        lambda body, x: x + torch.zeros_like(body(x)),
        lambda body, x: x.type_as(body(x)),
        lambda body, x: body.requires_grad_(False)(x).detach(),
        lambda body, x: checkpoint(body, x, use_reentrant=False),
        lambda body, x: checkpoint(body, x.clone().requires_grad_(), use_reentrant=True),
        lambda body, x: body(x) * 0,
    ],
)
def test_weights_that_are_unused_frozen_or_reached_another_way(between):
    model = two_parts(between)
    # A trace describes the parameters as it finds them.
    model(X)
    assert codes(tl.trace(model, X, backward=torch.sum)) == []


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        (lambda y: torch.tensor(y.sum().item(), requires_grad=True), "made from a new tensor"),
        (lambda y: nn.Parameter(y).sum(), "made from a new tensor"),
        (lambda y: y.softmax(1).sum(), "becomes 0 at softmax"),
        (lambda y: ((y - 9).relu() - 1).square().mean(), "becomes 0 at relu"),
        (lambda y: (y - 9).relu().mean(), None),
    ],
)
def test_no_weight_gets_a_gradient(loss, why):
    model = mlp(4, 4, 1)
    with tl.record(model) as log:
        loss(model(X)).backward()
    assert why in str(only(log, "no_gradient")) if why else codes(log) == []


def test_a_step_without_a_backward_pass():
    model = mlp(4, 4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tl.record(model) as log:
        model(X).sum()
        optimizer.step()
    assert "no backward pass ran" in str(only(log, "not_updated"))


def test_a_network_that_is_part_of_the_loss():
    model, judge = mlp(4, 4), mlp(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for training, expected in [(False, []), (True, ["not_updated"])]:
        with tl.record(model) as log:
            judge.train(training)(model(X)).sum().backward()
            optimizer.step()
        assert codes(log) == expected


def test_a_teacher_is_meant_to_get_none():
    def distil(m, x):
        return F.mse_loss(m.student(x), without_grad(m.teacher, x))

    model = Net(distil, student=mlp(4, 4), teacher=mlp(4, 4))
    assert codes(tl.trace(model, X, backward=True)) == []


def test_a_gradient_for_the_input_alone():
    model, x = mlp(4, 4, 1), X.clone().requires_grad_()
    with tl.record(model) as log:
        torch.autograd.grad(model(x).sum(), x)
    assert codes(log) == []


def test_either_half_of_a_gan_step():
    generator, critic = mlp(4, 4), mlp(4, 1)
    first, second = (torch.optim.Adam(part.parameters()) for part in (generator, critic))
    with tl.record(generator, critic) as critic_step:
        critic(generator(X).detach()).mean().backward()
        second.step()
    with tl.record(generator, critic) as generator_step:
        critic(generator(X)).mean().backward()
        first.step()
    assert codes(critic_step) == codes(generator_step) == []
    del second
    gc.collect()
    with tl.record(generator, critic) as forgotten:
        critic(generator(X)).mean().backward()
        first.step()
    assert only(forgotten, "not_updated").params == ("Sequential_2.0.weight", "Sequential_2.0.bias")


@pytest.mark.parametrize("save", ["all", "none"])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_that_lacks_weights(save, options):
    model = two_parts(lambda body, x: body(x))
    replaced = torch.optim.AdamW(model.parameters(), **options)
    assert codes(step(model, replaced, X, save=save)) == []
    log = step(model, torch.optim.AdamW(model.head.parameters(), **options), X, save=save)
    finding = only(log, "not_updated")
    assert (finding.module, finding.op, finding.numbers["weights"]) == ("body", None, 40)
    assert "does not hold them" in str(finding)


def test_an_optimizer_of_another_copy():
    model = mlp(4, 4, 1)
    log = step(model, torch.optim.SGD(copy.deepcopy(model).parameters(), 0.1), X)
    assert len(only(log, "not_updated").params) == 4


def test_a_traced_step_function():
    model = mlp(4, 4, 1)
    optimizer = torch.optim.SGD(model[2].parameters(), 0.1)
    log = tl.trace(lambda x: (model(x).sum().backward(), optimizer.step()), X)
    assert only(log, "not_updated").module == "Sequential.0"


@pytest.mark.parametrize(
    ("dtype", "rate", "why"),
    [
        (torch.bfloat16, 1e-5, "rounded away in bfloat16"),
        (torch.float32, 1e-12, "rounded away in float32"),
        (torch.float32, 0, "learning rate is 0"),
        (torch.bfloat16, 0.05, None),
        (torch.float32, 1e-5, None),
    ],
)
def test_an_update_that_is_too_small(dtype, rate, why):
    model = mlp(4, 16, 1).to(dtype)
    log = step(model, torch.optim.Adam(model.parameters(), rate), X.to(dtype))
    assert why in str(only(log, "not_updated")) if why else codes(log) == []


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_cleared_before_the_step(set_to_none):
    model = mlp(4, 4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    with tl.record(model) as log:
        model(X).sum().backward()
        optimizer.zero_grad(set_to_none)
        optimizer.step()
    assert "cleared" in str(only(log, "not_updated"))


def test_steps_that_are_meant_to_leave_weights():
    model = mlp(4, 4, 1)
    warming = torch.optim.SGD(model.parameters(), 0.1)
    torch.optim.lr_scheduler.LambdaLR(warming, lambda count: count / 100)
    assert codes(step(model, warming, X)) == []
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}]
    assert codes(step(model, torch.optim.SGD(groups, 0.1), X)) == []
    with tl.record(model) as accumulating:
        model(X).sum().backward()
    assert codes(accumulating) == []
    assert "not_updated (no optimizer step)" in accumulating.findings.not_checked


def test_a_branch_behind_a_layer_scale():
    model = Net(lambda m, x: m.head(x + 1e-7 * m.body(x)), body=mlp(4, 64, 4), head=mlp(4, 1))
    assert codes(step(model, torch.optim.SGD(model.parameters(), 1e-3), X)) == []


def test_other_ways_to_update():
    model = mlp(4, 4, 1)
    masters = [weight.detach().clone() for weight in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.1)
    with tl.record(model) as through_copies:
        model(X).sum().backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1)

    def closure():
        optimizer.zero_grad()
        (loss := model(X).square().mean()).backward()
        return loss

    with tl.record(model) as with_closure:
        optimizer.step(closure)
    assert codes(through_copies) == codes(with_closure) == []


@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_of_which_few_rows_learn(sparse):
    table = nn.Embedding(20_000, 4, sparse=sparse)
    assert codes(step(table, torch.optim.SGD(table.parameters(), 0.1), torch.tensor([7]))) == []
