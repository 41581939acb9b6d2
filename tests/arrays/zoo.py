"""One tensor of every dtype and layout, each with the plain tensor that it stands for."""

import warnings

import torch


def _build():
    base = torch.randn(4, 6, 10, generator=torch.Generator().manual_seed(0)) * 3
    holes = base * (base.abs() > 3)
    zoo = {}
    for dtype in sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str):
        name = str(dtype).removeprefix("torch.")
        if name.startswith(("bits", "float4", "q")) or (name[-2] == "t" and name[-1] < "8"):
            continue
        tensor = (base if dtype.is_signed else base.abs()).to(dtype)
        zoo[name] = tensor, tensor
    waves = torch.complex(base, base.flip(0))
    zoo["conjugate"] = waves.conj(), waves.conj().resolve_conj()
    zoo["negative view"] = waves.conj().imag, -waves.imag
    for name, tensor in {
        "permuted": base.permute(2, 0, 1),
        "strided": base[:, ::2, 1::3],
        "expanded": base[:, :1].expand(4, 7, 10),
        "scalar": torch.tensor(2.5),
        "vector": base.flatten(),
        "parameter": torch.nn.Parameter(base),
    }.items():
        zoo[name] = tensor, tensor.detach()
    same = holes[:1] * torch.arange(1, 5)[:, None, None]
    for name, tensor in {
        "coo": holes.to_sparse(),
        "coo hybrid": holes.to_sparse(2),
        "coo uncoalesced": torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], [1.0, 2, 4], (3, 4)),
        "coo of nothing": torch.zeros(3, 4).to_sparse(),
        "coo scalar": torch.tensor(2.0).to_sparse(),
        "coo bool": (holes > 0).to_sparse(),
        "coo complex": (holes * 1j).to_sparse(),
        "csr": holes[0].to_sparse_csr(),
        "csc": holes[0].to_sparse_csc(),
        "bsr": holes[0].to_sparse_bsr((2, 5)),
        "bsc": holes[0].to_sparse_bsc((3, 2)),
        "csr batched": same.to_sparse_csr(),
        "bsr batched": same.to_sparse_bsr((2, 2)),
        "csr hybrid": holes.to_sparse_csr(dense_dim=1),
        "mkldnn": base.to_mkldnn(),
    }.items():
        zoo[name] = tensor, tensor.to_dense()
    scales, points = torch.linspace(0.1, 0.2, 6), torch.arange(6)
    for name, tensor in {
        "qint8": torch.quantize_per_tensor(base, 0.1, 3, torch.qint8),
        "qint32": torch.quantize_per_tensor(base, 0.1, 3, torch.qint32),
        "quint4x2": torch.quantize_per_tensor(base, 1.0, 8, torch.quint4x2),
        "per channel": torch.quantize_per_channel(base, scales, points, 1, torch.quint8),
    }.items():
        zoo[name] = tensor, tensor.dequantize()
    return zoo


with warnings.catch_warnings():
    # Torch calls several of these layouts experimental or deprecated.
    warnings.simplefilter("ignore")
    ZOO = _build()


def as_numbers(plain):
    return plain.to(torch.complex128).abs() if plain.is_complex() else plain.double()
