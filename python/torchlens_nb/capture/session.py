"""One capture from start to end: it chooses the listeners, runs them and builds the records."""

import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from torchlens_nb.capture import interventions
from torchlens_nb.capture.devices.foreign_kernels import ForeignKernels
from torchlens_nb.capture.devices.graphs import notice_of_graph_capture
from torchlens_nb.capture.devices.guard import AssertGuard
from torchlens_nb.capture.devices.loss import DeviceLoss
from torchlens_nb.capture.devices.packed import PackedWeights
from torchlens_nb.capture.flops import FlopCounter
from torchlens_nb.capture.gradients import GradientListener
from torchlens_nb.capture.interventions import Intervention, as_rules
from torchlens_nb.capture.inventory import Inventory, type_name
from torchlens_nb.capture.listeners.backward import BackwardPasses
from torchlens_nb.capture.listeners.calls import CallListener
from torchlens_nb.capture.listeners.failures import FailureFacts, FailureListener
from torchlens_nb.capture.listeners.kernels import KernelListener
from torchlens_nb.capture.listeners.modules import ModuleListener
from torchlens_nb.capture.listeners.tracked_inputs import InputTracking
from torchlens_nb.capture.nonfinite.finite import FiniteCheck
from torchlens_nb.capture.nonfinite.returned import bad_number_in, blame_returned_infinities
from torchlens_nb.capture.nonfinite.stored import stored_results
from torchlens_nb.capture.nonfinite.weights import WeightCheck
from torchlens_nb.capture.notices import MAKES_PARTIAL, add_run_notices, add_saving_notices
from torchlens_nb.capture.op_listener import OpListener
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.sites import NOWHERE
from torchlens_nb.capture.steps import OptimizerSteps
from torchlens_nb.capture.usage import ModuleUsage
from torchlens_nb.capture.values.keeping import SavePolicy, ValueKeeper
from torchlens_nb.capture.wrappers import WrapperWork, is_distributed
from torchlens_nb.errors import SpillError, TorchLensError, UsageError
from torchlens_nb.internals.torch_private import current_transform
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.observe.observer import Listener, Observer
from torchlens_nb.observe.process import eager_compiler
from torchlens_nb.records import schema, selectors
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.values import Slot
from torchlens_nb.records.version import __version__
from torchlens_nb.rerun.invoke import substitute
from torchlens_nb.rerun.undo import State
from torchlens_nb.tensors.containers import find_inputs, find_tensors
from torchlens_nb.tensors.devices import built_accelerator

_capturing = threading.local()
# These files call the user's own functions, whose errors are the user's to see.
_CALLERS_OF_USER_CODE = (interventions.__file__, selectors.__file__)


def is_capturing() -> bool:
    """Whether a capture is running on this thread, other than one that gives way."""
    return getattr(_capturing, "active", False)


