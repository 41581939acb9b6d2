"""The runs of a profile: one for memory, and then timed ones in turn with plain ones.

The recorded run and the run for memory warm the model up. The plain runs tell how much observing
adds to the timed ones, which is then taken out of the figures.
"""

import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from torchlens_nb.observe import process
from torchlens_nb.observe.observer import Observer
from torchlens_nb.questions.profile.matching import StepMatcher
from torchlens_nb.questions.profile.memory import MemoryLedger
from torchlens_nb.questions.profile.repeats import Repeater
from torchlens_nb.questions.profile.timing import (
    Stopwatch,
    TimedStretch,
    clock_for,
    times_between,
    write_times,
)
from torchlens_nb.records.findings import FindingRecord, RuleResult
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document, Memory, Notice, Profile
from torchlens_nb.rules.compiled.recompiling import RULE as RECOMPILING
from torchlens_nb.rules.compiled.recompiling import Recompilations
from torchlens_nb.tensors.facts import is_out_of_memory

FEWEST_ROUNDS, MOST_ROUNDS = 3, 15
# Past the fewest rounds, another begins only within this time.
PATIENCE_SECONDS = 3.0
# The first compiles, and it takes three more to see that each does.
COMPILED_CALLS = 5


def add_costs(recording: Recording, repeater: Repeater) -> None:
    """Repeat the recorded call, and write what it costs into the document."""
    repeater.first_run_ended(recording)
    _Measurement(recording.document, repeater).run()


def add_single_run(document: Document, stopwatch: Stopwatch, obstacle: str) -> None:
    """The times of the recorded run itself, for a call that cannot be made again."""
    stretches = stopwatch.stretches(StepMatcher(document))
    profile = document.profile = Profile(str(_main_device(document)))
    profile.forward_runs, profile.backward_runs = write_times(document, [stretches], None)
    profile.between = times_between(stretches)
    text = (
        f"Measured once, because {obstacle}. The times include warming up and recording, and "
        "memory and `backward=` are not measured. To repeat the call, pass it the batch."
    )
    document.notices.append(Notice("profile_once", text))


class _Measurement:
    def __init__(self, document: Document, repeater: Repeater) -> None:
        self._document, self._repeater = document, repeater
        self._device = _main_device(document)
        self._clock = clock_for(self._device)
        self._matcher = StepMatcher(document)
        self._profile = document.profile = Profile(str(self._device))

    def run(self) -> None:
        device = self._profile.device
        try:
            self._profile.memory = self._measure_memory()
            if device != "meta":
                self._measure_time()
        except Exception as error:
            missing = "time is" if self._profile.memory else "time and memory are"
            cause = f"The call raised {type(error).__name__} when it was repeated"
            self._notice("profile_incomplete", f"{cause}, so {missing} missing.")
        is_compiled = any(notice.code == "compiled" for notice in self._document.notices)
        if is_compiled and self._profile.plain_seconds is not None:
            try:
                self._measure_compiled()
            except Exception as error:
                text = f"The compiled call raised {type(error).__name__}, so its time is missing."
                self._notice("profile_incomplete", text)
        if self._matcher.paths_differed and not self._document.failure:
            self._notice(
                "profile_paths",
                "The measured runs did not make the same calls as the first, which the graph "
                "shows. An op that they left out costs nothing, and one that they added counts for "
                "its module.",
            )
        for op in self._matcher.unmeasured.values():
            op.seconds = op.backward_seconds = None
        if others := sorted(set(self._document.conditions.devices) - {device, "cpu"}):
            text = f"Time and memory are those of {device}, and not of {', '.join(others)}."
            self._notice("profile_devices", text)

    def _notice(self, code: str, text: str) -> None:
        self._document.notices.append(Notice(code, text))

    def _measure_memory(self, see_saves: bool = True) -> Memory:
        ledger = MemoryLedger(self._repeater, self._device)
        observer = Observer([ledger], eager=True)
        try:
            with self._repeat(guarded=True) as run, ledger.installed(see_saves), observer:
                try:
                    _output = run()
                finally:
                    # The output, or else the exception, still holds the graph.
                    ledger.note_saved()
        except RuntimeError as error:
            if not (see_saves and "saved tensor hooks" in str(error)):
                raise
            text = "What is saved for backward cannot be seen in a model that uses torch.func."
            self._notice("profile_incomplete", text)
            return self._measure_memory(see_saves=False)
        if ledger.scratch.gap:
            self._notice("profile_incomplete", ledger.scratch.gap)
        return ledger.write(self._document, self._matcher)

    def _measure_time(self) -> None:
        document, profile = self._document, self._profile
        timed: list[list[TimedStretch]] = []
        plain: list[float] = []
        # Every rank must make the same number of runs, or one would wait in a collective for good.
        is_free = document.conditions.rank is None and document.failure is None
        deadline = time.monotonic() + PATIENCE_SECONDS * is_free
        with process.eager_compiler, process.no_full_collections:
            while len(timed) < (MOST_ROUNDS if time.monotonic() < deadline else FEWEST_ROUNDS):
                timed.append(self._timed_run())
                if document.failure is None:
                    plain.append(self._plain_run())
            by_line = self._timed_run(by_line=True)
        profile.plain_seconds = statistics.median(plain) if plain else None
        runs = write_times(document, timed, profile.plain_seconds)
        profile.forward_runs, profile.backward_runs = runs
        profile.between = times_between(by_line)

    def _timed_run(self, by_line: bool = False) -> list[TimedStretch]:
        with self._repeat() as run:
            stopwatch = Stopwatch(self._repeater.root, self._repeater.stored, self._clock)
            stopwatch.time(run, by_line)
        return stopwatch.stretches(self._matcher)

    def _plain_run(self) -> float:
        with self._repeat() as run:
            return self._seconds_of(run)

    def _seconds_of(self, run: Callable[[], object]) -> float:
        start = self._clock.read()
        _output = run()
        return self._clock.intervals([start, self._clock.read()])[0]

    def _measure_compiled(self) -> None:
        """The calls follow each other with no undoing, since a counter may be what recompiles."""
        seen, seconds = Recompilations(same_input=True), []
        findings: list[FindingRecord] = []
        with self._repeater.state.undone(guarded=False):
            for _ in range(COMPILED_CALLS):
                seconds.append(self._seconds_of(self._repeater.next_run()))
                findings += filter(None, [seen.poll()])
        self._profile.compiled_seconds = statistics.median(seconds[1:])
        self._document.surveyed[RECOMPILING.code] = RuleResult(tuple(findings), seen.not_checked)

    @contextmanager
    def _repeat(self, guarded: bool = False) -> Iterator[Callable[[], object]]:
        """When the recorded run ran out of memory, a repeat is measured as far as it gets."""
        with self._repeater.state.undone(guarded):
            try:
                yield self._repeater.next_run()
            except Exception as error:
                if not (self._document.failure and is_out_of_memory(error)):
                    raise
                traceback.clear_frames(error.__traceback__)


def _main_device(document: Document) -> torch.device:
    """The accelerator on which the ops made the most bytes, or else the CPU."""
    made: Counter[str] = Counter()
    for op in document.ops:
        made[op.device] += op.nbytes
    return torch.device(max(made, key=lambda name: (name != "cpu", made[name]), default="cpu"))
