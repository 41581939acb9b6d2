"""Norms of many tensors, taken with a few kernels and left on their device until all are fetched.

A norm is not finite when one of its cells is not, so the norms that the history needs are also the
check. Nothing is copied but a sample of each weight, from which its update is estimated.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchlens_nb.internals.torch_private import foreach_norm, local_part
from torchlens_nb.tensors.facts import (
    ORDINARY,
    gradient_of,
    name_of,
    sampling_stride,
    stored_numbers,
    value_of,
)

# The cells of each weight from which its update is estimated. A smaller weight is measured whole.
SAMPLED_CELLS = 2048

Numbers = NDArray[np.float64]
# The ids of some weights, or None for all.
Among = Container[int] | None

_PLAIN = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
_NOTHING = torch.zeros(0, dtype=torch.float32, device="cpu")
_NO_DATA = np.empty(0)


class ModelTensor(NamedTuple):
    """A parameter or a buffer, found anew in each step because wrappers replace the tensor."""

    address: str
    layer: int
    table: Mapping[str, Any]
    name: str

    def get(self) -> Any:
        return self.table.get(self.name)

    @property
    def grad(self) -> torch.Tensor | None:
        return gradient_of(self.get())

    @property
    def key(self) -> tuple[int, str]:
        """It stays the same when another model joins the run, which changes the addresses."""
        return id(self.table), self.name


class Reading:
    """A vector on its device, and after the fetch its `data` on the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.data: NDArray[Any] = _NO_DATA

    @property
    def values(self) -> Numbers:
        return self.data.astype(float)


class Readings:
    def __init__(self) -> None:
        self.on_fetch: Callable[[], object] = bool
        self._waiting: dict[torch.device, list[Reading]] = {}

    def add(self, tensor: torch.Tensor) -> Reading:
        """It must be a vector of a dtype that NumPy has, and not be written afterwards."""
        reading = Reading(tensor)
        if tensor is _NOTHING:
            pass
        elif tensor.is_cpu:
            reading.data = tensor.numpy()
        elif tensor.numel():
            self._waiting.setdefault(tensor.device, []).append(reading)
        return reading

    def fetch(self) -> None:
        """The one place that waits for a device."""
        waiting, self._waiting = self._waiting, {}
        for readings in waiting.values():
            data = torch.cat([as_bytes(reading.tensor) for reading in readings]).cpu().numpy()
            for reading in readings:
                size = reading.tensor.nbytes
                reading.data, data = (
                    data[:size].copy().view(name_of(reading.tensor.dtype)),
                    data[size:],
                )
        if waiting:
            self.on_fetch()


def are_finite(*vectors: NDArray[Any]) -> bool:
    """Huge numbers whose sum overflows count as not finite, as they do in a norm."""
    return math.isfinite(sum([sum(vector.tolist()) for vector in vectors]))


def as_bytes(vector: torch.Tensor) -> torch.Tensor:
    """A stride other than 1 is refused by `view` even where there is one cell."""
    if vector.stride() != (1,):
        vector = vector.new_empty(vector.shape).copy_(vector)
    return vector.view(torch.uint8)


def cells(tensor: torch.Tensor) -> torch.Tensor | None:
    """This process's numbers of a tensor, as real floats. None when it has none to read."""
    if type(tensor) not in ORDINARY:
        if torch.nn.parameter.is_lazy(tensor):
            return None
        tensor = local_part(tensor)
        tensor = tensor if type(tensor) in ORDINARY else value_of(tensor)
        if type(tensor) not in ORDINARY:
            return None
    if tensor.is_meta:
        return None
    if tensor.dtype in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested:
        # Offloading leaves a tensor its shape and takes its memory.
        return tensor if tensor.data_ptr() or not tensor.numel() else None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    found = stored_numbers(tensor)
    return torch.view_as_real(found.resolve_conj()) if found.is_complex() else found


