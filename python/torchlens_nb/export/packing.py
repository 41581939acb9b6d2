"""Any tensor as a run of bytes and a description of how to view them.

safetensors knows neither strides, shared memory, sparse layouts nor every dtype, so values go into
one array of bytes. A view of memory that is already written costs nothing more, and memory that
lies between the cells of a value is never written: it may be the rest of someone's data set.
"""

import math
import warnings
import zlib
from bisect import bisect, insort
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, BinaryIO, Literal, cast

import torch
from msgspec import Meta, Struct
from torch import Tensor

from torchlens_nb.internals.torch_private import address_of
from torchlens_nb.records.validate import require

ALIGNMENT = 16
# A value crosses from its device, and is checked, in pieces of about this many bytes.
PIECE = 1 << 24

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Layout = Literal[
    "strided", "meta", "nested", "jagged", "quantized",
    "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc",
]  # fmt: skip

# Copying is not implemented for every dtype, but it is for an integer of the same width.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_DTYPES = {str(d)[len("torch.") :]: d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_QUANTIZED = ("qint", "quint")


class Part(Struct, frozen=True, array_like=True, gc=False):
    """A strided tensor. `offset` is in bytes and `stride` in elements."""

    dtype: str
    offset: Count
    shape: tuple[Count, ...]
    stride: tuple[Count, ...]


class Packed(Struct, frozen=True, omit_defaults=True, gc=False):
    """One tensor: a single part when it is strided, else the parts that its layout is built of."""

    dtype: str
    shape: tuple[Count, ...] | None
    parts: tuple[Part, ...]
    layout: Layout = "strided"


class Checksum(Struct, frozen=True, array_like=True, gc=False):
    """The CRC-32 of one stretch that was written. Views share the stretches of their memory."""

    offset: Count
    length: Count
    crc: int


