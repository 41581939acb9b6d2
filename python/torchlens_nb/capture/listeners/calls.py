"""Records torch calls. Those with tensor results become ops, and some others matter too."""

from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct
from torch import nn

from torchlens_nb.capture.dataflow import Arguments
from torchlens_nb.capture.listeners.backward import BackwardPasses
from torchlens_nb.capture.listeners.captured import note_captured_tensors
from torchlens_nb.capture.listeners.kernels import KernelListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.sites import Location
from torchlens_nb.capture.wrappers import WrapperWork
from torchlens_nb.internals.frames import TORCH_FOLDER
from torchlens_nb.internals.torch_private import any_autocast_enabled, map_tensors
from torchlens_nb.observe.observer import Args, Call, Kwargs, Listener
from torchlens_nb.ops.functions import Role
from torchlens_nb.records.read_numbers import PythonReads
from torchlens_nb.records.recording import Invocation
from torchlens_nb.records.schema import OpRecord
from torchlens_nb.rerun.invoke import RandomSource, random_state, results_of, set_random_state
from torchlens_nb.tensors.devices import wait_for
from torchlens_nb.tensors.facts import (
    geometry_of,
    is_causal_bias,
    is_out_of_memory,
    memory_of,
    name_of,
)

# Looking up a member of an enum is slow enough to show in the cost of an op.
_OP = Role.OP
_NO_SUBCLASS = ((), (torch.Tensor,))
_OPTIMISERS = str(TORCH_FOLDER / "optim")
_SCALER = str(TORCH_FOLDER / "amp")
_READS_NUMBERS = frozenset({"numpy", "array", "item", "tolist", "float", "complex"})


class _Before(Struct, gc=False):
    """What had to be noted before a call that writes, draws random numbers or cannot be seen."""

    written: list[torch.Tensor] = []
    arguments: Arguments | None = None
    random: tuple[RandomSource, torch.Tensor] | None = None
    captured: dict[int, torch.Tensor] = {}


_NOTHING_NOTED = _Before()


