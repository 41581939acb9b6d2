"""What `tl.compare` returns."""

from functools import cached_property
from math import nan
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from torchlens_nb.analysis.keys import resolve
from torchlens_nb.analysis.matching.changes import Change
from torchlens_nb.arrays.cells import whole
from torchlens_nb.cards.blocks import Card, Sheet, render
from torchlens_nb.errors import UsageError, ValueUnavailableError
from torchlens_nb.export.options import ReportRequest
from torchlens_nb.questions.compare.outcome import Diff, Status
from torchlens_nb.questions.compare.values import Error
from torchlens_nb.questions.compare.view.card import RECORDS_SHOWN, comparison_sheet
from torchlens_nb.records.frames import data_frame
from torchlens_nb.results.base import Result
from torchlens_nb.results.trace import Trace

T = TypeVar("T")


class Comparison(Result):
    """What differs between two traces, or between two training runs. It is true if nothing does."""

    before: Result
    after: Result
    status: Status
    headline: str

    @property
    def equal(self) -> bool | None:
        """None when nothing was found to differ but the evidence is partial."""
        return None if self.status == "inconclusive" else self.status == "equal"

    @property
    def ok(self) -> bool | None:
        return self.equal

    @property
    def crashed(self) -> bool:
        return self.before.crashed or self.after.crashed

    def save(self, path: str | PathLike[str]) -> Path:
        """Write one offline HTML file, as `tl.export.html` does."""
        return self.write_html(path, ReportRequest())

    def _facts(self) -> dict[str, Any]:
        verdict = {"status": self.status, "equal": self.equal, "headline": self.headline}
        return {"kind": "comparison"} | verdict

    def __bool__(self) -> bool:
        return self.equal is True

    def __repr__(self) -> str:
        return f"<Comparison: {self.headline}>"


class TraceComparison(Comparison):
    """Ops are named by their label in `after`. `changes` is `computation` and `wiring` together."""

    before: Trace
    after: Trace

    def __init__(self, diff: Diff, before: Trace, after: Trace) -> None:
        self.diff = diff
        self.before, self.after = before, after
        self.status, self.headline, self.match = diff.status, diff.headline, diff.match
        self.changes: list[Change] = diff.section("computation", "wiring")
        self.computation = diff.section("computation")
        self.wiring = diff.section("wiring")
        self.observations = diff.section("observation")
        self.conditions = diff.section("condition")
        self.unmatched = diff.section("unmatched")

    @property
    def notices(self) -> tuple[str, ...]:
        return (*self.diff.caveats, *self.diff.notices)

    @property
    def first_divergence(self) -> str | None:
        """The op at which the values part, or if they agree, at which the gradients do."""
        return self._label(self.diff.first_divergence)

    @property
    def first_gradient_divergence(self) -> str | None:
        """The first op, going backward, whose gradient or whose parameter's gradient differs."""
        return self._label(self.diff.first_gradient_divergence)

    @cached_property
    def gradient_errors(self) -> dict[str, Error]:
        """Like `errors`, when both runs have gradients."""
        return self._by_label(self.diff.gradient_errors)

    @cached_property
    def errors(self) -> dict[str, Error]:
        """For each matched op whose values were compared, in execution order."""
        return self._by_label(self.diff.errors)

    @cached_property
    def skipped(self) -> dict[str, str]:
        """For each other matched op, why its values were not compared."""
        return self._by_label(self.diff.skipped)

    @cached_property
    def matches(self) -> dict[str, str]:
        """The label of each matched op's partner in `before`."""
        ops = self.diff.before.document.ops
        return self._by_label({index: ops[a].label for index, a in self.diff.pairs.items()})

    def difference(self, op: str | int) -> Tensor:
        """`after - before` for the op of `after` with this label or position, in 64 bits."""
        found = resolve(self.diff.after, op)
        if found.kind != "op":
            raise UsageError(f"{op!r} does not name a single op")
        if (index := found.indices[0]) not in self.diff.errors:
            reason = self.diff.skipped.get(index, "it has no partner in before")
            raise ValueUnavailableError(f"{op!r} was not compared: {reason}")
        cells = self.diff.difference(index)
        return cells.read(whole(cells.shape))

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | self.diff.facts()

    def as_text(self, *, gaps: bool = True) -> str:
        notices = self.notices if gaps else self.diff.caveats
        return "\n".join([self.headline, *self.diff.details, *notices])

    def to_pandas(self) -> Any:
        """A row for each op of `after`, with its partner and errors. Unknown numbers are NaN."""
        diff, rows = self.diff, []
        for op in diff.after.document.ops:
            old = diff.before.document.ops[diff.pairs[op.index]] if op.index in diff.pairs else None
            error, gradient = diff.errors.get(op.index), diff.gradient_errors.get(op.index)
            rows.append(
                {
                    "label": op.label,
                    "module": diff.after.module_of(op).address,
                    "func": op.func,
                    "before": old and old.label,
                    "before_module": old and diff.before.module_of(old).address,
                    **{name: getattr(error, name, nan) for name in Error.__struct_fields__},
                    "gradient_relative": gradient.relative if gradient else nan,
                    "diverges": diff.diverges(op.index),
                    "skipped": diff.skipped.get(op.index),
                }
            )
        return data_frame(rows)

    def card(self, root: str | None = None, *, limit: int | None = RECORDS_SHOWN) -> Card:
        """The card with up to `limit` records in each section, or all of them for None."""
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise UsageError(f"limit must be a positive integer or None, not {limit!r}")
        return render(lambda: comparison_sheet(self.diff, limit))

    def write_html(self, path: str | PathLike[str], request: ReportRequest) -> Path:
        """The page has both graphs and every difference."""
        from torchlens_nb.questions.compare.view.page import write_diff

        self.for_sharing(request.options.share_safe)
        return write_diff(self.diff, path)

    def _sheet(self, root: str | None) -> Sheet:
        return comparison_sheet(self.diff)

    def _label(self, index: int | None) -> str | None:
        return None if index is None else self.diff.after.document.ops[index].label

    def _by_label(self, facts: dict[int, T]) -> dict[str, T]:
        ops = self.diff.after.document.ops
        return {ops[index].label: fact for index, fact in facts.items()}