class Packer:
    """Appends tensors to a file, from its present position."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start = file.tell()
        self.checksums: list[Checksum] = []
        # For each device, the written ranges of live memory: first address, end, and offset.
        self._written: defaultdict[torch.device, list[tuple[int, int, int]]] = defaultdict(list)

    def pack(self, tensor: Tensor, *, stays_alive: bool) -> Packed | None:
        """None for a subclass that hides its memory. `stays_alive` until packing has ended."""
        layout, parts = _take_apart(tensor.detach())
        if any(part.numel() and not address_of(part) for part in parts):
            return None
        # The address of a temporary will be used again, for other bytes.
        shared = stays_alive and layout == "strided" and not tensor.is_mkldnn
        shared = shared and not (tensor.is_conj() or tensor.is_neg())
        shape = None if tensor.is_nested else tuple(tensor.shape)
        return Packed(
            _name(tensor), shape, tuple(self._put(part, shared) for part in parts), layout
        )

    def _put(self, tensor: Tensor, shared: bool) -> Part:
        dtype, shape, width = _name(tensor), tuple(tensor.shape), tensor.element_size()
        if not tensor.numel():
            return Part(dtype, 0, shape, tensor.stride())
        words = tensor.resolve_conj().resolve_neg().view(_WORDS[width])
        low = address_of(words)
        high = low + _span(shape, words.stride()) * width
        written = self._written[tensor.device] if shared else []
        if place := bisect(written, (low + 1,)):
            start, end, offset = written[place - 1]
            if high <= end and (low - start) % width == 0:
                return Part(dtype, offset + low - start, shape, words.stride())
        # An expanded axis is written once.
        cells = words[tuple(slice(None if step else 1) for step in words.stride())]
        has_gaps = high - low > cells.numel() * width
        cells = cells.contiguous() if has_gaps else cells
        self._file.write(bytes(-(self._file.tell() - self._start) % ALIGNMENT))
        offset = self._file.tell() - self._start
        run = cells.as_strided([_span(cells.shape, cells.stride())], [1]).view(torch.uint8)
        for piece in run.tensor_split(1 + len(run) // PIECE):
            # A live weight may be written meanwhile, so the sum and the file get one copy.
            data = piece.cpu().numpy().tobytes()
            place = self._file.tell() - self._start
            self.checksums.append(Checksum(place, len(data), zlib.crc32(data)))
            self._file.write(data)
        if not has_gaps:
            insort(written, (low, high, offset))
        return Part(dtype, offset, shape, cells.expand(shape).stride())


def check_packed(packed: Packed, size: int) -> None:
    """Raises `FileFormatError` unless every part lies within `size` bytes."""
    require(packed.dtype in _DTYPES, f"this torch has no dtype {packed.dtype}")
    for part in packed.parts:
        require(
            part.dtype in _DTYPES and not part.dtype.startswith(_QUANTIZED),
            f"this torch cannot read the dtype {part.dtype}",
        )
        require(len(part.shape) == len(part.stride), "a value's strides do not fit its shape")
        require(part.offset % _DTYPES[part.dtype].itemsize == 0, "a value is not aligned")
        require(part.offset + _length(part) <= size, "a value lies outside the file")
    if packed.layout == "strided":
        described = [(part.dtype, part.shape) for part in packed.parts]
        require(described == [(packed.dtype, packed.shape)], "a value differs from its description")


def unpack(packed: Packed, read: Callable[[int, int], Tensor]) -> Tensor:
    """The tensor, on the CPU. `read(offset, length)` gives bytes."""
    parts = [
        read(part.offset, length).view(_DTYPES[part.dtype]).as_strided(part.shape, part.stride)
        if (length := _length(part))
        else torch.empty(part.shape, dtype=_DTYPES[part.dtype], device="cpu")
        for part in packed.parts
    ]
    if packed.layout == "strided":
        return parts[0]
    with warnings.catch_warnings():
        # torch calls several layouts prototypes or deprecated; their user has been told already.
        warnings.simplefilter("ignore")
        return _put_together(packed, parts)


def _take_apart(tensor: Tensor) -> tuple[Layout, list[Tensor]]:
    if tensor.is_meta:
        return "meta", []
    if tensor.is_nested:
        return "jagged" if tensor.layout == torch.jagged else "nested", list(tensor.unbind())
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            scale = torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu")
            grid = [scale, torch.tensor(tensor.q_zero_point(), device="cpu")]
        else:
            axis = torch.tensor(tensor.q_per_channel_axis(), device="cpu")
            grid = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), axis]
        return "quantized", [tensor.dequantize(), *grid]
    layout = cast(Layout, str(tensor.layout).removeprefix("torch."))
    if layout == "sparse_coo":
        tensor = tensor.coalesce()
        return layout, [tensor.indices(), tensor.values()]
    if layout in ("sparse_csr", "sparse_bsr"):
        return layout, [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in ("sparse_csc", "sparse_bsc"):
        return layout, [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return "strided", [tensor.to_dense() if tensor.is_mkldnn else tensor]


def _put_together(packed: Packed, parts: list[Tensor]) -> Tensor:
    dtype, shape = _DTYPES[packed.dtype], packed.shape or ()
    match packed.layout, parts:
        case "meta", []:
            return torch.empty(shape, dtype=dtype, device="meta")
        case "nested" | "jagged", _:
            layout = torch.jagged if packed.layout == "jagged" else torch.strided
            return torch.nested.nested_tensor(parts, dtype=dtype, layout=layout)
        case "quantized", [values, scale, zero]:
            return torch.quantize_per_tensor(values, float(scale), int(zero), dtype)
        case "quantized", [values, scales, zeros, axis]:
            return torch.quantize_per_channel(values, scales, zeros, int(axis), dtype)
        # Unchecked indices from a damaged file would make torch read outside its memory.
        case "sparse_coo", [indices, values]:
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
        case _, [starts, indices, values]:
            return torch.sparse_compressed_tensor(
                starts.contiguous(),
                indices.contiguous(),
                values,
                shape,
                layout=getattr(torch, packed.layout),
                check_invariants=True,
            )
    raise ValueError(f"{len(parts)} parts make no {packed.layout} tensor")


def _name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _span(shape: tuple[int, ...], stride: tuple[int, ...]) -> int:
    """How many elements lie from the first cell to the last."""
    return 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))


def _length(part: Part) -> int:
    cells = math.prod(part.shape)
    return _span(part.shape, part.stride) * _DTYPES[part.dtype].itemsize if cells else 0