class CallListener(Listener):
    def __init__(
        self,
        recorder: Recorder,
        kernels: KernelListener,
        wrappers: WrapperWork,
        backward: BackwardPasses,
    ) -> None:
        self._backward = backward
        self.autocasts: dict[str, None] = {}
        self.first_python_read: Location | None = None
        self.reads = PythonReads()
        # For each op whose value Python read, how many ops had run before it first did.
        self.read_by_python: dict[int, int] = {}
        self._recorder = recorder
        self._kernels = kernels
        self._wrappers = wrappers
        self._gradient_ids: set[int] = set()
        # These describe the call that is running. It has no location when it is left unrecorded.
        self._location: Location | None = None
        self._before = _NOTHING_NOTED

    def call_starting(self, call: Call) -> None:
        recorder, function = self._recorder, call.function
        self._location, self._before = None, _NOTHING_NOTED
        if recorder.inventory.initialising is not None and recorder.inventory.still_initialising():
            return
        if self._kernels.region:
            self._kernels.close()
        location = recorder.locator.locate(call.frame, recorder.stack[-1].frame)
        if location.reads_a_trace:
            return
        if function.role is not _OP:
            self._before_other(call, location)
        elif self._wrappers.present and self._wrappers.set_aside(call):
            return
        elif function.needs_preparing or call.kwargs:
            self._before = self._before_op(call)
        self._location = location

    def call_raised(self, call: Call, error: Exception) -> Callable[[], Any] | None:
        function, before = call.function, self._before
        if function.role is Role.BACKWARD:
            self._end_backward(error)
        repeatable = function.role is _OP and before.arguments is None and not function.collective
        if repeatable and is_out_of_memory(error):
            freed = [listener.make_room() for listener in self._recorder.listeners()]
            if any(freed):
                if before.random:
                    set_random_state(*before.random)
                return lambda: call.func(*call.args, **call.kwargs)
        return None

    def call_returned(self, call: Call, returned: Any) -> Any:
        location, function = self._location, call.function
        if location is None:
            return returned
        if function.role is not _OP:
            self._after_other(call, returned, location)
            return returned
        recorder = self._recorder
        if (
            self._before is not _NOTHING_NOTED
            or type(returned) is not torch.Tensor
            or call.types not in _NO_SUBCLASS
            or not function.is_plain
            or id(returned) in recorder.inventory.param_index
        ):
            return self._add_ops(call, returned, location)
        # Nearly every call only reads plain tensors and gives one, and is spared the rest.
        arguments = recorder.flow.encode(call.args, call.kwargs, function.reflected)
        if arguments.has_array:
            return self._add_ops(call, returned, location)
        autocast = self._autocast(returned) if any_autocast_enabled() else None
        invocation = Invocation(
            call.func, arguments.args, arguments.kwargs, autocast, None, torch.is_grad_enabled()
        )
        op = recorder.new_op(function.name, arguments, location)
        return recorder.add_plain_result(op, returned, arguments, invocation)

    def _add_ops(self, call: Call, returned: Any, location: Location) -> Any:
        recorder, function, func = self._recorder, call.function, call.func
        before, self._before = self._before, _NOTHING_NOTED
        written, arguments = before.written, before.arguments
        single = isinstance(returned, torch.Tensor) and not written
        results = [returned] if single else results_of(returned, written)
        if not results:
            return returned
        if arguments is None:
            args, kwargs = call.args, call.kwargs
            if function.name == "deepcopy":
                func, args = torch.clone, args[:1]
            if before.captured:
                kwargs = kwargs | {"captured": list(before.captured.values())}
            arguments = recorder.flow.encode(args, kwargs, function.reflected)
            # As in `weight.to(weight.dtype)`: the parameter goes on as itself.
            is_param = single and id(returned) in recorder.inventory.param_index
            if is_param and recorder.flow.lookup(returned).op is None:
                return returned
            if (
                arguments.has_array
                and not arguments.operands
                and self._kernels.from_numpy(returned)
            ):
                return returned
        if function.copies:
            _wait_for_copy_to_cpu(results[0], arguments)
        special, invocation = function.collective or function.opaque, None
        if not (special or (call.types and _overrides(call.types))):
            random = before.random
            invocation = Invocation(
                func,
                arguments.args,
                arguments.kwargs,
                self._autocast(results[0]) if any_autocast_enabled() else None,
                random if random and not random[1].equal(random_state(random[0])) else None,
                torch.is_grad_enabled(),
            )
        replaced = {}
        for number, tensor in enumerate(results):
            op = recorder.new_op(function.name, arguments, location, number)
            arrived = self._mark_special(op, call, returned) if special else True
            result = recorder.add_result(op, tensor, arguments, invocation, written, arrived)
            if result is not tensor:
                replaced[id(tensor)] = result
        if arguments.has_array:
            # The result may share the array's memory, to which NumPy writes unseen.
            recorder.expose(result)
        return map_tensors(lambda t: replaced.get(id(t), t), returned) if replaced else returned

    def _before_op(self, call: Call) -> _Before:
        recorder, function, args, kwargs = self._recorder, call.function, call.args, call.kwargs
        written = function.written(args, kwargs)
        side_written = function.side_written(args, kwargs) if function.side_writes else []
        draws = function.may_draw(kwargs)
        if not (written or side_written or draws or function.opaque):
            return _NOTHING_NOTED
        before = _Before(written)
        if before.written or side_written:
            before.arguments = recorder.flow.encode(args, kwargs, function.reflected)
            for tensor in before.written:
                recorder.before_write(tensor)
            for tensor in side_written:
                recorder.before_write(tensor).untracked = True
        if draws and (source := _random_source(args, kwargs)) is not None:
            before.random = source, random_state(source)
        if function.opaque:
            before.captured = note_captured_tensors(call, self._is_of_the_run)
        return before

    def _is_of_the_run(self, tensor: torch.Tensor) -> bool:
        recorder = self._recorder
        known = recorder.flow.known(tensor) or id(tensor) in recorder.inventory.param_index
        return bool(known) or type(tensor) is nn.Parameter

    def _mark_special(self, op: OpRecord, call: Call, returned: Any) -> bool:
        """Mark a collective or an opaque op, and say whether its value has arrived."""
        if call.function.opaque:
            op.kind, op.name = "opaque", op.func
            reason = "runs functions that cannot be seen into; it is shown as an opaque op."
            self._recorder.notice("opaque", f"{op.func} {reason}")
            return True
        op.collective = True
        if isinstance(returned, torch.distributed.Work):
            self._recorder.flow.handles[op.index] = returned
        return returned is None or isinstance(returned, int)

    def _autocast(self, result: torch.Tensor) -> tuple[str, torch.dtype] | None:
        device = result.device.type
        if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
            return None
        dtype = torch.get_autocast_dtype(device)
        self.autocasts[f"{device}:{name_of(dtype)}"] = None
        return device, dtype

    def _before_other(self, call: Call, location: Location) -> None:
        """A call that is no op may still hand values to Python, or change what a tensor is."""
        recorder, flow = self._recorder, self._recorder.flow
        role, name, args = call.function.role, call.function.name, call.args
        if role is Role.BACKWARD:
            losses = args[0] if args else call.kwargs.get("tensors")
            self._start_backward(results_of(losses, ()), location)
            return
        tensor = args[0]
        if name in _READS_NUMBERS or role is Role.READ:
            read = recorder.escape(tensor)
            for index in read:
                self.read_by_python.setdefault(index, len(recorder.ops))
            by_torch = call.frame.f_code.co_filename.startswith((_OPTIMISERS, _SCALER))
            if read and name in _READS_NUMBERS and not (by_torch or self.first_python_read):
                self.first_python_read = location
        binding = flow.known(tensor)
        if role is Role.EXPOSE:
            recorder.expose(tensor)
            if binding and name in ("numpy", "array"):
                self._kernels.in_numpy.append(tensor)
        # `module.to(...)` sets each weight's `.data` even when there is nothing to move.
        if role is Role.SET_DATA and not _is_same_data(tensor, args[1]):
            source = flow.lookup(args[1]) if binding or flow.known(args[1]) else None
            if binding:
                recorder.before_write(tensor)
            if source:
                flow.share(tensor, source).param = recorder.inventory.param_index.get(id(tensor))

    def _after_other(self, call: Call, returned: Any, location: Location) -> None:
        recorder, role = self._recorder, call.function.role
        if role is Role.BACKWARD:
            self._end_backward(None)
            self._add_returned_gradients(call.args, results_of(returned, ()), location)
            return
        tensor, inventory = call.args[0], recorder.inventory
        reads = role is Role.READ or call.function.name in _READS_NUMBERS
        if reads and not _by_optimiser(call):
            self.reads.note(returned, len(recorder.ops))
        if role is Role.REQUIRE_GRAD and tensor.requires_grad:
            binding = recorder.flow.known(tensor)
            if binding and binding.op is not None:
                for listener in recorder.listeners():
                    listener.requires_grad_set(recorder.ops[binding.op], tensor)
        if role is Role.GET_GRAD and returned is not None:
            if not recorder.flow.known(returned):
                owner = inventory.param_index.get(id(tensor))
                address = "tensor" if owner is None else inventory.params[owner].address
                inventory.names[id(returned)] = f"{address}.grad"
            self._gradient_ids.add(id(returned))

    def _start_backward(self, losses: list[torch.Tensor], location: Location) -> None:
        recorder = self._recorder
        seeds = [op for tensor in losses for op in recorder.escape(tensor)[:1]]
        self._backward.start(losses, seeds, location.source)
        for listener in recorder.listeners():
            listener.backward_starting(seeds)
        # The backward pass adds to each `.grad` where no mode sees it.
        for key in self._gradient_ids:
            binding = recorder.flow.bindings.get(key)
            if binding and (tensor := binding.ref()) is not None:
                recorder.before_write(tensor).untracked = True

    def _end_backward(self, error: Exception | None) -> None:
        self._backward.end(error)
        for listener in self._recorder.listeners():
            listener.backward_ended()

    def _add_returned_gradients(
        self, args: Args, gradients: list[torch.Tensor], location: Location
    ) -> None:
        recorder = self._recorder
        if not gradients:
            return
        arguments = recorder.flow.encode(args[:2], {})
        recorder.notice("opaque", "autograd.grad runs outside Python; it is shown as an opaque op.")
        # The tensors are in the caller's hands already, so an intervention has to write into them.
        written = gradients if recorder.selection.rules else ()
        for number, tensor in enumerate(gradients):
            op = recorder.new_op("grad", arguments, location, number, "opaque")
            op.name = "autograd.grad"
            recorder.add_result(op, tensor, arguments, None, written)


