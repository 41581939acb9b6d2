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
