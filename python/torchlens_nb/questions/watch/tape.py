"""The tape: the calls that lead to a loss, kept so that they can be made again after a fault.

A call of the model is one entry, and so is each torch call of the loss code. An entry holds no
result. It points at the entries that made its operands, and has copies of the operands that came
from outside, so a loader may reuse its buffers. One that leads to no loss dies with its results.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from msgspec import Struct
from torch import nn

from torchlens_nb.capture.sites import source_at
from torchlens_nb.internals.torch_private import (
    any_autocast_enabled,
    reserve_storage_key,
    version_of,
)
from torchlens_nb.internals.training import position_of, users_frame
from torchlens_nb.rerun.invoke import RandomSource
from torchlens_nb.rerun.reach import PLAIN
from torchlens_nb.rerun.snapshots import ModuleState, RandomState, rebuild
from torchlens_nb.tensors.containers import find_tensors
from torchlens_nb.tensors.facts import bytes_of, memory_of

# A sum that a loop keeps adding to would hold on to every batch, so its history is cut here.
CHAIN_BYTES = 1 << 26
# About what an entry takes, and what that of a model takes more for the random state.
ENTRY_BYTES, RANDOM_STATE_BYTES = 1 << 10, 1 << 15
# A loss is looked for among so many of the latest results.
RECENT_RESULTS = 256
# A loop that keeps its predictions would keep our entries too. So a result without a graph is
# followed for the first number of further calls of a model, and any result for the second.
FOLLOWED_CALLS, CALLS_WITHOUT_BACKWARD = 8, 256
_HELD, _NUMBER = attrgetter("held"), attrgetter("number")
_IS_FROM_MODEL = attrgetter("is_from_model")
_FLAT = PLAIN | {torch.Tensor, torch.Size, nn.Parameter}


class CodePlace(Struct, frozen=True, gc=False):
    """A place in the user's code."""

    code: CodeType
    # It tells the calls of one line apart.
    offset: int
    line: int

    @classmethod
    def of(cls, frame: FrameType) -> "CodePlace":
        return cls(*position_of(users_frame(frame)))

    def __str__(self) -> str:
        source = source_at(self.code, self.line)
        return source.brief if source else ""


class Context(Struct, frozen=True):
    """Where a call was made, and under which settings."""

    site: CodePlace
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]


class TapedCall(Struct, eq=False):
    """One call. `arguments` has a `TapedResult` or a `Copy` in the place of each tensor."""

    number: int
    func: Callable[..., Any]
    context: Context
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
    needs: list["TapedCall"] = []
    copies: list["Copy"] = []
    # Copies of all tensors of a model's call, where no model but other entries made some of them.
    inputs: list[torch.Tensor] = []
    random: RandomState | None = None
    modules: ModuleState | None = None
    # The bytes that this entry and the longest chain of those before it keep alive.
    held: int = ENTRY_BYTES
    # Whether an operand has a gradient function that no entry accounts for.
    has_gap: bool = False
    # Whether it is the call of a model, or needs one.
    is_from_model: bool = False
    # DataParallel spreads the inputs over its devices, and a replay uses the model's own alone.
    moves_inputs_to: torch.device | None = None


class TapedResult(Struct, eq=False):
    """A tensor that an entry returned. Negative positions are outputs of its hooked submodules."""

    entry: TapedCall
    position: int


class Copy(Struct, eq=False):
    """A tensor from outside the tape, as it was when an entry read it."""

    value: torch.Tensor
    requires_grad: bool
    is_leaf: bool
    # The tensor itself, when it has a graph that no entry accounts for.
    carried: torch.Tensor | None = None


