import io

import msgspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchlens_nb.export.packing import Packed, Packer, check_packed, unpack

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)


def round_trip(*tensors):
    """The tensors after packing and unpacking, and the bytes that lay between."""
    file = io.BytesIO()
    packer = Packer(file)
    text = msgspec.json.encode([packer.pack(tensor, stays_alive=True) for tensor in tensors])
    data = file.getvalue()

    def read(offset, length):
        return torch.frombuffer(bytearray(data[offset : offset + length]), dtype=torch.uint8)

    described = msgspec.json.decode(text, type=list[Packed])
    for packed in described:
        check_packed(packed, len(data))
    return [unpack(packed, read) for packed in described], data


@pytest.mark.parametrize("dtype", [d for d in DTYPES if "qint" not in str(d).replace("qu", "q")])
def test_every_dtype_keeps_its_bits(dtype):
    raw = torch.randint(0, 2 if dtype == torch.bool else 256, (4, 48), dtype=torch.uint8)
    (back,), _ = round_trip(raw.view(dtype)[::2])
    assert back.dtype == dtype
    assert torch.equal(back.view(torch.uint8), raw[::2])


VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x[::2],
    lambda x: x[1:],
    lambda x: x[..., :1],
    lambda x: x.expand(2, *x.shape),
    lambda x: x.unfold(0, min(2, len(x)), 1),
    lambda x: x.conj(),
    lambda x: x.imag if x.is_complex() else x,
    lambda x: x.clone(),
]


@settings(max_examples=150)
@given(st.lists(st.lists(st.sampled_from(VIEWS), max_size=4), min_size=1, max_size=5))
def test_any_views_of_one_memory_come_back_equal(chains):
    base = torch.complex(torch.arange(60.0), -torch.arange(60.0)).view(3, 4, 5)
    tensors = []
    for chain in chains:
        tensors.append(base)
        for view in chain:
            tensors[-1] = view(tensors[-1])
    for back, tensor in zip(round_trip(*tensors)[0], tensors, strict=True):
        assert torch.equal(back, tensor)


def test_shared_and_expanded_memory_is_written_once():
    base = torch.randn(64, 64)
    tensors = [base, base.T, base[3], base[:, 5], base.expand(1000, 64, 64), base.view(torch.int16)]
    back, data = round_trip(*tensors)
    assert len(data) == base.nbytes
    assert all(map(torch.equal, back, tensors))


def test_the_memory_between_cells_is_not_written():
    data_set = torch.arange(10_000, dtype=torch.int32).view(100, 100)
    _, data = round_trip(data_set[:4, 7])
    assert data == torch.tensor([7, 107, 207, 307], dtype=torch.int32).numpy().tobytes()


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda x: x.to_sparse_bsr(2),
        lambda x: x.to_sparse_bsc(2),
        lambda x: x.to_sparse(1),
        lambda x: (x * 0).to_sparse(),
        lambda x: (x * 0).to_sparse_csr(),
        lambda x: torch.sparse_coo_tensor([[1, 0, 1]], x[0, :3], (4,)),
    ],
)
def test_sparse_layouts_stay_sparse(convert):
    tensor = convert(torch.randn(4, 6).relu())
    (back,), _ = round_trip(tensor)
    assert back.layout == tensor.layout
    assert torch.equal(back.to_dense(), tensor.to_dense())


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    rows = [torch.randn(2, 3), torch.randn(5, 3)]
    (back,), _ = round_trip(torch.nested.nested_tensor(rows, layout=layout))
    assert (back.is_nested, back.layout) == (True, layout)
    assert [row.tolist() for row in back.unbind()] == [row.tolist() for row in rows]


def test_quantized_meta_mkldnn_and_scalar():
    x = torch.randn(3, 4)
    scales, zeros = torch.tensor([0.1, 0.02, 0.3]), torch.tensor([1, 2, 3])
    quantized = [
        torch.quantize_per_tensor(x, 0.013, 7, torch.quint8),
        torch.quantize_per_channel(x, scales, zeros, 0, torch.qint8),
    ]
    (*back, meta, blocked, scalar), _ = round_trip(*quantized, x.to("meta"), x.to_mkldnn(), x[1, 2])
    assert all(map(torch.equal, back, quantized))
    assert (meta.is_meta, meta.shape) == (True, x.shape)
    assert torch.equal(blocked, x)
    assert torch.equal(scalar, x[1, 2])
