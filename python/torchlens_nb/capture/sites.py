"""Where in the code an op ran, and the label that follows from it.

An op's place is its module and the chain of call sites from that module's `forward` down to it.
Ops with the same place are passes of one layer.
"""

import linecache
import os
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from types import CodeType, FrameType, TracebackType

import torch
from msgspec import Struct

from torchlens_nb.internals.frames import ACCELERATE_HOOKS, TORCH_FOLDER, autograd_function_of
from torchlens_nb.internals.interpreter import position_in_source
from torchlens_nb.internals.torch_private import is_compiler_entry
from torchlens_nb.records.schema import CallRecord, OpRecord, Source

_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (str(TORCH_FOLDER) + os.sep, _OURS, "<frozen ")
_COMMAND = os.path.join(_OURS, "cli", "main.py")
# The parts of this package that read a finished trace, which a user may do during another capture.
_READERS = tuple(
    _OURS + part.replace("/", os.sep)
    for part in """analysis/ arrays/ bridge/ cards/ explorer/ export/ graph/ results/ rules/
    questions/compare/ questions/explain/""".split()
)
# These call the model, although they lie among the readers.
_RUNNERS = (os.path.join(_OURS, "results", "tracing.py"),)
# The compiler of torch 2.6 tries out operators when it is imported, which may be during a run.
_READERS += (str(TORCH_FOLDER / "_dynamo" / "variables"),)
_MAX_LINE = 200
_TRACE_ENTRY = re.compile(r'File "(.+)", line (\d+), in (.+)(?:\n {4}(.*))?')
# A program may have been exported on another machine.
_IN_TORCH = re.compile(r"-packages[/\\]torch[/\\]")


class Location(Struct, gc=False):
    # The same for all calls that come through the same chain of call sites.
    place: int
    source: Source | None
    autograd_function: str
    # Whether the call is ours, made to show or analyse an earlier trace.
    reads_a_trace: bool = False


NOWHERE = Location(0, None, "")


class _Chain(Struct, gc=False):
    """The call sites from a call of torch outwards. Most calls find their chain already known."""

    location: Location
    # The chains that are one frame longer, by the id of that frame's code and its offset.
    longer: "dict[tuple[int, int], _Chain]"


class _CallSite(Struct, gc=False):
    position: Hashable
    source: Source | None
    autograd_function: str
    reads_a_trace: bool
    # Held so that its id, which the caches are keyed by, is not reused.
    code: CodeType


class Locator:
    """`modules` are those of the capture, and grow with it."""

    def __init__(self, modules: Sequence[object]) -> None:
        self.saw_compiled = False
        self._modules = modules
        self._chains = _Chain(NOWHERE, {})
        self._sites: dict[tuple[int, int], _CallSite] = {}
        self._library_code: set[int] = set()
        self._places: dict[Hashable, int] = {}

    def locate(self, frame: FrameType | None, boundary: FrameType | None) -> Location:
        """The call sites from `frame` up to `boundary`, and the innermost line outside torch."""
        chain = self._chains
        while frame is not None:
            chain = chain.longer.get((id(frame.f_code), frame.f_lasti)) or self._extend(
                chain, frame
            )
            if frame is boundary:
                break
            frame = frame.f_back
        location = chain.location
        if location.source is not None:
            return location
        source = None
        while source is None and frame is not None and (frame := frame.f_back) is not None:
            if id(frame.f_code) not in self._library_code:
                source = self._site(frame).source
                if frame.f_code.co_filename == _COMMAND:
                    break
        return Location(location.place, source, location.autograd_function, location.reads_a_trace)

    def _extend(self, chain: _Chain, frame: FrameType) -> _Chain:
        inner, site = chain.location, self._site(frame)
        place = (inner.place, id(site.code), site.position)
        location = Location(
            self._places.setdefault(place, len(self._places) + 1),
            inner.source or site.source,
            site.autograd_function or inner.autograd_function,
            site.reads_a_trace or inner.reads_a_trace,
        )
        longer = chain.longer[id(site.code), frame.f_lasti] = _Chain(location, {})
        return longer

    def _site(self, frame: FrameType) -> _CallSite:
        code = frame.f_code
        if site := self._sites.get((id(code), frame.f_lasti)):
            return site
        self.saw_compiled |= is_compiler_entry(code)
        source, file = source_at(code, frame.f_lineno), code.co_filename
        if source and file.startswith("<"):
            source = _source_of_generated(self._modules, code, source) or source
        is_reader = file.startswith(_READERS) and file not in _RUNNERS
        # One call can have several offsets once Python has specialised it, but it has one position.
        position = position_in_source(frame)
        site = _CallSite(position, source, autograd_function_of(code), is_reader, code)
        self._sites[id(code), frame.f_lasti] = site
        if source is None and file != _COMMAND:
            self._library_code.add(id(code))
        return site


