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
from torchlens_nb.questions.profile.matching import Matcher
from torchlens_nb.questions.profile.memory import Ledger
from torchlens_nb.questions.profile.repeats import Repeater
from torchlens_nb.questions.profile.timing import (
    Clock,
    DeviceClock,
    Stopwatch,
    Stretch,
    write_times,
)
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import Document, Memory, Notice, Profile

FEWEST_ROUNDS, MOST_ROUNDS = 3, 15
# Past the fewest rounds, another begins only within this time.
PATIENCE_SECONDS = 3.0


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # Only CUDA and XPU raise an error of its own kind.
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in words)


def add_costs(recording: Recording, repeater: Repeater) -> None:
    """Repeat the recorded call, and write what it costs into the document."""
    repeater.first_run_ended(recording)
    _Measurement(recording.document, repeater).run()


class _Measurement:
    def __init__(self, document: Document, repeater: Repeater) -> None:
        self._document, self._repeater = document, repeater
        self._device = _main_device(document)
        self._clock = Clock() if self._device.type == "cpu" else DeviceClock(self._device)
        self._matcher = Matcher(document)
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
        ledger = Ledger(self._repeater, self._device)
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
        return ledger.write(self._document, self._matcher)

    def _measure_time(self) -> None:
        document, profile = self._document, self._profile
        timed: list[list[Stretch]] = []
        plain: list[float] = []
        # Every rank must make the same number of runs, or one would wait in a collective for good.
        is_free = document.conditions.rank is None and document.failure is None
        deadline = time.monotonic() + PATIENCE_SECONDS * is_free
        with process.eager_compiler, process.no_full_collections:
            while len(timed) < (MOST_ROUNDS if time.monotonic() < deadline else FEWEST_ROUNDS):
                timed.append(self._timed_run())
                if document.failure is None:
                    plain.append(self._plain_run())
        profile.plain_seconds = statistics.median(plain) if plain else None
        runs = write_times(document, timed, profile.plain_seconds)
        profile.forward_runs, profile.backward_runs = runs

    def _timed_run(self) -> list[Stretch]:
        with self._repeat() as run:
            stopwatch = Stopwatch(self._repeater, self._clock)
            with Observer([stopwatch]):
                stopwatch.switched()
                try:
                    # Freeing the output is no part of the call, so it waits for the clock to stop.
                    _output = run()
                finally:
                    stopwatch.pause()
        return stopwatch.stretches(self._matcher)

    def _plain_run(self) -> float:
        with self._repeat() as run, self._reading_allocator():
            start = self._clock.read()
            _output = run()
            end = self._clock.read()
        return self._clock.intervals([start, end])[0]

    @contextmanager
    def _reading_allocator(self) -> Iterator[None]:
        """The allocators of CUDA and XPU keep a peak, and those of the CPU and MPS do not."""
        backend = torch.get_device_module(self._device)
        if not hasattr(backend, "max_memory_allocated"):
            yield
            return
        backend.reset_peak_memory_stats(self._device)
        before = backend.memory_allocated(self._device)
        yield
        self._profile.allocator_peak_bytes = backend.max_memory_allocated(self._device) - before

    @contextmanager
    def _repeat(self, guarded: bool = False) -> Iterator[Callable[[], object]]:
        """When the recorded run ran out of memory, a repeat is measured as far as it gets."""
        with self._repeater.prepared(guarded) as run:
            try:
                yield run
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
