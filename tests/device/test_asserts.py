"""An operand that would trip an assert in a kernel is found before the kernel is launched."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from torchlens_nb.capture.devices.asserts import valid_ranges
from torchlens_nb.observe.observer import Listener, Observer

# Each is given a tensor of shape [3, 4] and two indices.
CALLS = {
    "embedding": lambda x, at: F.embedding(at, x),
    "torch.embedding": lambda x, at: torch.embedding(x, at),
    "embedding_bag": lambda x, at: F.embedding_bag(at[None], x),
    "cross_entropy": lambda x, at: F.cross_entropy(x[:2], at),
    "ignored label": lambda x, at: F.cross_entropy(x[:2], target=at, ignore_index=4),
    "nll_loss": lambda x, at: F.nll_loss(x[None], at.repeat(2)[None]),
    "one_hot": lambda x, at: F.one_hot(at, 4),
    "gather": lambda x, at: x.gather(-1, at[None]),
    "index_select": lambda x, at: torch.index_select(x, dim=0, index=at),
    "index_add_": lambda x, at: x.index_add_(1, at, x[:, :2].clone()),
    "index_fill": lambda x, at: x.index_fill(0, at, 1),
    "scatter": lambda x, at: x.scatter(1, at[None], 1.0),
    "take": lambda x, at: x.take(at * 3),
    "subscript": lambda x, at: x[at],
    "after an ellipsis": lambda x, at: x[None, ..., at],
    "after a mask": lambda x, at: x[x[:, 0] < 0.2, None, at[1:]],
    "on the cpu": lambda x, at: x[:, at.cpu()],
    "list": lambda x, at: x[at.tolist()],
    "array": lambda x, at: x[1, np.array(at.tolist())],
    "assignment": lambda x, at: x.__setitem__((0, at), 1),
    "index_put": lambda x, at: x.index_put((at, at), x[0, 0]),
    "input of bce": lambda x, at: F.binary_cross_entropy(at.float().sqrt() / 2, x[0, :2]),
    "target of bce": lambda x, at: F.binary_cross_entropy(x[0, :2], at / 3),
    "multinomial": lambda x, at: torch.multinomial(at.float().sqrt() + 1, 1),
}


class Predicting(Listener):
    def __init__(self):
        self.errors = []

    def call_starting(self, call):
        for valid in valid_ranges(call.function.name, call.args, call.kwargs):
            self.errors.append(valid.error_for(*valid.extremes().tolist()))


def operands(index, device):
    return (torch.arange(12.0).view(3, 4) / 12).to(device), torch.tensor([0, index]).to(device)


def fails_on_cpu(call, index):
    try:
        call(*operands(index, "cpu"))
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize("name", CALLS)
def test_exactly_the_calls_that_the_cpu_refuses_are_predicted(device, stand_in, name):
    outcomes = set()
    for index in (-100, -5, -4, -3, -1, 0, 2, 3, 4, 5):
        stand_in.reset()
        with Observer([listener := Predicting()]):
            try:
                CALLS[name](*operands(index, device))
            except RuntimeError:
                assert stand_in.has_asserted
        outcomes.add(fails := fails_on_cpu(CALLS[name], index))
        assert any(listener.errors) == fails, index
    assert outcomes == {True, False}


def test_measuring_waits_for_nothing(device, stand_in):
    x, at = operands(7, device)
    (valid,) = valid_ranges("cross_entropy", (x[:2], at), {})
    extremes = valid.extremes()
    assert stand_in.host_reads == 0
    error = valid.error_for(*extremes.tolist())
    assert repr(error) == "IndexError('index 7 is out of range: there are 4 classes')"


def test_calls_that_cannot_assert_have_no_ranges(device):
    x, at = operands(7, device)
    assert valid_ranges("embedding", (at.cpu(), x.cpu()), {}) == []
    assert valid_ranges("embedding", (at[:0], x), {}) == []
    assert valid_ranges("getitem", (x, (slice(None), 9)), {}) == []
    # The shapes are at fault, which torch says itself.
    assert valid_ranges("cross_entropy", (x, at), {}) == []
    assert valid_ranges("gather", (x, 5, at), {}) == []
