"""Names the operand that has killed an accelerator, after which nothing can be read from it.

The extremes of each operand that could trip an assert start for the host just before its kernel
does, and nobody waits for them. They are looked at only if the device dies.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from torchlens_nb.capture.devices.asserts import ValidRange, valid_ranges
from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.questions.watch.tape import CodePlace
from torchlens_nb.records.run import FaultRecord

KEPT_OPERANDS = 4096
# To free pinned memory takes a call of the device, which aborts the process once that is dead.
_outliving: list[object] = []


class _Sent(NamedTuple):
    step: int
    op: str
    site: CodePlace
    valid: ValidRange
    extremes: torch.Tensor


class DeviceAsserts:
    def __init__(self, step: Callable[[], int]) -> None:
        # False while the models are on the CPU, which raises by itself.
        self.is_needed = False
        self._step = step
        self._sent: list[_Sent] = []
        # The last axis of the latest `logits` that a model has returned.
        self._classes = 0

    def device_was_read(self) -> None:
        """So every kernel until now has passed."""
        self._sent = []

    @unobserved
    def before_call(
        self, op: str, args: Any, kwargs: Any, site: CodePlace, where: str = ""
    ) -> None:
        self._send(valid_ranges(op, args, kwargs), f"{op} in {where}" if where else op, site)

    def before_layer(self, module: nn.Module, args: Any, site: CodePlace, where: str) -> None:
        if args and isinstance(module, nn.Embedding):
            operands = {"input": args[0], "weight": module.weight}
            self.before_call("embedding", (), operands, site, where)

    @unobserved
    def before_model(self, kwargs: dict[str, Any], site: CodePlace) -> None:
        """A model that takes `labels` has its loss inside, where no call is seen."""
        labels = kwargs.get("labels")
        if self._classes > 1 and type(labels) is torch.Tensor and labels.dtype is torch.int64:
            what = f"there are {self._classes} classes"
            self._send(
                [ValidRange(labels, 0, self._classes - 1, what, -100)], "the loss of labels", site
            )

    def model_returned(self, output: Any) -> None:
        logits = output.get("logits") if isinstance(output, dict) else None
        if isinstance(logits, torch.Tensor) and 1 < logits.ndim < 4:
            self._classes = logits.shape[-1]

    def _send(self, ranges: list[ValidRange], op: str, site: CodePlace) -> None:
        for valid in ranges:
            if (
                len(self._sent) < KEPT_OPERANDS
                and not valid.operand.is_cpu
                and valid.operand.numel()
            ):
                extremes = valid.extremes().to("cpu", non_blocking=True)
                bounds = valid._replace(operand=extremes)
                self._sent.append(_Sent(self._step(), op, site, bounds, extremes))

    @unobserved
    def fault(self, error: BaseException) -> FaultRecord:
        """What was sent after the assert never arrived, so only the first violation is true."""
        _outliving.append(self._sent)
        unreplayed = "The device refuses every call after that, so the step cannot be replayed"
        for sent in self._sent:
            if violation := sent.valid.error_for(*sent.extremes.tolist()):
                seen = f"{sent.op} ({sent.site}) killed the device: {violation}"
                return FaultRecord(sent.step, "exception", seen, unreplayed)
        seen = (
            f"a kernel has killed the device, in this step or at the end of the one before: {error}"
        )
        advice = "; run the step on the CPU, or under tl.record, to have the op named"
        return FaultRecord(self._step(), "exception", seen.splitlines()[0], unreplayed + advice)
