"""`watch`, and who hears of a watched run: the loop, a file, a writer, and a notebook or stderr."""

import sys
import time
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, Protocol

import numpy as np
from torch import nn
from torch.optim import Optimizer

from torchlens_nb.capture.inventory import type_name
from torchlens_nb.capture.sites import drop_own_frames
from torchlens_nb.errors import TorchLensError, UsageError, warn
from torchlens_nb.export.files import PathLike, output_path
from torchlens_nb.internals.torch_private import call_wrapper_of, unobserved
from torchlens_nb.observe.interrupts import interrupts
from torchlens_nb.questions.watch.check import Symptoms
from torchlens_nb.questions.watch.diagnosis import diagnose, trace_of
from torchlens_nb.questions.watch.interception import innermost
from torchlens_nb.questions.watch.norms import Numbers
from torchlens_nb.questions.watch.peers import own_rank
from torchlens_nb.questions.watch.result import Fault, Run, TrainingFault
from torchlens_nb.questions.watch.watcher import SAMPLE_EVERY, Watcher
from torchlens_nb.records.history import Quantity
from torchlens_nb.records.run import RunState
from torchlens_nb.results.trace import Trace

SAVE_EVERY_SECONDS = 30
# Saving and drawing each take at most this share of the run's time.
SHARE_OF_TIME = 0.02


