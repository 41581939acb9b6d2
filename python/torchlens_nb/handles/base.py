"""What all handles share: how they are shown, and when two are the same.

A handle points at its trace and the trace never points back, so there are no reference cycles
and dropping the last of them frees the tensors at once.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from torchlens_nb.records.recording import Recording

if TYPE_CHECKING:
    from torchlens_nb.handles.trace import Trace

# Gives the user's own name for a trace. The extension sets it while it is loaded.
root_resolver: Callable[[object], str | None] | None = None


class Shown:
    """Something with a card."""


class Handle(Shown):
    """One record of a trace."""

    def __init__(self, trace: "Trace", identity: Hashable) -> None:
        self.trace = trace
        self._identity = (type(self), trace.recording, identity)

    @property
    def recording(self) -> Recording:
        return self.trace.recording

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)
