"""A trace is the same whether its results waited or were looked at one by one."""

import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net
from torchlens_nb.capture import backlog


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def write_to_a_view(s, x, other):
    x = x * 1
    x[0].zero_()
    return x


def write_through_numpy(s, x, other):
    made = x.detach() * 1
    result = made + x
    made.numpy()[:] = 7
    return result


STEPS = {
    "layer": lambda s, x, other: s.fc(x),
    "norm": lambda s, x, other: s.norm(x),
    "sum": lambda s, x, other: x + other,
    "view": lambda s, x, other: x.t(),
    "same tensor": lambda s, x, other: s.drop(x).contiguous(),
    "nan": lambda s, x, other: x.log(),
    "infinity": lambda s, x, other: x / (other - other),
    "mask": lambda s, x, other: x.masked_fill(other > 1, -torch.inf).softmax(0),
    "repair": lambda s, x, other: torch.where(x.isfinite(), x, 0),
    "in place": lambda s, x, other: (x * 1).relu_(),
    "write to a view": write_to_a_view,
    "numpy": write_through_numpy,
    "several results": lambda s, x, other: x.sort().values,
    "large": lambda s, x, other: x.repeat(20_000, 1, 1).mean(0),
    "custom function": lambda s, x, other: Doubles.apply(x),
    "subclass": lambda s, x, other: x + nn.Parameter(other.detach() * 2),
    "read": lambda s, x, other: x * (x[0, 0] > 0).item(),
}


def facts_of(steps, budget, max_ops):
    def run(s, x):
        values = [x]
        for name, other in steps:
            values.append(STEPS[name](s, values[-1], values[other % len(values)]))
        return s.fc(values[-1])

    torch.manual_seed(0)
    model = Net(run, fc=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), drop=nn.Dropout(0))
    options = tl.options.CaptureOptions(max_saved_bytes=budget)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backlog, "MAX_OPS", max_ops)
        log = tl.trace(model, torch.randn(4, 4), backward=lambda y: y.sum(), options=options)
    values = {
        (kind, index): slot.missing or slot.get().numpy().tobytes()
        for kind, slots in log.recording.values.items()
        for index, slot in slots.items()
    }
    return log.recording.document, values


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 20)), max_size=12),
    st.sampled_from([1 << 30, 1 << 30, 500]),
)
def test_waiting_changes_no_record_and_no_value(steps, budget):
    assert facts_of(steps, budget, backlog.MAX_OPS) == facts_of(steps, budget, 1)


def test_a_write_that_no_mode_sees_is_noticed_in_a_result_that_waits():
    def run(x):
        made = x + 1
        writer = threading.Thread(target=made.zero_)
        writer.start()
        writer.join()
        return x * 2

    with pytest.raises(tl.errors.ValueUnavailableError, match="overwritten"):
        tl.trace(run, torch.ones(2))["add_1"].out  # noqa: B018


@pytest.mark.parametrize(
    "how", [{"save": "none"}, {"options": tl.options.CaptureOptions(max_saved_bytes=10_000)}]
)
def test_a_small_result_does_not_hold_an_operand_that_is_not_kept(how):
    def run(x):
        large = x.repeat(100_000)
        memory, total = weakref.ref(large), large.sum()
        del large
        assert memory() is None
        return total

    assert tl.trace(run, torch.ones(1), **how).output == 100_000
