"""Which process of a distributed run went bad first.

Clocks on different machines say little, but collectives order the ranks: a fault that one rank has
before a collective precedes any that another has from it on. Between two collectives the ranks do
not affect each other, and the fault that is earlier in the program comes first.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchlens_nb.analysis.gradients import gradient_verdict
from torchlens_nb.analysis.health import verdict_of
from torchlens_nb.errors import UsageError
from torchlens_nb.export.privacy import for_sharing
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.wording import listed, plural
from torchlens_nb.rules.survey import headline_of, with_findings


class Moment(NamedTuple):
    """When a rank went bad. Moments sort from first to last."""

    phase: int
    collectives: int = 0
    step: int = 0


# Parameter gradients are averaged over the ranks, so one that is bad alone is the weakest sign.
FORWARD, BACKWARD, PARAMETER_GRADIENTS, NEVER = range(4)


@dataclass(frozen=True)
class Ranks:
    """`recordings` are in the order in which they went bad, the healthy ones last."""

    recordings: tuple[Recording, ...]
    headline: str

    def without_values(self) -> "Ranks":
        """For share_safe, which shows the verdict of every rank."""
        shared = (for_sharing(with_findings(it), True) for it in self.recordings)
        return Ranks(tuple(shared), self.headline)

    def __str__(self) -> str:
        lines = (f"  rank {rank_of(r)}: {headline_of(r)}" for r in self.recordings)
        return "\n".join((self.headline, *lines))


def rank_of(recording: Recording) -> int:
    if (rank := recording.document.conditions.rank) is None:
        raise UsageError(
            f"several targets must be the ranks of one run, and the trace of "
            f"{recording.document.name} has no rank; to set two runs side by side, use compare"
        )
    return rank


def order_ranks(recordings: Sequence[Recording]) -> Ranks:
    given = Counter(map(rank_of, recordings))
    if twice := [rank for rank, count in given.items() if count > 1]:
        raise UsageError(f"there are several traces of {_named(twice)}; give one for each rank")
    sizes = {recording.document.conditions.world_size or 0 for recording in recordings}
    if len(sizes) > 1:
        raise UsageError(f"the traces are of different runs, with world sizes {sorted(sizes)}")
    moments = {recording: moment_of(recording) for recording in recordings}
    ordered = sorted(recordings, key=lambda recording: (moments[recording], rank_of(recording)))
    earliest = moments[ordered[0]]
    first = [rank_of(recording) for recording in ordered if moments[recording] == earliest]
    if earliest.phase == NEVER:
        headline = "No rank went bad"
    elif len(first) == 1:
        headline = f"Rank {first[0]} went bad first"
    else:
        headline = f"{_named(first).capitalize()} went bad first, at the same point"
    if unchecked := [rank_of(r) for r in ordered if verdict_of(r).ok is None]:
        headline += f"; {_named(unchecked)} could not be checked"
    # A rank that was killed wrote nothing, and may well be the one at fault.
    if absent := [rank for rank in range(sizes.pop()) if rank not in given]:
        headline += f"; there is no trace of {_named(absent)}"
    return Ranks(tuple(ordered), headline)


def moment_of(recording: Recording) -> Moment:
    document = recording.document
    verdict = verdict_of(recording)
    faults = [min(verdict.harmful)] if verdict.harmful else []
    faults += [document.failure.op] if document.failure else []
    if faults:
        # A fault that appears in a collective's result has come from another rank.
        passed = [op.index for op in document.ops[: min(faults) + 1] if op.collective]
        return Moment(FORWARD, len(passed), min(faults) - max(passed, default=0))
    gradients = gradient_verdict(recording)
    if gradients is None or gradients.ok:
        return Moment(NEVER)
    if gradients.first_bad is None:
        return Moment(PARAMETER_GRADIENTS)
    return Moment(BACKWARD, step=len(document.ops) - gradients.first_bad)


def _named(ranks: list[int]) -> str:
    return f"{plural(len(ranks), 'rank')} {listed(ranks, 8)}"
