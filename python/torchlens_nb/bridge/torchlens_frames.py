"""Where the ops of a TorchLens trace ran: in which module call, on which line, and where it died.

TorchLens has no record of the call that raised, so that is read from the exception's traceback.
"""

import linecache
import traceback
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import torch

from torchlens_nb.internals.frames import call_wrapped_by_torchlens, module_called_by
from torchlens_nb.ops.functions import describe
from torchlens_nb.records.schema import CallRecord, ModuleRecord, OpRecord, Source

# A module's address and which call of it: "fc:2" once a trace is finished, ("fc", 2) before.
TheirCall = str | tuple[str, int | None]
_TORCH = PurePath(torch.__file__).parent


def _split(call: TheirCall) -> tuple[str, int | None]:
    if isinstance(call, str):
        address, _, number = call.rpartition(":")
        return address, int(number)
    return call


class CallTree:
    """Rebuilds modules and their calls from the chain of calls that each op lists."""

    def __init__(self, trace: Any, ops: list[OpRecord]) -> None:
        self.modules = [ModuleRecord("", trace.model_class_name)]
        self.calls = [CallRecord(0, None, 1, 0, 0)]
        self._ops = ops
        self._positions = {"": 0}
        self._latest: dict[tuple[str, int | None], int] = {}
        self._counts: Counter[str] = Counter()
        self._open: list[tuple[str, int | None]] = []
        for position, theirs in enumerate(trace.modules):
            # The first is the root, which TorchLens calls "self".
            record = self.module(theirs.address if position else "")
            record.type, record.training = theirs.class_name, bool(theirs.training)
            record.aliases = tuple(name for name in theirs.all_addresses if name != theirs.address)
            self._positions.update(dict.fromkeys(record.aliases, self._positions[record.address]))

    def module(self, address: str) -> ModuleRecord:
        if address not in self._positions:
            self.module(address.rpartition(".")[0])
            self._positions[address] = len(self.modules)
            self.modules.append(ModuleRecord(address, "Module"))
        return self.modules[self._positions[address]]

    def learn_types(self, root: torch.nn.Module | None) -> None:
        """A failed trace lists no modules, so they are taken from the model itself."""
        for address, module in root.named_modules() if root is not None else ():
            record = self.module(address)
            record.type, record.training = type(module).__name__, module.training

    def enter(self, chain: Sequence[TheirCall]) -> int:
        """The call in which the next op runs. A call with no number continues any open one."""
        index, current, same = len(self._ops), 0, True
        was_open, self._open = self._open, []
        for depth, (address, number) in enumerate(map(_split, chain)):
            key = was_open[depth] if same and depth < len(was_open) else None
            if key is None or key[0] != address or self._has_ended(key, number):
                same, key = False, (address, number)
                self.module(address)
                self._counts[address] += 1
                self._latest[key] = len(self.calls)
                module = self._positions[address]
                self.calls.append(CallRecord(module, current, self._counts[address], index, index))
            self._open.append(key)
            current = self._latest[key]
            self.calls[current].stop = index + 1
        return current

    def _has_ended(self, key: tuple[str, int | None], number: int | None) -> bool:
        return bool(self.calls[self._latest[key]].outputs) if number is None else key[1] != number

    def note_output(self, calls: Iterable[TheirCall], index: int) -> None:
        for key in map(_split, calls):
            if key in self._latest:
                self.calls[self._latest[key]].outputs += (index,)

    def finish(self) -> None:
        # TorchLens forgets the order of a module's outputs. The main one is mostly made last.
        for call in self.calls:
            call.outputs = tuple(sorted(call.outputs, key=lambda op: self._ops[op].result - op))
        root = self.calls[0]
        root.stop = len(self._ops)
        root.outputs = tuple(p for op in self._ops if op.kind == "output" for p in op.parents)


def source_of(frames: Iterable[tuple[str, int, str]]) -> Source | None:
    """The innermost line of the model's own code, from frames that begin outermost."""
    own = [frame for frame in frames if not _is_library(frame[0])]
    if not own:
        return None
    file, line, function = own[-1]
    return Source(file, line, function, linecache.getline(file, line).strip()[:200])


def _is_library(file: str) -> bool:
    path = PurePath(file)
    return path.is_relative_to(_TORCH) or path.is_relative_to(_TORCH.with_name("torchlens"))


class Crash(NamedTuple):
    root: torch.nn.Module | None
    chain: list[TheirCall]
    func: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    source: Source | None


def read_crash(error: BaseException) -> Crash:
    running: list[torch.nn.Module] = []
    lines = []
    call: dict[str, Any] = {}
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if (module := module_called_by(frame)) is not None:
            running.append(module)
        elif (wrapped := call_wrapped_by_torchlens(frame)) is not None:
            call = call or wrapped
        elif running and not _is_library(code.co_filename):
            call = {}
            lines.append((code.co_filename, line, code.co_name))
    root = running[0] if running else None
    addresses = {} if root is None else {id(m): name for name, m in root.named_modules()}
    chain: list[TheirCall] = [(addresses[id(m)], None) for m in running[1:] if id(m) in addresses]
    func = describe(call["func"]).name if "func" in call else "raise"
    return Crash(root, chain, func, call.get("args", ()), call.get("kwargs", {}), source_of(lines))
