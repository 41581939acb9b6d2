"""The layers of the watched models, and what their outputs show on sampled steps."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from torchlens_nb.capture.inventory import type_name
from torchlens_nb.internals.torch_private import children_of, own_buffers, own_parameters
from torchlens_nb.questions.watch.batched_history import BatchedHistory
from torchlens_nb.questions.watch.norms import (
    ModelTensor,
    Numbers,
    Reading,
    Readings,
    cells,
    stacked,
)
from torchlens_nb.questions.watch.outlets import Outlets
from torchlens_nb.records.history import Quantity
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.facts import gradient_of, holds_packed_bytes

# A layer that runs many times in a step, as a recurrent cell does, is measured this often.
CALLS_MEASURED = 4

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ONE_SIDED = (nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish)
# These hand on what they get, so they would only repeat the layer before them.
_PASSIVE = (nn.Dropout, nn.Identity, nn.Flatten)
_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)


class Layers:
    """The layers of the watched models: the modules that own weights or have no children."""

    def __init__(self, history: BatchedHistory, outlets: Outlets) -> None:
        self.weights: list[ModelTensor] = []
        self.buffers: list[ModelTensor] = []
        self.devices: set[torch.device] = set()
        self.accelerators: list[torch.device] = []
        self._history, self._outlets = history, outlets
        self._column_of: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        # The layers whose dead units are told from the rows of their weight's gradient.
        self._by_gradient: list[tuple[int, Mapping[str, Any]]] = []
        self._calls: Counter[int] = Counter()
        self._extremes: list[tuple[int, torch.Tensor]] = []
        self._dead: list[tuple[int, torch.Tensor]] = []
        self._has_channels_first = False

    def let_go(self) -> None:
        self.weights, self.buffers, self._by_gradient = [], [], []

    def survey(self, models: Sequence[nn.Module], others: Mapping[str, torch.Tensor]) -> None:
        """Modules may come and go, and move to a device, after the block has begun.

        others: the weights that an optimizer holds, of which some may belong to no model.
        """
        self.let_go()
        modules, history = list(named_modules(models)), self._history
        for address, module in modules:
            if (known := self._column_of.get(module)) is not None:
                history.layers[known] = address
        columns = {layer: column for column, layer in enumerate(history.layers)}
        seen: set[int] = set()

        def column_for(address: str, kind: str) -> int:
            if address not in columns:
                columns[address] = len(history.layers)
                history.add_layers([address], [kind])
            return columns[address]

        for address, module in modules:
            column = -1
            if own_parameters(module) or not (children_of(module) or isinstance(module, _PASSIVE)):
                column = self._column_of[module] = column_for(address, type_name(module))
            if isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
                self._by_gradient.append((column, own_parameters(module)))
            tables = ((own_parameters(module), self.weights), (own_buffers(module), self.buffers))
            for table, found in tables:
                # A scripted module has a class of its own for these, without `get`.
                table = table if isinstance(table, dict) else dict(table.items())
                for name, tensor in table.items():
                    if tensor is not None and id(tensor) not in seen:
                        seen.add(id(tensor))
                        if not holds_packed_bytes(tensor, module):
                            found.append(
                                ModelTensor(f"{address}.{name}".lstrip("."), column, table, name)
                            )
        for address, tensor in others.items():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                column = column_for(address, "Parameter")
                self.weights.append(ModelTensor(address, column, {address: tensor}, address))
        self.devices = {held.get().device for held in (*self.weights, *self.buffers)}
        self.accelerators = [it for it in self.devices if it.type not in ("cpu", "meta")]

    def record(self, step: int, quantity: Quantity, values: Callable[[], Numbers]) -> None:
        """`values` may be called many steps later, so it must hold no tensor."""
        history = self._history
        history.later(lambda: history.set_layers(step, quantity, values()))
        self._outlets.measured(step, quantity, values)

    def by_layer(self, columns: NDArray[np.int64], sizes: Numbers, among: Any = ...) -> Numbers:
        """The norm over each layer's tensors; NaN for a layer that has none among these."""
        columns, sizes = columns[among], sizes[among]
        found = np.full(len(self._history.layers), np.nan)
        # `fmin` turns a NaN into infinity.
        with np.errstate(over="ignore"):
            found[columns] = np.fmin(np.bincount(columns, sizes * sizes)[columns] ** 0.5, np.inf)
        return found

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
        for column, table in self._by_gradient:
            grad, of_bias = (_gradient(table.get(name)) for name in ("weight", "bias"))
            if grad is not None and grad.ndim > 1 and grad.numel() and column in self._calls:
                rows = torch.linalg.vector_norm(grad.flatten(1), dim=1)
                # An input of zeros leaves the weights without a gradient, but not the bias.
                if of_bias is not None and of_bias.shape == rows.shape:
                    rows = rows + of_bias.abs()
                self._dead.append((column, (rows == 0).float().mean()))

    def take_outputs(self, readings: Readings) -> list[tuple[list[int], Reading]]:
        """The extremes and the dead shares since the last time, each with its layers."""
        if not self._calls:
            return []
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


def named_modules(models: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """With the addresses that `tl.record` of the same models gives."""
    names: Counter[str] = Counter()
    seen: set[nn.Module] = set()
    for model in models:
        name = type_name(model)
        names[name] += 1
        prefix = name if names[name] == 1 else f"{name}_{names[name]}"
        yield from model.named_modules(seen, prefix if len(models) > 1 else "")


def _gradient(weight: torch.Tensor | None) -> torch.Tensor | None:
    return None if (grad := gradient_of(weight)) is None else cells(grad)


def _is_one_sided_by_name(module: nn.Module) -> bool:
    """transformers has classes of its own for these, such as `NewGELUActivation`."""
    return type(module).__name__.endswith(("GELUActivation", "SiLUActivation"))
