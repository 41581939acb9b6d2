"""What `tl.compare` returns for two training runs."""

from math import nan
from typing import Any

from torchlens_nb.cards.blocks import Block, Picture, Rows, Sheet, Text
from torchlens_nb.cards.notices import notice_rows
from torchlens_nb.questions.compare.result import Comparison
from torchlens_nb.questions.compare.runs.parting import RunCause, find_parting
from torchlens_nb.questions.compare.runs.plot import loss_plot
from torchlens_nb.questions.compare.values import Tolerance
from torchlens_nb.questions.compare.view.card import TONES
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.records.frames import data_frame
from torchlens_nb.records.run import RunState
from torchlens_nb.records.wording import counted

# For each cause: how the headline puts it, and what to try.
_CAUSES: dict[RunCause, tuple[str, str]] = {
    "weights": (
        "the weights differ",
        "seed before the model is built; when resuming, load every weight with strict=True",
    ),
    "data": (
        "the batches differ",
        "seed the loader, its workers, NumPy and random; when resuming, skip the batches done",
    ),
    "random_state": (
        "the random state differs",
        "call torch.manual_seed, look for a draw that only one run makes, and when resuming "
        "restore torch.get_rng_state()",
    ),
    "learning_rate": (
        "the learning rates differ",
        "compare the schedules; when resuming, load the scheduler's state_dict",
    ),
    "optimizer_state": (
        "the optimizer's state differs",
        "compare the optimizer's settings; when resuming, load its state_dict",
    ),
    "arithmetic": (
        "the same weights and batch give other numbers",
        "torch.use_deterministic_algorithms(True); if they still part, trace this step of both "
        "and compare the traces",
    ),
}
_OTHER_UPDATE = (
    "the step before was the same, so look at the optimizer's settings, at clipping, and at code "
    "that writes to the weights"
)


class RunComparison(Comparison):
    """`first_step` is counted in `before`, and `offset` is its step at which `after` begins."""

    def __init__(self, before: Run, after: Run, tolerance: Tolerance) -> None:
        self.before, self.after = before, after
        self._states = before.state, after.state
        found = self._parting = find_parting(*self._states, tolerance)
        self.first_step, self.cause, self.offset = found.first_step, found.cause, found.offset
        old, new = map(_ending, self._states)
        if found.first_step is not None:
            why = f": {_CAUSES[found.cause][0]}" if found.cause else f", in {found.differing}"
            self.status = "different"
            self.headline = f"The runs part at step {found.first_step:,}{why}"
        elif old != new:
            self.status = "different"
            sides = ("before", old), ("after", new)
            ends = (f"{name} ended with {end}" for name, end in sides if end)
            self.headline = f"No step differs, but {' and '.join(ends)}"
        elif not found.compared:
            self.status, self.headline = "inconclusive", "The runs have no step to compare"
        else:
            self.status = "equal"
            steps = counted(found.compared, "shared step")
            self.headline = f"Equal by their {found.evidence}: the runs agree at {steps}"

    @property
    def notices(self) -> tuple[str, ...]:
        return tuple(self._parting.notices)

    @property
    def crashed(self) -> bool:
        return any(
            end and end.kind == "exception"
            for state in self._states
            for end in (state.fault, state.ending)
        )

    def to_pandas(self) -> Any:
        """A row for each step that a history has, counted in `before`, with both losses."""
        rows: dict[int, dict[str, float]] = {}
        names = "loss_before", "loss_after"
        for name, state, offset in zip(names, self._states, (0, self.offset), strict=True):
            steps, losses = state.history.steps + offset, state.history.loss
            for step, loss in zip(steps.tolist(), losses.tolist(), strict=True):
                rows.setdefault(step, {"step": step} | dict.fromkeys(names, nan))[name] = loss
        return data_frame([rows[step] for step in sorted(rows)])

    def _facts(self) -> dict[str, Any]:
        names = ("first_step", "cause", "offset", "evidence", "compared")
        return super()._facts() | {name: getattr(self._parting, name) for name in names}

    def _sheet(self, root: str | None) -> Sheet:
        found, (old, new) = self._parting, self._states
        advice = _CAUSES[found.cause][1] if found.cause else ""
        if found.cause == "weights" and (found.first_step or 0) > max(found.offset, 0):
            advice = _OTHER_UPDATE
        steps = f"{old.steps:,} in before and {new.steps:,} in after"
        if found.offset:
            resumed, whole = ("after", "before")[:: 1 if found.offset > 0 else -1]
            steps += f"; {resumed} resumes {whole} at step {abs(found.offset):,}"
        rows: list[tuple[str, Text]] = [
            ("TRY", advice),
            ("DIFFERENT", found.differing if found.cause else ""),
            ("THE SAME", found.same),
            ("STEPS", steps),
            *notice_rows(self.notices),
        ]
        blocks: list[Block] = [Rows([row for row in rows if row[1]])]
        if plot := loss_plot((old.history, new.history), self.offset, self.first_step):
            blocks.append(Picture(plot, "The loss of both runs"))
        return Sheet(self.headline, blocks, TONES[self.status])


def _ending(state: RunState) -> str:
    """A run that was interrupted has only stopped early."""
    if state.ending and state.ending.kind == "exception":
        return state.ending.name
    return f"a fault ({state.fault.kind})" if state.fault else ""
