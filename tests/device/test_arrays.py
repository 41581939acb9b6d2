"""On an accelerator the work is done where the tensor lives, and only its results come back."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchlens_nb as tl
from torchlens_nb.arrays.cells import find_first, magnitude, whole
from torchlens_nb.arrays.layouts import cells_of
from torchlens_nb.arrays.stats import compute_stats, histogram

SIDE = 2048
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "bfloat16": lambda x: x.bfloat16(),
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
}


class HostCells(TorchDispatchMode):
    """Counts the cells of every CPU tensor that is made from one on the device."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        on_device = any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args)
        if on_device and isinstance(result, torch.Tensor) and result.is_cpu:
            self.count += result.numel()
        return result


@pytest.mark.parametrize("layout", LAYOUTS)
def test_statistics_pooling_and_search_stay_on_the_device(layout, device):
    if layout in ("coo", "csr") and device != "cuda":
        pytest.skip("needs a device with sparse kernels")
    plain = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0)).relu()
    plain[1500, 1500] = math.nan
    host = cells_of(LAYOUTS[layout](plain))
    cells = cells_of(LAYOUTS[layout](plain.to(device)))
    box, overview = whole(plain.shape), (range(0, SIDE, 64),) * 2
    memory = torch.get_device_module(device)
    if is_measured := hasattr(memory, "max_memory_allocated"):
        memory.reset_peak_memory_stats()
        before = memory.memory_allocated()
    with HostCells() as moved:
        stats, pools = compute_stats(cells), cells.pool(overview)
        counts = histogram(cells, box, magnitude, stats, 64).counts
        assert find_first(cells, box, torch.isnan) == (1500, 1500)
    assert 0 < moved.count < plain.numel() // 100
    assert not is_measured or memory.max_memory_allocated() - before < 64 << 20
    expected = compute_stats(host)
    assert (stats.nan, stats.zeros, stats.max) == (1, expected.zeros, expected.max)
    assert (stats.mean, stats.std) == pytest.approx((expected.mean, expected.std), rel=1e-4)
    assert sum(counts) == plain.numel() - 1
    assert_close(pools, host.pool(overview), equal_nan=True)


def test_attention_is_reconstructed_on_the_device(device):
    q, k, v = torch.randn(3, 1, 4, 128, 32, device=device)
    log = tl.trace(F.scaled_dot_product_attention, q, k, v, is_causal=True)
    pattern = log["scaled_dot_product_attention_1"].attention_pattern()
    assert pattern.device.type == device
    assert_close(pattern @ v, log.output, atol=1e-3, rtol=1e-3)
