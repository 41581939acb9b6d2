"""The numbers of a step, taken with a few kernels and left on their device until all are fetched.

A norm is not finite when one of its cells is not, so the norms that the history needs are also the
check. Nothing is copied but a sample of each weight, from which its update is estimated.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from torchlens_nb.capture.containers import find_tensors
from torchlens_nb.capture.inventory import type_name
from torchlens_nb.capture.tensors import ORDINARY, cells_of
from torchlens_nb.records.run import History
from torchlens_nb.records.torch_private import (
    children_of,
    foreach_norm,
    local_part,
    own_buffers,
    own_parameters,
)

# The cells of each weight from which its update is estimated. A smaller weight is measured whole.
SAMPLED_CELLS = 4096
# A layer that runs many times in a step, as a recurrent cell does, is measured this often.
CALLS_MEASURED = 4

Numbers = NDArray[np.float64]

_PLAIN = frozenset({torch.float32, torch.float64, torch.float16, torch.bfloat16})
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ONE_SIDED = (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish)
_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)


class Held(NamedTuple):
    """A parameter or a buffer, found anew in each step because wrappers replace the tensor."""

    address: str
    layer: int
    table: Mapping[str, Any]
    name: str

    def get(self) -> Any:
        return self.table.get(self.name)


class Reading:
    """A vector on its device, and after the fetch its `values`."""

    values: Numbers

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


class Readings:
    def __init__(self) -> None:
        self._waiting: dict[torch.device, list[Reading]] = {}

    def add(self, tensor: torch.Tensor) -> Reading:
        reading = Reading(tensor)
        self._waiting.setdefault(tensor.device, []).append(reading)
        return reading

    def fetch(self) -> None:
        """The one place that waits for a device."""
        waiting, self._waiting = self._waiting, {}
        for readings in waiting.values():
            values = np.array(torch.cat([reading.tensor for reading in readings]).tolist())
            for reading in readings:
                reading.values, values = np.split(values, [len(reading.tensor)])


def cells(tensor: torch.Tensor) -> torch.Tensor | None:
    """This process's numbers of a tensor, as real floats. None when it has none to read."""
    if type(tensor) not in ORDINARY:
        tensor = local_part(tensor)
        if type(tensor) not in ORDINARY:
            return None
    if tensor.is_meta:
        return None
    if tensor.dtype in _PLAIN and tensor.layout is torch.strided and not tensor.is_nested:
        # Offloading leaves a tensor its shape and takes its memory.
        return tensor if tensor.data_ptr() or not tensor.numel() else None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    found = cells_of(tensor)
    return torch.view_as_real(found.resolve_conj()) if found.is_complex() else found


