"""The rule `ranks_differ`: weights that DDP replicates have drifted apart between the ranks.

Each rank applies the same update to the same weights, so their norms agree but for rounding, which
is below one part in 100,000. It takes two reports in a row, since local SGD lets them part briefly.
"""

from torchlens_nb.rules.registry import define
from torchlens_nb.rules.training.observed import RankReport, RunRule

RULE = define(
    "ranks_differ",
    "run",
    "The replicas of the model have drifted apart",
    "call the DDP wrapper and not its module, and run each step's last backward pass outside "
    "no_sync",
    order=10,
)
ROUNDING, REPORTS = 1e-5, 2


@RULE.implement
class RanksDiffer(RunRule):
    _in_a_row = 0

    def ranks_reported(self, step: int, reports: dict[int, RankReport]) -> None:
        if len(reports) < 2:
            return
        gaps = {}
        for address in next(iter(reports.values())).weight_norms:
            norms = [
                it.weight_norms[address] for it in reports.values() if address in it.weight_norms
            ]
            gaps[address] = (max(norms) - min(norms)) / (max(norms) or 1)
        worst = max(gaps, key=gaps.__getitem__, default="")
        self._in_a_row = self._in_a_row + 1 if gaps.get(worst, 0) > ROUNDING else 0
        if self._in_a_row == REPORTS:
            found = RULE.finding(
                evidence=f"The norm of {worst} differs by {gaps[worst]:.2g} of itself between "
                "ranks",
                numbers={"difference": gaps[worst]},
                params=(worst,),
                step=step,
            )
            self.run.report(found)
