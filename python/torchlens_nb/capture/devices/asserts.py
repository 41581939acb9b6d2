"""Which operands of a call must lie in a range, on pain of an assert inside a device's kernel.

The CPU raises at once for an index out of range. CUDA launches the kernel, reports "device-side
assert triggered" at some later call, and refuses every call after that. So the operand has to be
measured before its kernel is launched:

    for valid in valid_ranges(name, args, kwargs):
        extremes = valid.extremes()                 # on the device, with no wait
        error = valid.error_for(*extremes.tolist())

The same ranges explain a call that has raised, on any device.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from torchlens_nb.ops.arguments import given
from torchlens_nb.ops.table import canonical
from torchlens_nb.tensors.facts import is_dense

# These raise on the host, or go on with a wrong value, which a trace must not turn into an error.
_WITHOUT_ASSERTS = frozenset({"cpu", "meta", "mps", "xla", "lazy"})
_INDEX_DTYPES = (torch.int64, torch.int32)
_LITERAL_INDEX = (int, list, np.ndarray, np.integer)


class ValidRange(NamedTuple):
    """`what` says why these are the ends, which both belong to the range."""

    operand: torch.Tensor
    least: float
    greatest: float
    what: str
    ignored: int | None = None
    # The host checks it and raises at once, so it trips no assert.
    is_checked_by_host: bool = False

    def outside(self, cells: torch.Tensor) -> torch.Tensor:
        cells = cells if cells.is_floating_point() else cells.long()
        outside = ~((cells >= self.least) & (cells <= self.greatest))
        return outside if self.ignored is None else outside & (cells != self.ignored)

    def extremes(self) -> torch.Tensor:
        """The operand's least and greatest cell. Both are NaN if any cell is."""
        cells = self.operand.detach()
        if self.ignored is not None:
            cells = cells.long()
            cells = cells.masked_fill(cells == self.ignored, 0)
        return torch.stack(cells.aminmax())

    def error_for(self, least: float, greatest: float) -> Exception | None:
        """What the CPU would raise for an operand with these extremes. It reads no tensor."""
        if self.least <= least and greatest <= self.greatest:
            return None
        found = least if greatest <= self.greatest else greatest
        if isinstance(found, float):
            return RuntimeError(f"{self.what}, but one is {found:.6g}")
        return IndexError(f"index {found} is out of range: {self.what}")


Arguments = Mapping[str, Any]
Rule = Callable[[Arguments], Iterator[ValidRange]]
RANGE_RULES: dict[str, Rule] = {}


def can_assert(func: str) -> bool:
    return canonical(func) in RANGE_RULES


def valid_ranges(func: str, args: Sequence[Any], kwargs: Arguments) -> list[ValidRange]:
    """Empty for a call that cannot assert, or is not on such a device. It launches no kernel."""
    if not can_assert(func):
        return []
    tensors = [it for it in (*args, *kwargs.values()) if isinstance(it, torch.Tensor)]
    if not tensors or tensors[0].device.type in _WITHOUT_ASSERTS:
        return []
    if not all(map(_has_plain_cells, tensors)):
        return []
    ranges = [it for it in ranges_of(func, args, kwargs) if not it.is_checked_by_host]
    return ranges if all(_has_plain_cells(it.operand) for it in ranges) else []


def _has_plain_cells(tensor: torch.Tensor) -> bool:
    """A subclass, as a sharded table, has ranges of its own. With no cell, no kernel runs."""
    return is_dense(tensor) and tensor.numel() > 0


def ranges_of(func: str, args: Sequence[Any], kwargs: Arguments) -> list[ValidRange]:
    """The ranges of a call that `can_assert`, whoever checks them."""
    # torch refuses a malformed call by itself, and says it better.
    with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        named = (
            {"input": args[0], "indices": args[1]}
            if func in ("getitem", "setitem")
            else given(func, args, kwargs)
        )
        return list(RANGE_RULES[canonical(func)](named))
    return []


