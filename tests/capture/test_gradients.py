"""Adjoints of ops and parameters, against autograd on the same model or an out-of-place twin."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchlens_nb as tl


def ops_of(log, func):
    return [op for op in log.ops if op.func_name == func]


def assert_contributions_add_up(log):
    checked = [op for op in log.ops if op.record.grad]
    assert checked
    for op in checked:
        assert_close(sum(part.value for part in op.contributions), op.grad, msg=op.label)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))


def squared(output):
    return output.square().sum()


def test_matches_autograd_and_leaves_every_grad_alone():
    model, x = mlp(), torch.randn(2, 5, 3, requires_grad=True)
    model[0].weight.grad = before = torch.ones(4, 3)
    log = tl.trace(model, x, backward=squared)
    assert model[0].weight.grad is before
    assert_close(before, torch.ones(4, 3))
    assert model[2].weight.grad is None
    assert x.grad is None

    # The result of `linear` is a view here, and autograd bypasses a view that is written to.
    hidden = model[0](x)
    output = model[2](hidden.relu())
    expected = torch.autograd.grad(squared(output), [x, hidden, output, *model.parameters()])
    found = [log["input_1"], log["linear_1"], log["output_1"], *log.params.values()]
    for record, grad in zip(found, expected, strict=True):
        assert_close(record.grad, grad)
        assert not record.grad.requires_grad
    assert_contributions_add_up(log)


def test_plain_inputs_get_gradients_and_stay_plain():
    x, y = torch.tensor(2.0), torch.tensor(5.0)
    with torch.no_grad():
        log = tl.trace(lambda x, y: x.mul_(3) * y, x, y, backward=True)
    assert (log["input_1"].grad, log["input_2"].grad) == (15, 6)
    assert (x.item(), x.requires_grad, x.grad) == (6, False, None)


def test_inputs_can_be_left_untracked():
    def f(logit, weight):
        return nn.functional.binary_cross_entropy_with_logits(logit, torch.ones(1), weight)

    arguments = torch.zeros(1, requires_grad=True), torch.full((1,), 4.0)
    log = tl.trace(f, *arguments, backward=True)
    assert (log["input_1"].grad, log["input_2"].record.requires_grad) == (-2, False)
    assert "inputs have no gradients" in log.notices[0]
    options = tl.options.CaptureOptions(track_inputs=False)
    assert tl.trace(f, *arguments, backward=True, options=options)["input_1"].grad == -2


def test_an_input_that_is_a_view_and_is_written():
    x = (torch.arange(4.0, requires_grad=True) * 1)[1:3]
    log = tl.trace(lambda x: x.sum() + x.mul_(3).sum(), x, backward=True)
    assert log["input_1"].grad.tolist() == [4, 4]


def test_writes_through_views():
    def f(x):
        base = x * 2
        row = base[0]
        early = row.sum()
        corner = row[:1]
        corner.mul_(10)
        return early + (base * torch.tensor([[1.0, 2.0], [3.0, 4.0]])).sum() + 100 * row.sum()

    log = tl.trace(f, torch.ones(2, 2), backward=True)
    row, corner = ops_of(log, "getitem")
    base, written = ops_of(log, "mul")[:2]
    assert written.grad.tolist() == [101]
    assert corner.grad.tolist() == [1010]
    assert row.grad.tolist() == [1011, 101]
    assert base.grad.tolist() == [[1011, 103], [3, 4]]
    assert_contributions_add_up(log)


def test_an_op_that_returns_its_operand_gets_only_later_uses():
    def f(x):
        h = x * 1
        early = h * 3
        return (early + h.contiguous() * 5).sum()

    log = tl.trace(f, torch.ones(2), backward=True)
    assert log["mul_1"].grad.tolist() == [8, 8]
    assert log["contiguous_1"].grad.tolist() == [5, 5]
    assert_contributions_add_up(log)


class Blocks(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.block = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.4), nn.Tanh())
        self.reentrant = reentrant

    def step(self, x):
        return x + self.block(x)

    def forward(self, x):
        for _ in range(2):
            plain = self.reentrant is None
            x = self.step(x) if plain else checkpoint(self.step, x, use_reentrant=self.reentrant)
        return x.mul_(2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["trace", "record"])
def test_checkpointing_changes_no_adjoint(reentrant, how):
    x = torch.randn(4, 3, requires_grad=True)
    plain = tl.trace(Blocks(None), x, backward=squared)
    model = Blocks(reentrant)
    if how == "trace":
        log = tl.trace(model, x, backward=squared)
        assert x.grad is None
        assert all(param.grad is None for param in model.parameters())
    else:
        with tl.record(model) as log:
            squared(model(x)).backward()
    for func in ("linear", "dropout", "tanh", "add"):
        for op, twin in zip(ops_of(log, func), ops_of(plain, func), strict=True):
            assert_close(op.grad, twin.grad, msg=op.label)
    assert_close(log["block.0.weight"].grad, plain["block.0.weight"].grad)
    assert_contributions_add_up(log)
    assert not log.notices


def test_no_grad_inside_a_reentrant_checkpoint_is_owned_up_to():
    def normalise(x):
        with torch.no_grad():
            scale = x.max()
        return x / scale

    x = torch.tensor([1.0, 2.0])
    log = tl.trace(lambda x: checkpoint(normalise, x, use_reentrant=True), x, backward=torch.sum)
    assert log["input_1"].grad.tolist() == [0.5, 0.5]
    assert "not reliable" in log.notices[0]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(-7)


def test_a_custom_function_keeps_its_own_backward():
    log = tl.trace(lambda x: (Reverse.apply(x) * 2 + x).sum(), torch.ones(1), backward=True)
    assert log["round_1"].grad.item() == 2
    parts = [(part.kind, part.value.item()) for part in log["input_1"].contributions]
    assert parts == [("custom", -14), ("flow", 1)]


@pytest.mark.parametrize("where", [tl.module("0"), tl.label("linear_1")], ids=repr)
def test_an_intervention_is_part_of_the_chain(where):
    model, x = mlp(), torch.randn(5, 3, requires_grad=True)
    log = tl.trace(model, x, backward=squared, intervene=tl.when(where, tl.scale(3)))
    hidden = model[0](x) * 3
    expected = torch.autograd.grad(squared(model[2](hidden.relu())), [x, hidden])
    assert_close([log["input_1"].grad, log["linear_1"].grad], list(expected))
    assert_contributions_add_up(log)


def test_record_observes_backward_and_keeps_it_through_the_step():
    model, batches = mlp(), torch.randn(2, 5, 3)
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tl.record(model) as log:
        for batch in batches:
            squared(model(batch)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    for batch in batches:
        squared(twin(batch)).backward()
    for address, param in twin.named_parameters():
        assert_close(log[address].grad, param.grad)
        assert_close(log[address].value, param.detach() - 0.1 * param.grad)


def test_record_observes_autograd_grad():
    x = torch.tensor(3.0, requires_grad=True)
    with tl.record() as log:
        h = x * 2
        [found] = torch.autograd.grad(h.square(), h)
        found.zero_()
    assert log["mul_1"].grad == 12


def test_a_leaf_made_inside_the_model():
    log = tl.trace(lambda x: x.detach().requires_grad_() * x, torch.tensor(3.0), backward=True)
    assert (log["detach_1"].grad, log["input_1"].grad) == (3, 3)


def test_sparse_gradients():
    table = nn.Embedding(5, 2, sparse=True)
    log = tl.trace(table, torch.tensor([1, 1]), backward=lambda rows: rows.sum())
    assert log["weight"].grad.to_dense()[1].tolist() == [2, 2]
    assert log.recording.document.params[0].grad.norm == pytest.approx(8**0.5)


def test_no_hook_outlives_the_capture():
    model = mlp()
    tl.trace(model, torch.randn(3), backward=squared)
    with pytest.raises(ZeroDivisionError):
        tl.trace(lambda x: (model(x), 1 / 0), torch.randn(3), backward=squared)
    assert not any(param._backward_hooks for param in model.parameters())


def test_a_missing_gradient_says_how_to_get_it():
    x = torch.ones(2)
    with pytest.raises(tl.TorchLensError, match="backward=True"):
        _ = tl.trace(torch.sin, x)["sin_1"].grad
    with pytest.raises(tl.TorchLensError, match="backward=True"):
        _ = tl.trace(torch.sin, x)["sin_1"].contributions
    log = tl.trace(lambda x: (x.sin() * x.detach()).sum(), x, backward=True, save=tl.func("mul"))
    assert log["mul_1"].grad.tolist() == [1, 1]
    with pytest.raises(tl.TorchLensError, match="save="):
        _ = log["sin_1"].grad
    with pytest.raises(tl.TorchLensError, match="detach, no_grad"):
        _ = log["detach_1"].grad
    with pytest.raises(tl.TorchLensError, match="no gradient"):
        tl.trace(lambda x: x.detach().sum(), x, backward=True)


@pytest.mark.filterwarnings("error")
def test_saving_a_watched_tensor_does_not_warn(tmp_path):
    model = nn.Linear(2, 2)
    with tl.record(model):
        y = model(torch.ones(2))
        torch.save(y, tmp_path / "y.pt")
    assert torch.load(tmp_path / "y.pt").equal(y)
