"""Where in the code an op ran, and the label that follows from it.

An op's place is its module and the chain of call sites from that module's `forward` down to it.
Ops with the same place are passes of one layer.
"""

import linecache
import os
from collections import Counter
from collections.abc import Hashable
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

import torch

from torchlens_nb.records.schema import OpRecord, Source
from torchlens_nb.records.torch_private import is_compiler_entry

_LIBRARIES = (str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parents[1]) + os.sep)
_FUNCTION_APPLY = torch.autograd.Function.apply.__code__
_MAX_LINE = 200


class _CallSite(NamedTuple):
    number: int
    source: Source | None
    # Held so that its id, which the cache is keyed by, is not reused.
    code: CodeType


class Location(NamedTuple):
    place: tuple[int, ...]
    source: Source | None
    autograd_function: str


NOWHERE = Location((), None, "")


class Locator:
    def __init__(self) -> None:
        self.saw_compiled = False
        self._sites: dict[tuple[int, int], _CallSite] = {}
        self._numbers: dict[Hashable, int] = {}

    def locate(self, frame: FrameType | None, boundary: FrameType | None) -> Location:
        """The call sites from `frame` up to `boundary`, and the innermost line outside torch."""
        sites = self._sites
        place = []
        source = None
        function = ""
        inside = True
        while frame is not None:
            code = frame.f_code
            site = sites.get((id(code), frame.f_lasti)) or self._learn(frame)
            source = source or site.source
            if frame is boundary:
                inside = False
            if inside:
                place.append(site.number)
                if code is _FUNCTION_APPLY:
                    function = frame.f_locals["cls"].__name__
            elif source:
                break
            frame = frame.f_back
        return Location(tuple(place), source, function)

    def _learn(self, frame: FrameType) -> _CallSite:
        code = frame.f_code
        # One call can have several offsets once Python has specialised it, but it has one position.
        position = next(islice(code.co_positions(), frame.f_lasti // 2, None))
        number = self._numbers.setdefault((id(code), position), len(self._numbers))
        self.saw_compiled |= is_compiler_entry(code)
        site = _CallSite(number, _source(code, frame.f_lineno), code)
        self._sites[id(code), frame.f_lasti] = site
        return site


def _source(code: CodeType, line: int) -> Source | None:
    if code.co_filename.startswith(_LIBRARIES):
        return None
    text = linecache.getline(code.co_filename, line).strip()[:_MAX_LINE]
    return Source(code.co_filename, line, code.co_name, text)


def source_of_exception(traceback: TracebackType | None) -> Source | None:
    source = None
    while traceback is not None:
        source = _source(traceback.tb_frame.f_code, traceback.tb_lineno) or source
        traceback = traceback.tb_next
    return source


class Labeller:
    def __init__(self, ops: list[OpRecord]) -> None:
        self._ops = ops
        self._uses: Counter[str] = Counter()
        # For each place: its label, its first op and its passes so far.
        self._layers: dict[Hashable, tuple[str, int, int]] = {}

    def next_end(self, kind: str) -> str:
        """The label of the next input or output."""
        self._uses[kind] += 1
        return f"{kind}_{self._uses[kind]}"

    def next_op(self, func: str, place: Hashable) -> str:
        known = self._layers.get(place)
        if known is None:
            self._uses[func] += 1
            layer = f"{func}_{self._uses[func]}_{len(self._layers) + 1}"
            self._layers[place] = (layer, len(self._ops), 1)
            return layer
        layer, first, passes = known
        self._layers[place] = (layer, first, passes + 1)
        if passes == 1:
            self._ops[first].label = f"{layer}:1"
        return f"{layer}:{passes + 1}"
