"""What the checks cost an accelerator, and that putting them off changes no answer."""

import math

import pytest
import torch
from torch import nn

import torchlens_nb as tl


@pytest.mark.parametrize("save", ["all", "none"])
@pytest.mark.parametrize("size", [4, 128])
def test_a_later_write_to_an_operand_does_not_change_the_cause(device, save, size):
    def run(x):
        hidden = x * 1
        roots = hidden.T.sqrt()
        hidden[:2].relu_()
        hidden.abs_()
        return roots.sum() + hidden.sum()

    x = torch.arange(size * size).view(size, size) - 3.0
    on_cpu, on_device = (str(tl.trace(run, x.to(it), save=save).health) for it in ("cpu", device))
    assert on_device == on_cpu
    assert "square root of a negative number" in on_device


@pytest.mark.parametrize("save", ["all", "none"])
@pytest.mark.parametrize("cells", [[0, 0], [3, 4], [3e-30, 4e-30], [3e30, 4e30], [math.nan, 2]])
def test_a_gradient_has_the_size_that_it_has_on_the_cpu(device, save, cells):
    weights = torch.tensor(cells, dtype=torch.float32).repeat(1 << 17)
    log = tl.trace(
        torch.clone,
        torch.ones_like(weights).to(device),
        save=save,
        backward=lambda y: y @ weights.to(device),
    )
    finite = weights[weights.isfinite()].double()
    grad = log.recording.document.ops[0].grad
    assert grad.norm == pytest.approx(finite.norm().item(), rel=1e-3, abs=0)
    assert grad.nonfinite == len(weights) - len(finite)


@pytest.mark.parametrize("scale", [1, math.nan])
def test_measuring_a_gradient_takes_little_memory(device, stand_in, scale):
    layer = nn.Linear(16, 4096).to(device, torch.bfloat16)
    x, weights = (torch.randn(shape).to(device, torch.bfloat16) for shape in ((512, 16), 4096))

    def loss(y):
        total = (y @ weights).sum()
        total.register_hook(lambda grad: grad * scale)
        return total

    stand_in.reset()
    before = stand_in.allocated
    tl.trace(layer, x, save="none", backward=loss)
    assert stand_in.peak - before <= 2.5 * 512 * 4096 * 2


@pytest.mark.parametrize("save", ["all", "none"])
def test_a_trace_with_gradients_launches_few_kernels(device, stand_in, save):
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(4)]
    model, x = nn.Sequential(*layers).to(device), torch.randn(4, 16, 32).to(device)
    stand_in.reset()
    model(x).sum().backward()
    plain = stand_in.kernels
    stand_in.reset()
    assert tl.trace(model, x, save=save, backward=torch.sum).health.ok
    assert stand_in.kernels <= 3 * plain
    assert stand_in.host_reads <= 6
