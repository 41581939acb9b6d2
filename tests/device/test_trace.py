"""On an accelerator, values stay there and the check does not stall it at every op."""

import math

import torch
from torch import nn
from torch.testing import assert_close

import torchlens_nb as tl


def test_values_stay_on_the_device_and_random_ops_replay(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.ReLU(inplace=True)).to(device)
    log = tl.trace(model, torch.randn(64, 64, device=device))
    assert {op.out.device.type for op in log.ops} == {device}
    assert (log.health.ok, log.verify().ok) == (True, True)


def test_the_device_is_seldom_read(device, stand_in):
    tl.trace(nn.Sequential(*(nn.Tanh() for _ in range(512))), torch.randn(64, 64, device=device))
    assert 1 <= stand_in.host_reads <= 5


def test_a_fault_is_kept_past_the_budget_and_spilled_values_replay(device, tmp_path):
    def run(x):
        return (x * 2).sqrt() + 1

    x = torch.randn(64, 64, device=device)
    log = tl.trace(run, x, options=tl.options.CaptureOptions(max_saved_bytes=0))
    assert log.health.first_bad.label == "sqrt_1_2"
    assert torch.equal(log["mul_1"].out, x * 2)
    log = tl.trace(run, x, options=tl.options.CaptureOptions(max_saved_bytes=0, spill_dir=tmp_path))
    assert log.verify().ok


def test_gradients_stay_on_the_device_and_a_bad_one_is_traced(device):
    x = torch.tensor([0.0, 4.0], device=device)
    log = tl.trace(lambda x: (x.sqrt() + x).sum(), x, backward=True)
    assert log.health.first_bad.func_name == "sqrt"
    assert_close(log["input_1"].grad, x.new_tensor([math.inf, 1.25]))
    assert_close(sum(part.value for part in log["input_1"].contributions), log["input_1"].grad)
