"""The module hooks: they open and close module calls, and deal with what a module returns.

They are torch's global hooks, so they cost nothing to set up, leave the model untouched, and also
see modules that are scripted, made on the fly or called from a plain function.
"""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from torchlens_nb.capture.containers import find_inputs, find_tensors
from torchlens_nb.capture.recorder import OpenCall, Recorder
from torchlens_nb.capture.sites import NOWHERE
from torchlens_nb.capture.tensors import value_of
from torchlens_nb.capture.tracer import FailedCall, Tracer
from torchlens_nb.capture.unseen import Unseen
from torchlens_nb.records.errors import UsageError
from torchlens_nb.records.recording import Invocation
from torchlens_nb.records.schema import CallRecord
from torchlens_nb.records.torch_private import (
    awaits_lazy_initialisation,
    current_transform,
    keywords_of_module_call,
    map_tensors,
)

_FUSABLE = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class ModuleHooks:
    def __init__(
        self,
        recorder: Recorder,
        tracer: Tracer,
        unseen: Unseen,
        on_adopt: Callable[[nn.Module], None],
    ) -> None:
        # What the latest outermost call of a `record` block returned.
        self.last_output: Any = None
        self._recorder = recorder
        self._tracer = tracer
        self._unseen = unseen
        self._on_adopt = on_adopt
        self._thread = threading.get_ident()
        self._call_counts: dict[int, int] = defaultdict(int)

    def release(self) -> None:
        """Let go of the capture. Another thread may still be about to call the hooks."""
        del self.last_output, self._on_adopt

    def _note_other_thread(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # That thread may get here after the capture has ended and let go of its parts.
        with suppress(AttributeError):
            recorder = self._recorder
            if id(module) in recorder.inventory.module_index or any(map(recorder.flow.known, args)):
                recorder.ran_elsewhere = True

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() != self._thread:
            self._note_other_thread(module, args)
            return
        recorder, inventory = self._recorder, self._recorder.inventory
        if recorder.busy or current_transform():
            return
        frame = sys._getframe(1)
        parent = recorder.stack[-1]
        recorder.busy = True
        try:
            if self._unseen.region:
                self._unseen.close()
            index = inventory.module_index.get(id(module))
            if index is None:
                self._on_adopt(module)
                index = inventory.adopt(module, parent.module)
            if recorder.open_ended and len(recorder.stack) == 1:
                keywords = keywords_of_module_call(frame)
                for name, tensor in find_inputs(module.forward, args, keywords):
                    if not self._unseen.claim(tensor):
                        recorder.add_input(name, tensor, recorder.locate(frame), rules=())
            if awaits_lazy_initialisation(module):
                self._tracer.initialising = module
            if isinstance(module, _FUSABLE):
                self._notice_fused_path(module)
        finally:
            recorder.busy = False
        if index == 0 and parent.index == 0:
            # The first call record already stands for the root, however often it runs.
            recorder.stack.append(OpenCall(0, 0, frame))
            return
        self._call_counts[index] += 1
        call = OpenCall(len(recorder.calls), index, frame, parent.autograd_function, [])
        if recorder.gradients is not None and not torch.is_grad_enabled():
            call.autograd_function = (
                recorder.locate(frame).autograd_function or call.autograd_function
            )
        recorder.stack.append(call)
        number = self._call_counts[index] + (index == 0)
        recorder.calls.append(CallRecord(index, parent.index, number, len(recorder.ops), 0))

    def _notice_fused_path(self, module: nn.Module) -> None:
        learning = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        if not module.training and not learning and torch.backends.mha.get_fastpath_enabled():
            self._recorder.notice(
                "fused_path",
                "Observing turns off the fused fast path of nn.TransformerEncoder and "
                "nn.MultiheadAttention. Results may differ from a plain call by rounding, and "
                "padded positions may hold values where a plain call gives zeros.",
            )

    def exit(self, module: nn.Module, args: tuple[Any, ...], *rest: Any) -> Any:
        if threading.get_ident() != self._thread:
            return None
        recorder = self._recorder
        call = recorder.stack[-1]
        ours = recorder.inventory.objects[call.module] is module
        if not ours or recorder.busy or current_transform():
            return None
        recorder.busy = True
        try:
            if self._tracer.initialising is not None:
                self._tracer.still_initialising()
            if self._unseen.region:
                self._unseen.close()
            # torch passes the keyword arguments only when the call has succeeded.
            if len(rest) == 1:
                self._note_failure(args, call)
                return None
            return self._finish(rest[1], call)
        finally:
            recorder.calls[call.index].stop = len(recorder.ops)
            recorder.stack.pop()
            recorder.busy = False

    def _note_failure(self, args: tuple[Any, ...], call: OpenCall) -> None:
        """When no torch call raised, the innermost module's own call is the one that failed."""
        error, failed = sys.exception(), self._tracer.failed
        if error is not None and not (failed and failed.led_to(error)):
            arguments = self._recorder.flow.encode(args, {})
            self._tracer.failed = FailedCall(error, "forward", arguments, NOWHERE, call.index)

    def _finish(self, output: Any, call: OpenCall) -> Any:
        recorder, flow = self._recorder, self._recorder.flow
        outermost = len(recorder.stack) == 2
        found = [("", output)] if isinstance(output, torch.Tensor) else find_tensors(output)
        replaced: dict[int, torch.Tensor] = {}
        outputs = []
        for _, tensor in found:
            binding = flow.known(tensor) or self._unseen.claim(tensor)
            if binding is None or id(tensor) in replaced:
                continue
            if call.index and not flow.is_current(tensor, binding):
                self._restate(tensor)
                binding = flow.lookup(tensor)
            if binding.op is not None and (recorder.rules or recorder.saver.selector is not None):
                result = self._select(tensor, call)
                if result is not tensor:
                    replaced[id(tensor)] = result
                binding = flow.lookup(result)
            if binding.op is not None:
                outputs.append(binding.op)
        recorder.calls[call.index].outputs = tuple(outputs)
        if replaced:
            output = map_tensors(lambda tensor: replaced.get(id(tensor), tensor), output)
            if any(id(tensor) in replaced for _, tensor in find_tensors(output)):
                raise UsageError(
                    "an intervention cannot replace a tensor inside the object that "
                    f"{recorder.inventory.modules[call.module].address or 'the model'} returns; "
                    "narrow the selector with tl.where or tl.func"
                )
        if call.rebound:
            self._undo_rebinding(call, outputs)
        if outermost and recorder.open_ended:
            recorder.escaped.update(outputs)
            self.last_output = output
        return output if replaced else None

    def _restate(self, tensor: torch.Tensor) -> None:
        """Give the tensor an op of its own, which holds the value that it has now."""
        recorder = self._recorder
        arguments = recorder.flow.encode((tensor,), {})
        op = recorder.new_op("alias", arguments, recorder.locate(recorder.stack[-1].frame))
        invocation = Invocation(torch.ops.aten.alias, arguments.args, {})
        recorder.fill(op, tensor, arguments, invocation, rules=())

    def _select(self, tensor: torch.Tensor, call: OpenCall) -> torch.Tensor:
        """Apply the selectors again, now that the tensor is known to be a module's output."""
        recorder = self._recorder
        binding = recorder.flow.lookup(tensor)
        assert binding.op is not None
        op = recorder.ops[binding.op]
        recorder.mark_output(op.index, call.module)
        rules = [rule for rule in recorder.rules_for(op) if rule.selector.wants_outputs]
        if not rules:
            if recorder.saver.selector is not None and binding.memory not in recorder.lent.values():
                recorder.saver.save(op, value_of(tensor), binding.memory)
            return tensor
        arguments = recorder.flow.encode((tensor,), {})
        later = recorder.ops[op.index + 1 :]
        made_here = op.index >= recorder.calls[call.index].start
        if not made_here or any(op.index in other.parents for other in later):
            # Other ops have seen the old value, so the new one needs a record of its own.
            op = recorder.new_op("intervene", arguments, recorder.locate(call.frame))
            recorder.mark_output(op.index, call.module)
        else:
            recorder.watch.flush()
            op.nonfinite = op.absmax = op.aliases = None
            op.returns_operand = False
        written = () if op.mutates is None else (tensor,)
        return recorder.fill(op, tensor, arguments, written=written, rules=rules)

    def _undo_rebinding(self, call: OpenCall, outputs: list[int]) -> None:
        """An op that handed back its operand speaks for it only until its module returns.

        Otherwise a residual would seem to come out of the `x.to(dtype)` inside a norm beside it.
        """
        recorder = self._recorder
        kept = []
        for before, after in reversed(call.rebound):
            tensor = after.ref()
            if tensor is None:
                continue
            if recorder.flow.known(tensor) is after and after.op not in outputs:
                recorder.flow.bindings[id(tensor)] = before
            else:
                kept.append((before, after))
        recorder.stack[-2].rebound += kept[::-1]
