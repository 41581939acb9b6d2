"""Who hears of a watched run: a file, a writer, and a notebook or stderr."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from torchlens_nb.export.files import PathLike
from torchlens_nb.internals.torch_private import unobserved
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.questions.watch.norms import Numbers
from torchlens_nb.questions.watch.own_errors import OwnErrors
from torchlens_nb.questions.watch.result import Fault, Run
from torchlens_nb.questions.watch.run_file import RunFile
from torchlens_nb.records.history import Quantity
from torchlens_nb.records.run import Ending
from torchlens_nb.results.finding import Finding
from torchlens_nb.results.trace import Trace
from torchlens_nb.rules.silencing import is_silenced

SAVE_EVERY_SECONDS = 30
# Saving and drawing each take at most this share of the run's time.
SHARE_OF_TIME = 0.02
# A writer gets the numbers of the layers in every so many steps.
WRITE_LAYERS_EVERY = 5


class Outlets:
    def __init__(self, run: Run, errors: OwnErrors, path: PathLike | None, writer: Any) -> None:
        self._run, self._state, self._errors = run, run.state, errors
        self._file = None if path is None else RunFile(run, path)
        self._writer = writer
        self._for_log: dict[str, float] = {}
        self._view: Any = None
        self._next_save = self._next_draw = 0.0
        self._announced: list[Finding] = []

    @property
    def has_view(self) -> bool:
        return self._view is not None

    @property
    def may_show(self) -> bool:
        return _is_in_notebook()

    def start(self, trace_latest: Callable[[], Trace | None]) -> None:
        if self._file is not None:
            # A path that cannot be written is better known now than at the fault.
            self._file.save()
        if _is_in_notebook():
            from torchlens_nb.questions.watch.view.live import LiveView

            self._view = self._run.view = LiveView(self._run, trace_latest)

    def finish(self) -> None:
        with interrupts.deferred():
            self._save()
        self._flush_log(self._state.steps - 1)
        if self._view is not None:
            self._show(self._view.finish)
            return
        run, findings = self._run, self._run.findings
        said = [finding.record.code for finding in self._announced]
        for finding in findings:
            if finding.code not in said:
                self.say(str(finding))
        if run.fault is None or run.state.later_faults:
            self.say(f"{run.verdict.headline}.{_course_of_loss(run)}")
        for notice in self._state.notices:
            self.say(notice)
        if findings.not_checked and run.steps and run.fault is None:
            self.say(f"Not checked: {'; '.join(findings.not_checked)}")

    def terminated(self) -> None:
        """If a handler of the user's lets the job go on, the next save says so."""
        self._state.ending, self._state.is_running = Ending("signal", "SIGTERM"), False
        self._save()
        self._state.ending, self._state.is_running = None, True

    def fault_found(self, fault: Fault) -> None:
        self.say(fault.verdict.headline)
        if written := self._save():
            self.say(f"wrote {written}")
        self._draw()

    def finding_found(self, finding: Finding) -> None:
        if not is_silenced(finding.record):
            self._announced.append(finding)
            self.say(str(finding))
            self._next_save = self._next_draw = 0.0

    def measured(self, step: int, quantity: Quantity, compute: Callable[[], Numbers]) -> None:
        if self._writer is not None and step % WRITE_LAYERS_EVERY == 0:
            layers, values = self._state.history.layers, compute()
            for column in np.flatnonzero(~np.isnan(values)):
                self.write(step, f"{quantity}/{layers[column] or self._state.name}", values[column])

    def write(self, step: int, tag: str, value: float) -> None:
        if hasattr(self._writer, "add_scalar"):
            self._to_writer(self._writer.add_scalar, tag, float(value), step)
        elif self._writer is not None:
            self._for_log[tag] = float(value)

    def _flush_log(self, step: int) -> None:
        """W&B drops whatever is logged with a step below its own, which the loop may be using."""
        if self._for_log:
            numbers, self._for_log = self._for_log, {}
            self._to_writer(self._writer.log, numbers | {"watch_step": step})

    def _to_writer(self, method: Callable[..., object], *arguments: object) -> None:
        try:
            method(*arguments)
        except Exception as error:
            notice = f"The writer raised {type(error).__name__}, so it lacks some numbers."
            self._errors.say("writer_failed", notice, str(error))

    def step_ended(self, step: int, is_skipped_by_scaler: bool) -> None:
        state = self._state
        self._flush_log(step)
        if is_skipped_by_scaler and state.skipped == 1 and state.fault is None:
            self.say(f"the loss scaler skipped step {step:,}, which is no fault")
        now = time.monotonic()
        # A job that is killed early has saved at steps 1, 2, 4, 8 and so on.
        if now > self._next_save or (state.fault is None and state.steps.bit_count() == 1):
            self._save()
        if now > self._next_draw:
            self._draw()

    def _save(self) -> object:
        if self._file is None:
            return None
        began = time.monotonic()
        try:
            return unobserved(self._file.save)()
        except Exception as error:
            notice = "The run could not always be written to its path."
            self._errors.say("run_not_saved", notice, str(error))
            return None
        finally:
            self._next_save = _next_time(began, SAVE_EVERY_SECONDS)

    def _draw(self) -> None:
        if self._view is not None:
            began = time.monotonic()
            self._show(self._view.update)
            self._next_draw = _next_time(began, 0.5)

    def _show(self, draw: Callable[[], None]) -> None:
        try:
            draw()
        except Exception as error:
            self._errors.note(error, "The run's picture may be out of date")

    def say(self, line: str) -> None:
        if self._view is None:
            rank = "" if self._state.rank is None else f" [rank {self._state.rank}]"
            # The job may have closed stderr, or whatever was reading it may be gone.
            with suppress(OSError, ValueError):
                # In one write, or else the lines of two ranks run into each other.
                print(f"tl.watch{rank}: {line}\n", end="", file=sys.stderr, flush=True)


def _course_of_loss(run: Run) -> str:
    """One step's loss is noisy, so a long run ends with the mean of its last few."""
    losses = run.history.mean("loss")
    losses = losses[~np.isnan(losses)]
    if not len(losses):
        return ""
    last = losses[-max(1, min(20, len(losses) // 10)) :]
    averaged = f", the mean of the last {len(last)} steps" * (len(last) > 1)
    return f" The loss went from {losses[0]:.4g} to {last.mean():.4g}{averaged}."


def _next_time(began: float, soonest: float) -> float:
    now = time.monotonic()
    return now + max(soonest, (now - began) / SHARE_OF_TIME)


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None