class Session:
    """`add_listener` takes further listeners until the capture starts."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        name: str,
        save: SavePolicy,
        intervene: Intervention | Iterable[Intervention] | None,
        options: CaptureOptions,
        *,
        open_ended: bool = False,
        gradients: bool = False,
    ) -> None:
        if current_transform():
            raise UsageError(
                "a capture cannot start inside vmap, grad or another function transform, where "
                "tensors have no values; trace the transformed function instead"
            )
        if gives_way := getattr(_capturing, "gives_way", None):
            gives_way()
        if is_capturing():
            raise UsageError("a capture is already running on this thread; captures do not nest")
        root = models[0] if len(models) == 1 else None
        self._name = name if root is None else type_name(root)
        inventory = self.inventory = Inventory(root, self._name)
        recorder = self.recorder = Recorder(
            inventory, as_rules(intervene), open_ended, self._note_own_error
        )
        in_graph = notice_of_graph_capture(recorder)
        self._state = State(copies=False) if options.restore_state else None
        self._wrappers = WrapperWork(recorder)
        for model in models:
            inventory.adopt(model, 0)
            if self._state:
                self._state.note_buffers(model)
        self._wrappers.note_modules(inventory.objects)

        values = self._values = ValueKeeper(recorder, save, options)
        self._check = FiniteCheck(
            recorder.ops, recorder.flow, values.keep_around_fault, values.slots
        )
        packed = PackedWeights(recorder)
        self._weights = WeightCheck(recorder, packed.params)
        self._kernels = KernelListener(recorder, self._wrappers)
        self._backward = BackwardPasses(recorder)
        self._calls = CallListener(recorder, self._kernels, self._wrappers, self._backward)
        self._failures = FailureListener(recorder, self._backward)
        self._modules = ModuleListener(
            recorder, self._kernels, values, self._note_adopted, self._check.flush, gradients
        )
        self._tracking = InputTracking()
        self._gradients = GradientListener(recorder, values.save_gradient) if gradients else None
        self._foreign = ForeignKernels(recorder)
        self._listeners: list[Listener] = [self._foreign, self._failures, self._modules]
        self._listeners += [self._kernels, *([AssertGuard()] if built_accelerator() else [])]
        for listener in (packed, FlopCounter(), values, self._check, self._weights, self._backward):
            self.add_listener(listener)
        if self._gradients:
            self.add_listener(self._gradients)
        self.add_listener(self._calls)
        self._usage = ModuleUsage(models, inventory, recorder.ops, runs_root=not open_ended)
        self.add_listener(self._usage)
        self._observer = Observer(
            self._listeners,
            eager=True,
            many_objects=True,
            on_error=self._note_own_error,
            stands_aside=in_graph,
        )
        self._steps = OptimizerSteps(inventory, recorder.ops, self._observer.lifted)
        self._observer.also_install(self._steps.installed())

        # Until `finish`, hooks are on the model's weights even when the observer has stopped.
        self._unfinished = SimpleNamespace(paused=False)
        self._grad_mode = _grad_mode()
        self._track_inputs = options.track_inputs
        # What the user can still reach when the run is over.
        self._held: list[Any] = []
        self._outputs: list[schema.OpRecord] = []
        self.keep_gradient = values.save_gradient
        self.output: Any = None
        self.failure_facts: FailureFacts | None = None

    def add_listener(self, listener: Listener | OpListener) -> None:
        if isinstance(listener, Listener):
            self._listeners.append(listener)
        if isinstance(listener, OpListener):
            self.recorder.add_listener(listener)

    def _note_adopted(self, module: nn.Module) -> None:
        self._wrappers.note_modules(module.modules())
        if self._state:
            self._state.note_buffers(module)

    def _note_own_error(self, error: Exception) -> None:
        """A fault of ours must not end the user's run, or be blamed on it."""
        __tracebackhide__ = True
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        if isinstance(error, TorchLensError) or any(f in _CALLERS_OF_USER_CODE for f in files):
            raise error
        self.recorder.notice(
            "recording_failed",
            f"Recording a call failed with {type(error).__name__}. The run went on, but that call "
            "may be missing or unchecked.",
        )

    def start(self, frame: FrameType, gives_way: Callable[[], None] | None = None) -> None:
        """Observe what runs below `frame` on this thread.

        gives_way: is called when another capture begins on this thread, and must finish this one.
        """
        self.recorder.stack[0].frame = frame
        interrupts.guard(self._unfinished)
        self._observer.start()
        _capturing.active, _capturing.gives_way = gives_way is None, gives_way

    def unobserved(self) -> AbstractContextManager[None]:
        """The block runs as it would with no capture, and nothing of it is recorded."""
        return self._observer.lifted()

    @property
    def op_count(self) -> int:
        return len(self.recorder.ops)

    def _stop(self) -> None:
        _capturing.active, _capturing.gives_way = False, None
        self._observer.stop()

    def run(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType,
        loss_of: Callable[[Any], torch.Tensor] | None,
    ) -> None:
        """Record one call, and the backward pass from `loss_of(output)` if that is given."""
        __tracebackhide__ = True
        recorder = self.recorder
        with interrupts.deferred():
            tracks = loss_of is not None and self._track_inputs
            args, kwargs = self._add_inputs(func, args, kwargs, frame, tracks)
        if self._tracking.anchor is not None:
            self.add_listener(self._tracking)
        try:
            self.start(frame)
            self.output = func(*args, **kwargs)
            with self._observer.lifted():
                self._add_outputs()
                self._usage.leave_root()
            loss = None if loss_of is None else loss_of(self.output)
        finally:
            self._stop()
        if loss is not None and self._gradients:
            # A gradient is kept only if its value is, and those of the loss may still be waiting.
            with interrupts.deferred():
                recorder.backlog.work_off()
            self._kernels.close()
            seed = recorder.escape(loss)
            if not seed:
                raise UsageError("backward= needs a scalar that the recorded run has computed")
            self._backward.start([loss], [seed[0]], None)
            try:
                # A checkpoint must recompute its block as it ran the first time.
                with eager_compiler:
                    self._gradients.run(loss, seed[0], self._tracking)
            except Exception as error:
                self._backward.end(error)
                raise

    def _add_inputs(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType,
        tracks: bool,
    ) -> Any:
        """Record the inputs, and return the arguments that the model is to be called with."""
        recorder = self.recorder
        location = recorder.locator.locate(frame, frame)
        self._held += (args, kwargs)
        named = func.forward if isinstance(func, nn.Module) else func
        replaced: dict[int, torch.Tensor] = {}
        for name, tensor in find_inputs(named, args, kwargs):
            if id(tensor) not in replaced:
                replaceable = tracks and _is_replaceable(tensor, (args, kwargs))
                given = self._tracking.track(tensor) if replaceable else tensor
                replaced[id(tensor)] = recorder.add_input(name, given, location)
        if all(id(tensor) == key for key, tensor in replaced.items()):
            return args, kwargs
        return substitute((args, kwargs), lambda t: replaced[id(t)], torch.Tensor)

    def _add_outputs(self) -> None:
        recorder = self.recorder
        self._foreign.close()
        self._kernels.close()
        found = find_tensors(self.output)
        made = [recorder.flow.lookup(tensor).op for _, tensor in found]
        recorder.calls[0].outputs = tuple(op for op in made if op is not None)
        for path, tensor in found:
            recorder.add_alias(tensor, NOWHERE, path)
            self._outputs.append(recorder.ops[-1])

    def finish(self, error: BaseException | None) -> tuple[Recording, BaseException | None]:
        """Stop observing and build the records. Finishing can fail too, on a full disk.

        Call it under `interrupts.deferred()`, so that hooks and state are always put back.
        """
        self._stop()
        interrupts.release(self._unfinished)
        recorder, values = self.recorder, self._values
        if isinstance(error, SpillError):
            values.store.stop_spilling()
        device_loss, backward = DeviceLoss(), None
        try:
            with device_loss:
                self._release(succeeded=error is None)
        except SpillError as spill_error:
            error = error or spill_error
            values.store.stop_spilling()
            self._release(succeeded=False)
        finally:
            self._backward.remove_hooks()
            with device_loss:
                backward = self._gradients.finish() if self._gradients else None
            if self._state:
                with device_loss:
                    self._state.restore()
        failure = None
        if error is not None:
            failure = self._failures.add_failed_op(error)
            self.failure_facts = self._failures.facts(error)
            values.slots[failure.op] = Slot(reason="failed")
        recorder.labeller.label_ops()
        values.add_live_params()
        recorder.notices.update(dict.fromkeys(self._check.notices()))
        tables = (*values.values.values(), values.initial_params)
        device_loss.conclude(recorder, chain(*(it.values() for it in tables)), failure, error)
        document = self._document(failure, backward)
        recording = Recording(document, values.values, values.initial_params, recorder.invocations)
        recording.read_by_python = self._calls.read_by_python
        recording.module_classes = {
            index: kind
            for index in range(len(document.modules))
            if (kind := recorder.inventory.class_of(index))
        }
        # The parts refer to each other, which would keep tensors alive until a collection.
        flow = recorder.flow
        listeners = (self._kernels, self._failures, self._modules, self._check, self._backward)
        for part in (flow, recorder, *listeners):
            vars(part).clear()
        del self._foreign, self._observer, self._weights, self._steps
        self._held.clear()
        return recording, error

    def _release(self, succeeded: bool) -> None:
        recorder = self.recorder
        recorder.inventory.still_initialising()
        self._kernels.close()
        recorder.backlog.work_off()
        if succeeded and recorder.open_ended:
            del recorder.stack[1:]
            self.output = self._modules.last_output
            self._add_outputs()
        for index in self._check.finish(may_wait=succeeded):
            self._values.slots[index] = Slot(reason="in_flight")
        if self._check.any_nonfinite:
            inputs = [tensor for _, tensor in find_tensors(self._held)]
            recorder.escaped |= stored_results(recorder, inputs)
        self._weights.finish(self._check.any_nonfinite)
        reachable = {id(tensor) for _, tensor in find_tensors((self._held, self.output))}
        if self._grad_mode == "grad" or recorder.open_ended:
            for module in recorder.inventory.objects:
                reachable.update(map(id, getattr(module, "__dict__", {}).values()))
        self._values.release(reachable)

    def _is_training(self, call: schema.CallRecord) -> bool:
        """`eval()` never reaches a module that `forward` makes, so its mode counts only if used."""
        inventory = self.recorder.inventory
        if not inventory.modules[call.module].training:
            return False
        return call.module not in inventory.throwaways or any(
            arg.name == "training"
            for op in self.recorder.ops[call.start : call.stop]
            for arg in op.args
        )

    def _document(
        self, failure: schema.Failure | None, backward: schema.Backward | None
    ) -> schema.Document:
        recorder, inventory = self.recorder, self.recorder.inventory
        ops = recorder.ops
        recorder.calls[0].stop = len(ops)
        self._check.conclude(recorder.escaped, recorder.open_ended or failure is not None)
        blame_returned_infinities(ops, self._outputs)
        read = self._calls.first_python_read
        saving = self._values.account()
        add_run_notices(recorder, self._calls, self._modules.ran_elsewhere)
        add_saving_notices(recorder, self._values, saving)
        notices = list(recorder.notices)
        partial = any(notice.code in MAKES_PARTIAL for notice in notices)
        distributed = is_distributed()
        devices = tuple(sorted({op.device for op in ops if op.kind != "failed"}))
        conditions = schema.Conditions(
            str(torch.__version__),
            __version__,
            any(map(self._is_training, recorder.calls)),
            self._grad_mode,
            tuple(self._calls.autocasts),
            devices,
            torch.distributed.get_rank() if distributed else None,
            torch.distributed.get_world_size() if distributed else None,
            _tf32_kernels() if any(device.startswith("cuda") for device in devices) else (),
        )
        return schema.Document(
            schema.SCHEMA_ID,
            self._name,
            "failed" if failure else "partial" if partial else "complete",
            ops,
            inventory.modules,
            recorder.calls,
            inventory.params,
            notices,
            conditions,
            saving,
            failure,
            backward,
            recorder.open_ended,
            quoting_ops=self._calls.reads.quoting(ops, inventory.objects),
            usage=self._usage.finish(inventory, ops, self._steps),
            bad_number=bad_number_in(self.output, read.source if read else None),
        )


def _grad_mode() -> Any:
    if torch.is_inference_mode_enabled():
        return "inference"
    return "grad" if torch.is_grad_enabled() else "no_grad"


def _tf32_kernels() -> tuple[str, ...]:
    """`allow_tf32` raises once a program has set `fp32_precision`, which came with torch 2.9."""
    cudnn = torch.backends.cudnn
    settings: dict[str, Any] = {
        "matmul": torch.backends.cuda.matmul,
        "conv": getattr(cudnn, "conv", cudnn),
    }
    return tuple(
        name
        for name, it in settings.items()
        if (it.fp32_precision == "tf32" if hasattr(it, "fp32_precision") else it.allow_tf32)
    )


def _is_replaceable(tensor: torch.Tensor, arguments: Any) -> bool:
    """Whether the tensor sits in plain containers, which can be built again around another."""
    found: list[bool] = []
    substitute(arguments, lambda item: found.append(item is tensor), torch.Tensor)
    return any(found)
