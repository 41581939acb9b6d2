"""What looks wrong in a trace or in a training run: one finding, and the list of them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, overload

from torchlens_nb.cards.blocks import Sheet
from torchlens_nb.cards.findings import finding_blocks, findings_headline, findings_sheet
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.results.base import Shown, keys_of
from torchlens_nb.results.op import Op
from torchlens_nb.rules.silencing import split_silenced

if TYPE_CHECKING:
    from torchlens_nb.results.trace import Trace


class Finding(Shown):
    """`str()` says what looks wrong, where, the evidence and what to try.

    `module` and `params` are addresses. `numbers` has the evidence by name.
    """

    def __init__(self, record: FindingRecord, trace: "Trace | None" = None) -> None:
        self.record = record
        self.trace = trace
        self.code = record.code
        self.module = record.module
        self.params = record.params
        self.numbers = dict(record.numbers)

    @property
    def op(self) -> Op | None:
        """Where it begins. None when it is about parameters or a whole run."""
        if self.trace is None or self.record.op is None:
            return None
        return Op(self.trace, self.record.op)

    def _sheet(self, root: str | None) -> Sheet:
        keys = None if self.trace is None else keys_of(self.trace, root)
        rows = finding_blocks([self.record], keys)[1:]
        return Sheet(f"{self.code}: {self.record.what}", rows, "warn")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Finding) and (self.trace, self.record) == (
            other.trace,
            other.record,
        )

    def __hash__(self) -> int:
        return hash((self.code, self.record.place))

    def __str__(self) -> str:
        return str(self.record)

    def __repr__(self) -> str:
        return f"<Finding {self.code}: {self.record.headline}>"


class Findings(Shown, Sequence[Finding]):
    """The findings that are not silenced. `not_checked` says what could not be looked for."""

    def __init__(
        self,
        records: Iterable[FindingRecord],
        trace: "Trace | None" = None,
        not_checked: Iterable[str] = (),
    ) -> None:
        self.records, self._silenced = split_silenced(records)
        self.not_checked = tuple(not_checked)
        self._trace = trace

    @property
    def silenced(self) -> tuple[Finding, ...]:
        return tuple(Finding(record, self._trace) for record in self._silenced)

    @overload
    def __getitem__(self, position: int) -> Finding: ...
    @overload
    def __getitem__(self, position: slice) -> list[Finding]: ...
    def __getitem__(self, position: int | slice) -> Finding | list[Finding]:
        if isinstance(position, slice):
            return [Finding(record, self._trace) for record in self.records[position]]
        return Finding(self.records[position], self._trace)

    def __len__(self) -> int:
        return len(self.records)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _sheet(self, root: str | None) -> Sheet:
        keys = None if self._trace is None else keys_of(self._trace, root)
        return findings_sheet(self.records, self._silenced, self.not_checked, keys)

    def __repr__(self) -> str:
        return f"<{findings_headline(self.records)}>"
