"""Time and memory on an accelerator, where the backward pass runs on threads of its own."""

import pytest
import torch
from torch import nn

import torchlens_nb as tl


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_costs_are_those_of_the_device():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).cuda()
    log = tl.profile(model, torch.randn(1024, 64, device="cuda"), backward=torch.sum)
    assert (log.notices, log.saved_for_backward_bytes) == ((), 2_359_296)
    assert (log.peak.in_backward, log.peak.gradient_bytes > 0) == (True, True)
    assert all(op.seconds > 0 and op.backward_seconds > 0 for op in log.find(tl.func("linear")))
    assert log.peak.allocator_bytes >= log.peak_bytes


def test_the_allocators_own_peak_is_given_where_it_keeps_one(monkeypatch, tmp_path):
    allocator = {"now": 500, "peak": 9000}

    def model(x):
        allocator["peak"] = max(allocator["peak"], allocator["now"] + 3000)
        return x + 1

    assert tl.profile(model, torch.ones(250)).peak.allocator_bytes is None
    statistics = {
        "memory_allocated": lambda device: allocator["now"],
        "max_memory_allocated": lambda device: allocator["peak"],
        "reset_peak_memory_stats": lambda device: allocator.update(peak=allocator["now"]),
    }
    for name, function in statistics.items():
        monkeypatch.setattr(torch.cpu, name, function, raising=False)
    log = tl.load(tl.profile(model, torch.ones(250)).save(tmp_path / "profile.tl"))
    assert (log.peak_bytes, log.peak.allocator_bytes) == (1000, 3000)
    assert "3 kB at its own peak" in str(log)