def _wait_for_copy_to_cpu(result: torch.Tensor, arguments: Arguments) -> None:
    """A `non_blocking` copy from a device may not have arrived when its call returns."""
    if result.is_cpu:
        for _, operand, _ in arguments.operands:
            if not (operand.is_cpu or operand.is_meta):
                wait_for(operand.device)


def _is_same_data(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (memory := memory_of(first)) is None or memory != memory_of(second):
        return False
    return first.dtype == second.dtype and geometry_of(first) == geometry_of(second)


def _random_source(args: Args, kwargs: Kwargs) -> RandomSource | None:
    generator: torch.Generator | None = kwargs.get("generator")
    if generator is not None:
        return generator
    tensors = results_of((args, tuple(kwargs.values())), ())
    device = torch.device(
        kwargs.get("device") or (tensors[0].device if tensors else torch.get_default_device())
    )
    return {"cpu": torch.default_generator, "meta": None}.get(device.type, device)


def _overrides(types: tuple[type, ...]) -> bool:
    """Whether a subclass gives calls a meaning of its own, which plain values cannot replay."""
    return types != (torch.Tensor,) and any(
        "__torch_function__" in vars(base)
        for kind in types
        if not is_causal_bias(kind)
        for base in kind.__mro__
        if base is not nn.Parameter and base not in torch.Tensor.__mro__
    )


def _by_optimiser(call: Call) -> bool:
    """An optimiser reads its step count, which is no part of the model."""
    return call.frame.f_code.co_filename.startswith(_OPTIMISERS)
