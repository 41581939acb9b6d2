"""In-place ops, views, and values that must stay as they were."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import torchlens_nb as tl
from tests.capture.helpers import Net, ancestors, labels

MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
WRITES = {
    "method": lambda h, y: h.mul_(y),
    "operator": lambda h, y: h.__imul__(y),
    "setitem": lambda h, y: h.__setitem__(slice(None), y),
    "out": lambda h, y: torch.neg(y, out=h),
    "view": lambda h, y: h.view(2, 2)[1].add_(y[0]),
    "data": lambda h, y: h.data.sub_(y),
    "set_data": lambda h, y: setattr(h, "data", y * 2),
    "foreach": lambda h, y: torch._foreach_add_([h], [y]),
    "aten": lambda h, y: torch.ops.aten.add_.Tensor(h, y),
    "inplace": lambda h, y: F.hardtanh(h.add_(y), inplace=True),
    "other_dtype": lambda h, y: h.view(torch.int32).copy_(y),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_keeps_the_old_value_and_makes_an_edge(write, mode):
    def run(x, y):
        h = x + 1
        write(h, y)
        return h * 1

    x, y = torch.arange(4.0), torch.full((4,), 7.0)
    with mode():
        log = tl.trace(run, x, y)
    assert torch.equal(log["add_1"].out, x + 1)
    assert torch.equal(log["output_1"].out, run(x, y))
    assert "input_2" in ancestors(log, "output_1")
    assert log.verify().ok


def test_a_write_reaches_only_the_views_that_it_overlaps():
    def run(x):
        left, right = (x * 1).chunk(2, dim=1)
        row = left[0]
        left.neg_()
        return right + 1, row + 1

    log = tl.trace(run, torch.randn(3, 4))
    assert list(log["add_1"].parents) == ["chunk_2_3"]
    assert list(log["add_2"].parents) == ["getitem_1_4", "neg_1_5"]


def test_what_is_returned_after_a_write_through_a_view_is_the_written_value():
    def run(self, x):
        h = x * 2
        h[0].zero_()
        return h

    assert tl.trace(Net(run), torch.ones(2))["output_1"].out.tolist() == [0, 2]
    log = tl.trace(nn.Sequential(Net(run)), torch.ones(2))
    assert log["0"].out.tolist() == [0, 2]
    assert log["mul_1"].out.tolist() == [2, 2]
    assert log.verify().ok


VIEWS = [torch.t, lambda t: t[1:], lambda t: t[:, ::2], lambda t: t[:1], torch.detach]
STEPS = [
    *VIEWS,
    torch.sin,
    lambda t: t.add_(1),
    lambda t: t.mul_(t.mean()),
    torch.Tensor.contiguous,
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 20)), max_size=12))
def test_any_mix_of_views_and_writes_is_recorded_as_it_happened(program):
    def run(x, seen=None):
        tensors = [x]
        for step, pick in program:
            tensors.append(step(tensors[pick % len(tensors)]))
            if seen is not None:
                seen.append(tensors[-1].clone())
        return tensors

    seen, x = [], torch.arange(24.0).view(6, 4)
    expected = run(x.clone(), seen)
    log = tl.trace(run, x)
    values = [op.out for op in log.ops if op.func_name not in ("input", "mean")]
    torch.testing.assert_close(values, seen + expected, rtol=0, atol=0, equal_nan=True)
    assert log.verify().ok


@pytest.mark.parametrize("mode", MODES)
def test_values_outlast_changes_to_inputs_outputs_and_caches(mode):
    def run(self, x):
        self.cache = self.fc(x.view(1, 2))
        return self.cache[0].exp()

    model, x = Net(run, fc=nn.Linear(2, 2)), torch.ones(2)
    with mode():
        log = tl.trace(model, x)
        before = [op.out.clone() for op in log.ops]
        for tensor in (x, log.output, model.cache):
            tensor.detach().zero_()
    torch.testing.assert_close([op.out for op in log.ops], before)
    assert log.verify().ok


def test_values_are_not_copied_until_they_must_be():
    addresses = []

    def run(x):
        h = x + 1
        with torch._C.DisableTorchFunction():
            addresses.append(h.data_ptr())
        return h * 2

    assert tl.trace(run, torch.ones(3))["add_1"].out.data_ptr() == addresses[0]


def test_writes_from_numpy_do_not_reach_saved_values():
    array = np.ones(2, dtype=np.float32)

    def run(x):
        h = x + torch.as_tensor(array)
        h.numpy()[:] = 9
        return h

    log = tl.trace(run, torch.ones(2))
    array[:] = 5
    assert log["add_1"].out.tolist() == [2, 2]
    assert log["as_tensor_1"].out.tolist() == [1, 1]


def test_a_value_written_unseen_is_marked_and_not_shown():
    def run(x):
        h = x + 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            h.zero_()
        return h * 2

    log = tl.trace(run, torch.ones(2))
    assert not log["add_1"].has_saved_activation
    with pytest.raises(tl.ValueUnavailableError, match="overwritten"):
        _ = log["add_1"].out


def test_a_weight_that_was_cast_and_cast_back_has_changed():
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(20)])
    log = tl.trace(model, torch.ones(4))
    assert not any(param.changed for param in log.params.values())
    for weight in model.parameters():
        weight.data = weight.data.half()
        weight.data = weight.data.float()
    assert all(param.changed for param in log.params.values())


def test_a_training_step_replays_with_the_weights_that_it_had():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    before = model[0].weight.clone()
    for make in (
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        lambda p: torch.optim.AdamW(p, foreach=True),
        lambda p: torch.optim.Adam(p, fused=True),
    ):
        optimiser = make(model.parameters())
        with tl.record(model) as log:
            for _ in range(2):
                model.train()(torch.randn(4, 3)).square().sum().backward()
                optimiser.step()
                optimiser.zero_grad(set_to_none=False)
            model.eval()(torch.randn(4, 3))
        proof = log.verify()
        assert proof.ok, proof.mismatches
        assert log.outcome == "complete"
        assert log["0"].num_passes == 3
        assert log.params["0.weight"].changed
    assert not torch.equal(model[0].weight, before)


def test_a_block_labels_its_own_lines_apart_and_names_its_inputs():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with tl.record(model) as log:
        y = model(input=x)
        y * y * 2
    assert labels(log) == ["input_1", "linear_1_1", "mul_1_2", "mul_2_3", "output_1"]
    assert log.recording.document.ops[0].name == "input"
    assert log.output is y


def test_a_parameter_whose_memory_was_freed_is_not_read():
    model = nn.Linear(3, 3)
    log = tl.trace(model, torch.ones(3))
    model.weight.untyped_storage().resize_(0)
    assert log.verify().skip_reasons == {"without saved values": 1}
    with pytest.raises(tl.ValueUnavailableError, match="overwritten"):
        log["weight"].stats()
