"""Tells a difference from rounding, by holding both sides to a run in a wider float."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch

from torchlens_nb.ops.masks import mask_level
from torchlens_nb.rules.inspection import CannotCheck

# The compiled side may be this many times as far from the wide run as the eager side is. Inductor
# is usually within 1.6 on a small Llama or ResNet. The largest error varies more than the norm.
_ALLOWED = {2.0: 4, math.inf: 8}
# Runs with noise round more coarsely than any kernel, so their error needs less of a margin.
_ALLOWED_BY_NOISE = 2
_NOISY_RUNS = 2
# Nothing within this many roundings of float32 is a difference, however exact the eager side is.
_FLOOR = 32 * torch.finfo(torch.float32).eps
# Where rounding alone may move a result by this share, agreement shows nothing.
_USELESS = 0.5


class Key(NamedTuple):
    is_gradient: bool
    name: str

    def __str__(self) -> str:
        return f"the gradient of {self.name}" if self.is_gradient else self.name


Results = dict[Key, torch.Tensor]


class CompiledDifference(NamedTuple):
    key: Key
    evidence: str
    numbers: dict[str, float]


class Judge:
    """`run_wide(seed)` gives the results in a wider float, with noise unless the seed is None.

    `rounding` is the step of the model's narrowest float.
    """

    def __init__(
        self, eager: Results, run_wide: Callable[[int | None], Results], rounding: float
    ) -> None:
        self._eager, self._run_wide, self._rounding = eager, run_wide, rounding
        # Why the latest results could not be judged in full.
        self.gap = ""

    def differences(self, compiled: Results) -> Iterator[CompiledDifference]:
        """Outputs come before gradients."""
        self.gap = ""
        for key in sorted({**self._eager, **compiled}, key=lambda key: key.is_gradient):
            eager, other = self._eager.get(key), compiled.get(key)
            if key.is_gradient:
                # A gradient of zeros is as good as none.
                like = eager if other is None else other
                assert like is not None
                eager, other = (torch.zeros_like(like) if t is None else t for t in (eager, other))
            if eager is None or other is None or _kind(eager) != _kind(other):
                yield CompiledDifference(key, f"is {_kind(other)} in place of {_kind(eager)}", {})
            elif not eager.equal(other) and (found := self._difference(key, eager, other)):
                yield found

    def _difference(
        self, key: Key, eager: torch.Tensor, other: torch.Tensor
    ) -> CompiledDifference | None:
        coarse = self._rounding > _FLOOR
        ordinary = _is_ordinary(eager) & _is_ordinary(other)
        same_kind = (_special(eager) == _special(other)).all()
        if same_kind and eager.is_floating_point():
            gap = _error(eager, other, ordinary, math.inf)
            if (
                gap
                <= _FLOOR * _error(eager, eager.new_zeros(()), ordinary, 2.0) / eager.numel() ** 0.5
            ):
                return None
        wide = self._wide.get(key)
        if wide is None or wide.shape != eager.shape:
            if not key.is_gradient:
                raise CannotCheck("the model takes another path in a wider float")
            wide = torch.zeros_like(eager)
        if not (eager.is_floating_point() or eager.is_complex()):
            # A choice that rounding can tip, as of the largest logit, is no fault.
            sides = [wide, *(run.get(key, wide) for run in self._noisy)]
            wrong = int(torch.stack([other != it for it in (eager, *sides)]).all(0).sum())
            if not wrong or (coarse and wrong <= max(1, 0.05 * eager.numel())):
                self.gap = f"rounding changes {key}" if wrong else self.gap
                return None
            return CompiledDifference(
                key, f"differs in {wrong:,} of {eager.numel():,} cells", {"cells": wrong}
            )
        kinds = _special(other)
        if count := int(((kinds != _special(eager)) & (kinds != _special(wide))).sum()):
            words = f"differs in being finite or masked, in {count:,} of {eager.numel():,} cells"
            return CompiledDifference(key, words, {"cells": count})
        ordinary &= _is_ordinary(wide)
        for order, margin in _ALLOWED.items():
            scale = _error(wide, wide.new_zeros(()), ordinary, order)
            if key.is_gradient:
                # A gradient that is zero by symmetry, as of a bias before a norm, is all rounding.
                scale = max(scale, self._usual_gradient * eager.numel() ** (1 / order))
            own, error = (_error(it, wide, ordinary, order) for it in (eager, other))
            allowed = margin * own + max(_FLOOR, self._rounding) * scale
            if error > allowed:
                noise = (_error(run.get(key, wide), wide, ordinary, order) for run in self._noisy)
                allowed += _ALLOWED_BY_NOISE * max(noise)
            if error > allowed:
                size = scale or _error(other, other.new_zeros(()), ordinary, order)
                words = (
                    f"is off by {error / size:.2g} of its size from a run in a wider float, where "
                    f"the eager pass is off by {own / size:.2g}"
                )
                return CompiledDifference(
                    key, words, {"error": error / size, "eager_error": own / size}
                )
            if order == 2 and allowed > _USELESS * scale:
                self.gap = f"rounding alone moves {key} too far to tell"
        return None

    @cached_property
    def _wide(self) -> Results:
        return self._run_wide(None)

    @cached_property
    def _noisy(self) -> list[Results]:
        """One run may round luckily, or pass a kink that the next one tips over."""
        return [self._run_wide(seed) for seed in range(_NOISY_RUNS)]

    @cached_property
    def _usual_gradient(self) -> float:
        """The median over the weights of a gradient's root mean square."""
        sizes = sorted(
            _error(value, value.new_zeros(()), _is_ordinary(value), 2.0) / value.numel() ** 0.5
            for key, value in self._wide.items()
            if key.is_gradient and value.numel()
        )
        return sizes[len(sizes) // 2] if sizes else 0.0


def _kind(value: torch.Tensor | None) -> str:
    if value is None:
        return "missing"
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"


def _special(value: torch.Tensor) -> torch.Tensor:
    """0 for an ordinary cell, 1 for NaN, 2 for +inf, and 3 for -inf or a mask."""
    if not value.is_floating_point():
        return value.isnan().int()
    is_masked = value <= max(mask_level(value.dtype, certain=True), _MASKED)
    return value.isnan().int() + 2 * value.isposinf() + 3 * is_masked


# A mask of float32 or bfloat16 is still one after it has been widened.
_MASKED = mask_level(torch.bfloat16, certain=True)


def _is_ordinary(value: torch.Tensor) -> torch.Tensor:
    return _special(value) == 0


def _error(one: torch.Tensor, other: torch.Tensor, cells: torch.Tensor, order: float) -> float:
    wide = torch.promote_types(one.dtype, torch.float64)
    gap = torch.where(cells, one.to(wide) - other.to(wide), 0)
    return float(torch.linalg.vector_norm(gap, order)) if gap.numel() else 0.0
