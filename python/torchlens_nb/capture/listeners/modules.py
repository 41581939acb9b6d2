"""Records module calls, and applies the selectors that ask for a module's output."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchlens_nb.capture.interventions import ValuePlace
from torchlens_nb.capture.listeners.kernels import KernelListener
from torchlens_nb.capture.module_values import (
    replace_in_arguments,
    replace_in_output,
    tensors_given,
)
from torchlens_nb.capture.recorder import OpenCall, Recorder
from torchlens_nb.capture.values.keeping import ValueKeeper
from torchlens_nb.internals.torch_private import (
    awaits_lazy_initialisation,
    has_compiled_anything,
    is_compiled_in_place,
    keywords_of_module_call,
)
from torchlens_nb.observe.observer import Args, Kwargs, Listener
from torchlens_nb.records.module_calls import ModuleCall
from torchlens_nb.records.schema import CallRecord
from torchlens_nb.tensors.containers import find_inputs, find_tensors

_FUSABLE = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_NO_OUTPUT = object()


class ModuleListener(Listener):
    """on_adopt: gets each module that runs but that no named model holds.
    flush_checks: finishes the checks that are still waiting.
    """

    def __init__(
        self,
        recorder: Recorder,
        kernels: KernelListener,
        values: ValueKeeper,
        on_adopt: Callable[[nn.Module], None],
        flush_checks: Callable[[], None],
        gradients: bool,
    ) -> None:
        # What the latest outermost call of a `record` block returned.
        self.last_output: Any = None
        # Whether a module worked for this run on another thread.
        self.ran_elsewhere = False
        self._recorder = recorder
        self._kernels = kernels
        self._values = values
        self._on_adopt = on_adopt
        self._flush_checks = flush_checks
        self._gradients = gradients
        self._selects = bool(recorder.selection.rules) or values.selector is not None
        selectors = [values.selector, *(rule.selector for rule in recorder.selection.rules)]
        self._selects_inputs = any(
            each is not None and (each.wants_inputs or each.shuns_inputs) for each in selectors
        )
        self._call_counts: dict[int, int] = defaultdict(int)

    def module_ran_elsewhere(self, module: nn.Module, args: Args) -> None:
        # That thread may get here after the capture has ended and let go of its parts.
        with suppress(AttributeError):
            recorder = self._recorder
            if id(module) in recorder.inventory.module_index or any(map(recorder.flow.known, args)):
                self.ran_elsewhere = True

    def module_entered(self, module: nn.Module, args: Args, frame: FrameType) -> Args | None:
        recorder, inventory = self._recorder, self._recorder.inventory
        parent = recorder.stack[-1]
        if self._kernels.region:
            self._kernels.close()
        index = inventory.index_of(module, parent.module)
        if index is None:
            self._on_adopt(module)
            index = inventory.adopt(module, parent.module)
        keywords = keywords_of_module_call(frame)
        if recorder.open_ended and len(recorder.stack) == 1:
            for name, tensor in find_inputs(module.forward, args, keywords):
                if not self._kernels.claim(tensor):
                    recorder.add_input(name, tensor, recorder.locate(frame), rules=())
        if awaits_lazy_initialisation(module):
            inventory.initialising = module
        if is_compiled_in_place(module):
            recorder.locator.saw_compiled = True
        elif not recorder.locator.saw_compiled and has_compiled_anything():
            # The compiler's wrapper may lie between two modules, where no op looks.
            recorder.locate(frame)
        if isinstance(module, _FUSABLE):
            self._notice_fused_path(module)
        # The first call record already stands for the root, however often it runs.
        is_root = index == 0 and parent.index == 0
        self._call_counts[index] += not is_root
        number = 1 if is_root else self._call_counts[index] + (index == 0)
        given = self._made_by_ops(args, keywords)
        if self._selects_inputs and given:
            entered = recorder.selection.sites.modules.call(index, number)
            first = given[0][0]
            if (result := self._select_input(first, entered, frame)) is not first:
                args = replace_in_arguments(args, keywords, first, result)
                given = self._made_by_ops(args, keywords)
        inputs = tuple([op for _, op in given])
        if is_root:
            recorder.calls[0].inputs = inputs
            recorder.stack.append(OpenCall(0, 0, frame))
            return args
        call = OpenCall(len(recorder.calls), index, frame, parent.autograd_function, [])
        if self._gradients and not torch.is_grad_enabled():
            call.autograd_function = (
                recorder.locate(frame).autograd_function or call.autograd_function
            )
        recorder.stack.append(call)
        start = len(recorder.ops)
        recorder.calls.append(CallRecord(index, parent.index, number, start, 0, (), inputs))
        return args

    def _made_by_ops(self, args: Args, keywords: Kwargs) -> list[tuple[torch.Tensor, int]]:
        found = []
        for tensor in tensors_given(args, keywords):
            if (binding := self._recorder.flow.known(tensor)) and binding.op is not None:
                found.append((tensor, binding.op))
        return found

    def _select_input(
        self, tensor: torch.Tensor, call: ModuleCall, frame: FrameType
    ) -> torch.Tensor:
        """Apply the selectors again, now that the tensor is known to be a module's input."""
        recorder, selection = self._recorder, self._recorder.selection
        binding = recorder.flow.lookup(tensor)
        assert binding.op is not None
        op = recorder.ops[binding.op]
        rules = [rule for rule in selection.rules_for(op, (call,)) if rule.selector.wants_inputs]
        if not rules:
            selection.sites.mark_input(op.index, call)
            if recorder.flow.is_current(tensor, binding):
                self._values.select_again(op, tensor, binding.memory)
            return tensor
        # Other ops may yet read the old value, so the new one needs a record of its own.
        arguments = recorder.flow.encode((tensor,), {})
        op = recorder.new_op("intervene", arguments, recorder.locate(frame))
        selection.sites.mark_input(op.index, call)
        selection.places[op.index] = ValuePlace.of_call(call, "input")
        return recorder.add_result(op, tensor, arguments, rules=rules)

    def _notice_fused_path(self, module: nn.Module) -> None:
        learning = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        if not module.training and not learning and torch.backends.mha.get_fastpath_enabled():
            self._recorder.notice(
                "fused_path",
                "Observing turns off the fused fast path of nn.TransformerEncoder and "
                "nn.MultiheadAttention. Results may differ from a plain call by rounding, and "
                "padded positions may hold values where a plain call gives zeros.",
            )

    def module_raised(self, module: nn.Module, args: Args, error: BaseException | None) -> None:
        self.module_returned(module, args, {}, _NO_OUTPUT)

    def module_returned(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
        recorder = self._recorder
        call = recorder.stack[-1]
        if recorder.inventory.objects[call.module] is not module:
            return None
        try:
            if recorder.inventory.initialising is not None:
                recorder.inventory.still_initialising()
            if self._kernels.region:
                self._kernels.close()
            return None if output is _NO_OUTPUT else self._record_output(output, call)
        finally:
            recorder.calls[call.index].stop = len(recorder.ops)
            recorder.stack.pop()

    def _record_output(self, output: Any, call: OpenCall) -> Any:
        recorder, flow = self._recorder, self._recorder.flow
        found = [("", output)] if isinstance(output, torch.Tensor) else find_tensors(output)
        replaced: dict[int, torch.Tensor] = {}
        outputs: list[int] = []
        for _, tensor in found:
            binding = flow.known(tensor) or self._kernels.claim(tensor)
            if binding is None or id(tensor) in replaced:
                continue
            if call.index and not flow.is_current(tensor, binding):
                recorder.add_alias(tensor, recorder.locate(call.frame))
                binding = flow.lookup(tensor)
            if self._selects and binding.op is not None:
                result = self._select(tensor, call, len(outputs))
                if result is not tensor:
                    replaced[id(tensor)] = result
                binding = flow.lookup(result)
            if binding.op is not None:
                outputs.append(binding.op)
        recorder.calls[call.index].outputs = tuple(outputs)
        if replaced:
            address = recorder.inventory.modules[call.module].address
            output = replace_in_output(output, replaced, address)
        if call.rebound:
            self._undo_rebinding(call, outputs)
        if recorder.open_ended and len(recorder.stack) == 2:
            recorder.escaped.update(outputs)
            self.last_output = output
        return output if replaced else None

    def _select(self, tensor: torch.Tensor, call: OpenCall, position: int) -> torch.Tensor:
        """Apply the selectors again, now that the tensor is known to be a module's output."""
        recorder, selection = self._recorder, self._recorder.selection
        binding = recorder.flow.lookup(tensor)
        assert binding.op is not None
        op = recorder.ops[binding.op]
        returned = selection.sites.inside(call.index)[-1]
        place = ValuePlace.of_call(returned, "output", position)
        selection.sites.mark_output(op.index, returned)
        rules = [rule for rule in selection.rules_for(op) if rule.selector.wants_outputs]
        if not rules:
            self._values.select_again(op, tensor, binding.memory)
            return tensor
        arguments = recorder.flow.encode((tensor,), {})
        later = recorder.ops[op.index + 1 :]
        made_here = op.index >= recorder.calls[call.index].start
        if not made_here or any(op.index in other.parents for other in later):
            # Other ops have seen the old value, so the new one needs a record of its own.
            op = recorder.new_op("intervene", arguments, recorder.locate(call.frame))
            selection.sites.mark_output(op.index, returned)
            selection.places[op.index] = place
            return recorder.add_result(op, tensor, arguments, rules=rules)
        self._flush_checks()
        selection.places[op.index] = place
        op.nonfinite = op.reason = op.absmax = op.aliases = None
        op.returns_operand = False
        written = () if op.mutates is None else (tensor,)
        return recorder.add_result(op, tensor, arguments, written=written, rules=rules)

    def _undo_rebinding(self, call: OpenCall, outputs: list[int]) -> None:
        """An op that handed back its operand stands for it only until its module returns.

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
