"""The function mode: it sees each torch call, makes it unchanged and has it recorded."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, redispatch_function

from torchlens_nb.capture.dataflow import Arguments
from torchlens_nb.capture.functions import Function, Role, describe
from torchlens_nb.capture.invoke import RandomSource, random_state, results_of
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.sites import TORCH_FOLDER, Location
from torchlens_nb.capture.tensors import name_of
from torchlens_nb.capture.unseen import Unseen
from torchlens_nb.capture.wrappers import pass_over
from torchlens_nb.records.recording import Invocation
from torchlens_nb.records.torch_private import (
    any_autocast_enabled,
    awaits_lazy_initialisation,
    count_dispatch_modes,
    current_transform,
    map_tensors,
    pop_dispatch_mode,
    push_dispatch_mode,
)

Func = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Looking up a member of an enum is slow enough to show in the cost of an op.
_OP, _OPEN, _QUERY = Role.OP, Role.OPEN, Role.QUERY
_OPTIMISERS = str(TORCH_FOLDER / "optim")


class FailedCall(NamedTuple):
    """A call that raised. It becomes an op only if the model lets the exception through."""

    error: BaseException
    func: str
    arguments: Arguments
    location: Location
    call: int

    def led_to(self, error: BaseException) -> bool:
        return self.error in (error, error.__cause__, error.__context__)


class Tracer(TorchFunctionMode):
    def __init__(self, recorder: Recorder, unseen: Unseen) -> None:
        super().__init__()
        self.failed: FailedCall | None = None
        # A lazy module that is filling its parameters, which is no part of the computation.
        self.initialising: nn.Module | None = None
        self.autocasts: dict[str, None] = {}
        self._recorder = recorder
        self._unseen = unseen
        self._gradient_ids: set[int] = set()

    def __torch_function__(
        self, func: Func, types: Any, args: Args = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        function = describe(func)
        recorder, unseen = self._recorder, self._unseen
        # Inside a function transform tensors have no values; the kernels below it are seen instead.
        role = function.role
        if role is _QUERY or recorder.busy or current_transform():
            return func(*args, **kwargs)
        if role is _OPEN:
            with self:
                return redispatch_function(func, types, args, kwargs)
        recorder.busy = True
        top = pop_dispatch_mode(None) if count_dispatch_modes() else None
        if top is not unseen and top is not None:
            push_dispatch_mode(top)
        try:
            if self.initialising is not None and self.still_initialising():
                return func(*args, **kwargs)
            if unseen.region:
                unseen.close()
            if recorder.gradients:
                recorder.gradients.poll()
            frame = sys._getframe(1)
            if role is not _OP:
                return self._observe(func, function, args, kwargs, frame)
            if recorder.distributed and pass_over(recorder, function, args, kwargs, frame):
                return func(*args, **kwargs)
            return self._record(func, function, types, args, kwargs, frame)
        except Exception as error:
            if self.failed is None or self.failed.error is not error:
                arguments = recorder.flow.encode(args, kwargs, function.reflected)
                location = recorder.locate(sys._getframe(1))
                call = recorder.stack[-1].index
                self.failed = FailedCall(error, function.name, arguments, location, call)
            raise
        finally:
            if top is unseen:
                push_dispatch_mode(top)
            recorder.busy = False

    def still_initialising(self) -> bool:
        module = self.initialising
        if module is not None and not awaits_lazy_initialisation(module):
            inventory = self._recorder.inventory
            inventory.refresh(inventory.module_index[id(module)])
            self.initialising = None
        return self.initialising is not None

    def _record(
        self,
        func: Func,
        function: Function,
        types: Any,
        args: Args,
        kwargs: Kwargs,
        frame: FrameType,
    ) -> Any:
        __tracebackhide__ = True
        recorder = self._recorder
        written = function.written(args, kwargs) if function.writes or kwargs else []
        side_written = function.side_written(args, kwargs) if function.side_writes else []
        arguments = None
        if written or side_written:
            arguments = recorder.flow.encode(args, kwargs, function.reflected)
            for tensor in written:
                recorder.before_write(tensor)
            for tensor in side_written:
                recorder.before_write(tensor).untracked = True
        random = _random_source(args, kwargs) if function.random else None
        state = None if random is None else random_state(random)

        returned = func(*args, **kwargs)

        single = isinstance(returned, torch.Tensor) and not written
        results = [returned] if single else results_of(returned, written)
        if not results:
            return returned
        if arguments is None:
            if function.name == "deepcopy":
                func, args = torch.clone, args[:1]
            arguments = recorder.flow.encode(args, kwargs, function.reflected)
            # As in `weight.to(weight.dtype)`: the parameter goes on as itself.
            is_param = single and id(returned) in recorder.inventory.param_index
            if is_param and recorder.flow.lookup(returned).op is None:
                return returned
            if arguments.has_array and not arguments.operands and self._unseen.from_numpy(returned):
                return returned
        invocation = None
        if not (function.collective or function.opaque or (types and _overrides(types))):
            autocast = self._autocast(results[0]) if any_autocast_enabled() else None
            drew = (
                random is not None and state is not None and not state.equal(random_state(random))
            )
            invocation = Invocation(
                func,
                arguments.args,
                arguments.kwargs,
                autocast,
                (random, state) if drew else None,
                torch.is_grad_enabled(),
            )
        location = recorder.locator.locate(frame, recorder.stack[-1].frame)
        # What a collective receives may still be on its way.
        settled = not function.collective or returned is None or isinstance(returned, int)
        replaced = {}
        for number, tensor in enumerate(results):
            op = recorder.new_op(function.name, arguments, location, number)
            if function.collective:
                op.collective = True
                if isinstance(returned, torch.distributed.Work):
                    recorder.in_flight.handles[op.index] = returned
            elif function.opaque:
                op.kind, op.name = "opaque", function.name
                recorder.notice(
                    "opaque",
                    f"{function.name} runs functions that cannot be seen into; it is shown as an "
                    "opaque op.",
                )
            result = recorder.fill(op, tensor, arguments, invocation, written, settled)
            if result is not tensor:
                replaced[id(tensor)] = result
        if arguments.has_array:
            # The result may share the array's memory, to which NumPy writes unseen.
            recorder.saver.keeper.protect(recorder.flow.lookup(result).memory)
        return map_tensors(lambda t: replaced.get(id(t), t), returned) if replaced else returned

    def _autocast(self, result: torch.Tensor) -> tuple[str, torch.dtype] | None:
        device = result.device.type
        if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
            return None
        dtype = torch.get_autocast_dtype(device)
        self.autocasts[f"{device}:{name_of(dtype)}"] = None
        return device, dtype

    def _observe(
        self, func: Func, function: Function, args: Args, kwargs: Kwargs, frame: FrameType
    ) -> Any:
        """Make a call that is no op, but that bears on the records."""
        __tracebackhide__ = True
        recorder, flow = self._recorder, self._recorder.flow
        if function.role is Role.BACKWARD:
            return self._backward(func, args, kwargs)
        tensor = args[0]
        if function.name in ("numpy", "array", "item", "tolist", "float", "complex"):
            # An optimiser reads its step count, which is no part of the model.
            by_optimiser = frame.f_code.co_filename.startswith(_OPTIMISERS)
            if recorder.escape(tensor) and not (by_optimiser or recorder.first_python_read):
                recorder.first_python_read = recorder.locate(frame)
        elif function.role is Role.READ:
            recorder.escape(tensor)
        binding = flow.known(tensor)
        if function.role is Role.EXPOSE:
            recorder.expose(tensor)
            if binding and function.name in ("numpy", "array"):
                self._unseen.in_numpy.append(tensor)
        if function.role is Role.SET_DATA:
            source = flow.lookup(args[1]) if binding or flow.known(args[1]) else None
            if binding:
                recorder.before_write(tensor)
            if source:
                flow.share(tensor, source).param = recorder.inventory.param_index.get(id(tensor))
        returned = func(*args, **kwargs)
        if function.role is Role.REQUIRE_GRAD and binding and binding.op is not None:
            op = recorder.ops[binding.op]
            if recorder.gradients and tensor.requires_grad and not op.requires_grad:
                op.requires_grad = True
                recorder.gradients.watch(op, tensor)
        if function.role is Role.GET_GRAD and returned is not None:
            owner = recorder.inventory.param_index.get(id(tensor))
            address = "tensor" if owner is None else recorder.inventory.params[owner].address
            if not flow.known(returned):
                recorder.names[id(returned)] = f"{address}.grad"
            self._gradient_ids.add(id(returned))
        return returned

    def _backward(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        recorder = self._recorder
        # Hooks of the backward pass may free what a waiting check has yet to read.
        recorder.watch.flush()
        # The backward pass adds to each `.grad` where no mode sees it.
        for key in self._gradient_ids:
            binding = recorder.flow.bindings.get(key)
            if binding and (tensor := binding.ref()) is not None:
                recorder.before_write(tensor).untracked = True
        seeds = [op for tensor in results_of(args[0], ()) for op in recorder.escape(tensor)[:1]]
        if recorder.gradients is None:
            returned = func(*args, **kwargs)
        else:
            returned = recorder.gradients.observe(lambda: func(*args, **kwargs), seeds)
        if results := results_of(returned, ()):
            arguments = recorder.flow.encode(args[:2], {})
            location = recorder.locate(sys._getframe())
            reason = "autograd.grad runs outside Python; it is shown as an opaque op."
            recorder.notice("opaque", reason)
            for number, tensor in enumerate(results):
                op = recorder.new_op("grad", arguments, location, number, "opaque")
                op.name = "autograd.grad"
                recorder.fill(op, tensor, arguments, None, results if recorder.rules else ())
        return returned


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
        for base in kind.__mro__
        if base is not nn.Parameter and base not in torch.Tensor.__mro__
    )
