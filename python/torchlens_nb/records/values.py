"""Where one tensor of a trace is kept: in memory, on disk, or nowhere, for a stated reason."""

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch

from torchlens_nb.errors import ValueUnavailableError
from torchlens_nb.internals.torch_private import version_of

# Generates TypeScript types.

ValueKind = Literal["op", "param", "op_grad", "param_grad"]
Missing = Literal[
    "unsaved",
    "over_budget",
    "overwritten",
    "failed",
    "no_grad",
    "no_flow",
    "not_in_file",
    "gathered",
    "in_flight",
    "device_lost",
]

WHY_MISSING: dict[Missing, str] = {
    "unsaved": 'it was not saved; capture with save="all" or a selector that matches it',
    "over_budget": "the save budget was spent; raise max_saved_bytes or set spill_dir",
    "overwritten": "it was overwritten after it was recorded; capture again",
    "failed": "the call failed before it had a result",
    "no_grad": "no gradient was captured; capture with backward=True or backward=<function>",
    "no_flow": "no gradient reached it; it does not require grad, does not lead to the loss, or "
    "lies behind detach, no_grad or a custom function",
    "gathered": "what FSDP and DDP exchange is not kept; each parameter has its local shard",
    "in_flight": "its collective had not finished when the capture ended",
    "device_lost": "a kernel killed the device that held it",
    "not_in_file": "it is not in this file; log.save(path) keeps every value",
}


class Slot:
    """Holds a tensor without copying it, and notices when something has written to it since.

    version: the tensor's count of writes when it had the value, if that was earlier than now.
    """

    __slots__ = ("cache", "live", "loader", "reason", "storage", "tensor", "version")

    def __init__(
        self,
        tensor: torch.Tensor | None = None,
        version: int | None = None,
        *,
        loader: Callable[[], torch.Tensor] | None = None,
        reason: Missing = "unsaved",
        live: bool = False,
    ) -> None:
        self.loader = loader
        self.reason = reason
        # A live slot follows its tensor, as for a parameter, so a write marks it but keeps it.
        self.live = live
        # Free for the statistics of the value, with the version they were computed at.
        self.cache: Any = None
        # Set for a parameter, which `.to()` and `.data =` move without counting a write. An address
        # would not do, because a second move often gets the first one again.
        self.storage: weakref.ref[torch.UntypedStorage] | None = None
        self.tensor = tensor
        self.version = version_of(tensor) if version is None and tensor is not None else version

    def hold(self, tensor: torch.Tensor) -> None:
        self.tensor, self.storage = tensor, None
        self.version = version_of(tensor)

    def drop(self, reason: Missing) -> None:
        self.tensor = self.version = None
        self.reason = reason

    @property
    def on_disk(self) -> bool:
        return self.tensor is None and self.loader is not None

    @property
    def changed(self) -> bool:
        if self.tensor is None:
            return False
        moved = self.storage is not None and self.storage() is not self.tensor.untyped_storage()
        return moved or version_of(self.tensor) != self.version

    @property
    def missing(self) -> Missing | None:
        """Why there is no value, or None when there is one. Reads nothing from disk."""
        if self.tensor is None:
            return None if self.loader else self.reason
        return "overwritten" if self._freed() or (self.changed and not self.live) else None

    def _freed(self) -> bool:
        """Offloading empties a parameter's storage, and to read it then would crash the process."""
        if self.storage is None or self.tensor is None or not self.tensor.numel():
            return False
        return not self.tensor.untyped_storage().nbytes()

    def get(self, what: str = "this record") -> torch.Tensor:
        """The detached value. One on disk is memory-mapped, so only the cells used are read."""
        if missing := self.missing:
            raise ValueUnavailableError(f"{what} has no value: {WHY_MISSING[missing]}")
        if self.tensor is not None:
            return self.tensor.detach() if self.live else self.tensor
        assert self.loader is not None
        return self.loader()
