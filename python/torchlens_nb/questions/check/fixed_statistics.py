"""Runs batch norm with given statistics, so that its rows no longer depend on each other."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A mean and a variance, or None for a call that is to run as it is.
Statistics = tuple[torch.Tensor, torch.Tensor] | None


class FixedStatistics(TorchFunctionMode):
    """`statistics` has one entry for each call of batch norm, in order."""

    def __init__(self, statistics: list[Statistics]) -> None:
        super().__init__()
        self._statistics = iter(statistics)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.batch_norm and (fixed := next(self._statistics, None)):
            # torch hands a mode the running statistics by position, and the rest by keyword.
            args, kwargs = (args[0], *fixed), {**kwargs, "training": False}
        elif func is torch.batch_norm and (fixed := next(self._statistics, None)) and not kwargs:
            args = (*args[:3], *fixed, False, *args[6:])
        return func(*args, **kwargs)
