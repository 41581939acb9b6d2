"""Which record each living tensor stands for, and so the edges of the graph.

Tensors are known by identity and held weakly. An in-place op rebinds the tensor that it writes.
Other views of that memory keep their record, and name the write when they are next read.
"""

import math
import reprlib
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from torchlens_nb.internals.torch_private import reserve_storage_key
from torchlens_nb.records.recording import Invocation, Operand
from torchlens_nb.records.schema import Arg, Geometry, OpRecord, Write
from torchlens_nb.rerun.invoke import extent, substitute
from torchlens_nb.tensors.facts import ORDINARY, geometry_of, is_causal_bias, memory_of, value_of

_SCALARS = frozenset({int, float, bool, type(None)})
_CONSTANTS = frozenset({str, torch.dtype, torch.device})
_NO_KEYWORDS: dict[str, Any] = {}
# All records share the names and the markers of the usual positions.
_NAMES: dict[int | str, str] = {position: str(position) for position in range(64)}
_MARKERS = {position: Operand(position) for position in range(64)}
_DEFAULT_REPR: object = object.__repr__
_BRIEF = reprlib.Repr()
_BRIEF.maxlist = _BRIEF.maxtuple = 16
_BRIEF.maxstring = _BRIEF.maxother = 120


class Binding(Struct, eq=False, gc=False):
    """What a living tensor stands for, as of the op numbered `since`."""

    ref: weakref.ref[torch.Tensor]
    op: int | None
    param: int | None
    memory: int | None
    since: int
    # For each origin, the cells that are non-finite because of it.
    bad_cells: dict[int, torch.Tensor] | None = None
    # No record holds its present value, as for running statistics that a call has updated.
    untracked: bool = False
    # The binding whose bad cells apply, when a second tensor object stands for the same record.
    twin: "Binding | None" = None


class Arguments(Struct, gc=False):
    """The arguments of one call: as records, as a template for replay, and as tensors."""

    records: tuple[Arg, ...] = ()
    operands: list[tuple[int, torch.Tensor, Binding]] = []
    parents: tuple[int, ...] = ()
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    has_array: bool = False

    def has_infinite_literal(self) -> bool:
        found: list[float] = []
        substitute((self.args, self.kwargs), found.append, float)
        return any(map(math.isinf, found))


class OpResult(Struct, gc=False):
    """One result of one call, as the check needs it."""

    op: OpRecord
    binding: Binding
    arguments: Arguments
    # None when the call cannot be made again.
    invocation: Invocation | None
    value: torch.Tensor
    # False while a collective may still be filling it; None for a wrapper around such a result.
    arrived: bool | None = True
    # How often the value had been written when its call returned, if it had to wait since.
    version: int | None = None
    # What has the value's least and greatest cell: the value itself, or a reduction of it.
    extremes: torch.Tensor | None = None


