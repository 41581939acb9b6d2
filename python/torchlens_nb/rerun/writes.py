"""Copies of the values of tensors, each taken just before a kernel first writes to it."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from torchlens_nb.internals.constructors import CONSTRUCTOR_KERNELS, as_constructed
from torchlens_nb.internals.torch_private import (
    DispatchMode,
    outside_compiler,
    without_function_modes,
)
from torchlens_nb.ops.functions import describe
from torchlens_nb.rerun.invoke import extent, results_of
from torchlens_nb.tensors.facts import geometry_of


class SavedValues:
    """It writes through the storage, so a backward pass over an earlier run is not refused."""

    def __init__(self, tensor: torch.Tensor, on_cpu: bool) -> None:
        start, stop = span_of(tensor)
        self._storage, self._stop = tensor.untyped_storage(), stop
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
            self._live = empty.set_(self._storage, start, (stop - start,), (1,))
            self._copy = self._live.to("cpu" if on_cpu else tensor.device, copy=True)

    def __call__(self) -> None:
        # FSDP frees the memory of a gathered weight.
        if self._storage.nbytes() < self._stop:
            return
        # Memory on the CPU may be mapped read-only. On a device, to compare would be to wait.
        if not (self._live.is_cpu and torch.equal(self._live, self._copy)):
            self._live.copy_(self._copy)


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage that it covers, since a batch may be a slice of a whole data set."""
    geometry = geometry_of(tensor)
    return geometry.offset * tensor.itemsize, extent(geometry) * tensor.itemsize


class WriteGuard(DispatchMode):
    """Tells of each tensor and generator that a kernel is about to change."""

    def __init__(self, before_change: Callable[[Any], None]) -> None:
        super().__init__()
        self._before_change = before_change

    @outside_compiler
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        function = describe(func)
        with without_function_modes():
            changed: list[Any] = function.written(args, kwargs)
            # The schemas of these kernels leave out that they update running statistics.
            if "batch_norm" in function.name or function.name == "instance_norm":
                changed += [tensor for tensor in results_of(args, ()) if tensor.ndim == 1]
            if (generator := kwargs.get("generator")) is not None:
                changed.append(generator)
            for value in changed:
                self._before_change(value)
            returned = func(*args, **kwargs)
            if function.name in CONSTRUCTOR_KERNELS and type(returned) is torch.Tensor:
                return as_constructed(returned, sys._getframe(1))
        return returned
