"""One module of the model, with all its calls."""

from math import prod
from typing import TYPE_CHECKING

from torchlens_nb.analysis.summary import ops_inside, params_inside, total_inside
from torchlens_nb.cards.blocks import Sheet
from torchlens_nb.cards.records import module_sheet
from torchlens_nb.records.metrics import BACKWARD_SECONDS, SAVED_FOR_BACKWARD, SECONDS
from torchlens_nb.results.base import Handle, keys_of
from torchlens_nb.results.op import Op
from torchlens_nb.results.param import Param

if TYPE_CHECKING:
    from torchlens_nb.results.trace import Trace


class Module(Handle):
    """A module as the trace saw it. The root's address is ""."""

    def __init__(self, trace: "Trace", index: int) -> None:
        super().__init__(trace, index)
        self.index = index
        self.record = trace.recording.document.modules[index]

    @property
    def address(self) -> str:
        return self.record.address

    @property
    def type(self) -> str:
        """The name of its class."""
        return self.record.type

    @property
    def num_calls(self) -> int:
        return len(self.recording.calls_of[self.index])

    @property
    def ops(self) -> tuple[Op, ...]:
        """Every op that ran inside it, at any depth."""
        return tuple(Op(self.trace, index) for index in ops_inside(self.recording, self.index))

    @property
    def inputs(self) -> tuple[Op, ...]:
        """The ops whose values it was given as arguments, call after call."""
        document = self.recording.document
        if self.index == 0:
            return tuple(Op(self.trace, op.index) for op in document.ops if op.kind == "input")
        mine = self.recording.calls_of[self.index]
        return tuple(
            Op(self.trace, index) for call in mine for index in document.calls[call].inputs
        )

    @property
    def outputs(self) -> tuple[Op, ...]:
        """The ops whose values it returned, call after call."""
        calls = self.recording.document.calls
        mine = self.recording.calls_of[self.index]
        return tuple(Op(self.trace, index) for call in mine for index in calls[call].outputs)

    @property
    def params(self) -> tuple[Param, ...]:
        """Its parameters and those of the modules below it, tied ones once."""
        return tuple(
            Param(self.trace, index) for index in params_inside(self.recording, self.index)
        )

    @property
    def num_params(self) -> int:
        return sum(prod(param.shape) for param in self.params)

    @property
    def seconds(self) -> float | None:
        """From `tl.profile`, like the next two: over all its calls and all that ran inside them."""
        return total_inside(self.recording, self.index, SECONDS)

    @property
    def backward_seconds(self) -> float | None:
        return total_inside(self.recording, self.index, BACKWARD_SECONDS)

    @property
    def saved_for_backward_bytes(self) -> int | None:
        total = total_inside(self.recording, self.index, SAVED_FOR_BACKWARD)
        return None if total is None else int(total)

    def _sheet(self, root: str | None) -> Sheet:
        return module_sheet(keys_of(self.trace, root), self.index)

    def __repr__(self) -> str:
        return f"<Module {self.address or '(root)'}: {self.type}>"
