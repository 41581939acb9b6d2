"""Finds the ops whose literal arguments may hold a number that was computed from data.

Such a number comes back as in `x / x.max().item()`, perhaps after Python has computed with it.
So after the first read a number is trusted only when something else accounts for it. A float may
also have been read before the capture, so it needs that everywhere.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from math import prod

import numpy as np
import torch

from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord

# Without its sign. The digits of a name, as in float32, are not a number.
NUMBER = re.compile(r"(?<![A-Za-z\d])\d+(?:\.\d*)?(?:e[-+]?\d+)?")
_NOT_CODE = re.compile(r"""'[^']*'|"[^"]*"|#.*""")
_MAX_REMEMBERED = 4096
_NUMBERS_AND_SEQUENCES = (int, float, list, tuple)
# Masks and guards against division by zero are made of these.
_LIMITS = frozenset(
    limit
    for info in map(torch.finfo, (torch.float16, torch.bfloat16, torch.float32, torch.float64))
    for limit in (0, 1, info.max, info.eps, info.tiny)
)


class PythonReads:
    """What Python has read out of tensors during one capture."""

    def __init__(self) -> None:
        # How many ops had run before the first read.
        self.first: int | None = None
        self._numbers: set[float] = set()
        self._too_many = False

    def note(self, returned: object, ops_so_far: int) -> None:
        """Takes the result of `item`, `tolist`, `int`, `numpy` and their like."""
        # A truth value picks a branch, which the graph shows anyway.
        if type(returned) not in (int, float, complex, list, np.ndarray):
            return
        if self.first is None:
            self.first = ops_so_far
        if not self._too_many:
            cells = np.asarray(returned)
            self._too_many = max(cells.size, len(self._numbers)) > _MAX_REMEMBERED
            self._numbers.update(np.abs(cells.flat[:_MAX_REMEMBERED]).tolist())

    def quoting(
        self, ops: Sequence[OpRecord], modules: Iterable[object] | None = None
    ) -> tuple[int, ...]:
        found = set() if modules is None else _with_unexplained_floats(ops, modules)
        if self.first is None:
            return tuple(sorted(found))

        def is_trusted(number: float, op: OpRecord) -> bool:
            if number in self._numbers:
                return False
            in_source = op.source is not None and number in _written_in(op.source.text)
            return in_source or (not self._too_many and _is_setting(number, op))

        return tuple(sorted({*found, *_quoting(ops, self.first, is_trusted)}))


def quoting_ops(recording: Recording) -> frozenset[int]:
    """The ops that capture found or, for a trace that does not list them, those that might be."""
    document = recording.document
    if document.quoting_ops is not None:
        return frozenset(document.quoting_ops)
    # No op read these scalars, so Python did.
    scalars = [
        op
        for op in document.ops
        if op.shape is not None and prod(op.shape) == 1
        if op.kind != "output" and not recording.children[op.index]
    ]
    if any(notice.code == "python_values" for notice in document.notices):
        first = 0
    else:
        first = scalars[0].index + 1 if scalars else len(document.ops)
    read = {op.absmax for op in scalars}
    return frozenset(
        _quoting(document.ops, first, lambda n, op: n not in read and _is_setting(n, op))
    )


def _with_unexplained_floats(ops: Sequence[OpRecord], modules: Iterable[object]) -> set[int]:
    """A float is explained by the op's line, a module's attribute or the function's defaults."""
    held = chain.from_iterable(vars(it).values() for it in modules if it is not None)
    attributes = cache(lambda: _floats_among(held))

    # Large models repeat the same few arguments and lines.
    @cache
    def is_unexplained(text: str, line: str, func: str) -> bool:
        floats = _floats_in(text)
        floats = floats and floats - _written_in(line) - _defaults_of(func)
        return bool(floats) and not floats <= attributes()

    return {
        op.index
        for op in ops
        for arg in op.args
        if arg.text and is_unexplained(arg.text, op.source.text if op.source else "", op.func)
    }


def _floats_in(text: str) -> set[float]:
    return {float(number) for number in NUMBER.findall(text) if not number.isdigit()} - _LIMITS


def _floats_among(values: Iterable[object]) -> set[float]:
    """Also those in a short tuple or list, such as the factors of an upsampling."""
    # Most of a module's attributes are torch's own dictionaries, so those are sifted out first.
    wanted = [it for it in values if isinstance(it, _NUMBERS_AND_SEQUENCES)]
    flat = (it for v in wanted for it in (v[:8] if isinstance(v, (list, tuple)) else [v]))
    return {abs(value) for value in flat if isinstance(value, (int, float))}


@cache
def _defaults_of(func: str) -> set[float]:
    """The functions of `torch.nn.functional` pass on their defaults as if they had been given."""
    return _floats_among(getattr(vars(torch.nn.functional).get(func), "__defaults__", None) or ())


def _written_in(line: str) -> set[float]:
    """A number in a string or a comment is not what the op was given."""
    return _numbers_in(_NOT_CODE.sub("", line))


def _numbers_in(text: str) -> set[float]:
    return set(map(float, NUMBER.findall(text)))


def _quoting(
    ops: Sequence[OpRecord], first: int, is_trusted: Callable[[float, OpRecord], bool]
) -> tuple[int, ...]:
    found = []
    for op in ops[first:]:
        numbers = _numbers_in(" ".join([op.name, *(arg.text or "" for arg in op.args)])) - {0, 1}
        if not all(is_trusted(number, op) for number in numbers):
            found.append(op.index)
    return tuple(found)


def _is_setting(number: float, op: OpRecord) -> bool:
    """A size of the result, or one digit, as in a stride of 2 or an epsilon of 1e-05."""
    return number in (op.shape or ()) or float(f"{number:.0e}") == number
