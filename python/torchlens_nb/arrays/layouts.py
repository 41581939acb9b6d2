"""`cells_of(tensor)`: each of torch's layouts as `Cells`, without making it dense."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchlens_nb.arrays.cells import Box, Cells, Convert, extent, magnitude, slices
from torchlens_nb.arrays.sparse import SPARSE_LAYOUTS, Sparse
from torchlens_nb.errors import ValueUnavailableError

# Torch can store these, but has no kernel that turns them into numbers.
UNDECODED = ("bits", "float4", *(f"{u}int{bits}" for u in ("", "u") for bits in range(1, 8)))


def cells_of(tensor: Tensor | Cells) -> Cells:
    if isinstance(tensor, Cells):
        return tensor
    if tensor.is_meta:
        raise ValueUnavailableError("a tensor on the meta device has a shape but no values")
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueUnavailableError("a lazy parameter has no values until its module has run")
    if tensor.is_nested:
        return Ragged(tensor)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout in SPARSE_LAYOUTS:
        return Sparse(tensor)
    if tensor.is_quantized:
        return Quantized(tensor)
    if tensor.is_mkldnn:
        # This layout is opaque: it cannot be sliced.
        return Strided(tensor.to_dense(), accessor=".to_dense()")
    name = str(tensor.dtype).removeprefix("torch.")
    if name in UNDECODED or name.startswith(UNDECODED[:2]):
        raw = torch.uint8 if tensor.element_size() == 1 else torch.uint16
        return Strided(tensor.view(raw), f"raw bits: torch cannot convert {name} to numbers")
    return Strided(tensor)


class Strided(Cells):
    """An ordinary tensor. An expanded axis is read once, however long it claims to be."""

    def __init__(self, tensor: Tensor, note: str = "", accessor: str = "") -> None:
        self.tensor, self.shape, self.dtype = tensor, tuple(tensor.shape), tensor.dtype
        self.note, self.accessor = note, accessor

    @property
    def order(self) -> Sequence[int]:
        return sorted(range(len(self.shape)), key=self.tensor.stride)

    def read(self, box: Box) -> Tensor:
        return self.tensor[slices(box)]

    def batches(self, box: Box) -> Iterator[tuple[Tensor, int]]:
        stored = self._stored(box)
        for values, _ in super().batches(stored):
            yield values, math.prod(extent(box)) // math.prod(extent(stored))

    def pool(self, box: Box, convert: Convert = magnitude) -> tuple[Tensor, Tensor]:
        low, high = super().pool(self._stored(box), convert)
        shape = [len(span) for span in box]
        return low.expand(shape), high.expand(shape)

    def _stored(self, box: Box) -> Box:
        strides = self.tensor.stride()
        return tuple(
            span if stride else range(min(1, len(span)))
            for span, stride in zip(box, strides, strict=True)
        )


class Quantized(Cells):
    note = "dequantized"
    accessor = ".dequantize()"
    dtype = torch.float32

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)
        if tensor.dtype in (torch.quint4x2, torch.quint2x4):
            # Several cells share a byte, and slicing would count in bytes.
            self.tensor = tensor.dequantize()

    def read(self, box: Box) -> Tensor:
        tensor = self.tensor
        if not tensor.is_quantized or tensor.qscheme() == torch.per_tensor_affine:
            return tensor[slices(box)].dequantize()
        # Torch cannot slice a tensor with a scale per channel, so look at its bytes instead.
        plain = {torch.qint8: torch.int8, torch.quint8: torch.uint8}.get(tensor.dtype, torch.int32)
        codes = torch.empty(0, dtype=plain, device=tensor.device).set_(
            tensor.untyped_storage(), int(tensor.storage_offset()), tensor.shape, tensor.stride()
        )
        axis = tensor.q_per_channel_axis()
        channels = (slices(box)[axis], *[None] * (len(box) - axis - 1))
        zero, scale = tensor.q_per_channel_zero_points(), tensor.q_per_channel_scales()
        return ((codes[slices(box)] - zero[channels]) * scale[channels]).float()


class Ragged(Cells):
    """A nested tensor, in the smallest grid that holds its components. The rest has no cells."""

    note = "nested: the components differ in size"
    accessor = ".to_padded_tensor(0)"

    def __init__(self, tensor: Tensor) -> None:
        self.parts = [Strided(part.detach()[None]) for part in tensor.unbind()]
        sizes = zip(*(part.shape[1:] for part in self.parts), strict=True)
        self.shape, self.dtype = (len(self.parts), *map(max, sizes)), tensor.dtype

    def read(self, box: Box) -> Tensor:
        """The cells that exist of a box within one component."""
        _, part, inside = next(self._within(box))
        return part.read(inside)

    def batches(self, box: Box) -> Iterator[tuple[Tensor, int]]:
        for _, part, inside in self._within(box):
            yield from part.batches(inside)

    def pool(self, box: Box, convert: Convert = magnitude) -> tuple[Tensor, Tensor]:
        low, high = self.empty_pools(box, convert)
        for group, part, inside in self._within(box):
            least, most = part.pool(inside, convert)
            at: tuple[int | slice, ...] = (group, *map(slice, most.shape[1:]))
            low[at], high[at] = torch.minimum(low[at], least[0]), torch.maximum(high[at], most[0])
        return low, high

    def _within(self, box: Box) -> Iterator[tuple[int, Strided, Box]]:
        for place, part in enumerate(self.parts[slices(box)[0]]):
            rest = zip(box[1:], part.shape[1:], strict=True)
            inside = (range(1), *(range(s.start, min(s.stop, size), s.step) for s, size in rest))
            yield place // box[0].step, part, inside
