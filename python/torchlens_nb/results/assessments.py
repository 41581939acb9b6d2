"""What a trace says about itself as a whole: its health, its summary and its verification."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torchlens_nb.analysis.frames import summary_frame
from torchlens_nb.analysis.health import QuietReason, verdict_of
from torchlens_nb.analysis.summary import SummaryRow, summary_of
from torchlens_nb.analysis.verify import Proof
from torchlens_nb.cards.blocks import Card, Sheet, render
from torchlens_nb.cards.summary import MAX_ROWS, summary_sheet
from torchlens_nb.cards.trace import health_sheet, verification_sheet
from torchlens_nb.records.wording import counted
from torchlens_nb.results.base import Handle, Shown, keys_of
from torchlens_nb.results.op import Op

if TYPE_CHECKING:
    from torchlens_nb.results.trace import Trace


class Health(Handle):
    """Whether the run was healthy and, if not, where the harm began. `str()` is the verdict."""

    def __init__(self, trace: "Trace") -> None:
        super().__init__(trace, None)
        self.verdict = verdict_of(trace.recording)

    @property
    def ok(self) -> bool | None:
        """None when the values could not be checked."""
        return self.verdict.ok

    @property
    def first_bad(self) -> Op | None:
        """The op where the harmful NaN or infinity began."""
        return None if self.verdict.first_bad is None else Op(self.trace, self.verdict.first_bad)

    @property
    def frontier(self) -> tuple[Op, ...]:
        """Each harmful op that has no harmful parent, with its direct parents and children."""
        return tuple(Op(self.trace, index) for index in self.verdict.frontier)

    @property
    def quiet(self) -> dict[str, QuietReason]:
        """By label, why each harmless non-finite value raised no alarm."""
        ops = self.recording.document.ops
        return {ops[index].label: reason for index, reason in self.verdict.quiet.items()}

    def _sheet(self, root: str | None) -> Sheet:
        return health_sheet(keys_of(self.trace, root))

    def __bool__(self) -> bool:
        return bool(self.ok)

    def __str__(self) -> str:
        return str(self.verdict)

    def __repr__(self) -> str:
        return f"<Health: {self.verdict.headline}>"


class Verification(Handle):
    """The result of replaying each op from its saved operands."""

    def __init__(self, trace: "Trace", proof: Proof) -> None:
        super().__init__(trace, id(proof))
        self.proof = proof
        self.ok = proof.ok
        self.checked = proof.checked
        self.skipped = proof.skipped
        self.skip_reasons = proof.skip_reasons
        self.mismatches = proof.mismatches

    def _sheet(self, root: str | None) -> Sheet:
        return verification_sheet(keys_of(self.trace, root), self.proof)

    def __bool__(self) -> bool:
        # Or else `assert log.verify()` could never fail.
        return self.ok

    def __repr__(self) -> str:
        return f"<Verification: {self.proof.badge}>"


class Summary(Shown):
    """The model as a table of `SummaryRow`, with repeated blocks folded."""

    def __init__(self, trace: "Trace") -> None:
        # The trace keeps its summary, so keeping the trace here would make a cycle.
        self.name = trace.name
        self.table = summary_of(trace.recording)
        self.rows = self.table.rows
        self.num_params = self.table.num_params
        self.trainable_params = self.table.trainable_params
        self.flops = self.table.flops
        self.output_bytes = self.table.output_bytes
        self.without_formula = self.table.without_formula

    def card(self, root: str | None = None, *, max_rows: int = MAX_ROWS) -> Card:
        """The table, with the busiest modules opened as far as `max_rows` allows."""
        return render(lambda: summary_sheet(self.name, self.table, max_rows))

    def _sheet(self, root: str | None) -> Sheet:
        return summary_sheet(self.name, self.table)

    def to_pandas(self) -> Any:
        """A DataFrame of the rows, with a column for each metric."""
        return summary_frame(self.table)

    def __iter__(self) -> Iterator[SummaryRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        size = f"{counted(self.num_params, 'parameter')}, {counted(self.flops, 'FLOP')}"
        return f"<Summary of {self.name}: {size}>"
