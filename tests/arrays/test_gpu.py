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

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

SIDE = 4096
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
        on_device = any(isinstance(arg, torch.Tensor) and arg.is_cuda for arg in args)
        if on_device and isinstance(result, torch.Tensor) and result.is_cpu:
            self.count += result.numel()
        return result


@pytest.mark.parametrize("layout", LAYOUTS)
def test_statistics_pooling_and_search_stay_on_the_device(layout):
    plain = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0)).relu()
    plain[3000, 3000] = math.nan
    host = cells_of(LAYOUTS[layout](plain))
    cells = cells_of(LAYOUTS[layout](plain.cuda()))
    box, overview = whole(plain.shape), (range(0, SIDE, 64),) * 2
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with HostCells() as moved:
        stats, pools = compute_stats(cells), cells.pool(overview)
        counts = histogram(cells, box, magnitude, stats, 64).counts
        assert find_first(cells, box, torch.isnan) == (3000, 3000)
    assert 0 < moved.count < plain.numel() // 100
    assert torch.cuda.max_memory_allocated() - before < 64 << 20
    expected = compute_stats(host)
    assert (stats.nan, stats.zeros, stats.max) == (1, expected.zeros, expected.max)
    assert (stats.mean, stats.std) == pytest.approx((expected.mean, expected.std), rel=1e-4)
    assert sum(counts) == plain.numel() - 1
    assert_close(pools, host.pool(overview), equal_nan=True)


def test_attention_is_reconstructed_on_the_device():
    q, k, v = torch.randn(3, 1, 4, 128, 32, device="cuda")
    log = tl.trace(F.scaled_dot_product_attention, q, k, v, is_causal=True)
    pattern = log["scaled_dot_product_attention_1"].attention_pattern()
    assert pattern.is_cuda
    assert_close(pattern @ v, log.output, atol=1e-3, rtol=1e-3)


def test_gradients_stay_on_the_device_and_a_bad_one_is_traced():
    x = torch.tensor([0.0, 4.0], device="cuda")
    log = tl.trace(lambda x: (x.sqrt() + x).sum(), x, backward=True)
    assert log.health.first_bad.func_name == "sqrt"
    assert_close(log["input_1"].grad, x.new_tensor([math.inf, 1.25]))
    assert_close(sum(part.value for part in log["input_1"].contributions), log["input_1"].grad)
