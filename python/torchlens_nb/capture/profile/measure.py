"""The runs of a profile: one for memory, and then timed ones in turn with plain ones.

The recorded run and the run for memory warm the model up. The plain runs tell how much observing
adds to the timed ones, which is then taken out of the figures.
"""

import statistics
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from torchlens_nb.capture import process
from torchlens_nb.capture.observer import Observer
from torchlens_nb.capture.profile.memory import Ledger
from torchlens_nb.capture.profile.repeats import Repeater
from torchlens_nb.capture.profile.timing import Clock, DeviceClock, Stopwatch, Stretch, write_times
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
    document = recording.document
    slots = recording.values.get("param", {})
    stored = [(document.params[i].kind, s.tensor) for i, s in slots.items() if s.tensor is not None]
    reads_gradients = any(param.address.endswith(".grad") for param in document.params)
    repeater.first_run_ended([tensor for _, tensor in stored], reads_gradients)
    device = _main_device(document)
    profile = document.profile = Profile(str(device))
    try:
        profile.memory = _measure_memory(document, repeater, device, stored)
        if device.type != "meta":
            _measure_time(document, profile, repeater, device)
    except Exception as error:
        missing = "time is" if profile.memory else "time and memory are"
        text = f"The call raised {type(error).__name__} when it was repeated, so {missing} missing."
        document.notices.append(Notice("profile_incomplete", text))
    if others := set(document.conditions.devices) - {str(device), "cpu"}:
        text = f"Time and memory are those of {device}, and not of {', '.join(sorted(others))}."
        document.notices.append(Notice("profile_devices", text))


def _main_device(document: Document) -> torch.device:
    """The accelerator on which the ops made the most bytes, or else the CPU."""
    made: Counter[str] = Counter()
    for op in document.ops:
        made[op.device] += op.nbytes
    return torch.device(max(made, key=lambda name: (name != "cpu", made[name]), default="cpu"))


@contextmanager
def _until_the_failure(document: Document) -> Iterator[None]:
    """When the recorded run ran out of memory, a repeat is measured as far as it gets."""
    try:
        yield
    except Exception as error:
        if not (document.failure and is_out_of_memory(error)):
            raise
        traceback.clear_frames(error.__traceback__)


def _measure_memory(
    document: Document,
    repeater: Repeater,
    device: torch.device,
    stored: Sequence[tuple[str, torch.Tensor]],
    see_saves: bool = True,
) -> Memory:
    ledger = Ledger(repeater, device, stored)
    try:
        with (
            repeater.prepared() as run,
            ledger.installed(see_saves),
            _until_the_failure(document),
            Observer([repeater, ledger], eager=True),
        ):
            try:
                _output = run()
            finally:
                # The output, or else the exception, still holds the graph.
                ledger.note_saved()
    except RuntimeError as error:
        if not (see_saves and "saved tensor hooks" in str(error)):
            raise
        text = "What is saved for backward cannot be seen in a model that uses torch.func."
        document.notices.append(Notice("profile_incomplete", text))
        return _measure_memory(document, repeater, device, stored, see_saves=False)
    return ledger.write(document)


def _measure_time(
    document: Document, profile: Profile, repeater: Repeater, device: torch.device
) -> None:
    clock = Clock() if device.type == "cpu" else DeviceClock(device)
    timed: list[list[Stretch]] = []
    plain: list[float] = []
    # Every rank must make the same number of runs, or one would wait in a collective for good.
    is_alone = document.conditions.rank is None and document.failure is None
    deadline = time.monotonic() + PATIENCE_SECONDS * is_alone
    with process.eager_compiler, process.no_full_collections:
        while len(timed) < (MOST_ROUNDS if time.monotonic() < deadline else FEWEST_ROUNDS):
            timed.append(_timed_run(document, repeater, clock))
            if document.failure is None:
                plain.append(_plain_run(repeater, clock))
    profile.plain_seconds = statistics.median(plain) if plain else None
    profile.forward_runs, profile.backward_runs = write_times(
        document, timed, profile.plain_seconds
    )


def _timed_run(document: Document, repeater: Repeater, clock: Clock) -> list[Stretch]:
    with repeater.prepared() as run, _until_the_failure(document):
        stopwatch = Stopwatch(repeater.root, clock)
        with Observer([stopwatch]):
            stopwatch.switched()
            try:
                # Freeing the output is no part of the call, so it is held until the clock stops.
                _output = run()
            finally:
                stopwatch.pause()
    return stopwatch.stretches(document)


def _plain_run(repeater: Repeater, clock: Clock) -> float:
    with repeater.prepared() as run:
        start = clock.read()
        _output = run()
        return clock.intervals([start, clock.read()])[0]
