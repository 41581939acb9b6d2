import math

import pytest
import torch

from tests.arrays.zoo import ZOO, as_numbers
from torchlens_nb.arrays.cells import magnitude, whole
from torchlens_nb.arrays.layouts import cells_of
from torchlens_nb.arrays.stats import STATS_GATE, cheap_stats, compute_stats, histogram, stats_of
from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.records.values import Slot


@pytest.mark.parametrize("name", ZOO)
def test_every_dtype_and_layout_agrees_with_torch(name, small_chunks):
    tensor, plain = ZOO[name]
    numbers, stats = as_numbers(plain), compute_stats(tensor)
    std = numbers.std() if numbers.numel() > 1 else 0
    expected = [float(value) for value in (numbers.min(), numbers.max(), numbers.mean(), std)]
    assert [stats.min, stats.max, stats.mean, stats.std] == pytest.approx(expected, abs=1e-5)
    assert (stats.count, stats.zeros) == (numbers.numel(), (numbers == 0).sum())
    cells = cells_of(tensor)
    assert sum(histogram(cells, whole(cells.shape), magnitude, stats, 8).counts) == numbers.numel()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_masks_and_faults_are_counted_apart(dtype):
    lowest = torch.finfo(dtype).min
    values = [1, 3, lowest, lowest, -math.inf, math.inf, math.nan]
    assert str(compute_stats(torch.tensor(values, dtype=dtype))) == (
        "mean 2, std 1.414, min 1, max 3; 1 NaN, 1 +inf, 1 -inf, 2 masked of 7"
    )


def test_tensors_without_ordinary_cells():
    assert str(compute_stats(torch.empty(3, 0))) == "no cells"
    assert str(compute_stats(torch.full((2,), math.nan))) == "2 NaN of 2"
    with pytest.raises(ValueUnavailableError, match="meta device"):
        compute_stats(torch.empty(3, device="meta"))


@pytest.mark.parametrize(
    ("size", "dtype"), [(3e38, torch.float32), (1e-40, torch.float32), (1e308, torch.float64)]
)
def test_extreme_values_neither_overflow_nor_vanish(size, dtype, small_chunks):
    tensor = torch.tensor([size] * 50 + [-size] * 50, dtype=dtype)
    stats = compute_stats(tensor)
    assert stats.std / size == pytest.approx(math.sqrt(100 / 99), rel=1e-4)
    assert abs(stats.mean / size) < 1e-4
    assert histogram(cells_of(tensor), whole([100]), magnitude, stats, 3).counts == [50, 0, 50]


def test_int64_extremes_are_exact():
    stats = compute_stats(torch.tensor([2**63 - 1, -(2**63), 2**53 + 1]))
    assert (stats.min, stats.max, stats.masked) == (-(2**63), 2**63 - 1, 0)


def test_cells_that_are_not_stored_cost_nothing():
    expanded = compute_stats(torch.tensor([1.0, math.nan]).expand(10**12, 2))
    assert (expanded.nan, expanded.mean) == (10**12, 1)
    sparse = torch.sparse_coo_tensor([[5], [7]], [-2.0], (10**7, 10**7), check_invariants=True)
    stats = compute_stats(sparse)
    assert (stats.zeros, stats.min, stats.max) == (10**14 - 1, -2, 0)


@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "bits8", "uint4"])
def test_dtypes_that_torch_cannot_convert_show_their_bits(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    tensor = torch.tensor([1, 7], dtype=torch.uint8).view(getattr(torch, name))
    assert compute_stats(tensor).max == 7
    assert "raw bits" in cells_of(tensor).note


def test_a_small_activation_is_scanned_once():
    slot = Slot(torch.ones(3))
    assert cheap_stats(slot).mean == 1
    assert cheap_stats(slot) is stats_of(slot)
    slot.tensor.add_(1)
    assert cheap_stats(slot) is None
    with pytest.raises(ValueUnavailableError, match="overwritten"):
        stats_of(slot)


@pytest.mark.parametrize(
    "slot",
    [
        Slot(torch.ones(3), live=True),
        Slot(loader=lambda: torch.ones(3)),
        Slot(torch.ones(1).expand(STATS_GATE + 1)),
    ],
    ids=["parameter", "on disk", "large"],
)
def test_costly_values_are_scanned_only_on_request(slot):
    assert cheap_stats(slot) is None
    assert stats_of(slot).mean == 1
    assert cheap_stats(slot).mean == 1


def test_a_parameter_is_followed_through_writes():
    slot = Slot(torch.ones(3), live=True)
    stats_of(slot)
    slot.tensor.add_(1)
    assert cheap_stats(slot) is None
    assert stats_of(slot).mean == 2
    slot.tensor.data.add_(1)
    assert stats_of(slot).mean == 3
