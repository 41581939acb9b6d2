"""Runs a whole call, with its backward pass, in a wider float."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchlens_nb.analysis.replay import widened
from torchlens_nb.ops.functions import Role, describe
from torchlens_nb.ops.table import AFFINE, CONVOLUTIONS, FLOAT_CASTS, MOVES_DATA, VIEWS
from torchlens_nb.rerun.invoke import substitute

# Kernels that add up many cells, or approximate a function, are off by a few roundings.
_FLOAT32_ERROR = 4 * torch.finfo(torch.float32).eps
_LAYERS = AFFINE | CONVOLUTIONS


class Widened(TorchFunctionMode):
    """Each call gets its operands in `wide`. The weights stay as they are.

    draws: the dtype of each call of a random function, which is kept so that it draws the same.
    """

    def __init__(self, wide: torch.dtype, draws: list[torch.dtype]) -> None:
        super().__init__()
        self._wide, self._draws = wide, iter(draws)
        self._noise: torch.Generator | None = None
        self._rounding = 0.0

    def with_noise(self, rounding: float, seed: int) -> "Widened":
        """Disturb each result as rounding would. `rounding` is that of the model's layers."""
        self._noise, self._rounding = torch.Generator().manual_seed(seed), rounding
        return self

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        function, kwargs = describe(func), kwargs or {}
        # A view of a wide copy would lose what is written to it.
        is_view = function.name in VIEWS and function.name not in FLOAT_CASTS
        if function.role not in (Role.OP, Role.OPEN) or is_view:
            return func(*args, **kwargs)
        written = function.written(args, kwargs)
        dtype = next(self._draws, self._wide) if function.random else self._wide
        if written and written[0].is_floating_point():
            dtype = written[0].dtype

        def cast(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return value if function.random else widened(value, self._wide)
            is_kept = any(value is each for each in written) or value.dtype.itemsize < 2
            return value.to(dtype) if value.is_floating_point() and not is_kept else value

        args, kwargs = substitute((args, kwargs), cast, torch.Tensor | torch.dtype)
        if function.name in ("half", "bfloat16", "float"):
            return args[0].to(self._wide)
        result = func(*args, **kwargs)
        if written or not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return result
        result = result.to(widened(result.dtype, self._wide))
        if self._noise is None or function.name in MOVES_DATA:
            return result
        size = max(_FLOAT32_ERROR, self._rounding * (function.name in _LAYERS))
        noise = torch.randn(result.shape, generator=self._noise, device="cpu").to(result)
        return result * (1 + size * noise)
