"""Code that calls kernels without passing through Python: TorchScript, C++ and `vmap`.

The function mode lifts this dispatch mode for each call that it records, so whatever kernel
arrives here was called out of its sight. A run of such kernels becomes one opaque op, whose edges
are the tensors that they really read.
"""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from torchlens_nb.capture.dataflow import Arguments, Binding
from torchlens_nb.capture.functions import describe
from torchlens_nb.capture.invoke import results_of
from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.capture.sites import Location
from torchlens_nb.capture.wrappers import pass_over
from torchlens_nb.records.torch_private import DispatchMode, shares_memory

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


class Unseen(DispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.region: _Region | None = None
        # What was handed to NumPy since a tensor last came back from there.
        self.in_numpy: list[torch.Tensor] = []
        self._recorder = recorder
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], _Region]] = {}
        recorder.claim_unseen = self.claim

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        recorder = self._recorder
        if recorder.busy:
            return func(*args, **kwargs)
        recorder.busy = True
        try:
            return self._observe(func, args, kwargs)
        finally:
            recorder.busy = False

    def _observe(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        function = describe(func)
        operands = results_of((args, tuple(kwargs.values())), ())
        if recorder.distributed and pass_over(recorder, function, args, kwargs, sys._getframe()):
            return func(*args, **kwargs)
        if function.name == "set" and any(torch.is_storage(a) and a.is_shared() for a in args):
            # A batch from a DataLoader's worker: the tensor is new to this run.
            recorder.flow.bindings.pop(id(args[0]), None)
            return func(*args, **kwargs)
        if self.region is None and (not operands or function.name in _WRAPPERS):
            returned = func(*args, **kwargs)
            if not operands or self._wrap(function.name, operands[0], returned):
                if function.random:
                    self._note_results(self._open(), returned)
                return returned
        region = self.region or self._open()
        for tensor in operands:
            if self._region_of(tensor) is not region:
                region.reads[id(tensor)] = tensor
        for tensor in function.written(args, kwargs):
            # It may be a view of something that the region has read.
            for read in region.reads.values():
                if shares_memory(read, tensor):
                    recorder.before_write(read)
                    region.written[id(read)] = read
        returned = func(*args, **kwargs)
        last = region.last
        self._note_results(region, returned)
        if function.name == "detach":
            # Autograd detaches each result that it saves for the backward pass.
            region.last = last
        return returned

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
        op.name = region.name
        region.results += 1
        # The tensor is already in the model's hands, so an intervention has to write into it.
        written = (tensor,) if recorder.rules else tuple(region.written.values())
        recorder.fill(op, tensor, region.arguments, None, written)