def _rule(funcs: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RANGE_RULES.update(dict.fromkeys(funcs.split(), rule))
        return rule

    return register


def _indices(
    operand: torch.Tensor, size: int, what: str, from_end: bool = False
) -> Iterator[ValidRange]:
    if operand.dtype in _INDEX_DTYPES:
        yield ValidRange(operand, -size if from_end else 0, size - 1, what.format(size))


@_rule("embedding embedding_bag")
def _rows(call: Arguments) -> Iterator[ValidRange]:
    indices = call["indices" if "indices" in call else "input"]
    return _indices(indices, len(call["weight"]), "the table has {} rows")


@_rule("cross_entropy nll_loss multi_margin_loss")
def _labels(call: Arguments) -> Iterator[ValidRange]:
    shape, labels = list(call["input"].shape), call["target"]
    classes = shape.pop(1 if len(shape) > 1 else 0)
    if labels.dtype in (torch.int64, torch.uint8) and list(labels.shape) == shape:
        ignored = call.get("ignore_index", -100)
        yield ValidRange(labels, 0, classes - 1, f"there are {classes} classes", ignored)


@_rule("one_hot")
def _classes(call: Arguments) -> Iterator[ValidRange]:
    indices, classes = call.get("input", call.get("tensor")), call.get("num_classes", -1)
    if classes > 0:
        yield from _indices(indices, classes, "there are {} classes")
    elif indices.dtype is torch.int64:
        yield ValidRange(indices, 0, math.inf, "a class is never negative")


@_rule("gather index_select index_add index_copy index_reduce scatter scatter_add scatter_reduce")
def _along_dimension_from_start(call: Arguments) -> Iterator[ValidRange]:
    return _along_dimension(call, from_end=False)


@_rule("index_fill")
def _along_dimension_from_either_end(call: Arguments) -> Iterator[ValidRange]:
    return _along_dimension(call, from_end=True)


def _along_dimension(call: Arguments, from_end: bool) -> Iterator[ValidRange]:
    size, what = call["input"].shape[call["dim"]], f"dimension {call['dim']} has size {{}}"
    return _indices(call["index"], size, what, from_end)


@_rule("take put")
def _flat(call: Arguments) -> Iterator[ValidRange]:
    return _indices(call["index"], call["input"].numel(), "the tensor has {} cells", from_end=True)


@_rule("getitem setitem index_put")
def _subscript(call: Arguments) -> Iterator[ValidRange]:
    tensor, key = call["input"], call["indices"]
    is_several = isinstance(key, list) and not all(isinstance(item, int) for item in key)
    items = [
        torch.as_tensor(item, device="cpu") if isinstance(item, _LITERAL_INDEX) else item
        for item in (key if is_several or isinstance(key, tuple) else (key,))
    ]
    dim = 0
    for item in items:
        if isinstance(item, torch.Tensor) and item.dtype in _INDEX_DTYPES:
            what = f"dimension {dim} has size {{}}"
            for valid in _indices(item, tensor.shape[dim], what, from_end=True):
                # A tensor of no dimensions is read by the host, as a number is.
                yield valid._replace(is_checked_by_host=not item.dim())
        dim += tensor.dim() - sum(map(_dimensions, items)) if item is ... else _dimensions(item)


def _dimensions(item: object) -> int:
    """How many dimensions of the tensor this part of a subscript stands for."""
    if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return 0 if item is None or item is ... else 1


@_rule("binary_cross_entropy")
def _probabilities(call: Arguments) -> Iterator[ValidRange]:
    for name in ("input", "target"):
        if call[name].is_floating_point():
            yield ValidRange(call[name], 0, 1, f"all elements of {name} should be between 0 and 1")


@_rule("multinomial")
def _weights(call: Arguments) -> Iterator[ValidRange]:
    weights = call["input"]
    greatest = torch.finfo(weights.dtype).max
    yield ValidRange(weights, 0, greatest, "probabilities should be finite and not negative")
