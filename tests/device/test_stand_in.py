"""The stand-in does what the other tests take for granted."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

ASSERT = "device-side assert"


def test_a_model_trains_as_on_the_cpu(device):
    def train(device):
        torch.manual_seed(0)
        layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.LayerNorm(6), nn.Flatten()
        model, x = nn.Sequential(*layers).to(device), torch.randn(5, 2, 8).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(x), torch.arange(5, device=device)).backward()
            optimizer.step()
        return model(x).cpu()

    torch.testing.assert_close(train(device), train("cpu"), atol=1e-2, rtol=1e-2)


def test_kernels_reads_and_bytes_are_counted(device, stand_in):
    before, x = stand_in.allocated, torch.ones(256).to(device)
    assert (stand_in.uploads, stand_in.allocated - before) == (1, 1024)
    torch._foreach_norm([x, x[1:], x.view(16, 16).T])
    assert (x.exp().sum().item(), stand_in.host_reads) == (pytest.approx(695.88, 1e-4), 1)
    assert stand_in.kernels == 3


def test_devices_do_not_mix(device, stand_in):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=f"{device}:0") + torch.ones(2, device=f"{device}:1")
    assert torch.ones(2, device=f"{device}:1").sum().device.index == 1


def test_backward_runs_on_another_thread(device):
    x, threads = torch.ones(1, device=device, requires_grad=True), []
    x.register_hook(lambda grad: threads.append(threading.current_thread()))
    x.exp().backward()
    assert threads[0] is not threading.current_thread()


def test_random_numbers_are_its_own(device):
    module, on_cpu = torch.get_device_module(device), torch.get_rng_state()
    state = module.get_rng_state(device)
    first = F.dropout(torch.ones(64, device=device))
    assert not first.equal(F.dropout(torch.ones(64, device=device)))
    module.set_rng_state(state, device)
    assert first.equal(F.dropout(torch.ones(64, device=device)))
    assert on_cpu.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    "call",
    [
        lambda x, at: F.embedding(at, x),
        lambda x, at: x[at],
        lambda x, at: x.gather(0, at[None]),
        lambda x, at: F.cross_entropy(x, at),
        lambda x, at: F.binary_cross_entropy(x * torch.nan, x),
        lambda x, at: torch.multinomial(x * torch.nan, 1),
    ],
)
def test_an_assert_is_late_and_lasts(device, stand_in, call):
    x, pinned = torch.ones(2, 2, device=device), torch.zeros(2, 2, pin_memory=True)
    stand_in.kernels_until_error = 9
    call(x, torch.tensor([0, 2]).to(device))
    pinned.copy_(x, non_blocking=True)
    assert not pinned.any()
    for later in (x.cpu, x.exp):
        with pytest.raises(RuntimeError, match=ASSERT):
            later()


def test_autocast_and_a_scaler(device):
    layer, scaler = nn.Linear(2, 2).to(device), torch.amp.GradScaler(device, init_scale=8)
    with torch.autocast(device, torch.float16):
        output = layer(torch.ones(2, device=device))
    scaler.scale(output.sum()).backward()
    scaler.step(torch.optim.SGD(layer.parameters()))
    assert (output.dtype, layer.bias.grad.tolist()) == (torch.float16, [1, 1])


def test_memory_is_dirty_and_may_run_out(device, stand_in):
    assert torch.empty(4, device=device).isnan().all()
    stand_in.memory_limit = stand_in.allocated + 100
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(100, device=device)


def test_a_graph_capture_allows_no_read(device, stand_in):
    stand_in.is_capturing = True
    with pytest.raises(RuntimeError, match="capturing"):
        torch.ones(1, device=device).item()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.double(),
        lambda x: x.to("cpu", torch.float64),
        lambda x: x.take(x.long()),
        lambda x: torch.accelerator.current_stream(x.device).synchronize(),
    ],
)
def test_what_mps_lacks(device, stand_in, call):
    x, stand_in.is_like_mps = torch.zeros(2, device=device), True
    with pytest.raises((TypeError, RuntimeError), match=r"MPS|synchronizing"):
        call(x)
