"""The time of each step, from a clock that is read whenever another step takes over."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from torchlens_nb.capture.sites import source_at
from torchlens_nb.observe.observer import Observer
from torchlens_nb.questions.profile.lines import Line, LineFollower
from torchlens_nb.questions.profile.matching import Record, StepMatcher, all_records
from torchlens_nb.questions.profile.steps import StepListener
from torchlens_nb.records.schema import CallRecord, Document, TimeBetween

# The most that observing can add to one stretch of time. A larger difference from a plain call has
# another cause, such as noise, and stays in the figures.
MOST_OVERHEAD_SECONDS = 50e-6
# Nearly all of it falls between the ops. An op, or a node of the backward pass, bears little.
MOST_INSIDE_SECONDS = 10e-6
MOST_LINES = 40


class Clock:
    """The host's clock, for the CPU."""

    def read(self) -> Any:
        return perf_counter()

    def intervals(self, readings: list[Any]) -> list[float]:
        """The seconds from each reading to the next."""
        return [later - earlier for earlier, later in pairwise(readings)]


class DeviceClock(Clock):
    """The device stamps an event when its stream gets there, so reading never makes it wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(self) -> tuple[torch.Event, float]:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event, perf_counter()

    def intervals(self, readings: list[tuple[torch.Event, float]]) -> list[float]:
        torch.accelerator.synchronize(self._device)
        found = []
        for (start, host_start), (end, host_end) in pairwise(readings):
            try:
                found.append(max(start.elapsed_time(end), 0) / 1000)
            except RuntimeError:
                # MPS refuses a pair with no work between, where only the host has spent time.
                found.append(host_end - host_start)
        return found


def clock_for(device: torch.device) -> Clock:
    return Clock() if device.type == "cpu" else DeviceClock(device)


class TimedStretch(NamedTuple):
    record: Record
    backward: bool
    seconds: float
    # The most of it that can be the cost of observing.
    most_ours: float
    line: Line | None


class Stopwatch(StepListener):
    def __init__(self, root: object, stored: Iterable[torch.Tensor], clock: Clock) -> None:
        super().__init__(root, stored)
        self._lines = LineFollower(self._line_changed)
        self._clock = clock
        self._readings: list[Any] = []
        # Who works from each reading until the next. None stands for our own work.
        self._workers: list[tuple[int, bool, Line | None] | None] = []

    def time(self, run: Callable[[], Any], by_line: bool = False) -> Any:
        """Returns the output, since to free it is no part of the call."""
        __tracebackhide__ = True
        with Observer([self]), self._lines.installed() if by_line else nullcontext():
            self.switched()
            try:
                return run()
            finally:
                self.pause()

    def _line_changed(self) -> None:
        if self._workers[-1] and self.is_module(self.current) and not self.in_backward:
            self.switched()

    def switched(self) -> None:
        self._workers.append((self.current, self.in_backward, self._lines.line))
        self._readings.append(self._clock.read())

    def pause(self) -> None:
        self._readings.append(self._clock.read())
        self._workers.append(None)

    backward_starting = backward_ended = pause

    def stretches(self, matcher: StepMatcher) -> list[TimedStretch]:
        records, found = matcher.records_of(self.names, self.parents), []
        intervals = self._clock.intervals(self._readings)
        for worker, seconds in zip(self._workers, intervals, strict=False):
            if worker is not None:
                step, backward, line = worker
                if self.is_module(step) and not backward:
                    most_ours = min(0.95 * seconds, MOST_OVERHEAD_SECONDS)
                else:
                    most_ours = min(0.5 * seconds, MOST_INSIDE_SECONDS)
                found.append(TimedStretch(records[step], backward, seconds, most_ours, line))
        return found


def write_times(
    document: Document, runs: list[list[TimedStretch]], plain_seconds: float | None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Give each record its times, and return those of each whole forward and backward pass."""
    observed = statistics.median(sum(stretch.seconds for stretch in run) for run in runs)
    overhead = 0 if plain_seconds is None else max(observed - plain_seconds, 0)
    # For each pass and each record, by its id: its seconds in each run.
    spent: dict[bool, dict[int, list[float]]] = {
        backward: defaultdict(lambda: [0.0] * len(runs)) for backward in (False, True)
    }
    for number, run in enumerate(runs):
        for stretch, seconds in zip(run, _without(overhead, run), strict=True):
            spent[stretch.backward][id(stretch.record)][number] += seconds
    forward = _share_out(document, "seconds", spent[False])
    return forward, _share_out(document, "backward_seconds", spent[True])


def times_between(run: list[TimedStretch]) -> tuple[TimeBetween, ...]:
    """Divide each module's time between ops, already written, as this run spent it by line."""
    by_call: dict[int, list[TimedStretch]] = defaultdict(list)
    for stretch in run:
        if isinstance(stretch.record, CallRecord) and not stretch.backward:
            by_call[id(stretch.record)].append(stretch)
    lines: dict[Line | None, float] = defaultdict(float)
    for stretches in by_call.values():
        # To follow the lines slows the run, so only the part that cannot be ours decides.
        weights = [stretch.seconds - stretch.most_ours for stretch in stretches]
        scale = (stretches[0].record.seconds or 0) / (sum(weights) or 1)
        for stretch, weight in zip(stretches, weights, strict=True):
            lines[stretch.line] += weight * scale
    slowest = sorted(lines, key=lambda line: -lines[line])[:MOST_LINES]
    sources = ((source_at(*line), lines[line]) for line in slowest if line and lines[line])
    return tuple(TimeBetween(source, seconds) for source, seconds in sources if source)


def _without(overhead: float, run: list[TimedStretch]) -> list[float]:
    """The seconds of each stretch, after the same time is taken from each that can bear it."""
    seconds = np.array([stretch.seconds for stretch in run])
    room = np.array([stretch.most_ours for stretch in run])
    levels = np.linspace(0, MOST_OVERHEAD_SECONDS, 101)
    level = np.interp(overhead, [np.minimum(room, level).sum() for level in levels], levels)
    corrected: list[float] = (seconds - np.minimum(room, level)).tolist()
    return corrected


def _share_out(document: Document, field: str, spent: dict[int, list[float]]) -> tuple[float, ...]:
    """Divide the median run's time among the records, in proportion to their own medians."""
    if not spent:
        return ()
    totals = tuple(map(sum, zip(*spent.values(), strict=True)))
    medians = {key: statistics.median(times) for key, times in spent.items()}
    scale = statistics.median(totals) / (sum(medians.values()) or 1)
    for record in all_records(document):
        setattr(record, field, medians.get(id(record), 0.0) * scale)
    return totals
