"""Runs batch norm with given statistics, so that its rows no longer depend on each other."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A mean and a variance, or None for a call that is to run as it is.
Statistics = tuple[torch.Tensor, torch.Tensor] | None


def with_statistics(func: Callable[..., Any], statistics: list[Statistics]) -> Callable[..., Any]:
    """`statistics` has one entry for each call of batch norm that `func` makes, in order."""

    def with_fixed_statistics(*args: Any, **kwargs: Any) -> Any:
        with _FixedStatistics(statistics):
            return func(*args, **kwargs)

    return with_fixed_statistics


class _FixedStatistics(TorchFunctionMode):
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
