"""All that a comparison found. It is worked out once, so that showing it reads no tensor."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from torchlens_nb.analysis.matching.changes import Change, Section
from torchlens_nb.analysis.wording import describe_place
from torchlens_nb.arrays.layouts import Strided
from torchlens_nb.questions.compare.arrangement import Alignment
from torchlens_nb.questions.compare.values import Difference, Error, read, read_plain
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.values import Slot
from torchlens_nb.records.wording import counted, listed, plural

Status = Literal["equal", "close", "different", "inconclusive"]

SHAPES_DIFFER = "the shapes differ"
ONE_PATH = "Each side is one execution path: code that did not run is not compared."
BY_VALUES = "Ops are paired by their values, so computation and wiring are not compared."
NOTHING_FOUND = "No difference found, on partial evidence"
# The findings that are about the runs as a whole, and not about the first divergence.
SUMMARIES = ("largest", "outputs", "pairing")


@dataclass(eq=False)
class Diff:
    """Ops are given by their position in `after`."""

    before: Recording
    after: Recording
    # The partner of each op in `before`.
    pairs: dict[int, int] = field(default_factory=dict)
    match: Literal["structure", "values"] = "structure"
    # How a partner's cells are laid over an op's, where ops were paired by values.
    alignments: dict[int, Alignment] = field(default_factory=dict)
    # The partners of module calls and parameters, by key.
    keys: dict[str, str] = field(default_factory=dict)
    records: list[Change] = field(default_factory=list)
    errors: dict[int, Error] = field(default_factory=dict)
    skipped: dict[int, str] = field(default_factory=dict)
    gradient_errors: dict[int, Error] = field(default_factory=dict)
    # Where the values agree, this is the first divergence of the gradients.
    first_divergence: int | None = None
    first_gradient_divergence: int | None = None
    # "close": the values agree within tolerance, though something else differs.
    status: Status = "inconclusive"
    headline: str = ""
    # What the values show, under names such as "error", "cause", "onset" and "outputs".
    findings: dict[str, str] = field(default_factory=dict)
    # What the comparison could not see. With any of these it is never "equal".
    caveats: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    # The error by which the first divergence was blamed, and why stored floats may explain it.
    blamed_error: Error | None = None
    stored_rounding: str = ""
    # Whether every result of both runs was compared, and is within the tolerance.
    outputs_agree: bool = False
    # The run that is quantized, if only one is, and the op that adds most error there.
    quantized: str | None = None
    most_added: int | None = None

    def sides(self) -> list[tuple[str, Recording]]:
        return [("before", self.before), ("after", self.after)]

    def doubt(self, caveat: str) -> None:
        self.caveats.append(caveat)
        if self.status == "equal":
            self.status, self.headline = "inconclusive", NOTHING_FOUND

    def take_blame(self, other: "Diff") -> None:
        """Takes over the verdict of another comparison of the same two runs."""
        first = self.first_divergence = other.first_divergence
        self.status, self.headline = other.status, other.headline
        self.blamed_error, self.stored_rounding = other.blamed_error, other.stored_rounding
        summary = {name: text for name, text in self.findings.items() if name in SUMMARIES}
        self.findings = {n: t for n, t in other.findings.items() if n not in SUMMARIES} | summary
        # An op that was added has no partner, though it should have held some op's value.
        taken = {a for b, a in self.pairs.items() if b != first and self.match == "structure"}
        if first is not None and first in other.errors and other.pairs[first] not in taken:
            self.pairs[first], self.errors[first] = other.pairs[first], other.errors[first]
            self.skipped.pop(first, None)
            self.alignments.pop(first, None)
            if first in other.alignments:
                self.alignments[first] = other.alignments[first]
            self.errors = dict(sorted(self.errors.items()))

    def section(self, *names: Section) -> list[Change]:
        return [change for change in self.records if change.section in names]

    def diverges(self, index: int) -> bool:
        error = self.errors.get(index)
        return bool(error.differing) if error else self.skipped.get(index) == SHAPES_DIFFER

    def difference(self, index: int) -> Difference:
        """For an op that has an error."""
        old, new = self.before.slot("op", self.pairs[index]), self.after.slot("op", index)
        cells = aligned(old, new, self.alignments.get(index))
        cells.negligible = self.errors[index].atol
        return cells

    @property
    def named(self) -> int | None:
        """The op that the headline is about."""
        return self.first_divergence if self.most_added is None else self.most_added

    @property
    def coverage(self) -> str:
        old, new = len(self.before.document.ops), len(self.after.document.ops)
        if self.match == "values":
            agreeing = sum(not self.diverges(index) for index in self.pairs)
            matched = f"{counted(len(self.pairs), 'op')} matched by values"
            return f"{matched}, of {old:,} before and {new:,} after; {agreeing:,} agree"
        matched = f"{counted(len(self.pairs), 'op')} matched, of {old:,} before and {new:,} after"
        if old == new == len(self.pairs):
            matched = f"all {new:,} ops matched"
        return f"{matched}; values compared for {len(self.errors):,}"

    @property
    def details(self) -> list[str]:
        """What belongs under the headline in a terminal."""
        return [f"{name.capitalize()}: {text}" for name, text in self.findings.items()]

    def diverge(self, outputs: list[Error]) -> None:
        """Gives the verdict for `first_divergence`."""
        assert self.first_divergence is not None
        place = describe_place(self.after, self.after.document.ops[self.first_divergence])
        self.status, self.headline = "different", f"Values first diverge at {place}"
        if self.outputs_agree:
            worst = max(error.relative for error in outputs)
            how = f"differ by {percent(worst)}" if worst else "are identical"
            self.headline += f"; the outputs {how}"

    def tell_outputs(self, outputs: Iterable[int]) -> str:
        """Which of these results agree and which do not, when there are both."""
        names: tuple[list[str], list[str]] = [], []
        for op in (self.after.document.ops[index] for index in sorted(outputs)):
            names[self.diverges(op.index)].append(op.name or op.label)
        if not all(names):
            return ""
        same, other = (listed(group, 2) for group in names)
        agree, differ = (
            plural(len(names[0]), "agrees", "agree"),
            plural(len(names[1]), "differs", "differ"),
        )
        return f"Of the outputs, {same} {agree}; {other} {differ}"

    def summarise_errors(self, outputs: list[int]) -> None:
        worst = max(self.errors, key=lambda index: self.errors[index].relative, default=None)
        if worst is None or not (error := self.errors[worst]).max_abs:
            return
        place = describe_place(self.after, self.after.document.ops[worst])
        self.findings["largest"] = f"relative error {error.relative:.3g} at {place}"
        if outputs:
            error = max((self.errors[index] for index in outputs), key=lambda error: error.relative)
            which = self.tell_outputs(outputs)
            lead = f"{which}. At worst, " if which else "at worst, " * (len(outputs) > 1)
            self.findings["outputs"] = f"{lead}{error}"

    def facts(self) -> dict[str, Any]:
        ops, old_ops = self.after.document.ops, self.before.document.ops

        def label(index: int | None) -> str | None:
            return None if index is None else ops[index].label

        def errors(found: dict[int, Error]) -> dict[str, Error]:
            return {ops[index].label: error for index, error in found.items()}

        return {
            "match": self.match,
            "first_divergence": label(self.first_divergence),
            "most_added": label(self.most_added),
            "first_gradient_divergence": label(self.first_gradient_divergence),
            "findings": dict(self.findings),
            "coverage": self.coverage,
            "caveats": list(self.caveats),
            "records": self.records,
            "matches": {ops[b].label: old_ops[a].label for b, a in self.pairs.items()},
            "errors": errors(self.errors),
            "gradient_errors": errors(self.gradient_errors),
            "skipped": {ops[index].label: reason for index, reason in self.skipped.items()},
        }


def aligned(old: Slot, new: Slot, alignment: Alignment | None) -> Difference:
    if alignment is None:
        return Difference(read(old, "before"), read(new, "after"))
    was, now = read_plain(old, "before"), read_plain(new, "after")
    return Difference(Strided(alignment.apply(was, tuple(now.shape))), Strided(now))


def percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