class Writer(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


class watch:
    """Watch the training loop in a `with` block, and trace the first step that goes wrong.

    model: a module, or a list of them.
    optimizer: one, a list, or None for those that step on the model's weights.
    on_fault: "raise" `TrainingFault` before the bad update, or warn once and "continue".
    path: a file for the run, written from time to time and at a fault. It may hold `{rank}`.
    writer: anything with TensorBoard's `add_scalar`.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        *,
        on_fault: Literal["raise", "continue"] = "raise",
        path: PathLike | None = None,
        writer: Writer | None = None,
    ) -> None:
        self._models = _listed(model, nn.Module, "a model or a list of models")
        self._optimizers = None
        if optimizer is not None:
            given = _listed(optimizer, Optimizer, "an optimizer, a list of them or None")
            self._optimizers = list(map(_unwrapped, given))
        if on_fault not in ("raise", "continue"):
            raise UsageError(f'on_fault is "raise" or "continue", not {on_fault!r}')
        if writer is not None and not callable(getattr(writer, "add_scalar", None)):
            raise UsageError(f"writer needs add_scalar, which a {type(writer).__name__} lacks")
        if path is not None:
            output_path(path)
        self._settings = on_fault == "raise", path, writer

    def __enter__(self) -> Run:
        for model in self._models:
            if any(map(call_wrapper_of, model.modules())):
                raise UsageError(f"{type_name(model)} is being watched already")
        self._reporter = _Reporter(self._models, self._optimizers, *self._settings)
        return self._reporter.start()

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        reporter = self._reporter
        del self._reporter
        reporter.finish(error)
        if error is not None:
            drop_own_frames(error)


def _listed(given: Any, kind: type, wanted: str) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    wrong = [f"a {type(item).__name__}" for item in items if not isinstance(item, kind)]
    if wrong or not items:
        raise UsageError(f"tl.watch takes {wanted}, not {wrong[0] if wrong else 'an empty list'}")
    return items


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """accelerate and Lightning hand out wrappers, whose steps only the inner optimizer reports."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        if inner is optimizer or hasattr(type(optimizer).step, "hooked"):
            break
        optimizer = inner
    return optimizer


class _Reporter:
    def __init__(
        self,
        models: list[nn.Module],
        optimizers: list[Optimizer] | None,
        raises: bool,
        path: PathLike | None,
        writer: Writer | None,
    ) -> None:
        self._state = RunState(", ".join(type_name(innermost(model)) for model in models))
        self._run = Run(self._state)
        self._watcher = Watcher(models, optimizers, self._state, self)
        self._raises, self._path, self._writer = raises, path, writer
        self._view: Any = None
        self._next_save = self._next_draw = 0.0
        # The exception that is on its way out of the block.
        self._leaving: BaseException | None = None

    def start(self) -> Run:
        self._state.is_running, self._state.rank = True, own_rank()
        if self._path is not None:
            # A path that cannot be written is better known now than at the fault.
            self._run.save(self._path)
        if _is_in_notebook():
            from torchlens_nb.questions.watch.view.live import LiveView

            self._view = self._run.view = LiveView(self._run, self._trace_latest_step)
            self._watcher.keeps_latest = True
        self._watcher.start()
        return self._run

    def finish(self, error: BaseException | None) -> None:
        __tracebackhide__ = True
        self._leaving = error
        try:
            self._watcher.finish(error)
        finally:
            self._leaving, self._state.is_running = None, False
            with interrupts.deferred():
                self._save()
            if self._view is not None:
                self._view.finish()
            elif self._run.fault is None:
                self._say(self._run.sheet(picture=False).heading)
            for finding in self._run.findings if self._view is None else ():
                self._say(f"{finding.code}: {finding.record.headline}")
            for notice in self._state.notices:
                self._say(notice)

    def fault_seen(self, symptoms: Symptoms) -> BaseException | None:
        run, state = self._run, self._state
        # An exception that the loop has dealt with gives way to a later NaN.
        is_first = run.fault is None or run.fault.kind == "exception"
        record, trace = diagnose(self._watcher, symptoms)
        if not (symptoms or symptoms.is_shared):
            if record.unexplained:
                return None
            record.seen = "the loop raised an exception before its backward pass"
        fault = Fault(state, record, trace)
        if is_first:
            run.fault, state.fault = fault, record
            self._say(fault.verdict.headline)
            if written := self._save():
                self._say(f"wrote {written}")
            self._draw()
        if self._leaving is not None and self._leaving is not symptoms.error:
            self._leaving.add_note(f"tl.watch: {fault.verdict.headline}")
        if symptoms.error is not None or self._leaving is not None:
            return None
        is_alone = self._watcher.peers.is_parallel and not symptoms.is_shared
        if self._raises and not is_alone:
            return TrainingFault(str(fault), run, fault)
        if self._raises:
            state.notice("The fault was not raised, since the other ranks would wait for this one.")
        self._watcher.stop_looking()
        warn("training_fault", str(fault))
        return None

    def measured(self, step: int, quantity: Quantity, values: Numbers) -> None:
        if self._writer is not None and step % SAMPLE_EVERY == 0:
            layers = self._state.history.layers
            for column in np.flatnonzero(~np.isnan(values)):
                tag = f"{quantity}/{layers[column] or self._state.name}"
                self._writer.add_scalar(tag, float(values[column]), step)

    def step_ended(self, step: int, loss: float | None, is_skipped: bool) -> None:
        state = self._state
        state.rank = self._watcher.peers.rank
        if self._writer is not None and loss is not None:
            self._writer.add_scalar("loss", loss, step)
        if is_skipped and state.skipped == 1:
            self._say(f"the loss scaler skipped step {step:,}, which is no fault")
        # A job that is killed early has saved at steps 1, 2, 4, 8 and so on.
        is_round = state.fault is None and state.steps.bit_count() == 1
        if is_round or time.monotonic() > self._next_save:
            self._save()
        if time.monotonic() > self._next_draw:
            self._draw()

    @unobserved
    def _save(self) -> object:
        if self._path is None:
            return None
        began = time.monotonic()
        try:
            return self._run.save(self._path)
        except TorchLensError as error:
            # A full disk must not end the training.
            if (
                text := "The run could not always be written to its path."
            ) not in self._run.notices:
                self._state.notice(text)
                warn("run_not_saved", str(error))
            return None
        finally:
            self._next_save = _next_time(began, SAVE_EVERY_SECONDS)

    @unobserved
    def _draw(self) -> None:
        if self._view is not None:
            began = time.monotonic()
            self._view.update()
            self._next_draw = _next_time(began, 0.5)

    def _say(self, line: str) -> None:
        if self._view is None:
            rank = "" if self._state.rank is None else f" [rank {self._state.rank}]"
            print(f"tl.watch{rank}: {line}", file=sys.stderr, flush=True)

    def _trace_latest_step(self) -> Trace | None:
        """For the graph of a run that has no fault."""
        watcher = self._watcher
        if watcher.latest is None or watcher.peers.model_communicates:
            return None
        return trace_of(watcher, watcher.latest)[0]


def _next_time(began: float, soonest: float) -> float:
    now = time.monotonic()
    return now + max(soonest, (now - began) / SHARE_OF_TIME)


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None
