"""Tells whether an iterator has moved on, which nothing can wind back."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import length_hint
from types import GeneratorType
from typing import Any

from torch import nn

from torchlens_nb.internals.interpreter import held_by
from torchlens_nb.rerun.reach import PLAIN, attributes_of

_DEEPEST = 5


def is_iterator(value: object) -> bool:
    # A file that is only written to, such as a log, gives the call nothing.
    if issubclass(type(value), io.IOBase):
        return "r" in str(attributes_of(value).get("mode", getattr(value, "mode", "")))
    return hasattr(type(value), "__next__") and not issubclass(type(value), nn.Module)


class Position:
    def __init__(self, iterator: Any) -> None:
        self._iterator, self.name = iterator, type(iterator).__name__
        self._marks = list(_marks(iterator, _DEEPEST))

    def has_moved(self) -> bool:
        now = list(_marks(self._iterator, _DEEPEST))
        return len(now) != len(self._marks) or not all(map(_is_same, now, self._marks))


def moved(positions: Iterable[Position]) -> str:
    """Why a call cannot be made again, or "" if none of these has moved."""
    name = next((position.name for position in positions if position.has_moved()), "")
    return name and f"the call reads from an iterator ({name}), which cannot be wound back"


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) in PLAIN and type(one) is type(other) and one == other)


def _marks(iterator: Any, depth: int) -> Iterator[object]:
    """What it holds, and what it tells of its position."""
    kind = type(iterator)
    if kind is itertools.cycle:
        # From its second round on it shows nothing, so it has to count as moved.
        yield object()
    elif kind in (itertools.count, itertools.repeat):
        yield repr(iterator)
    elif kind is GeneratorType:
        yield iterator.gi_frame and iterator.gi_frame.f_lasti
    elif issubclass(kind, io.IOBase):
        # It raises once `next` has read from a text file.
        with suppress(OSError, ValueError):
            yield iterator.tell()
        return
    yield length_hint(iterator) if kind.__module__ == "builtins" else None
    attributes = attributes_of(iterator)
    for held in list(attributes.values()) if attributes else held_by(iterator):
        if depth and (type(held) is tuple or is_iterator(held)):
            yield from _marks(held, depth - 1)
        else:
            yield held
