import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl
from torchlens_nb.analysis.propagate import CannotPropagateError, propagate
from torchlens_nb.analysis.replay import replay_wider


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)

    def forward(self, x):
        h = F.dropout(self.norm(self.first(x)), 0.3).clone()
        left, right = h.chunk(2, -1)
        h[:, :2] += (left * right).sum(-1, keepdim=True).float().to(h.dtype)
        return self.last(h.view(-1, 6))


def traced(model, *args, **options):
    torch.manual_seed(1)
    return tl.trace(model, *args, **options).recording


def output(recording):
    return recording.slot("op", len(recording.document.ops) - 1).get()


def find(recording, func):
    return next(op.index for op in recording.document.ops if op.func == func)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Net()


@pytest.mark.parametrize("autocast", [False, True])
def test_another_input_gives_what_the_model_would_and_changes_nothing(model, autocast):
    x, other = torch.randn(2, 5, 4)
    with torch.autocast("cpu", enabled=autocast):
        expected, recording = traced(copy.deepcopy(model), other), traced(model, x)
    before, state = output(recording).clone(), copy.deepcopy(model.state_dict())
    random = torch.get_rng_state()
    assert output(propagate(recording, {0: other})).equal(output(expected))
    assert output(recording).equal(before)
    assert torch.get_rng_state().equal(random)
    assert all(value.equal(state[name]) for name, value in model.state_dict().items())


def test_another_weight_is_followed_too(model):
    x, changed = torch.randn(5, 4), copy.deepcopy(model)
    nn.init.ones_(changed.first.bias)
    recording = traced(model.eval(), x)
    bias = next(at for at, p in enumerate(recording.document.params) if p.address == "first.bias")
    result = propagate(recording, {}, params={bias: torch.ones(6)})
    assert output(result).equal(output(traced(changed.eval(), x)))


def test_only_and_until_limit_the_work(model):
    recording, other = traced(model, torch.randn(5, 4)), torch.randn(5, 4)
    linear, last = find(recording, "linear"), len(recording.document.ops) - 1
    early = propagate(recording, {0: other}, until=linear)
    assert early.changed == {0, linear}
    assert early.slot("op", last).missing
    lean = propagate(recording, {0: other}, only=[last])
    assert lean.slot("op", linear).missing
    assert output(lean).equal(output(propagate(recording, {0: other})))


def test_a_wider_float_removes_the_rounding(model):
    model, x = model.bfloat16(), torch.randn(5, 4).bfloat16()
    wide_model = copy.deepcopy(model).double()
    recording = traced(model, x)
    everything = range(len(recording.document.ops))
    wide = propagate(recording, {}, recompute=everything, dtype=torch.float64)
    exact = output(traced(wide_model, x.double()))
    assert not wide.rounded
    # The reference keeps the model's cast to float32.
    assert output(wide).allclose(exact, 1e-6, 1e-6)
    assert not output(recording).double().allclose(exact, 1e-4, 1e-4)


def test_random_numbers_stay_the_same_in_a_wider_float():
    recording = traced(lambda x: x + torch.randn_like(x), torch.zeros(64))
    wide = propagate(recording, {0: torch.zeros(64)}, dtype=torch.float64)
    assert output(wide).equal(output(recording).double())
    assert wide.rounded == {find(recording, "randn_like")}


def test_one_op_replays_wider():
    recording = traced(lambda x: x.exp(), torch.tensor([12.0]).half())
    op = recording.document.ops[1]
    assert replay_wider(recording, op).item() == pytest.approx(162754.7914)


def test_unsaved_operands_are_computed_again():
    def model(x, y):
        return x.sin() * y.cos()

    x, y, other = torch.randn(3, 4)
    recording = traced(model, x, y)
    recording.slot("op", find(recording, "cos")).drop("unsaved")
    assert output(propagate(recording, {0: other})).equal(model(other, y))


def test_an_opaque_op_blocks_only_if_its_operands_change():
    recording = traced(lambda x: torch.vmap(torch.sin)(x.relu()), torch.tensor([-1.0, 1.0]))
    same = propagate(recording, {0: torch.tensor([-2.0, 1.0])})
    assert same.changed == {0}
    assert output(same).equal(output(recording))
    with pytest.raises(CannotPropagateError, match="could not see"):
        propagate(recording, {0: torch.ones(2)})
    lenient = propagate(recording, {0: torch.ones(2)}, strict=False)
    assert list(lenient.blocked) == [find(recording, "opaque")]
    assert lenient.slot("op", len(recording.document.ops) - 1).missing


def test_it_says_why_it_cannot(model, tmp_path):
    with pytest.raises(CannotPropagateError, match="shape depends"):
        propagate(traced(lambda x: x[x > 0], torch.ones(2)), {0: -torch.ones(2)})
    log = tl.trace(model, torch.randn(5, 4))
    log.save(tmp_path / "log.tlnb")
    with pytest.raises(CannotPropagateError, match="captured in this process"):
        propagate(tl.load(tmp_path / "log.tlnb").recording, {0: torch.ones(5, 4)})
    model.last.weight.detach().add_(1)
    with pytest.raises(CannotPropagateError, match=r"last\.weight has changed"):
        propagate(log.recording, {0: torch.randn(5, 4)})
    with pytest.raises(tl.UsageError, match="has shape"):
        propagate(log.recording, {0: torch.ones(4)})


def test_a_changed_value_that_python_read_is_not_passed_over():
    recording = traced(lambda x: x.sin() if x.sum() > 0 else x.cos(), torch.ones(2))
    assert output(propagate(recording, {0: torch.full((2,), 2.0)}))[0] == torch.tensor(2.0).sin()
    with pytest.raises(CannotPropagateError, match="Python read gt"):
        propagate(recording, {0: -torch.ones(2)})
    assert propagate(recording, {0: -torch.ones(2)}, strict=False).misread == {2}
