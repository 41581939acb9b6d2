"""Code that calls kernels without passing through Python: TorchScript, C++ and `vmap`.

A run of such kernels becomes one opaque op, whose edges are the tensors that they really read.
"""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from torchlens_nb.capture.dataflow import Arguments, Binding
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.sites import Location
from torchlens_nb.capture.wrappers import WrapperWork
from torchlens_nb.internals.torch_private import shares_memory
from torchlens_nb.observe.observer import Call, Listener
from torchlens_nb.records.schema import Geometry
from torchlens_nb.rerun.invoke import results_of
from torchlens_nb.tensors.facts import geometry_of, memory_of

# torch calls these by itself to wrap a tensor, as for `nn.Parameter(x)` or a custom function.
_WRAPPERS = frozenset({"detach", "alias", "lift_fresh", "view", "view_as"})


@dataclass
class _Region:
    name: str
    reason: str
    location: Location
    reads: dict[int, torch.Tensor] = field(default_factory=dict)
    written: dict[int, torch.Tensor] = field(default_factory=dict)
    last: weakref.ref[torch.Tensor] | None = None
    arguments: Arguments | None = None
    results: int = 0
    collective: bool = False


class KernelListener(Listener):
    def __init__(self, recorder: Recorder, wrappers: WrapperWork) -> None:
        self.region: _Region | None = None
        # What was handed to NumPy since a tensor last came back from there.
        self.in_numpy: list[torch.Tensor] = []
        self._recorder = recorder
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], _Region]] = {}
        self._wrappers = wrappers
        # What is to be made of the kernel that is running.
        self._plan: Literal["ignore", "maybe_nothing", "in_region"] = "ignore"
        recorder.claim_unseen = self.claim

    def kernel_starting(self, call: Call) -> None:
        recorder, name, args = self._recorder, call.function.name, call.args
        self._plan = "ignore"
        if self._wrappers.present and self._wrappers.set_aside(call):
            return
        if self.region is None and recorder.locate(call.frame).reads_a_trace:
            return
        if name == "set" and (source := self._same_cells(*args)):
            recorder.expose(args[0])
            recorder.flow.share(args[0], source)
        elif name == "set" and any(torch.is_storage(a) and a.is_shared() for a in args):
            # A batch from a DataLoader's worker: the tensor is new to this run.
            recorder.expose(args[0])
            recorder.flow.bindings.pop(id(args[0]), None)
        elif self.region is None and (not _operands(call) or name in _WRAPPERS):
            self._plan = "maybe_nothing"
        else:
            self._note_operands(call)
            self._plan = "in_region"

    def kernel_returned(self, call: Call, returned: Any) -> None:
        if self._plan == "maybe_nothing":
            operands = _operands(call)
            if not operands or self._wrap(call.function.name, operands[0], returned):
                if call.function.random:
                    self._note_results(self._open(), returned)
                return
            self._note_operands(call)
        if self._plan != "ignore" and (region := self.region) is not None:
            last = region.last
            self._note_results(region, returned)
            if call.function.name == "detach":
                # Autograd detaches each result that it saves for the backward pass.
                region.last = last

    def _same_cells(self, target: torch.Tensor, *place: Any) -> Binding | None:
        """The value that `set_` makes the target a twin of, as Triton's interpreter does."""
        if len(place) != 4 or not torch.is_storage(place[0]):
            return None
        storage, offset, shape, stride = place
        flow, wanted = self._recorder.flow, Geometry(tuple(shape), tuple(stride), offset)
        memory = memory_of(target.new_empty(0).set_(storage))
        for binding in filter(None, (flow.viewed.get(memory), flow.filled.get(memory))):
            source = binding.ref()
            if source is not None and (geometry_of(source), source.dtype) == (wanted, target.dtype):
                return binding if memory_of(source) == memory else None
        return None

    def _note_operands(self, call: Call) -> None:
        region = self.region or self._open()
        if call.function.collective:
            region.collective, region.reason = True, "is a collective that this torch hides"
        for tensor in _operands(call):
            if self._region_of(tensor) is not region:
                region.reads[id(tensor)] = tensor
        for tensor in call.function.written(call.args, call.kwargs):
            # It may be a view of something that the region has read.
            for read in region.reads.values():
                if shares_memory(read, tensor):
                    self._recorder.before_write(read)
                    region.written[id(read)] = read

    def _wrap(self, name: str, source: torch.Tensor, returned: torch.Tensor) -> bool:
        """Whether the result is only the source under another name."""
        if name == "lift_fresh":
            self.from_numpy(returned)
        elif returned.shape != source.shape:
            return False
        elif binding := self._recorder.flow.known(source) or self._introduce_if_ours(source):
            self._recorder.flow.share(returned, binding)
        return True

    def _introduce_if_ours(self, tensor: torch.Tensor) -> Binding | None:
        if id(tensor) in self._recorder.inventory.param_index:
            return self._recorder.flow.lookup(tensor)
        return self.claim(tensor)

    def from_numpy(self, tensor: torch.Tensor) -> bool:
        """Take a tensor made from an array to stem from whatever went to NumPy before."""
        if not self.in_numpy:
            return False
        region = self._open()
        region.reason = "took an array, which is assumed to stem from what went to NumPy before"
        region.reads = {id(source): source for source in self.in_numpy}
        self.in_numpy = []
        self._note_results(region, tensor)
        self.close()
        return True

    def _open(self) -> _Region:
        recorder = self._recorder
        index = recorder.stack[-1].module
        location = recorder.locate(sys._getframe())
        if isinstance(recorder.inventory.objects[index], torch.jit.ScriptModule):
            record = recorder.inventory.modules[index]
            name = record.address or record.type
            reason = "is TorchScript, which runs outside Python"
        else:
            name = f"The call at {location.source.brief}" if location.source else "A call"
            reason = "ran outside Python (TorchScript, an extension or a function transform)"
        self.region = _Region(name, reason, location)
        return self.region

    def _note_results(self, region: _Region, returned: object) -> None:
        for tensor in reversed(results_of(returned, ())):
            if id(tensor) not in region.reads:
                region.last = weakref.ref(tensor)
                self._made[id(tensor)] = (region.last, region)

    def _region_of(self, tensor: torch.Tensor) -> _Region | None:
        made = self._made.get(id(tensor))
        return made[1] if made and made[0]() is tensor else None

    def close(self) -> None:
        """End the run of unseen kernels. Its other results become ops if they are ever used."""
        region, self.region = self.region, None
        if region is None:
            return
        recorder = self._recorder
        region.arguments = recorder.flow.encode(tuple(region.reads.values()), {})
        recorder.notice("opaque", f"{region.name} {region.reason}; it is shown as an opaque op.")
        for tensor in region.written.values():
            self._emit(region, tensor)
        last = region.last() if region.last else None
        if last is not None:
            self.claim(last)
        region.reads, region.written = {}, {}

    def claim(self, tensor: torch.Tensor) -> Binding | None:
        region = self._region_of(tensor)
        if region is None or region is self.region:
            return None
        del self._made[id(tensor)]
        self._emit(region, tensor)
        return self._recorder.flow.known(tensor)

    def _emit(self, region: _Region, tensor: torch.Tensor) -> None:
        recorder = self._recorder
        assert region.arguments is not None
        op = recorder.new_op("opaque", region.arguments, region.location, region.results, "opaque")
        op.name, op.collective = region.name, region.collective
        region.results += 1
        # The tensor is already in the model's hands, so an intervention has to write into it.
        written = (tensor,) if recorder.selection.rules else tuple(region.written.values())
        recorder.add_result(op, tensor, region.arguments, None, written)


def _operands(call: Call) -> list[torch.Tensor]:
    return results_of((call.args, tuple(call.kwargs.values())), ())
