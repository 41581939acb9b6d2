"""Notices when a tensor that the user can still write to no longer matches its picture."""

import weakref
import zlib
from collections.abc import Hashable

import torch

from torchlens_nb.analysis.replay import has_changed
from torchlens_nb.internals.torch_private import version_of
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.values import Slot, ValueKind
from torchlens_nb.tensors.facts import is_dense

# A fingerprint is taken after every cell, so of a larger tensor it reads an even sample.
SAMPLE_CELLS = 1 << 20
# More than one, since each view of a widget may show another value.
MAX_WATCHED = 4

_Key = tuple[weakref.ref[Recording], ValueKind, int]


class Writes:
    """Watches the values that were opened last."""

    def __init__(self) -> None:
        # The fingerprint of each when it was first opened, and when it was last checked.
        self.watched: dict[_Key, tuple[Hashable, Hashable]] = {}

    def watch(self, recording: Recording, kind: ValueKind, index: int) -> bool:
        """Says whether the value has changed since it was recorded or first opened."""
        key, slot = (weakref.ref(recording), kind, index), recording.slot(kind, index)
        now = _fingerprint(slot)
        first, checked = self.watched.pop(key, (now, now))
        self.watched = dict([*self.watched.items(), (key, (first, checked))][-MAX_WATCHED:])
        return slot.changed or now != first or (kind == "param" and has_changed(recording, index))

    def happened(self) -> bool:
        """Whether any watched value has changed since this was last asked."""
        before = dict(self.watched)
        for (reference, kind, index), (first, _) in before.items():
            if recording := reference():
                now = _fingerprint(recording.slot(kind, index))
                self.watched[reference, kind, index] = first, now
        return self.watched != before


def _fingerprint(slot: Slot) -> Hashable:
    """Differs after a write. Torch counts none through `.data` or NumPy, so cells are read too."""
    if slot.missing or slot.tensor is None:
        return slot.missing
    tensor = slot.get()
    if not is_dense(tensor) or tensor.is_meta or not tensor.numel():
        return version_of(slot.tensor)
    try:
        return version_of(slot.tensor), tensor.shape, tensor.dtype, _checksum(tensor)
    except RuntimeError:
        # A device that has failed, or is full, must not add our error to the output of every cell.
        return version_of(slot.tensor)


def _checksum(sample: torch.Tensor) -> int:
    while sample.numel() > SAMPLE_CELLS:
        longest = sample.shape.index(max(sample.shape))
        sample = sample[(slice(None),) * longest + (slice(None, None, 2),)]
    # A copy, because only cells that lie side by side can be viewed as bytes.
    cells = sample.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return zlib.crc32(cells.view(-1).view(torch.uint8).numpy().data)
