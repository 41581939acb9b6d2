"""The object that `trace`, `record` and `load` return."""

import itertools
from collections.abc import Iterator
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, SupportsIndex

from torchlens_nb.analysis import keys
from torchlens_nb.analysis.frames import op_frame
from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.analysis.verify import verify
from torchlens_nb.cards.blocks import Sheet, render
from torchlens_nb.cards.proof import notices_of
from torchlens_nb.cards.trace import trace_sheet
from torchlens_nb.errors import KeyLookupError, UsageError
from torchlens_nb.export.facts import facts_of, verdict_text
from torchlens_nb.export.options import ReportRequest
from torchlens_nb.records.notes import Notes
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Outcome
from torchlens_nb.records.selectors import Selectable, select
from torchlens_nb.records.wording import counted
from torchlens_nb.results.assessments import Health, Summary, Verification
from torchlens_nb.results.base import Result, is_interactive, keys_of
from torchlens_nb.results.finding import Findings
from torchlens_nb.results.module import Module
from torchlens_nb.results.notes import assign_notes, carry_onto, notes_of
from torchlens_nb.results.op import Layer, Op
from torchlens_nb.results.param import Param
from torchlens_nb.results.peak import Peak
from torchlens_nb.results.views import ByAddress, Listing
from torchlens_nb.rules.survey import headline_of, survey_of, with_findings

UNFILLED = "this trace is still being recorded; use it after the `with tl.record(...)` block"
_serials = itertools.count()


