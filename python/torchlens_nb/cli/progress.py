"""Tells a terminal which step of a command is running, with a bar once the step takes long."""

import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from tqdm import tqdm

DELAY_SECONDS = 2.0
# A log file keeps every redraw, so it gets few.
_TICK_SECONDS = {True: 0.5, False: 30.0}


class StepProgress:
    """Call it with the name of each step as that begins, and `close` it before printing."""

    def __init__(self) -> None:
        self.expected = 0
        self._begun = 0
        self._running = ExitStack()

    def __call__(self, name: str) -> None:
        self.close()
        print(name, file=sys.stderr, flush=True)
        total = max(self.expected, self._begun + 1)
        bar = tqdm(
            total=total,
            initial=self._begun,
            bar_format=f"Step {self._begun + 1} of {total} |{{bar:20}}| {{elapsed}}",
            delay=DELAY_SECONDS,
            miniters=0,
            mininterval=0,
            leave=False,
        )
        self._begun += 1
        ended = threading.Event()

        # A step is one call that gives no sign of life, so the clock is moved from a thread.
        def tick() -> None:
            seconds = DELAY_SECONDS
            while not ended.wait(seconds):
                bar.update(0)
                seconds = _TICK_SECONDS[sys.stderr.isatty()]

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        for action in (bar.close, clock.join, ended.set):
            self._running.callback(action)

    def close(self) -> None:
        self._running.close()


def steps_to_open(target: str) -> int:
    """A file is read in one step, and a model is built and then traced."""
    return 1 if Path(target).exists() and not target.endswith(".py") else 2