class Dataflow:
    def __init__(self, introduce: Callable[[torch.Tensor], Binding]) -> None:
        self.bindings: dict[int, Binding] = {}
        self.writers: dict[int, Binding] = {}
        # For each block of memory, the op that filled it and the latest view of that.
        self.filled: dict[int | None, Binding] = {}
        self.viewed: dict[int | None, Binding] = {}
        # The weights that FSDP gathers or accelerate loads for one call, with their memory.
        self.temporary_weights: dict[int, int | None] = {}
        # The handles of the collectives that were started with `async_op=True`, by op.
        self.handles: dict[int, torch.distributed.Work] = {}
        self._introduce = introduce
        self._reserved: dict[int, object] = {}
        self._writes: dict[int, dict[Geometry, tuple[int, torch.dtype]]] = {}

    def known(self, tensor: torch.Tensor) -> Binding | None:
        binding = self.bindings.get(id(tensor))
        return binding if binding is not None and binding.ref() is tensor else None

    def lookup(self, tensor: torch.Tensor) -> Binding:
        return self.known(tensor) or self._introduce(tensor)

    def share(self, tensor: torch.Tensor, binding: Binding) -> Binding:
        """Let another tensor object stand for the same record."""
        twin = replace(binding, ref=weakref.ref(tensor), twin=binding.twin or binding)
        self.bindings[id(tensor)] = twin
        return twin

    def reserve(self, tensor: torch.Tensor) -> int | None:
        """The tensor's memory. What is noted of it now will not pass to a later block."""
        value = tensor if type(tensor) in ORDINARY else value_of(tensor)
        if (memory := memory_of(value)) is not None and memory not in self._reserved:
            self._reserved[memory] = reserve_storage_key(value)
        return memory

    def note_write(self, value: torch.Tensor, binding: Binding) -> None:
        if binding.memory is None or binding.op is None or not value.numel():
            return
        writes = self._writes.setdefault(binding.memory, {})
        geometry = geometry_of(value)
        # A write hides an earlier one to the same cells, and the dict stays in order of time.
        writes.pop(geometry, None)
        writes[geometry] = (binding.op, value.dtype)
        self.writers[binding.op] = binding

    def is_current(self, tensor: torch.Tensor, binding: Binding) -> bool:
        """Whether the tensor still holds exactly the value of this binding's record."""
        return not (
            binding.memory in self._writes and self._writes_since(value_of(tensor), binding)
        )

    def encode(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], reflected: bool = False
    ) -> Arguments:
        found = Arguments((), [], (), (), _NO_KEYWORDS)
        records: list[Arg] = []
        if reflected:
            found.args = self._add(found, records, enumerate(args[::-1]))[::-1]
        else:
            found.args = self._add(found, records, enumerate(args))
        if kwargs:
            template = self._add(found, records, kwargs.items())
            found.kwargs = dict(zip(kwargs, template, strict=True))
        found.records = tuple(records)
        return found

    def _add(
        self, found: Arguments, records: list[Arg], given: Iterable[tuple[int | str, Any]]
    ) -> tuple[Any, ...]:
        """Record arguments by position or by name, and return what stands for each in a replay."""
        template = []
        for key, value in given:
            name = _NAMES.get(key) or str(key)
            if (kind := type(value)) not in ORDINARY:
                if kind in _SCALARS:
                    records.append(Arg(name, None, None, repr(value)))
                    template.append(value)
                    continue
                if not isinstance(value, torch.Tensor) or is_causal_bias(kind):
                    template.append(self._add_other(found, records, name, value))
                    continue
            binding = self.bindings.get(id(value))
            if binding is None or binding.ref() is not value:
                binding = self._introduce(value)
            op, position = binding.op, len(records)
            if op is not None and op not in found.parents:
                found.parents += (op,)
            if binding.memory in self._writes:
                writes = self._writes_since(value_of(value), binding)
                found.parents += tuple([it.op for it in writes if it.op not in found.parents])
                records.append(Arg(name, op, binding.param, None, writes))
            else:
                records.append(Arg(name, op, binding.param))
            found.operands.append((position, value, binding))
            if binding.untracked:
                template.append(value_of(value).clone())
            else:
                template.append(_MARKERS.get(position) or Operand(position))
        return tuple(template)

    def _add_other(self, found: Arguments, records: list[Arg], name: str, value: Any) -> Any:
        """An argument that is neither a tensor nor a scalar."""
        kind = type(value)
        # Strides, paddings and shapes are common enough to skip the searches below.
        if (
            kind is tuple
            and len(value) <= _BRIEF.maxtuple
            and _SCALARS.issuperset(map(type, value))
        ):
            text = repr(value)
        elif kind in _CONSTANTS:
            text = _text_of_constant(value)
        elif is_causal_bias(kind):
            text = f"causal_{value.variant.name.lower()}({value.seq_len_q}, {value.seq_len_kv})"
        elif _holds_tensor(value):
            return self._add_container(found, records, name, value)
        else:
            text = _text(value)
        records.append(Arg(name, None, None, text))
        if isinstance(value, np.ndarray):
            found.has_array = True
            return value.copy()
        return list(value) if kind is list else value

    def _add_container(self, found: Arguments, records: list[Arg], name: str, value: Any) -> Any:
        kind = type(value)
        if kind is slice:
            parts = [(f"{name}.{it}", getattr(value, it)) for it in ("start", "stop", "step")]
            return slice(*self._add(found, records, parts))
        members = value.items() if kind is dict else enumerate(value)
        items = self._add(found, records, [(f"{name}[{key!r}]", it) for key, it in members])
        if kind is dict:
            return dict(zip(value, items, strict=True))
        return list(items) if kind is list else items

    def _writes_since(self, value: torch.Tensor, binding: Binding) -> tuple[Write, ...]:
        assert binding.memory is not None
        found = []
        reader = geometry_of(value)
        for target, (op, dtype) in reversed(self._writes[binding.memory].items()):
            if op <= binding.since:
                break
            if dtype != value.dtype:
                # Geometries count elements, so those of two dtypes cannot be laid over each other.
                binding.untracked = True
                found.append(Write(op, target, reader))
            elif _overlap(target, reader):
                found.append(Write(op, target, reader))
        return tuple(found[::-1])


def _overlap(first: Geometry, second: Geometry) -> bool:
    start = min(first.offset, second.offset)
    if 0 in second.shape or extent(first) <= second.offset or extent(second) <= first.offset:
        return False
    size = max(extent(first), extent(second)) - start
    if first.offset == second.offset or math.prod(second.shape) == size:
        return True
    cells = torch.zeros(size, dtype=torch.bool, device="cpu")
    cells.as_strided(first.shape, first.stride, first.offset - start).fill_(True)
    return bool(cells.as_strided(second.shape, second.stride, second.offset - start).any())


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(type(item) not in _SCALARS and _holds_tensor(item) for item in value)
    if type(value) is slice:
        return _holds_tensor((value.start, value.stop, value.step))
    if type(value) is dict:
        return _holds_tensor(tuple(value.values()))
    return isinstance(value, torch.Tensor)


def _text(value: Any) -> str:
    """An argument as it would be written, the same in every process."""
    if type(value) is slice:
        parts = [value.start, value.stop] + ([] if value.step is None else [value.step])
        return ":".join("" if part is None else str(part) for part in parts)
    if value is Ellipsis:
        return "..."
    if isinstance(value, torch.Size):
        value = tuple(value)
    if type(value) is tuple and any(type(item) is slice or item is Ellipsis for item in value):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, np.ndarray):
        return f"ndarray({value.dtype}, shape={value.shape})"
    shows_address = type(value).__repr__ is _DEFAULT_REPR or isinstance(value, torch.ScriptObject)
    if callable(value) or torch.is_storage(value) or shows_address:
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    return _BRIEF.repr(value)


_text_of_constant = lru_cache(maxsize=1024, typed=True)(_text)
