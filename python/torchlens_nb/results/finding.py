"""What looks wrong in a trace or in a training run: one finding, and the list of them."""

import copy
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, overload

from torchlens_nb.cards.blocks import Block, Sheet
from torchlens_nb.cards.findings import (
    FINDINGS_LISTED,
    finding_rows,
    findings_sheet,
    how_to_silence,
)
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.results.base import Shown, keys_of
from torchlens_nb.results.op import Op
from torchlens_nb.rules.silencing import is_silenced
from torchlens_nb.rules.survey import findings_headline

if TYPE_CHECKING:
    from torchlens_nb.results.trace import Trace


class Finding(Shown):
    """`str()` says what looks wrong, where, the evidence and what to try.

    `module` and `params` are addresses. `numbers` has the evidence by name. A finding of a
    training run has its `step`, and its `trace` where one was made.
    """

    def __init__(self, record: FindingRecord, trace: "Trace | None" = None) -> None:
        self.record = record
        self.trace = trace
        self.code = record.code
        self.module = record.module
        self.params = record.params
        self.step = record.step
        self.numbers = copy.deepcopy(record.numbers)

    @property
    def op(self) -> Op | None:
        """Where it begins. None when it is about parameters or a whole run."""
        if self.trace is None or self.record.op is None:
            return None
        return Op(self.trace, self.record.op)

    def _sheet(self, root: str | None) -> Sheet:
        keys = None if self.trace is None else keys_of(self.trace, root)
        rows: list[Block] = [finding_rows(self.record, keys), how_to_silence(self.record)]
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
    """The findings that are not silenced. `not_checked` says what could not be looked for.

    A bare record is about `trace`. A `Finding` brings its own, as those of a training run do.
    """

    def __init__(
        self,
        found: Iterable[FindingRecord | Finding],
        trace: "Trace | None" = None,
        not_checked: Iterable[str] = (),
    ) -> None:
        every = [it if isinstance(it, Finding) else Finding(it, trace) for it in found]
        self._shown = [it for it in every if not is_silenced(it.record)]
        self.silenced = tuple(it for it in every if is_silenced(it.record))
        self.records = [it.record for it in self._shown]
        self.not_checked = tuple(not_checked)
        self._trace = trace

    @overload
    def __getitem__(self, position: int) -> Finding: ...
    @overload
    def __getitem__(self, position: slice) -> list[Finding]: ...
    def __getitem__(self, position: int | slice) -> Finding | list[Finding]:
        return self._shown[position]

    def __len__(self) -> int:
        return len(self.records)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def _sheet(self, root: str | None) -> Sheet:
        keys = [
            None
            if it.trace is None
            else keys_of(it.trace, root if it.trace is self._trace else None)
            for it in self._shown[:FINDINGS_LISTED]
        ]
        silenced = [it.record for it in self.silenced]
        return findings_sheet(self.records, silenced, self.not_checked, keys)

    def __repr__(self) -> str:
        return f"<{findings_headline(self.records)}>"
