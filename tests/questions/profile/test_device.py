"""Time and memory on an accelerator, where the backward pass runs on threads of its own."""

import pytest
import torch
from torch import nn

import torchlens_nb as tl


def blocks(device):
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device)


def test_costs_are_those_of_the_device(device):
    log = tl.profile(blocks(device), torch.randn(1024, 64).to(device), backward=torch.sum)
    assert (log.notices, log.saved_for_backward_bytes) == ((), 2_359_296)
    assert (log.peak.in_backward, log.peak.gradient_bytes > 0) == (True, True)
    assert all(op.seconds > 0 and op.backward_seconds > 0 for op in log.find(tl.func("linear")))


def test_the_allocators_peak_is_read_and_never_reset(device):
    backend, x = torch.get_device_module(device), torch.ones(250).to(device)
    backend.reset_peak_memory_stats(device)
    assert tl.profile(lambda x: x.repeat(100), x).peak.allocator_bytes >= 100_000
    x.repeat(10_000)
    highest = backend.max_memory_allocated(device)
    assert tl.profile(torch.neg, x).peak.allocator_bytes is None
    assert backend.max_memory_allocated(device) == highest


def test_a_device_like_mps(device, stand_in):
    model, x = blocks(device), torch.randn(4, 64).to(device)
    expected = model(x)[:, 0].cpu().mean().item()
    stand_in.is_like_mps = True
    log = tl.profile(model, x)
    assert (log.notices, log.seconds > 0) == ((), True)
    sweep = tl.sweep(model, x, sites="1", action=tl.scale(2), metric=lambda y: y[:, 0], batch_dim=0)
    assert sweep.baseline == pytest.approx(expected)


def test_a_run_on_the_device_is_undone(device):
    model = nn.Sequential(nn.Embedding(1 << 17, 4, max_norm=0.1), nn.BatchNorm1d(4), nn.Dropout())
    model, ids = model.to(device), torch.arange(6).to(device)
    random_state = torch.get_device_module(device).get_rng_state

    def everything():
        return [it.cpu().clone() for it in (*model.state_dict().values(), random_state(device))]

    before = everything()
    assert not tl.check(model, ids).findings
    tl.sweep(model, ids, sites="1", action=tl.scale(2), metric=lambda y: y[:, 0])
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
