"""Ends a capture whose device a kernel has killed, with the records and without the values."""

from collections.abc import Iterable
from types import TracebackType

import torch

from torchlens_nb.capture.recorder import Recorder
from torchlens_nb.records.schema import Failure, Reason
from torchlens_nb.records.values import Slot
from torchlens_nb.tensors.devices import is_dead_device, wait_for

_CHECK_FAILED = ("check_failed", "recording_failed")
_BLAME = "a kernel has killed the device, which reports that late, so this op may be innocent"


class DeviceLoss:
    """As a context manager, it skips the rest of a block that finds the device dead."""

    def __init__(self) -> None:
        self._is_suspected = False

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._is_suspected |= (is_dead := is_dead_device(error))
        return is_dead

    def conclude(
        self,
        recorder: Recorder,
        slots: Iterable[Slot],
        failure: Failure | None,
        error: BaseException | None,
    ) -> None:
        """Call it after the last read of a device, once the notices of the check are in."""
        has_failed = any(notice.code in _CHECK_FAILED for notice in recorder.notices)
        if not (self._is_suspected or has_failed or error):
            return
        names = {op.device for op in recorder.ops} | {it.device for it in recorder.inventory.params}
        names -= {"cpu", "meta"}
        lost = {device for device in map(torch.device, names) if _is_lost(device)}
        if not lost:
            return
        for slot in slots:
            if slot.tensor is not None and slot.tensor.device in lost:
                slot.drop("device_lost")
        if failure and is_dead_device(error):
            recorder.ops[failure.op].reason = Reason(_BLAME)
        recorder.notice(
            "device_lost",
            f"A kernel has killed {' and '.join(sorted(map(str, lost)))}, so the values there are "
            "lost. The indices, labels and probabilities of recorded ops were in range, which "
            "points to the backward pass, an opaque op, a custom kernel or earlier code. Restart "
            "Python, and trace on the CPU or with CUDA_LAUNCH_BLOCKING=1 to see which.",
        )


def _is_lost(device: torch.device) -> bool:
    try:
        wait_for(device)
    except RuntimeError as error:
        return is_dead_device(error)
    return False
