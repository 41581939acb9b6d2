"""One capture from start to end: it installs the observers, removes them and builds the records."""

import gc
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torchlens_nb.capture.containers import find_inputs, find_tensors
from torchlens_nb.capture.dataflow import Arguments
from torchlens_nb.capture.functions import UNINITIALISED
from torchlens_nb.capture.gradients import GradientCapture, differentiable
from torchlens_nb.capture.hooks import ModuleHooks
from torchlens_nb.capture.interventions import Intervention, as_rules
from torchlens_nb.capture.inventory import Inventory, type_name
from torchlens_nb.capture.invoke import substitute
from torchlens_nb.capture.notices import add_closing_notices
from torchlens_nb.capture.recorder import OpenCall, Recorder
from torchlens_nb.capture.saving import SavePolicy
from torchlens_nb.capture.sites import NOWHERE, drop_own_frames, source_of_exception
from torchlens_nb.capture.state import SavedState
from torchlens_nb.capture.tracer import FailedCall, Tracer
from torchlens_nb.capture.unseen import Unseen
from torchlens_nb.records import schema
from torchlens_nb.records.errors import SpillError, UsageError
from torchlens_nb.records.options import CaptureOptions
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.torch_private import compiler_is_loaded
from torchlens_nb.records.values import Slot
from torchlens_nb.records.version import __version__

_capturing = threading.local()


def _stop_in_child() -> None:
    """A forked worker, as of a DataLoader, inherits the observers and would record for nobody."""
    if recorder := getattr(_capturing, "recorder", None):
        recorder.busy = True


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_stop_in_child)