def stacked(scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    """One vector, on an accelerator if any of the scalars is there."""
    if not scalars:
        return _NOTHING
    devices = {scalar.device for scalar in scalars}
    if len(devices) > 1:
        device = next(scalar.device for scalar in scalars if not scalar.is_cpu)
        scalars = [scalar.to(device, non_blocking=True) for scalar in scalars]
    return _wide(torch.stack(list(scalars)))


def _wide(vector: torch.Tensor) -> torch.Tensor:
    """A float64 keeps its range, in which 1e40 is finite."""
    return vector if vector.dtype is torch.float64 else vector.float()


Groups = list[list[int]]


def _groups_of(tensors: Sequence[torch.Tensor]) -> Groups:
    """The positions of the tensors of each device and dtype, which one kernel can take."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(position)
    return list(groups.values())


def norms(tensors: Sequence[torch.Tensor], groups: Groups | None = None) -> torch.Tensor:
    groups = _groups_of(tensors) if groups is None else groups
    if not groups:
        return _NOTHING
    if len(groups) == 1:
        return _wide(torch.stack(_norms_of_group(tensors)))
    found = list(tensors)
    for positions in groups:
        group = _norms_of_group([tensors[position] for position in positions])
        for position, norm in zip(positions, group, strict=True):
            found[position] = norm
    return stacked(found)


def _norms_of_group(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return foreach_norm(tensors, 2, dtype=torch.float32 if tensors[0].itemsize < 4 else None)


class Tensors:
    """The weights or the buffers that hold floats. Most runs use the same ones in every step.

    Those whose keys are `tolerated` are measured without their infinities.
    """

    def __init__(
        self, held: list[ModelTensor], tolerated: Container[object], trained: bool | None
    ) -> None:
        self._candidates = held
        self._stamps = self._stamp()
        self.held: list[ModelTensor] = []
        self.objects: list[torch.Tensor] = []
        self._cells: list[torch.Tensor] = []
        self._is_reusable = True
        # Whether some keep their values where they cannot be read.
        self.has_hidden = False
        for each in held:
            tensor = each.get()
            if tensor is None or trained not in (None, tensor.requires_grad):
                continue
            if trained and not tensor.is_leaf:
                # It is computed from the weight that is trained, as under `functional_call`.
                continue
            if (value := cells(tensor)) is not None:
                if each.key in tolerated:
                    value = value.nan_to_num(math.nan, 0, 0).clamp(-1e4, 1e4)
                self.held.append(each)
                self.objects.append(tensor)
                self._cells.append(value)
            else:
                self.has_hidden |= tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor)
            self._is_reusable &= value is tensor or (value is None and type(tensor) in ORDINARY)
        self.layers = np.array([each.layer for each in self.held], int)
        self.everything = np.ones(len(self.held), bool)
        self._groups = _groups_of(self._cells)
        self._large = [each for each in self._cells if each.numel() > SAMPLED_CELLS]
        self._large_groups = _groups_of(self._large)
        self._kinds = [(torch.strided, each.dtype) for each in self._cells]

    def _stamp(self) -> list[object]:
        tensors: list[Any] = [table.get(name) for _, _, table, name in self._candidates]
        return [
            (id(each), each.data_ptr(), each.requires_grad)
            if type(each) in ORDINARY and each.layout is torch.strided
            else id(each)
            for each in tensors
        ]

    def is_current(self, held: list[ModelTensor]) -> bool:
        return self._is_reusable and held is self._candidates and self._stamp() == self._stamps

    @cached_property
    def largest_number(self) -> float:
        """That of the narrowest dtype among them."""
        return min((torch.finfo(dtype).max for _, dtype in self._kinds), default=math.inf)

    def norms(self) -> torch.Tensor:
        return norms(self._cells, self._groups)

    def norms_of_large(self) -> torch.Tensor:
        """Of those whose sample leaves cells out."""
        return norms(self._large, self._large_groups)

    def among(self, ids: Among) -> NDArray[np.bool_]:
        if ids is None:
            return self.everything
        return np.array([id(each) in ids for each in self.objects], bool)

    def gradient_norms(
        self, wanted: NDArray[np.bool_], returned: Mapping[int, torch.Tensor]
    ) -> tuple[torch.Tensor, NDArray[np.bool_]]:
        """A norm for each weight, since every rank must send as many, and which have a gradient."""
        grads: list[Any] = [each.grad for each in self.objects]
        if returned:
            grads = [*map(returned.get, map(id, self.objects), grads)]
        # In nearly every step each has a dense gradient of its own device and dtype.
        kinds = [type(each) is torch.Tensor and (each.layout, each.dtype) for each in grads]
        if kinds == self._kinds and (wanted is self.everything or wanted.all()):
            return norms(grads, self._groups), wanted
        found = [None if grad is None else cells(grad) for grad in grads]
        exists = wanted & np.array([grad is not None for grad in found], bool)
        filled = [
            grad if is_there and grad is not None else weight.new_empty(0)
            for grad, weight, is_there in zip(found, self._cells, exists.tolist(), strict=True)
        ]
        return norms(filled), exists

    @cached_property
    def _spread(self) -> list[torch.Tensor]:
        """A view of evenly spread cells of each."""
        views = []
        for weight in self._cells:
            size = weight.numel()
            stride = sampling_stride(size, SAMPLED_CELLS)
            dense = weight if weight.is_contiguous() or 0 not in weight.stride() else weight.clone()
            views.append(dense.as_strided((-(-size // stride),), (stride,)))
        return views

    @cached_property
    def factors(self) -> Numbers:
        """What turns the norm of each sample into an estimate for its whole weight."""
        pairs = zip(self._cells, self._spread, strict=True)
        return np.sqrt([whole.numel() / max(len(part), 1) for whole, part in pairs])

    @cached_property
    def _sampled(self) -> list[list[torch.Tensor]]:
        return [[self._spread[at] for at in group] for group in self._groups]

    @cached_property
    def _workspace(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Room for a sample, and the part of it that belongs to each weight."""
        whole, parts = self.sample(), list(self._cells)
        for group, views, room in zip(self._groups, self._sampled, whole, strict=True):
            for position, part in zip(group, room.split([*map(len, views)]), strict=True):
                parts[position] = part
        return whole, parts

    @cached_property
    def _starts(self) -> NDArray[np.int64] | None:
        """Where each weight begins in a sample that NumPy can take, which is faster there."""
        lengths = [*map(len, self._spread)]
        is_one = len(self._groups) == 1 and all(lengths) and self._cells[0].is_cpu
        return np.cumsum([0, *lengths[:-1]]) if is_one and self._cells[0].itemsize > 2 else None

    def sample(self) -> list[torch.Tensor]:
        """A copy of those cells, as one tensor for each device and dtype."""
        return [*map(torch.cat, self._sampled)]

    def change_since(self, before: list[torch.Tensor]) -> torch.Tensor | None:
        """The norm of the change of each weight's sample. None if the weights are others now."""
        whole, parts = self._workspace
        if [(t.shape, t.device) for t in whole] != [(t.shape, t.device) for t in before]:
            return None
        for views, room, old in zip(self._sampled, whole, before, strict=True):
            torch.cat(views, out=room).sub_(old)
        if self._starts is None:
            return norms(parts, self._groups)
        with np.errstate(over="ignore"):
            squares = np.add.reduceat(whole[0].square_().numpy(), self._starts)
        return torch.from_numpy(np.sqrt(squares))