class Trace(Result):
    """The record of one execution path of a model. `log[key]` finds its ops and parameters."""

    def __init__(self, recording: Recording | None, output: Any = None) -> None:
        self._recording = recording
        self._output = output
        self._summary: Summary | None = None
        # Tells which of several traces is the newest.
        self.serial = next(_serials)

    @property
    def recording(self) -> Recording:
        if self._recording is None:
            raise UsageError(UNFILLED)
        return self._recording

    @recording.setter
    def recording(self, recording: Recording) -> None:
        self._recording = recording
        self._summary = None

    @property
    def output(self) -> Any:
        """What the call returned."""
        if self._recording is None:
            raise UsageError(UNFILLED)
        return self._output

    @output.setter
    def output(self, output: Any) -> None:
        self._output = output

    @property
    def is_filled(self) -> bool:
        """False inside the `record` block that yields it."""
        return self._recording is not None

    @property
    def name(self) -> str:
        return self.recording.document.name

    @property
    def outcome(self) -> Outcome:
        return self.recording.document.outcome

    @property
    def notices(self) -> tuple[str, ...]:
        return tuple(notices_of(self.recording))

    @property
    def ok(self) -> bool | None:
        return verdict_of(self.recording).ok

    @property
    def passed(self) -> bool:
        return self.ok is True and not self.findings

    @property
    def crashed(self) -> bool:
        return self.recording.document.failure is not None

    @property
    def notes(self) -> Notes:
        """The saved views, walkthrough and discussions made in the explorer."""
        return notes_of(self.recording)

    @notes.setter
    def notes(self, notes: Notes | None) -> None:
        assign_notes(self.recording, notes)

    def carry_notes(self, source: "Trace | str | PathLike[str] | None" = None) -> dict[str, int]:
        """Brings over the notes of a trace or a file, and counts how their targets fared.

        Without `source`, they are the notes of the trace that this one replaced.
        """
        return carry_onto(self.recording, source.recording if isinstance(source, Trace) else source)

    @property
    def ops(self) -> Listing[Op]:
        """Every op in execution order, inputs and outputs included."""
        return Listing(len(self), lambda index: Op(self, index), self._op_named)

    @property
    def layers(self) -> Listing[Layer]:
        """Every place in the model, with its passes."""
        passes = keys.layers_of(self.recording)
        labels = self.recording.memo(_layer_labels)

        def named(label: str) -> Layer:
            if label not in passes:
                raise KeyLookupError(keys.no_such("layer", label, labels))
            return Layer(self, label, passes[label])

        return Listing(len(labels), lambda position: named(labels[position]), named)

    @property
    def params(self) -> ByAddress[Param]:
        listed, positions = self.recording.memo(_stored)[True]
        return ByAddress("parameter", listed, positions, lambda index: Param(self, index))

    @property
    def buffers(self) -> ByAddress[Param]:
        """Buffers, and the other tensors that the run found already there."""
        listed, positions = self.recording.memo(_stored)[False]
        return ByAddress("buffer", listed, positions, lambda index: Param(self, index))

    @property
    def modules(self) -> ByAddress[Module]:
        listed = self.recording.memo(_module_addresses)
        positions = keys.addresses_of(self.recording).modules
        return ByAddress("module", listed, positions, lambda index: Module(self, index))

    @property
    def num_params(self) -> int:
        """The number of weights, tied ones once."""
        return sum(prod(p.shape) for p in self.recording.document.params if p.kind == "parameter")

    @property
    def flops(self) -> int:
        """A multiply-add counts 2. `summary()` lists the ops that have no formula."""
        return sum(op.flops or 0 for op in self.recording.document.ops)

    @property
    def seconds(self) -> float | None:
        """From `tl.profile`, like the next five. They are None in any other trace."""
        return Module(self, 0).seconds

    @property
    def compiled_seconds(self) -> float | None:
        """The median time of the real call, when the model has compiled code."""
        profile = self.recording.document.profile
        return None if profile is None else profile.compiled_seconds

    @property
    def backward_seconds(self) -> float | None:
        return Module(self, 0).backward_seconds

    @property
    def saved_for_backward_bytes(self) -> int | None:
        """What autograd holds after the forward pass, but for weights. Memory counts once."""
        return Module(self, 0).saved_for_backward_bytes

    @property
    def peak(self) -> Peak | None:
        """Where the run held the most memory, and what it held."""
        profile = self.recording.document.profile
        return Peak(self, profile.memory) if profile and profile.memory else None

    @property
    def peak_bytes(self) -> int | None:
        """The most that the run held at once, beyond what was there before it."""
        return peak.nbytes if (peak := self.peak) else None

    @property
    def failed_op(self) -> Op | None:
        failure = self.recording.document.failure
        return None if failure is None else Op(self, failure.op)

    @property
    def interventions(self) -> tuple[Op, ...]:
        """The ops whose values an intervention changed."""
        return tuple(Op(self, op.index) for op in self.recording.document.ops if op.intervention)

    @property
    def health(self) -> Health:
        return Health(self)

    @property
    def findings(self) -> Findings:
        """What looks wrong although it may be finite. The rules run when this is first read."""
        survey = survey_of(self.recording)
        return Findings([*survey.findings, *survey.silenced], self, survey.not_checked)

    def summary(self) -> Summary:
        """Shapes, parameters, FLOPs and output bytes by module."""
        if self._summary is None:
            self._summary = Summary(self)
        return self._summary

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each op and a column for each metric."""
        return op_frame(self.recording)

    def verify(self) -> Verification:
        """Replays each op from its saved operands and compares the results."""
        return Verification(self, verify(self.recording))

    def find(self, selector: Selectable) -> list[Op]:
        """The ops that match, in execution order."""
        return [Op(self, index) for index in select(self.recording, selector)]

    def save(self, path: str | PathLike[str], *, parameters: bool = True) -> Path:
        """Writes the trace with its values, for `tl.load`.

        `parameters=False` leaves out the weights and their gradients, except one that the verdict
        blames.
        """
        from torchlens_nb.export.saved import save

        return save(self.recording, path, parameters=parameters)

    def as_text(self, *, gaps: bool = True) -> str:
        return verdict_text(self.recording, gaps=gaps)

    def for_sharing(self, share_safe: bool = False) -> "Trace":
        from torchlens_nb.export.privacy import for_sharing

        return Trace(for_sharing(with_findings(self.recording), share_safe))

    def write_html(self, path: str | PathLike[str], request: ReportRequest) -> Path:
        from torchlens_nb.export.report.write import write_report

        return write_report(self.recording, path, request)

    def __getitem__(self, key: str | SupportsIndex) -> Op | Layer | Param:
        target = keys.resolve(self.recording, key)
        if target.kind == "layer":
            return Layer(self, target.label, target.indices)
        return (Op if target.kind == "op" else Param)(self, target.indices[0])

    def __contains__(self, key: object) -> bool:
        if isinstance(key, Op | Layer | Param):
            return key.recording is self.recording
        return isinstance(key, str | SupportsIndex) and keys.is_key(self.recording, key)

    def __iter__(self) -> Iterator[Op]:
        return iter(self.ops)

    def __len__(self) -> int:
        return len(self.recording.document.ops)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        # The error of a worker process is pickled with its `partial_log`, and must still arrive.
        if self.outcome == "failed":
            return Trace, (Recording(self.recording.document, has_values=False),)
        raise UsageError("a trace cannot be pickled or copied; use log.save(path) and tl.load")

    def _ipython_key_completions_(self) -> list[str]:
        return [] if self._recording is None else keys.all_keys(self._recording)

    def _facts(self) -> dict[str, Any]:
        return facts_of(self.recording)

    def _sheet(self, root: str | None) -> Sheet:
        return trace_sheet(keys_of(self, root))

    def _op_named(self, label: str) -> Op:
        found = self[label]
        if not isinstance(found, Op):
            raise KeyLookupError(f"{label!r} names {found!r}, not one op; use log[{label!r}]")
        return found

    def __str__(self) -> str:
        if is_interactive():
            return super().__str__()
        return render(lambda: trace_sheet(keys_of(self), lookup=False)).text

    def __repr__(self) -> str:
        if self._recording is None:
            return "<Trace, still being recorded>"
        size = counted(len(self), "op")
        return f"<Trace of {self.name}, {size}. {headline_of(self._recording)}>"


def _layer_labels(recording: Recording) -> list[str]:
    return list(keys.layers_of(recording))


def _module_addresses(recording: Recording) -> list[str]:
    return [module.address for module in recording.document.modules]


def _stored(recording: Recording) -> dict[bool, tuple[list[str], dict[str, int]]]:
    """The addresses to list and to find, for the parameters (True) and for the rest."""
    tables: dict[bool, tuple[list[str], dict[str, int]]] = {True: ([], {}), False: ([], {})}
    for index, record in enumerate(recording.document.params):
        listed, positions = tables[record.kind == "parameter"]
        listed.append(record.address)
        positions.update(dict.fromkeys((record.address, *record.aliases), index))
    return tables
