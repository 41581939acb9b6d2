"""Checks every floating result for NaN and infinity, whether or not it is saved.

The check finds the largest magnitude, which is finite only if every cell is. Results wait in a
bounded window and are reduced and read together, since one read for each would stall an accelerator
and small values are far cheaper in one stack. A large value on the CPU is read at once, so that
nothing holds it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from torchlens_nb.capture.dataflow import Binding, Dataflow, OpResult
from torchlens_nb.capture.nonfinite.casts import Casts
from torchlens_nb.capture.nonfinite.in_flight import InFlight
from torchlens_nb.capture.nonfinite.masks import MASK_MAGNITUDES, magnitude_without_masks
from torchlens_nb.capture.nonfinite.origins import OriginFinder
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.errors import TorchLensError
from torchlens_nb.internals.torch_private import foreach_norm, without_autocast
from torchlens_nb.records.schema import Notice, OpRecord, Shape
from torchlens_nb.records.values import Slot
from torchlens_nb.tensors.facts import (
    FLOATING,
    geometry_of,
    is_out_of_memory,
    memory_of,
    stored_numbers,
    value_of,
)

FREE_TO_READ = frozenset({"cpu"})
WINDOW_OPS = 128
WINDOW_BYTES = 256 << 20
SMALL_BYTES = 4096
# So few values are read faster one by one, as between the writes of an optimizer's step.
FEW_OPS = 4

_COMMON = frozenset({"float32", "float16", "bfloat16", "float64"})
_RELUS = (torch.nn.functional.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_)


def _least_and_greatest(value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    # `aminmax` would first copy a tensor that is not contiguous.
    return value.aminmax() if value.is_contiguous() else (value.amin(), value.amax())


def _range(value: torch.Tensor) -> tuple[float, float]:
    least, greatest = _least_and_greatest(value)
    return least.item(), greatest.item()


def _magnitude(value: torch.Tensor) -> float:
    return max(map(abs, _range(value)))


def _extremes(value: torch.Tensor) -> torch.Tensor | None:
    """None for a value with no cells."""
    value = stored_numbers(value)
    if value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    return torch.stack(_least_and_greatest(value)) if value.numel() else None


def _has_batched_norm(device: str) -> bool:
    """On MPS a norm may pass over a NaN."""
    return not device.startswith("mps")


def _magnitudes(values: list[torch.Tensor], batched: bool) -> torch.Tensor:
    """Of values of one dtype and device, and of one shape too unless `batched`."""
    if batched:
        return torch.stack(foreach_norm(values, math.inf))
    return torch.stack(values).reshape(len(values), -1).abs_().amax(1)


def _lies_in(tensor: torch.Tensor, memory: int | None) -> bool:
    """A copy that has taken its place does not."""
    return memory_of(value_of(tensor)) == memory


def _stream_of(value: torch.Tensor) -> torch.Stream | None:
    return None if value.is_cpu else torch.accelerator.current_stream(value.device)


class FiniteCheck(OpListener):
    def __init__(
        self,
        ops: list[OpRecord],
        flow: Dataflow,
        on_nonfinite: Callable[[OpResult], None],
        saved: Mapping[int, Slot],
    ) -> None:
        self.any_nonfinite = False
        self._ops = ops
        self._flow = flow
        self._casts = Casts(ops)
        self._origins = OriginFinder(ops, flow.writers, saved)
        self._in_flight = InFlight(flow, self.check)
        self._on_nonfinite = on_nonfinite
        self._window: list[OpResult] = []
        self._window_bytes = 0
        # Those of the window that are finite if the value that they are a view of turns out to be.
        self._views: list[OpResult] = []
        # The accelerator streams on which the results in the window were made.
        self._streams: set[torch.Stream] = set()
        # The kinds of error that the check itself has met.
        self._errors: dict[str, None] = {}
        # The last large result on the CPU and its greatest cell, if it is finite.
        self._latest: tuple[int, float] | None = None
        self._exposed: set[int | None] = set()

    def op_recorded(self, result: OpResult) -> None:
        if result.op.dtype not in FLOATING:
            result.op.check = "not_float"
        if self._in_flight.blocks or not result.arrived:
            self._in_flight.check(result)
        else:
            self.check(result)

    def before_write(self, tensor: torch.Tensor, binding: Binding) -> None:
        if isinstance(tensor, torch.nn.Parameter):
            # A waiting op may yet have to look at the parameter for the cause of its NaN.
            self.flush()
        self._protect(binding.memory)

    def memory_exposed(self, memory: int | None) -> None:
        self._exposed.add(memory)
        if self._flow.temporary_weights:
            self.flush()
        self._protect(memory)

    def backward_starting(self, seeds: list[int]) -> None:
        # Hooks of the backward pass may free what a waiting check has yet to read.
        self.flush()

    def make_room(self) -> bool:
        held = bool(self._window)
        self.flush()
        return held

    def finish(self, may_wait: bool) -> list[int]:
        """Check all that is waiting, and return the ops whose values have not arrived."""
        missing = self._in_flight.finish(may_wait)
        self.flush()
        return missing

    def conclude(self, escaped: set[int], open_ended: bool) -> None:
        """Settle what did harm, now that it is known which values left the graph."""
        self._casts.clear_unused(escaped, open_ended)
        for index in escaped:
            op = self._ops[index]
            if op.nonfinite:
                op.harmed_by = tuple(sorted({*op.harmed_by, *op.nonfinite.origins}))

    def notices(self) -> list[Notice]:
        text = "The check for NaN and infinity failed with {}, so some values are unchecked."
        return [Notice("check_failed", text.format(error)) for error in self._errors]

    def check(self, result: OpResult) -> None:
        op = result.op
        if op.device == "meta" or (op.aliases is not None and self._inherit(op)):
            return
        is_free = op.device in FREE_TO_READ
        common = op.dtype in _COMMON and op.check != "not_float"
        common = common and result.binding.memory is not None
        if common and is_free and 0 < op.nbytes <= SMALL_BYTES:
            result.extremes = result.value
        elif not self._begin(result, common, is_free):
            return
        # The window holds the operands too.
        held = op.nbytes
        for parent in op.parents:
            held += self._ops[parent].nbytes
        self._window.append(result)
        self._window_bytes += held
        if (
            len(self._window) >= WINDOW_OPS
            or self._window_bytes >= WINDOW_BYTES
            or (held > 4 * SMALL_BYTES and is_free)
        ):
            self.flush()

    def _begin(self, result: OpResult, common: bool, is_free: bool) -> bool:
        """Reduce a value that cannot go into a stack, and say whether its check has to wait."""
        op = result.op
        try:
            if common and is_free and op.nbytes > 4 * SMALL_BYTES:
                self._check_now(result)
                return False
            if common and op.nbytes and not is_free and _has_batched_norm(op.device):
                self._wait_on_device(result)
            elif op.check != "not_float":
                with without_autocast():
                    result.extremes = _extremes(result.value)
                if result.extremes is None:
                    op.check = "finite"
        except Exception as error:
            # Packed dtypes and some subclasses have no reductions, and memory may run out.
            self._give_up([result], error)
            return False
        if not is_free and (stream := _stream_of(result.value)):
            self._streams.add(stream)
        return True

    def _wait_on_device(self, result: OpResult) -> None:
        if result.op.nbytes > SMALL_BYTES and self._viewed(result.op):
            self._views.append(result)
        elif result.value.is_contiguous():
            result.extremes = result.value
        else:
            # One such tensor would cost every other in the batch a kernel of its own.
            with without_autocast():
                result.extremes = torch.linalg.vector_norm(result.value, math.inf)

    def _give_up(self, results: list[OpResult], error: Exception) -> None:
        """A fault in the check must not end the user's run, and must not pass for good health."""
        if isinstance(error, TorchLensError):
            raise error
        self._errors[type(error).__name__] = None
        for result in results:
            if result.op.check != "not_float" and result.op.nonfinite is None:
                result.op.check = "unchecked"

    def _check_now(self, result: OpResult) -> None:
        if self._window:
            self.flush()
        least, greatest = self._range_of_relu(result) or _range(result.value)
        self._latest = (result.op.index, greatest) if math.isfinite(least + greatest) else None
        self._settle(result, abs(max(-least, greatest)))
        if self.any_nonfinite:
            self._follow(result)

    def _range_of_relu(self, result: OpResult) -> tuple[float, float] | None:
        """A third of the cells of a convolutional net need no look: their operand has told."""
        invocation, args = result.invocation, result.op.args
        if not (self._latest and invocation and invocation.func in _RELUS):
            return None
        index, greatest = self._latest
        _, _, operand = result.arguments.operands[0]
        is_changed = args[0].writes or operand.untracked or operand.memory in self._exposed
        return (0.0, max(greatest, 0.0)) if operand.op == index and not is_changed else None

    def _settle(self, result: OpResult, magnitude: float) -> None:
        op = result.op
        if not math.isfinite(magnitude):
            op.check, self.any_nonfinite = "nonfinite", True
            return
        if magnitude == MASK_MAGNITUDES.get(op.dtype) and result.binding.memory is not None:
            magnitude = magnitude_without_masks(result.value)
        op.check, op.absmax = "finite", magnitude

    def _viewed(self, op: OpRecord) -> OpRecord | None:
        """The op that has every cell of this one."""
        if op.aliases is None or op.intervention:
            return None
        viewed = op.args[op.aliases]
        if viewed.op is None or viewed.writes or self._ops[viewed.op].dtype != op.dtype:
            return None
        return self._ops[viewed.op]

    def _inherit(self, op: OpRecord) -> bool:
        """A view of a finite value needs no check of its own."""
        parent = self._viewed(op)
        if parent is None or parent.check != "finite":
            return False
        op.check = "finite"
        if op.nbytes == parent.nbytes:
            op.absmax = parent.absmax
        return True

    def _protect(self, memory: int | None) -> None:
        """This memory is about to be written, and may hold results or their operands."""
        if self._window and self._window[-1].op.device in FREE_TO_READ:
            self.flush()
        copies: dict[object, torch.Tensor] = {}

        def copy_of(tensor: torch.Tensor) -> torch.Tensor:
            value = value_of(tensor)
            key = id(tensor) if memory is None else (geometry_of(value), value.dtype)
            if key not in copies:
                copies[key] = value.clone()
            return copies[key]

        operands = None
        try:
            for result in self._window:
                if result.binding.memory == memory and _lies_in(result.value, memory):
                    is_unreduced = result.extremes is result.value
                    result.value = copy_of(result.value)
                    result.extremes = result.value if is_unreduced else result.extremes
                # The results of one call share their operands.
                if operands is not result.arguments.operands:
                    operands = result.arguments.operands
                    for at, (position, tensor, binding) in enumerate(operands):
                        if binding.memory == memory and _lies_in(tensor, memory):
                            operands[at] = (position, copy_of(tensor), binding)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.flush()

    def flush(self) -> None:
        window, self._window, self._window_bytes = self._window, [], 0
        views, self._views = self._views, []
        if not window:
            return
        try:
            with without_autocast():
                self._wait_for_other_streams()
                self._read(window)
                for result in views:
                    if not self._inherit(result.op):
                        self._settle(result, _magnitude(result.value))
        except Exception as error:
            self._give_up(window, error)
        if self.any_nonfinite:
            for result in window:
                self._follow(result)

    def _wait_for_other_streams(self) -> None:
        """We read on the current stream, which does not wait for work on the others."""
        while self._streams:
            stream = self._streams.pop()
            if stream != torch.accelerator.current_stream(stream.device):
                stream.synchronize()

    def _read(self, window: list[OpResult]) -> None:
        if len(window) <= FEW_OPS and all(it.op.device in FREE_TO_READ for it in window):
            self._read_each(window)
            return
        try:
            self._read_together(window)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._read_each(window)

    def _read_each(self, window: list[OpResult]) -> None:
        for result in window:
            if result.extremes is not None:
                # A copy to the host needs no room on the device.
                self._settle(result, _magnitude(result.extremes.cpu()))

    def _read_together(self, window: list[OpResult]) -> None:
        groups: dict[tuple[str, str, Shape | None], list[OpResult]] = defaultdict(list)
        for result in window:
            if result.extremes is not None:
                op = result.op
                is_stacked = result.extremes is result.value and op.device in FREE_TO_READ
                groups[op.device, op.dtype, op.shape if is_stacked else None].append(result)
        reduced: dict[str, list[tuple[list[OpResult], torch.Tensor]]] = defaultdict(list)
        for (device, _, _), group in groups.items():
            values = [each.extremes for each in group if each.extremes is not None]
            batched = device not in FREE_TO_READ and _has_batched_norm(device)
            reduced[device].append((group, _magnitudes(values, batched)))
        for parts in reduced.values():
            # The one read from this device. `cat` widens mixed dtypes without loss.
            magnitudes = iter(torch.cat([rows for _, rows in parts]).tolist())
            for group, _ in parts:
                for result, magnitude in zip(group, magnitudes, strict=False):
                    self._settle(result, magnitude)

    def _follow(self, result: OpResult) -> None:
        try:
            with without_autocast():
                self._find_origins(result)
        except Exception as error:
            self._give_up([result], error)

    def _find_origins(self, result: OpResult) -> None:
        op = result.op
        if not self._casts.holders.keys().isdisjoint(op.parents):
            self._casts.follow(result)
        if op.check == "nonfinite":
            self._origins.follow(result, stored_numbers(result.value))
        elif any(self._ops[parent].nonfinite for parent in op.parents):
            self._origins.follow(result, None)
            if op.harmed_by:
                self._casts.begin(result)
        else:
            return
        self._on_nonfinite(result)
