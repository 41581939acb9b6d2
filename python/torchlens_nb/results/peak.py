"""The moment at which a profiled run held the most memory."""

from typing import TYPE_CHECKING

from torchlens_nb.analysis.costs import LineMemory, lines_at_peak, weight_bytes
from torchlens_nb.cards.blocks import Sheet
from torchlens_nb.cards.costs import peak_sheet
from torchlens_nb.cards.numbers import byte_size
from torchlens_nb.records.schema import Memory
from torchlens_nb.results.base import Handle, keys_of
from torchlens_nb.results.op import Op

if TYPE_CHECKING:
    from torchlens_nb.results.trace import Trace


class Peak(Handle):
    """The most that the run held at once, beyond what was there before it."""

    def __init__(self, trace: "Trace", memory: Memory) -> None:
        super().__init__(trace, None)
        self._memory = memory
        level = memory.peak
        self.nbytes = level.nbytes if level else 0
        # None when the run allocated nothing.
        self.op = level and Op(trace, level.op)
        # Whether it came in that op's backward pass.
        self.in_backward = bool(level and level.backward)
        # The parameters' gradients that were alive then. With `lines` they make up `nbytes`.
        self.gradient_bytes = sum(it.nbytes for it in memory.held if it.held_as == "gradient")
        # The parameters and buffers, which were there before and so are not in `nbytes`.
        self.weight_bytes = weight_bytes(trace.recording)
        # The allocator's own peak in the first run. None where it keeps none, or has a higher one.
        profile = trace.recording.document.profile
        self.allocator_bytes = profile.allocator_peak_bytes if profile else None

    @property
    def lines(self) -> list[LineMemory]:
        """The tensors alive then, by the line that made them, largest first."""
        return lines_at_peak(self.recording)

    def _sheet(self, root: str | None) -> Sheet:
        return peak_sheet(keys_of(self.trace, root), self._memory)

    def __repr__(self) -> str:
        return f"<Peak of {byte_size(self.nbytes)}{f' at {self.op.label}' if self.op else ''}>"
