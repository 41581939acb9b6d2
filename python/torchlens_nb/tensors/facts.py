"""Plain facts about any tensor, whatever its class, layout or device."""

import math
from functools import cache

import torch

from torchlens_nb.internals.torch_private import local_part, storage_key, without_subclass_functions
from torchlens_nb.records.schema import Geometry, OpRecord, ParamRecord

ORDINARY = (torch.Tensor, torch.nn.Parameter)


_STRIDED = torch.strided


@cache
def name_of(value: torch.dtype | torch.layout | torch.device) -> str:
    return str(value).removeprefix("torch.").lstrip("_")


FLOATING = frozenset(
    name_of(dtype)
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
)


def value_of(tensor: torch.Tensor) -> torch.Tensor:
    """A detached view of the tensor's data, made without running a subclass's code if possible."""
    if type(tensor) in ORDINARY:
        return tensor.detach()
    with without_subclass_functions():
        return local_part(tensor).detach()


def is_dense(value: torch.Tensor) -> bool:
    """Whether shape, strides and one storage say all there is to say of it."""
    return (
        type(value) in ORDINARY
        and value.layout is _STRIDED
        and not (value.is_nested or value.is_quantized)
    )


def memory_of(value: torch.Tensor) -> int | None:
    return storage_key(value) if is_dense(value) else None


def gradient_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The `.grad` of a computed tensor warns, and one may stand in the place of a weight."""
    return tensor.grad if tensor is not None and tensor.is_leaf else None


def bytes_of(value: torch.Tensor) -> int:
    if value.layout is torch.strided and type(value) in ORDINARY:
        return value.nbytes
    if value.is_sparse:
        value = value.coalesce()
        return value.values().nbytes + value.indices().nbytes
    if name_of(value.layout).startswith("sparse"):
        return value.values().nbytes
    return value.numel() * value.element_size()


def describe_value(record: OpRecord | ParamRecord, value: torch.Tensor) -> int | None:
    """Fill in what the record says of its value, and return the value's block of memory."""
    record.dtype = dtype = name_of(value.dtype)
    if not value.is_cpu:
        record.device = name_of(value.device)
    # This is `is_dense`, written out because it runs for every op.
    if type(value) in ORDINARY and value.layout is _STRIDED and not value.is_nested:
        record.shape, record.nbytes = tuple(value.shape), value.nbytes
        return None if dtype[0] == "q" else storage_key(value)
    if not value.is_nested:
        record.shape = tuple(value.shape)
    record.nbytes = bytes_of(value)
    return None


def is_causal_bias(kind: type) -> bool:
    """Such a tensor only names a mask, and its memory is uninitialised. Importing it is slow."""
    return kind.__name__ == "CausalBias" and kind.__module__ == "torch.nn.attention.bias"


def holds_packed_bytes(tensor: torch.Tensor, owner: torch.nn.Module | None = None) -> bool:
    """Whether the cells are no numbers, whatever the dtype says, so that a NaN means nothing.

    bitsandbytes keeps 4-bit weights in a float tensor when asked to, so that FSDP can shard them.
    FSDP then replaces the parameter, and only the module that owns it still knows.
    """
    if vars(tensor).get("quant_state") is not None:
        return True
    is_packing = owner is not None and vars(owner).get("quant_state") is not None
    return is_packing and getattr(owner, "weight", None) is tensor


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA and XPU raise an error of its own kind. The CPU and MPS say it in words."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    phrases = ("DefaultCPUAllocator", "out of memory", "not enough memory", "_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def placements_of(tensor: torch.Tensor) -> str:
    if type(tensor) in ORDINARY or local_part(tensor) is tensor:
        return ""
    return ", ".join(map(repr, getattr(tensor, "placements", ())))


def geometry_of(value: torch.Tensor) -> Geometry:
    return Geometry(tuple(value.shape), value.stride(), int(value.storage_offset()))


def sampling_stride(cells: int, most: int) -> int:
    """A stride that shares a factor with the length of a row would miss whole columns."""
    stride = -(-cells // most) or 1
    while math.gcd(stride, cells) > 1:
        stride += 1
    return stride


def stored_numbers(value: torch.Tensor) -> torch.Tensor:
    """The stored numbers as a strided tensor on which comparisons work."""
    if value.is_sparse:
        value = value.coalesce().values()
    elif value.is_mkldnn:
        value = value.to_dense()
    elif value.is_nested:
        value = value.contiguous().values()
    elif value.layout is not torch.strided:
        value = value.values()
    if value.is_floating_point() and value.element_size() == 1:
        return value.float()
    narrow = value.is_complex() and value.element_size() == 4
    return value.to(torch.complex64) if narrow else value
