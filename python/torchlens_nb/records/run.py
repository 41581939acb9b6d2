"""A watched training run: what is known of it beside the traces of its faults and findings."""

from typing import Any, Literal, Self

from msgspec import Struct

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import History, PackedHistory
from torchlens_nb.records.step_prints import StepPrints

FaultKind = Literal["loss", "gradient", "weight", "buffer", "optimizer", "exception"]


class FaultRecord(Struct, omit_defaults=True):
    step: int
    kind: FaultKind
    # What the check of the step found, as "the loss is nan". It is empty on an innocent rank.
    seen: str
    # Why the trace does not show the fault, or why there is none. Empty when it does.
    unexplained: str = ""
    # Why the optimizer ruined a weight.
    cause: str = ""
    parameter: str | None = None
    # The address of the module in which the trace shows it begin.
    module: str = ""
    # Which backward pass of the step was traced, from 0, and how many had run.
    micro_batch: int | None = None
    micro_batches: int = 0
    # Whether the loop left out the backward pass of the traced loss.
    is_dropped: bool = False
    # The ranks on which it began, and the verdict of the first if that is another rank.
    began_on: tuple[int, ...] = ()
    verdict_there: str = ""
    # Whether the update ruined the optimizer's state for `parameter`, and not that weight.
    is_in_state: bool = False
    # How many bad batches in a row the loop had skipped, if that is the fault.
    skips: int = 0
    # Of a later fault: the position of its trace among the run's further traces.
    trace: int | None = None


class Ending(Struct, omit_defaults=True):
    """What ended a run before its block did."""

    kind: Literal["exception", "interrupt", "signal"]
    # The class of the exception, or the name of the signal.
    name: str
    # It may quote the user's data.
    message: str = ""


class RunRecord(Struct, omit_defaults=True):
    """What a file holds of a run. The document beside it is that of the fault's trace, if any."""

    name: str
    steps: int
    history: PackedHistory
    skipped: int = 0
    fault: FaultRecord | None = None
    # Those that the watcher saw itself. The others are worked out from the history.
    findings: list[FindingRecord] = []
    notices: list[str] = []
    is_running: bool = False
    rank: int | None = None
    # For each finding, the position of its trace among the run's further traces.
    finding_traces: list[int | None] = []
    # For each code that was not looked for everywhere, the reason, which quotes no value.
    not_checked: dict[str, str] = {}
    # The steps in which every rule was applied to a trace.
    checkups: list[int] = []
    # The first thousand steps before which the loop skipped a bad batch.
    skipped_batches: list[int] = []
    later_faults: list[FaultRecord] = []
    ending: Ending | None = None
    prints: bytes = b""
    # Whether a failure of the watcher's own has left some steps unchecked.
    has_gaps: bool = False


class RunState:
    """A run as it goes on, and as cards and files read it."""

    def __init__(self, name: str, rank: int | None = None) -> None:
        self.name, self.rank = name, rank
        self.steps = self.skipped = 0
        self.history = History()
        self.prints = StepPrints()
        self.fault: FaultRecord | None = None
        self.later_faults: list[FaultRecord] = []
        self.findings: list[FindingRecord] = []
        self.finding_traces: list[int | None] = []
        self.not_checked: dict[str, str] = {}
        self.checkups: list[int] = []
        self.skipped_batches: list[int] = []
        self.notices: list[str] = []
        self.is_running = self.has_gaps = False
        self.ending: Ending | None = None

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def pack(self) -> RunRecord:
        fields: dict[str, Any] = {name: getattr(self, name) for name in RunRecord.__struct_fields__}
        fields |= {"history": self.history.pack(), "prints": self.prints.pack()}
        return RunRecord(**fields)

    @classmethod
    def unpack(cls, record: RunRecord) -> Self:
        state = cls(record.name)
        vars(state).update({name: getattr(record, name) for name in record.__struct_fields__})
        state.history = History.unpack(record.history)
        state.prints = StepPrints.unpack(record.prints)
        return state