class Tape:
    """It tests for a plain tensor first, since `isinstance` runs Python code for a parameter."""

    def __init__(self) -> None:
        self.copied_bytes = 0
        self.latest: TapedCall | None = None
        self.latest_backward: TapedCall | None = None
        self.random_sources: list[RandomSource] = [torch.default_generator]
        # Whether any operand has had a gradient function that no entry accounts for.
        self.has_met_gap = False
        self._device_types = {"cpu"}
        self._calls_since_backward = self._step_began = 0
        self._numbers = itertools.count()
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], TapedResult]] = {}
        self._copies: dict[int, tuple[weakref.ref[torch.Tensor], int | None, Copy]] = {}
        # The latest entry that wrote to each block of memory, maybe through another view, and what
        # keeps that block's key from passing to a later one.
        self._writes: dict[int | None, tuple[TapedCall, object]] = {}
        # The latest entry of each module that was called from outside the model.
        self._model_calls: dict[nn.Module, TapedCall] = {}
        # The latest call of a custom autograd function, whose results exist only once it is over.
        self._custom: dict[type, TapedCall] = {}

    def use_devices(self, accelerators: list[torch.device]) -> None:
        self.random_sources = [torch.default_generator, *accelerators]
        kinds = {"cpu", *(device.type for device in accelerators)}
        self._device_types = set(filter(torch.amp.is_autocast_available, kinds))

    def context(self, site: CodePlace) -> Context:
        if not any_autocast_enabled():
            return Context(site, torch.is_grad_enabled(), ())
        enabled = filter(torch.is_autocast_enabled, self._device_types)
        autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in enabled)
        return Context(site, torch.is_grad_enabled(), autocast)

    def add(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: Context,
        written: Sequence[torch.Tensor] = (),
    ) -> TapedCall:
        """Make the entry of a call, before the call can have changed its operands."""
        entry = TapedCall(0, func, context)
        operand = partial(self._operand, entry)
        if _FLAT.issuperset(map(type, args)) and PLAIN.issuperset(map(type, kwargs.values())):
            # Nearly every call is of this kind, which needs no search for tensors.
            args = tuple([operand(it) if type(it) is torch.Tensor else it for it in args])
            entry.arguments = args, dict(kwargs)
        else:
            entry.arguments = rebuild((args, kwargs), torch.Tensor, operand)
        entry.number, self.latest = next(self._numbers), entry
        if entry.needs:
            entry.held += max(map(_HELD, entry.needs))
            entry.is_from_model = any(map(_IS_FROM_MODEL, entry.needs))
        for tensor in written:
            memory = memory_of(tensor)
            self._writes[memory] = entry, memory and reserve_storage_key(tensor)
        return entry

    def add_model_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], context: Context
    ) -> TapedCall:
        self._calls_since_backward += 1
        if self._calls_since_backward % CALLS_WITHOUT_BACKWARD == 0:
            self.clear()
        elif self._calls_since_backward % FOLLOWED_CALLS == 0:
            self._forget_without_graph(before=self._latest_model_number)
        # NumPy may have refilled a tensor since it was copied, which leaves no mark on it.
        # One that requires grad keeps its copy, since `autograd.grad` must find the same tensor.
        self._copies = {
            key: known
            for key, known in self._copies.items()
            if known[2].requires_grad and known[0]() is not None
        }
        entry = self._model_calls[module] = self.add(module, args, kwargs, context)
        entry.held += RANDOM_STATE_BYTES
        if entry.needs and not entry.is_from_model:
            given = (
                it for _, it in find_tensors((args, kwargs)) if not isinstance(it, nn.Parameter)
            )
            entry.inputs = [*map(_clone, given)]
            size = sum(map(bytes_of, entry.inputs))
            entry.held, self.copied_bytes = entry.held + size, self.copied_bytes + size
        entry.is_from_model = True
        return entry

    def add_custom(self, kind: Any, args: tuple[Any, ...], context: Context) -> None:
        self._custom[kind] = self.add(kind.apply, args, {}, context)

    def note_results(self, entry: TapedCall, results: Iterable[tuple[int, torch.Tensor]]) -> None:
        for position, tensor in results:
            if type(tensor) is torch.Tensor or not isinstance(tensor, nn.Parameter):
                # A callback written in Python could swallow a Ctrl-C.
                alive = weakref.ref(tensor, partial(self._made.pop, id(tensor)))
                self._made[id(tensor)] = alive, TapedResult(entry, position)

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        """Their values have changed in a way that no entry repeats."""
        for tensor in tensors:
            self._made.pop(id(tensor), None)
            self._copies.pop(id(tensor), None)

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._made

    def add_earlier_backward(self, failed: TapedCall) -> None:
        """A backward pass through the same calls has freed their graph, which may be the fault."""
        earlier = self.latest_backward
        if earlier and not set(entries_behind(failed)).isdisjoint(entries_behind(earlier)):
            failed.needs.append(earlier)

    def result_of(self, tensor: torch.Tensor) -> TapedResult | None:
        made = self._made.get(id(tensor))
        return made[1] if made else None

    @property
    def _latest_model_number(self) -> int:
        return getattr(self.latest_model_call, "number", 0)

    @property
    def latest_model_call(self) -> TapedCall | None:
        return max(self._model_calls.values(), key=_NUMBER, default=None)

    def scalars_since(self, number: int) -> list[tuple[TapedCall, torch.Tensor]]:
        """The living scalars with a graph that this entry or a later one made, the latest first."""
        recent = [*itertools.islice(reversed(self._made.values()), RECENT_RESULTS)]
        return [
            (result.entry, tensor)
            for alive, result in recent
            if result.entry.number >= number and (tensor := alive()) is not None
            if tensor.requires_grad and tensor.numel() == 1
        ]

    def end_pass(self) -> None:
        """After a backward pass, only what has a graph can lead to another loss of this step."""
        self.latest, self._calls_since_backward = None, 0
        self._forget_without_graph(before=next(self._numbers))
        for table in (self._copies, self._writes, self._custom):
            table.clear()

    def _forget_without_graph(self, before: int) -> None:
        for key, (alive, result) in list(self._made.items()):
            if result.entry.number < before and not getattr(alive(), "requires_grad", False):
                self._made.pop(key, None)

    def end_step(self) -> None:
        """What is left lives only as long as the loop holds its results."""
        self.copied_bytes, self.latest, self.latest_backward = 0, None, None
        self._step_began = next(self._numbers)
        for table in (self._copies, self._writes, self._model_calls, self._custom):
            table.clear()

    def forget_earlier_steps(self) -> None:
        """Keeps what the loop has computed since `end_step` without their results."""
        for key, (_, result) in list(self._made.items()):
            entry, began = result.entry, self._step_began
            if entry.number < began or entries_behind(entry)[0].number < began:
                self._made.pop(key, None)
        self._writes = {
            memory: write
            for memory, write in self._writes.items()
            if entries_behind(write[0])[0].number >= self._step_began
        }

    def clear(self) -> None:
        self.end_step()
        self._made.clear()

    def _operand(self, entry: TapedCall, tensor: torch.Tensor) -> Any:
        if type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter):
            return tensor
        made = self._made.get(id(tensor))
        result = made[1] if made else self._trace_back(tensor, entry)
        if result and (tensor.requires_grad or result.entry.held < CHAIN_BYTES):
            entry.needs.append(result.entry)
            operand: TapedResult | Copy = result
        else:
            operand = self._copy(tensor, entry)
        if self._writes and (written := self._writes.get(memory_of(tensor))):
            write, _ = written
            if write.held < CHAIN_BYTES or tensor.requires_grad:
                entry.needs.append(write)
            elif result:
                return self._copy(tensor, entry)
        return operand

    def _trace_back(self, tensor: torch.Tensor, entry: TapedCall) -> TapedResult | None:
        """The maker of a tensor that has a graph but that no entry returned."""
        if tensor.grad_fn is None:
            return None
        for kind, custom in self._custom.items():
            if type(tensor.grad_fn).__name__ == f"{kind.__name__}Backward":
                return TapedResult(custom, tensor.output_nr)
        # A model may leave a side loss, such as a KL term, in an attribute.
        for call in self._model_calls.values():
            for module in call.modules.modules if call.modules else ():
                for name, value in vars(module).items():
                    if value is tensor:
                        read = self.add(getattr, (module, name), {}, entry.context)
                        read.needs, read.is_from_model = [call], True
                        return TapedResult(read, 0)
        # The model may have led to it, so a fault there must still show in the replay.
        entry.has_gap = self.has_met_gap = True
        entry.needs += self._model_calls.values()
        return None

    def _copy(self, tensor: torch.Tensor, entry: TapedCall) -> Copy:
        known = self._copies.get(id(tensor))
        if known and known[0]() is tensor and known[1] == version_of(tensor):
            entry.copies.append(known[2])
            return known[2]
        carried = None if tensor.is_leaf else tensor
        copy = Copy(_clone(tensor), tensor.requires_grad, tensor.is_leaf, carried)
        entry.copies.append(copy)
        self._copies[id(tensor)] = weakref.ref(tensor), version_of(tensor), copy
        size = bytes_of(copy.value) if memory_of(tensor) is None else _stored_bytes(copy.value)
        self.copied_bytes += size
        entry.held += size
        return copy


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in which an expanded axis stays expanded."""
    if memory_of(tensor) is None or 0 not in tensor.stride():
        return tensor.detach().clone()
    first = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    return tensor.detach()[first].clone().expand(tensor.shape)


def _stored_bytes(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().nbytes())


def entries_behind(last: TapedCall) -> list[TapedCall]:
    """The entry and all that it needs, in the order in which they ran."""
    found, waiting = {last}, [last]
    while waiting:
        fresh = set(waiting.pop().needs) - found
        found |= fresh
        waiting += fresh
    return sorted(found, key=_NUMBER)
