"""One run as the matcher sees it: what each module call holds, and the keys that identify it.

An item is an op's position, or `~position` of a module call. No key uses a label or a line number,
since both shift when code is inserted above them.
"""

import re
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cached_property

import torch

from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.internals.torch_private import local_part
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Arg, ModuleRecord, OpRecord, Source

_POSITION = re.compile(r"(?<![^.])\d+(?![^.])")
_NUMBER = re.compile(r"_\d+$")
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_CELLS_SAMPLED = 64


def stem(address: str) -> str:
    """An address without its positions in containers, which an inserted layer shifts."""
    return _POSITION.sub("#", address)


def _container_of(address: str) -> tuple[str, str]:
    """An address, cut before its last position."""
    start = max((found.start() for found in _POSITION.finditer(address)), default=len(address))
    return address[:start], address[start:]


def literal(arg: Arg) -> str | None:
    """An argument's text without the address of an object, which differs from run to run."""
    return _OBJECT_ADDRESS.sub("", arg.text) if arg.text and "0x" in arg.text else arg.text


def literals(op: OpRecord) -> tuple[tuple[str, str | None], ...]:
    return tuple((arg.name, literal(arg)) for arg in op.args)


def is_quantized(op: OpRecord) -> bool:
    """Dynamic quantization takes and gives floats, so it shows only in the kernel's name."""
    name = op.func
    return op.dtype.startswith(("qint", "quint")) or "_dynamic" in name or "quantize" in name


def first_cells(recording: Recording, param: int) -> torch.Tensor | None:
    """The few cells by which the matcher knows a weight."""
    # Some weights were not kept, and meta, sparse and quantized ones have no plain cells.
    with suppress(RuntimeError, ValueUnavailableError):
        cells = local_part(recording.slot_as_read(param).get()).detach().reshape(-1)
        return cells[:_CELLS_SAMPLED].real.to("cpu", copy=True).float()
    return None


class Side:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.ops, self.calls = recording.document.ops, recording.document.calls
        self.params = recording.document.params
        self.items: list[list[int]] = [[] for _ in self.calls]
        for op in self.ops:
            self.items[op.call].append(op.index)
        for index, call in enumerate(self.calls):
            if call.parent is not None:
                self.items[call.parent].append(~index)
        for items in self.items:
            items.sort(key=lambda item: (self.span(item).start, item >= 0, abs(item)))
        self.has_text = any(op.source and op.source.text for op in self.ops)
        # Where a wrapper holds the model that the other run has bare. Names are given without it.
        self.wrapper = ""
        self._samples: dict[int, list[float]] = {}
        self._contents: dict[int, int] = {}

    def span(self, item: int) -> range:
        """The ops of an item."""
        if item >= 0:
            return range(item, item + 1)
        return range(self.calls[~item].start, self.calls[~item].stop)

    def module(self, call: int) -> ModuleRecord:
        return self.recording.document.modules[self.calls[call].module]

    def name(self, call: int) -> str:
        """The address of a call's module, as seen from its caller."""
        module, caller = self.module(call), self.module(self.calls[call].parent or 0)
        # One that is no part of the model has its class for an address, numbered as they first ran.
        last = _NUMBER.sub("", module.address.rpartition(".")[2])
        if last == module.type and not self.params_of(call):
            return last
        return self.unwrapped(module.address).removeprefix(f"{self.unwrapped(caller.address)}.")

    def unwrapped(self, address: str) -> str:
        return "" if address == self.wrapper else address.removeprefix(f"{self.wrapper}.")

    def source(self, item: int) -> Source | None:
        """The line of an op, or of the first op of a module call."""
        span = self.span(item)
        return self.ops[span.start].source if span else None

    def container(self, call: int) -> int | None:
        """A hash of the classes beside the call's module, also of those that never ran."""
        return self._containers.get(_container_of(self.module(call).address)[0])

    @cached_property
    def _containers(self) -> dict[str, int]:
        held: dict[str, set[tuple[str, str]]] = {}
        for module in self.recording.document.modules:
            for container, rest in map(_container_of, (module.address, *module.aliases)):
                if rest.isdecimal():
                    held.setdefault(container, set()).add((rest, module.type))
        return {container: hash(frozenset(modules)) for container, modules in held.items()}

    def children(self, call: int) -> list[int]:
        return [~item for item in self.items[call] if item < 0]

    def sort_of(self, item: int) -> str:
        """The function of an op, or the class of a module."""
        return self.ops[item].func if item >= 0 else self.module(~item).type

    def param_names(self, op: OpRecord, param: int) -> set[str]:
        """What the op's module calls a parameter; a tied one has several names."""
        record, inside = self.params[param], f"{self.unwrapped(self.module(op.call).address)}."
        return {
            name.removeprefix(inside) if name.startswith(inside) or inside == "." else stem(name)
            for name in map(self.unwrapped, (record.address, *record.aliases))
        }

    def calls_alike(self, call: int) -> list[int]:
        """All the calls of this one's module."""
        return self.recording.calls_of[self.calls[call].module]

    @cached_property
    def lineage(self) -> list[int]:
        """For each op, a hash of everything that was computed on the way to it."""
        names = [
            stem(self.unwrapped(p.address)) if p.kind != "constant" else "" for p in self.params
        ]
        hashes: list[int] = []
        for op in self.ops:
            operands = [
                names[arg.param or 0] if arg.op is None else hashes[arg.op]
                for arg in op.args
                if arg.is_tensor
            ]
            hashes.append(hash((op.func, op.result, op.name, literals(op), *operands)))
        return hashes

    def params_of(self, call: int) -> list[int]:
        """The parameters that a call reads, in order."""
        ops = (self.ops[index] for index in self.span(~call))
        return [arg.param for op in ops for arg in op.args if arg.param is not None]

    def structure(self, call: int) -> Hashable:
        """The class of a module, its functions in order, and the shapes of their parameters."""
        funcs = (self.ops[index].func for index in self.span(~call))
        shapes = (self.params[param].shape for param in self.params_of(call))
        return hash((self.module(call).type, *funcs, *shapes))

    def contents(self, call: int) -> int:
        """A hash of the structure and the arguments: all but the weights and the position."""
        if call not in self._contents:
            arguments = (literals(self.ops[index]) for index in self.span(~call))
            self._contents[call] = hash((self.structure(call), *arguments))
        return self._contents[call]

    def weights_of(self, call: int) -> list[int]:
        """Each parameter that a call reads, once. Buffers change too fast to identify a module."""
        read = dict.fromkeys(self.params_of(call))
        return [param for param in read if self.params[param].kind == "parameter"]

    def weight_cells(self, call: int) -> tuple[float, ...]:
        return self.cells_of(self.weights_of(call))

    def cells_of(self, params: Iterable[int]) -> tuple[float, ...]:
        """The first few cells of each parameter."""
        return tuple(cell for param in params for cell in self._sample(param))

    def _sample(self, param: int) -> list[float]:
        if param not in self._samples:
            cells = first_cells(self.recording, param)
            # Rounded, so that a model and its bfloat16 copy agree.
            self._samples[param] = [] if cells is None else cells.bfloat16().nan_to_num().tolist()
        return self._samples[param]