def stacked(scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    """One vector, on an accelerator if any of the scalars is there."""
    if not scalars:
        return torch.zeros(0)
    devices = {scalar.device for scalar in scalars}
    if len(devices) > 1:
        device = next(scalar.device for scalar in scalars if not scalar.is_cpu)
        scalars = [scalar.to(device, non_blocking=True) for scalar in scalars]
    return torch.stack(list(scalars)).float()


def norms(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(position)
    found = list(tensors)
    for (_, dtype), positions in groups.items():
        wide = torch.float32 if dtype.itemsize < 4 else None
        group = foreach_norm([tensors[position] for position in positions], 2, dtype=wide)
        for position, norm in zip(positions, group, strict=True):
            found[position] = norm
    return stacked(found)


class Sample:
    """Evenly spread cells of some weights, as they were before an update."""

    def __init__(self, held: list[Held]) -> None:
        self.held = held
        self._before = self._take()

    def _take(self) -> list[torch.Tensor]:
        """One tensor for each run of weights that share a device."""
        runs: list[list[torch.Tensor]] = []
        self._lengths: list[list[int]] = []
        # What turns the norm of each sample into an estimate for its whole weight.
        self.factors: list[float] = []
        for each in self.held:
            weight = cells(each.get())
            assert weight is not None
            size = weight.numel()
            stride = -(-size // SAMPLED_CELLS) or 1
            # A stride that shares a factor with the length of a row would miss whole columns.
            while stride > 1 and math.gcd(stride, size) > 1:
                stride += 1
            count = -(-size // stride)
            dense = weight if weight.is_contiguous() or 0 not in weight.stride() else weight.clone()
            if not runs or runs[-1][0].device != weight.device:
                runs.append([])
                self._lengths.append([])
            runs[-1].append(dense.as_strided((count,), (stride,)))
            self._lengths[-1].append(count)
            self.factors.append(math.sqrt(size / count) if count else 0)
        return [torch.cat(run) for run in runs]

    def sizes(self) -> torch.Tensor:
        """The norm of each sample's change since it was taken."""
        changes: list[torch.Tensor] = []
        for old, new, lengths in zip(self._before, self._take(), self._lengths, strict=True):
            # An intended infinity has not moved, though its difference is NaN.
            changes += (new - old).where(new != old, 0).split(lengths)
        return norms(changes)


class Layers:
    """The layers of the watched models: the modules that own weights or have no children."""

    def __init__(self, models: Sequence[nn.Module], history: History) -> None:
        self.weights: list[Held] = []
        self.buffers: list[Held] = []
        self.devices: set[torch.device] = set()
        self._models, self._history = models, history
        self._column_of: dict[nn.Module, int] = {}
        # The layers whose dead units are told from the rows of their weight's gradient.
        self._by_gradient: list[tuple[int, nn.Module]] = []
        self._calls: Counter[int] = Counter()
        self._extremes: list[tuple[int, torch.Tensor]] = []
        self._dead: list[tuple[int, torch.Tensor]] = []
        self._has_channels_first = False

    def survey(self) -> None:
        """Modules may come and go, and move to a device, after the block has begun."""
        columns = {layer: column for column, layer in enumerate(self._history.layers)}
        self.weights, self.buffers, self._column_of, self._by_gradient = [], [], {}, []
        seen: set[int] = set()
        for address, module in self._modules():
            column = -1
            if own_parameters(module) or not children_of(module):
                column = self._column_of[module] = columns.setdefault(address, len(columns))
            if isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
                self._by_gradient.append((column, module))
            tables = ((own_parameters(module), self.weights), (own_buffers(module), self.buffers))
            for table, found in tables:
                for name, tensor in table.items():
                    if tensor is not None and id(tensor) not in seen:
                        seen.add(id(tensor))
                        found.append(Held(f"{address}.{name}".lstrip("."), column, table, name))
        tensors = [held.get() for held in (*self.weights, *self.buffers)]
        self.devices = {tensor.device for tensor in tensors}
        if new := list(columns)[len(self._history.layers) :]:
            self._history.add_layers(new)

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        """With the addresses that `tl.record` of the same models gives."""
        names: Counter[str] = Counter()
        for model in self._models:
            name = type_name(model)
            names[name] += 1
            prefix = name if names[name] == 1 else f"{name}_{names[name]}"
            yield from model.named_modules(prefix=prefix if len(self._models) > 1 else "")

    def by_layer(self, held: Sequence[Held], sizes: Numbers) -> Numbers:
        """The norm over each layer's tensors; NaN for a layer that has none among these."""
        columns, width = np.array([each.layer for each in held], int), len(self._history.layers)
        squares = np.bincount(columns, np.where(np.isnan(sizes), np.inf, sizes) ** 2, width)
        return np.where(np.bincount(columns, None, width), np.sqrt(squares), np.nan)

    def measure_output(self, module: nn.Module, output: Any) -> None:
        column = self._column_of.get(module)
        if column is None or self._calls[column] == CALLS_MEASURED:
            return
        self._calls[column] += 1
        if own_parameters(module):
            self._has_channels_first = isinstance(module, _CHANNELS_FIRST)
        if not isinstance(output, torch.Tensor):
            output = next((tensor for _, tensor in find_tensors(output)), None)
        value = None if output is None else cells(output)
        if value is None or not value.numel():
            return
        self._extremes += [(column, extreme) for extreme in torch.aminmax(value)]
        if value.ndim > 1 and (isinstance(module, _ONE_SIDED) or _is_one_sided_by_name(module)):
            axis = 1 if value.ndim > 3 or self._has_channels_first else value.ndim - 1
            greatest = value.amax([other for other in range(value.ndim) if other != axis])
            self._dead.append((column, (greatest <= 0).float().mean()))

    def measure_idle_rows(self) -> None:
        """A unit whose row of weights gets no gradient is dead, whichever function follows it."""
        for column, module in self._by_gradient:
            grad, of_bias = (_gradient(module, name) for name in ("weight", "bias"))
            if grad is not None and grad.ndim > 1 and grad.numel() and column in self._calls:
                rows = torch.linalg.vector_norm(grad.flatten(1), dim=1)
                # An input of zeros leaves the weights without a gradient, but not the bias.
                if of_bias is not None and of_bias.shape == rows.shape:
                    rows = rows + of_bias.abs()
                self._dead.append((column, (rows == 0).float().mean()))

    def take_outputs(self, readings: Readings) -> list[tuple[list[int], Reading]]:
        """The extremes and the dead shares since the last time, each with its layers."""
        taken = [
            ([column for column, _ in found], readings.add(stacked([size for _, size in found])))
            for found in (self._extremes, self._dead)
        ]
        self._extremes, self._dead, self._calls = [], [], Counter()
        return taken

    def greatest(self, columns: list[int], sizes: Numbers) -> Numbers:
        found = np.full(len(self._history.layers), np.nan)
        np.fmax.at(found, columns, np.where(np.isnan(sizes), np.inf, np.abs(sizes)))
        return found


def _gradient(module: nn.Module, name: str) -> torch.Tensor | None:
    weight = own_parameters(module).get(name)
    return None if weight is None or weight.grad is None else cells(weight.grad)


def _is_one_sided_by_name(module: nn.Module) -> bool:
    """transformers has classes of its own for these, such as `NewGELUActivation`."""
    return type(module).__name__.endswith(("GELUActivation", "SiLUActivation"))