def _source_of_generated(modules: Sequence[object], code: CodeType, line: Source) -> Source | None:
    """The user's line behind one that torch.fx wrote, as for an exported program."""
    for module in modules:
        if (
            isinstance(module, torch.fx.GraphModule)
            and getattr(type(module).forward, "__code__", None) is code
        ):
            # Each line sets the variable that has the name of its node.
            name = re.split(r"\W", line.text)[0]
            trace = next((it.stack_trace for it in module.graph.nodes if it.name == name), None)
            for file, number, function, text in reversed(_TRACE_ENTRY.findall(trace or "")):
                if not _IN_TORCH.search(file) and not file.startswith((*_LIBRARIES, "<eval")):
                    name = _cell_name(file) or file
                    return Source(name, int(number), function, text.strip()[:_MAX_LINE])
    return None


def source_at(code: CodeType, line: int) -> Source | None:
    if code.co_filename.startswith(_LIBRARIES) or code.co_filename.endswith(ACCELERATE_HOOKS):
        return None
    text = linecache.getline(code.co_filename, line).strip()[:_MAX_LINE]
    return Source(_cell_name(code.co_filename) or code.co_filename, line, code.co_name, text)


def _cell_name(file: str) -> str | None:
    """As `In[6]`, in place of the temporary file name that IPython gives a cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        name = shell.compile.format_code_name(file)
        return name[1] if name else None
    # IPython 7 does not remember a cell's number, but the history has its text.
    if os.path.exists(file) or not (text := "".join(linecache.getlines(file)).strip()):
        return None
    history = shell.history_manager
    for number, code in reversed(list(enumerate(history.input_hist_parsed))):
        typed = history.input_hist_raw[number].strip()
        body = typed.partition("\n")[2] if typed.startswith("%%") else code
        if body.strip() == text:
            return f"In[{number}]"
    return None


def is_called_by_us(frame: FrameType | None) -> bool:
    """Whether the nearest code outside torch is that of this package."""
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES[0]):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_OURS)


def drop_own_frames(error: BaseException) -> None:
    """Leave the model's traceback as it would be without the observers in between."""
    entry = error.__traceback__
    while entry is not None and (after := entry.tb_next) is not None:
        code = after.tb_frame.f_code
        if code.co_filename.startswith(_OURS) and "__tracebackhide__" in code.co_varnames:
            entry.tb_next = after.tb_next
        else:
            entry = after


def source_of_exception(traceback: TracebackType | None) -> Source | None:
    source = None
    while traceback is not None:
        source = source_at(traceback.tb_frame.f_code, traceback.tb_lineno) or source
        traceback = traceback.tb_next
    return source


class Labeller:
    """Only selectors read labels while the model runs, so ops get theirs when someone asks."""

    def __init__(self, ops: list[OpRecord], calls: list[CallRecord]) -> None:
        # The `Location.place` of each op that has no label yet.
        self.places: list[int] = []
        self._ops, self._calls = ops, calls
        self._uses: dict[str, int] = defaultdict(int)
        # For each layer: its label, its first op and its passes so far.
        self._layers: dict[Hashable, tuple[str, OpRecord, int]] = {}

    def label_ops(self) -> None:
        places, self.places = self.places, []
        uses, layers = self._uses, self._layers
        for op, place in zip(self._ops[len(self._ops) - len(places) :], places, strict=True):
            if op.kind in ("input", "output"):
                uses[op.kind] += 1
                op.label = f"{op.kind}_{uses[op.kind]}"
                continue
            weight = None
            for arg in op.args:
                if (weight := arg.param) is not None:
                    break
            key = (self._calls[op.call].module, place, op.func, op.result, weight)
            if (known := layers.get(key)) is None:
                uses[op.func] += 1
                op.label = f"{op.func}_{uses[op.func]}_{len(layers) + 1}"
                layers[key] = (op.label, op, 1)
                continue
            layer, first, passes = known
            layers[key] = (layer, first, passes + 1)
            op.label = f"{layer}:{passes + 1}"
            if passes == 1:
                first.label = f"{layer}:1"
