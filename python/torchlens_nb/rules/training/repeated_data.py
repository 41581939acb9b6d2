"""The rule `repeated_data`: the model is trained on the same batch again and again.

Training on one full batch, several epochs on one rollout and a fixed order of batches are all
meant, so sameness alone is no finding. It takes one of three things:

- A DataLoader hands out a new batch, and yet the step uses the one from before. With two workers
  that read the same stream, that happens in half of the steps, so 40% is the limit.
- One batch keeps coming back between others, in a quarter of the steps, while no other comes twice
  as often as its share would be. A line that has only that batch, as for an anchor, means it.
- Every rank of a data-parallel job has the same batch, in three reports of different batches.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import Batch, RankReport, RunRule, Step, WatchedRun

RULE = define(
    "repeated_data",
    "run",
    "The same batch is trained on again and again",
    "check that each step uses the batch that was loaded for it",
    order=15,
)
BATCHES, STALE_SHARE, RETURNING_SHARE, REPORTS = 48, 0.4, 0.25, 3


class _Use(NamedTuple):
    checksum: int
    is_new: bool
    place: object


@RULE.implement
class RepeatedData(RunRule):
    def __init__(self, run: WatchedRun) -> None:
        super().__init__(run)
        self._seen: dict[int, list[_Use]] = defaultdict(list)
        self._shared: set[int] = set()
        self._has_looked = False

    def before_update(self, step: Step) -> None:
        seen = self._seen[step.series]
        seen += [
            _Use(it.checksum, it.is_newly_loaded, it.place)
            for it in step.batches
            if it.checksum > 1
        ]
        if len(seen) >= BATCHES:
            self._has_looked = True
            self._judge(self._seen.pop(step.series), step.number, step.batches[-1])

    def _judge(self, seen: list[_Use], step: int, batch: Batch) -> None:
        sums = [use.checksum for use in seen]
        same = [sums[at] == sums[at - 1] for at in range(1, len(sums))]
        stale = sum(is_same and use.is_new for is_same, use in zip(same, seen[1:], strict=True))
        (top, most), *others = Counter(sums).most_common()
        returns = sum(sums[at] == top and not same[at - 1] for at in range(1, len(sums)))
        lines = {use.place for use in seen if use.checksum == top}
        takes_turns = any(use.checksum != top and use.place in lines for use in seen)
        if stale >= STALE_SHARE * len(sums):
            evidence = f"In {stale} of {len(sums)} passes the DataLoader had moved on, and the "
            evidence, count = evidence + "batch was that of the pass before", stale
            advice = RULE.advice + ", and that an IterableDataset gives each worker its own part"
        elif returns >= RETURNING_SHARE * len(sums) and takes_turns and most > 4 * others[0][1]:
            evidence = f"One batch was used in {most} of {len(sums)} passes, and no other in more "
            evidence, count, advice = evidence + f"than {others[0][1]}", most, ""
        else:
            return
        numbers = {"repeats": count, "passes": len(sums)}
        place = str(batch.place)
        self.run.report(
            RULE.finding("", advice, place=place, evidence=evidence, numbers=numbers, step=step)
        )

    def ranks_reported(self, step: int, reports: dict[int, RankReport]) -> None:
        sums = {report.checksum for report in reports.values()}
        self._shared = self._shared | sums if len(sums) == 1 < len(reports) else set()
        if len(self._shared) == REPORTS:
            found = RULE.finding(
                "Every rank trains on the same data",
                "give the DataLoader a DistributedSampler, or each rank its own seed for the data",
                evidence=f"All {len(reports)} ranks had the same batch in {REPORTS} sampled steps",
                numbers={"ranks": len(reports)},
                step=step,
            )
            self.run.report(found)

    def not_checked(self) -> str:
        return "" if self._has_looked else self.run.too_few_steps