class Session:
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
        root = models[0] if len(models) == 1 else None
        self._name = name if root is None else type_name(root)
        inventory = Inventory(root, self._name)
        self._state = SavedState() if options.restore_state else None
        for model in models:
            self._note_state(model)
            inventory.adopt(model, 0)
        recorder = self._recorder = Recorder(
            inventory, save, as_rules(intervene), options, open_ended
        )
        if gradients:
            recorder.gradients = GradientCapture(recorder.saver.save_gradient)
        self._unseen = Unseen(recorder)
        self._tracer = Tracer(recorder, self._unseen)
        self._hooks = ModuleHooks(recorder, self._tracer, self._unseen, self._note_state)
        self._installed = ExitStack()
        self._grad_mode = _grad_mode()
        self._track_inputs = options.track_inputs
        # What the user can still reach when the run is over.
        self._held: list[Any] = []
        self.keep_gradient = recorder.saver.save_gradient
        self.output: Any = None

    def _note_state(self, module: nn.Module) -> None:
        if self._state:
            self._state.add(module)

    def start(self, frame: FrameType) -> None:
        """Observe what runs below `frame` on this thread."""
        if getattr(_capturing, "recorder", None):
            raise UsageError("a capture is already running on this thread; captures do not nest")
        self._recorder.stack[0].frame = frame
        with ExitStack() as stack:
            _capturing.recorder = self._recorder
            stack.callback(setattr, _capturing, "recorder", None)
            # Full collections would walk the growing trace again and again, and free none of it.
            stack.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(*gc.get_threshold()[:2], 1 << 30)
            if compiler_is_loaded():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there")
            stack.enter_context(register_module_forward_pre_hook(self._hooks.enter))
            stack.enter_context(
                register_module_forward_hook(self._hooks.exit, with_kwargs=True, always_call=True)
            )
            stack.enter_context(self._unseen)
            stack.enter_context(self._tracer)
            self._installed = stack.pop_all()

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
        recorder = self._recorder
        location = recorder.locator.locate(frame, frame)
        self._held += (args, kwargs)
        named = func.forward if isinstance(func, nn.Module) else func
        tracks = loss_of is not None and self._track_inputs
        replaced: dict[int, torch.Tensor] = {}
        for name, tensor in find_inputs(named, args, kwargs):
            if id(tensor) not in replaced:
                replaceable = tracks and _is_replaceable(tensor, (args, kwargs))
                given = differentiable(tensor) if replaceable else tensor
                replaced[id(tensor)] = recorder.add_input(name, given, location)
        if any(id(tensor) != key for key, tensor in replaced.items()):
            args, kwargs = substitute((args, kwargs), lambda t: replaced[id(t)], torch.Tensor)
        self.start(frame)
        try:
            self.output = func(*args, **kwargs)
            recorder.busy = True
            self._add_outputs()
            recorder.busy = False
            loss = None if loss_of is None else loss_of(self.output)
        except RuntimeError as error:
            if tracks and re.search("requires?[ _]grad", str(error)):
                error.add_note(
                    "backward= tracks float inputs; "
                    "options=CaptureOptions(track_inputs=False) leaves them as they are"
                )
            raise
        finally:
            self._installed.close()
        if loss is not None and recorder.gradients:
            self._unseen.close()
            seed = recorder.escape(loss)
            if not seed:
                raise UsageError("backward= needs a scalar that the recorded run has computed")
            recorder.gradients.run(loss, seed[0])

    def _add_outputs(self) -> None:
        recorder = self._recorder
        self._unseen.close()
        found = find_tensors(self.output)
        made = [recorder.flow.lookup(tensor).op for _, tensor in found]
        recorder.calls[0].outputs = tuple(op for op in made if op is not None)
        for path, tensor in found:
            recorder.add_output(path, tensor, NOWHERE)

    def finish(self, error: BaseException | None) -> tuple[Recording, BaseException | None]:
        """Stop observing and build the records. Finishing can fail too, on a full disk."""
        self._installed.close()
        recorder = self._recorder
        recorder.busy = True
        if isinstance(error, SpillError):
            recorder.saver.keeper.stop_spilling()
        try:
            self._release(succeeded=error is None)
        except SpillError as spill_error:
            error = error or spill_error
            recorder.saver.keeper.stop_spilling()
            self._release(succeeded=False)
        finally:
            backward = recorder.gradients.finish() if recorder.gradients else None
            if self._state:
                self._state.restore()
        failure = None if error is None else self._add_failure(error)
        recorder.saver.live_params(recorder.inventory)
        document = self._document(failure, backward)
        recording = Recording(
            document, recorder.saver.values, recorder.saver.initial_params, recorder.invocations
        )
        # The parts refer to each other, which would keep tensors alive until a collection.
        for part in (recorder.flow, recorder, self._tracer, self._unseen):
            vars(part).clear()
        self._held.clear()
        self._hooks.release()
        return recording, error

    def _release(self, succeeded: bool) -> None:
        recorder = self._recorder
        self._tracer.still_initialising()
        self._unseen.close()
        if succeeded and recorder.open_ended:
            del recorder.stack[1:]
            self.output = self._hooks.last_output
            self._add_outputs()
        for index in recorder.in_flight.finish(may_wait=succeeded):
            recorder.saver.slots[index] = Slot(reason="in_flight")
        recorder.watch.flush()
        if recorder.watch.any_nonfinite:
            self._note_stored()
        reachable = {id(tensor) for _, tensor in find_tensors((self._held, self.output))}
        if self._grad_mode == "grad" or recorder.open_ended:
            for module in recorder.inventory.objects:
                reachable.update(map(id, getattr(module, "__dict__", {}).values()))
        recorder.saver.release(recorder.inventory, reachable)

    def _note_stored(self) -> None:
        """A value that a module keeps, as a running average or a side loss, was not discarded."""
        recorder = self._recorder
        for module in recorder.inventory.objects:
            held = () if module is None else (*vars(module).values(), *module.buffers(False))
            for binding in filter(None, map(recorder.flow.known, held)):
                if binding.op is None or not (found := recorder.ops[binding.op].nonfinite):
                    continue
                if not any(recorder.ops[at].func in UNINITIALISED for at in found.origins):
                    recorder.escaped.add(binding.op)

    def _add_failure(self, error: BaseException) -> schema.Failure:
        recorder = self._recorder
        failed = self._tracer.failed
        if failed is None or not failed.led_to(error):
            failed = FailedCall(error, "call", Arguments(), NOWHERE, recorder.stack[-1].index)
        for call in recorder.stack:
            recorder.calls[call.index].stop = len(recorder.ops)
        # Clean-up code may have run ops since; the failed op goes where it is still the last.
        index: int | None = failed.call
        while index and recorder.calls[index].stop != len(recorder.ops):
            index = recorder.calls[index].parent
        recorder.stack[:] = [OpenCall(index or 0, recorder.calls[index or 0].module, None)]
        op = recorder.new_op(failed.func, failed.arguments, failed.location, kind="failed")
        caller = recorder.locate(sys._getframe()).source
        op.source = op.source or source_of_exception(error.__traceback__) or caller
        drop_own_frames(error)
        recorder.saver.slots[op.index] = Slot(reason="failed")
        while index is not None:
            recorder.calls[index].stop = len(recorder.ops)
            index = recorder.calls[index].parent
        # A file name that is not valid text arrives with lone surrogates, which JSON cannot hold.
        message = str(error).encode(errors="backslashreplace").decode()
        return schema.Failure(type(error).__name__, message, op.index)

    def _is_training(self, call: schema.CallRecord) -> bool:
        """`eval()` never reaches a throwaway module, so its mode counts only if it is used."""
        inventory = self._recorder.inventory
        if not inventory.modules[call.module].training:
            return False
        return call.module not in inventory.throwaways or any(
            arg.name == "training"
            for op in self._recorder.ops[call.start : call.stop]
            for arg in op.args
        )

    def _document(
        self, failure: schema.Failure | None, backward: schema.Backward | None
    ) -> schema.Document:
        recorder, inventory = self._recorder, self._recorder.inventory
        ops = recorder.ops
        recorder.calls[0].stop = len(ops)
        recorder.watch.casts.acquit(recorder.escaped, recorder.open_ended or failure is not None)
        for index in recorder.escaped:
            if found := ops[index].nonfinite:
                ops[index].harmed_by = tuple(sorted({*ops[index].harmed_by, *found.origins}))
        saving = recorder.saver.account()
        add_closing_notices(recorder, saving)
        notices = list(recorder.notices)
        partial = any(notice.code in ("opaque", "other_thread") for notice in notices)
        distributed = recorder.distributed
        conditions = schema.Conditions(
            str(torch.__version__),
            __version__,
            any(map(self._is_training, recorder.calls)),
            self._grad_mode,
            tuple(self._tracer.autocasts),
            tuple(sorted({op.device for op in ops if op.kind != "failed"})),
            torch.distributed.get_rank() if distributed else None,
            torch.distributed.get_world_size() if distributed else None,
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
        )


def _grad_mode() -> Any:
    if torch.is_inference_mode_enabled():
        return "inference"
    return "grad" if torch.is_grad_enabled() else "no_grad"


def _is_replaceable(tensor: torch.Tensor, arguments: Any) -> bool:
    """Whether the tensor sits in plain containers, which can be built again around another."""
    found: list[bool] = []
    substitute(arguments, lambda item: found.append(item is tensor), torch.Tensor)
    return any(found)
