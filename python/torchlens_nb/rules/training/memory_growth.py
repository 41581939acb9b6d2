"""The rule `memory_growth`: autograd graphs or a model's outputs pile up from step to step.

What one line has made must be alive from four sampled steps, which span about a hundred. Tensors
count only if they come from a model's output, are never read again and have reached 32 MB. So a
replay buffer, a queue of negatives and a list of detached losses are left alone. With a DataLoader
they must also have outlived an epoch or reached 1 GB, since an epoch's predictions are often kept
for its metrics.
"""

from collections import defaultdict

from torchlens_nb.internals.torch_private import has_compiled_anything
from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import Kept, RunRule

RULE = define(
    "memory_growth",
    "run",
    "Tensors pile up from step to step",
    "keep numbers and not tensors, or let go of them when they have been used",
    order=80,
)
AUDITS, LEAST_BYTES, CERTAIN_BYTES = 4, 1 << 25, 1 << 30


@RULE.implement
class MemoryGrowth(RunRule):
    _audits = 0

    def memory_audited(self, step: int, kept: list[Kept]) -> None:
        self._audits += 1
        groups: dict[tuple[str, bool], list[Kept]] = defaultdict(list)
        for each in kept:
            groups[each.place, not each.nbytes].append(each)
        for (place, is_graph), alike in groups.items():
            steps = {each.step for each in alike}
            if len(steps) < AUDITS or self.run.has_moving_target:
                continue
            since, each_step = min(steps), sum(each.nbytes for each in alike) / len(steps)
            total = each_step * (step - since)
            is_of_one_epoch = self.run.has_loader and alike[0].epoch == self.run.epochs
            numbers = {"since_step": since, "bytes_per_step": each_step}
            if is_graph:
                found = RULE.finding(
                    "The autograd graph of each step is kept alive",
                    "keep loss.item() or loss.detach() in place of the loss",
                    place=place,
                    evidence=f"The graphs from step {since:,} on are all still in memory",
                    numbers={"since_step": since},
                    step=step,
                )
                self.run.report(found)
            elif total >= (CERTAIN_BYTES if is_of_one_epoch else LEAST_BYTES):
                evidence = f"Each step keeps {each_step / 1e6:.3g} MB that is not read again, "
                evidence += f"about {total / 1e6:,.0f} MB since step {since:,}"
                self.run.report(
                    RULE.finding(place=place, evidence=evidence, numbers=numbers, step=step)
                )

    def not_checked(self) -> str:
        if self.run.has_moving_target:
            return "such a loop may be filling a buffer"
        if has_compiled_anything():
            return "beside compiled code, only graphs and the outputs themselves are followed"
        return "" if self._audits > AUDITS else "too few steps"
