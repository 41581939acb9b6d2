import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arrays.zoo import ZOO, as_numbers
from torchlens_nb.arrays import cells as cells_module
from torchlens_nb.arrays.cells import extent, find_first, phase, split, whole
from torchlens_nb.arrays.layouts import cells_of
from torchlens_nb.arrays.stats import compute_stats


def pooled_by_hand(numbers, box):
    groups = [[slice(at, min(at + span.step, span.stop)) for at in span] for span in box]
    blocks = [numbers[group] for group in itertools.product(*groups)]
    shape = [len(span) for span in box]
    return [torch.stack([f(b) for b in blocks]).view(shape) for f in (torch.min, torch.max)]


@pytest.mark.parametrize("name", ZOO)
def test_every_dtype_and_layout_pools_and_reads_like_its_plain_form(name, small_chunks):
    tensor, plain = ZOO[name]
    cells, numbers = cells_of(tensor), as_numbers(plain)
    for step in (1, 3):
        box = tuple(range(1, size, step) for size in plain.shape)
        pools = [pool.double() for pool in cells.pool(box)]
        torch.testing.assert_close(pools, pooled_by_hand(numbers, box), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(as_numbers(cells.read(whole(plain.shape))), numbers)


@st.composite
def spans(draw):
    start = draw(st.integers(0, 8))
    return range(start, draw(st.integers(start + 1, 9)), draw(st.integers(1, 10)))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.tuples(spans(), spans(), spans()), st.permutations(range(3)), st.integers(4, 99))
def test_pooling_does_not_depend_on_where_chunks_fall(box, order, chunk):
    tensor = torch.randn(9, 9, 9, generator=torch.Generator().manual_seed(chunk)).permute(order)
    tensor[4, 4, 4], tensor[5, 6, 7], tensor[tensor.abs() < 1] = math.nan, -math.inf, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells_module, "CHUNK", chunk)
        sizes = [math.prod(extent(piece)) for piece in split(box, order)]
        assert max(sizes) <= chunk
        assert sum(sizes) == math.prod(extent(box))
        for form in (tensor, tensor.to_sparse()):
            pools = list(cells_of(form).pool(box))
            torch.testing.assert_close(pools, pooled_by_hand(tensor, box), equal_nan=True)


def test_the_first_match_is_first_in_row_major_order_whatever_the_strides():
    tensor = torch.zeros(3000, 5).T
    tensor[3, 1] = tensor[2, 2999] = tensor[2, 2047] = math.nan
    for form in (tensor, tensor.to_sparse()):
        assert find_first(cells_of(form), whole(tensor.shape), torch.isnan) == (2, 2047)
        assert find_first(cells_of(form), whole(tensor.shape), torch.isinf) is None
    assert find_first(cells_of(torch.tensor(1.0)), (), torch.isnan) is None
    assert find_first(cells_of(torch.tensor(math.nan)), (), torch.isnan) == ()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_not_padded_with_values(layout):
    tensor = torch.nested.nested_tensor([torch.ones(1, 2), torch.full((3, 2), 5.0)], layout=layout)
    cells = cells_of(tensor)
    low, high = cells.pool(whole(cells.shape))
    assert cells.shape == (2, 3, 2)
    assert (low > high)[..., 0].tolist() == [[False, True, True], [False, False, False]]
    assert str(compute_stats(tensor)) == "mean 4, std 1.852, min 1, max 5"


def test_phase_keeps_faults_visible():
    angles = phase(torch.tensor([1j, -1, complex(math.inf, 0)]))
    assert angles.tolist() == pytest.approx([math.pi / 2, math.pi, math.inf])
