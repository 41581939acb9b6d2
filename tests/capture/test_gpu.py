"""On a GPU, values stay there and the check does not stall it at every op."""

import warnings

import pytest
import torch
from torch import nn

import torchlens_nb as tl
from torchlens_nb.capture.nonfinite.finite import WINDOW_OPS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def x():
    return torch.randn(64, 64, device="cuda")


def test_values_stay_on_the_device_and_random_ops_replay(x):
    log = tl.trace(nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.ReLU(inplace=True)).cuda(), x)
    assert all(op.out.is_cuda for op in log.ops)
    assert (log.health.ok, log.verify().ok) == (True, True)


def test_the_device_is_read_once_a_window(x):
    model = nn.Sequential(*(nn.Tanh() for _ in range(4 * WINDOW_OPS)))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tl.trace(model, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 1 <= sum("synchroniz" in str(warning.message) for warning in caught) <= 5


def test_a_fault_is_kept_past_the_budget_and_spilled_values_replay(x, tmp_path):
    def run(x):
        return (x * 2).sqrt() + 1

    log = tl.trace(run, x, options=tl.options.CaptureOptions(max_saved_bytes=0))
    assert log.health.first_bad.label == "sqrt_1_2"
    assert torch.equal(log["mul_1"].out, x * 2)
    log = tl.trace(run, x, options=tl.options.CaptureOptions(max_saved_bytes=0, spill_dir=tmp_path))
    assert log.verify().ok
