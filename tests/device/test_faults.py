"""What goes wrong only on an accelerator, and how a trace comes through it."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchlens_nb as tl

RETURN = tl.options.CaptureOptions(on_error="return")


def codes(log):
    return [notice.code for notice in log.recording.document.notices]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, at: F.embedding(at, x),
        lambda x, at: F.cross_entropy(x, at),
        lambda x, at: x[:, at],
        lambda x, at: F.binary_cross_entropy((x - 2).sqrt(), x),
    ],
)
def test_a_bad_operand_is_explained_as_on_the_cpu_and_the_device_lives(device, call):
    def health(device):
        x, at = torch.ones(2, 3, device=device), torch.tensor([0, 7], device=device)
        log = tl.trace(lambda x, at: call(x, at).exp().exp().exp().exp(), x, at, options=RETURN)
        assert (log.outcome, log["input_2"].out.tolist()) == ("failed", [0, 7])
        return str(log.health)

    assert health(device) == health("cpu")


def test_a_model_that_samples_from_nan_is_stopped_before_the_kernel(device):
    x = torch.tensor([[1.0, -1.0]], device=device)
    with pytest.raises(RuntimeError, match=r"should be finite.* is nan") as caught:
        tl.trace(lambda x: torch.multinomial(x.log().softmax(-1), 1), x)
    assert "NaN began at log_1" in str(caught.value.partial_log.health)


class Unseen(nn.Module):
    """A kernel asserts where no check of operands can know, in the forward or backward pass."""

    def __init__(self, stand_in, in_backward):
        super().__init__()
        self.kill = lambda *_: setattr(stand_in, "has_asserted", True)
        self.in_backward = in_backward

    def forward(self, x):
        x.register_hook(self.kill) if self.in_backward else self.kill()
        return x


@pytest.mark.parametrize("delay", [0, 1, 3, 9, 1000])
@pytest.mark.parametrize("in_backward", [False, True])
def test_every_way_out_survives_a_dead_device(device, stand_in, tmp_path, in_backward, delay):
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), Unseen(stand_in, in_backward), nn.Dropout()
    model = nn.Sequential(*layers, nn.Linear(4, 4), nn.ReLU(inplace=True)).to(device)
    x, stand_in.kernels_until_error = torch.ones(3, 4, device=device), delay
    options = tl.options.CaptureOptions(on_error="return", restore_state=True)
    log = tl.trace(model, x, backward=torch.sum, options=options)
    assert "device_lost" in codes(log)
    assert log.health.ok is not True
    assert log.outcome != "failed" or "may be innocent" in str(log.health).splitlines()[0]
    with pytest.raises(tl.ValueUnavailableError, match="killed the device"):
        _ = log["linear_1"].out
    assert "A kernel has killed" in str(log)
    log.to_dict(), log.verify(), list(log.findings), log["linear_1"].card(), log._repr_html_()
    tl.export.html(log, tmp_path / "report.html")
    assert "device_lost" in codes(tl.load(log.save(tmp_path / "log.tl")))
    assert not nn.modules.module._global_forward_hooks
    assert not torch._C._len_torch_function_stack()


def test_the_models_own_error_leaves_a_block_on_a_dead_device(device, stand_in):
    x = torch.ones(2, device=device)

    def run():
        with tl.record():
            y = x.exp()
            torch._assert_async(y.sum() < 0)
            y.cpu()

    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        run()
    assert caught.value.__context__ is None
    assert "device_lost" in codes(caught.value.partial_log)


def kernel(x, cells=None):
    """It copies the first cells, and is given addresses as a Triton kernel is."""
    out = torch.empty_like(x)
    ctypes.memmove(out.view(-1).data_ptr(), x.data_ptr(), 4 * (cells or x.numel()))
    return out


def test_a_kernel_from_outside_fills_dirty_memory(device, stand_in):
    x = torch.rand(4, 4, device=device)
    log = tl.trace(lambda x: kernel(x.sin()).cos(), x)
    assert (log.health.ok, log.verify().ok) == (True, True)
    assert log["sin_1"].label in log["opaque_1"].parents
    assert torch.equal(log["opaque_1"].out, x.sin().view(-1))
    with tl.record() as log:
        kernel(x, cells=4)
    assert log.health.ok


def test_a_nan_from_such_a_kernel_is_its_own(device, stand_in):
    nan = (ctypes.c_float * 2)(1, torch.nan)

    def faulty(x):
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), nan, 8)
        return out

    log = tl.trace(faulty, torch.ones(2, device=device))
    assert log.health.first_bad.label == "opaque_1_2"


def test_a_kernel_that_is_given_twins_of_its_tensors_as_by_tritons_interpreter(device, stand_in):
    def twin(x):
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    def run(x):
        out = torch.empty_like(x := x.sin())
        source, target = twin(x), twin(out)
        ctypes.memmove(target.data_ptr(), source.data_ptr(), x.nbytes)
        return out.cos()

    log = tl.trace(run, torch.rand(4, 4, device=device))
    assert log.health.ok
    assert log.verify().ok, log.verify()
    assert log["sin_1"].label in log["opaque_1"].parents


def test_an_extension_that_is_given_the_tensor_itself(device, stand_in):
    def run(x):
        out = torch.empty_like(x)
        with torch._C.DisableTorchFunction():
            ctypes.memset(out.data_ptr(), 0, out.nbytes)
        return out.cos()

    assert tl.trace(run, torch.ones(4096, device=device)).health.ok


def test_a_graph_gets_no_kernel_and_no_read_of_ours(device, stand_in):
    layer, counts = nn.Tanh(), []

    def run(x):
        x = x.exp()
        stand_in.is_capturing, before = True, stand_in.kernels
        for _ in range(300):
            layer(x).relu_()
        counts.append(stand_in.kernels - before)
        stand_in.is_capturing = False
        return x.sin()

    run(x := torch.ones(64, 64, device=device))
    log = tl.trace(run, x)
    assert counts[0] == counts[1]
    assert [op.func_name for op in log.ops] == ["input", "exp", "sin", "output"]
    assert (log.outcome, codes(log)) == ("partial", ["opaque"])
    stand_in.is_capturing = True
    with pytest.raises(tl.UsageError, match="CUDA graph"):
        tl.trace(layer, x)


def test_a_copy_from_mps_to_the_cpu(device, stand_in):
    x, stand_in.is_like_mps = torch.ones(4, device=device), True
    log = tl.trace(lambda x: (x * 2).to("cpu").sum(), x)
    assert (log.outcome, log.output.item(), log.health.ok) == ("complete", 8, True)


@pytest.mark.parametrize("is_like_mps", [False, True])
def test_values_are_given_up_when_the_device_is_full(device, stand_in, is_like_mps):
    model, x = nn.Sequential(*(nn.Tanh() for _ in range(30))), torch.ones(256, 256, device=device)
    stand_in.is_like_mps, stand_in.memory_limit = is_like_mps, stand_in.allocated + 12 * x.nbytes
    log = tl.trace(model, x, options=tl.options.CaptureOptions(max_saved_bytes=1 << 30))
    assert (log.health.ok, codes(log)) == (True, ["out_of_memory"])


class FourBit(nn.Module):
    """As the layers of bitsandbytes with `quant_storage=torch.bfloat16`."""

    def __init__(self, weight_knows):
        super().__init__()
        packed = torch.full((8,), 255, dtype=torch.uint8).view(torch.bfloat16)
        self.weight, self.quant_state = nn.Parameter(packed, requires_grad=False), object()
        if weight_knows:
            self.weight.quant_state = self.quant_state

    def forward(self, x):
        return x * (self.weight.t().contiguous().view(torch.uint8) & 15)


@pytest.mark.parametrize("weight_knows", [True, False])
def test_packed_bytes_are_no_nan(weight_knows):
    assert tl.trace(FourBit(weight_knows), torch.ones(8)).health.ok
    log = tl.trace(nn.Sequential(FourBit(weight_knows)), torch.ones(8) / 0)
    assert log.health.first_bad.label == "input_1"
