"""`tl.watch`."""

import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from torchlens_nb.capture.inventory import type_name
from torchlens_nb.capture.sites import drop_own_frames
from torchlens_nb.errors import UsageError
from torchlens_nb.export.files import PathLike, output_path
from torchlens_nb.internals.torch_private import call_wrapper_of
from torchlens_nb.questions.watch.outlets import Outlets
from torchlens_nb.questions.watch.own_errors import OwnErrors
from torchlens_nb.questions.watch.peers import own_rank
from torchlens_nb.questions.watch.result import Run, TrainingFault
from torchlens_nb.questions.watch.run_file import before_termination
from torchlens_nb.questions.watch.watcher import Watcher
from torchlens_nb.records.run import Ending, RunState

# `.watch` is the running watch of this thread that was given no model.
_unnamed = threading.local()


class watch:
    """Watch the training loop in a `with` block, and name whatever is wrong with it.

    model: a module, a list of them, or None for every model that the loop calls.
    optimizer: one, a list, or None for those that step on the models' weights.
    on_fault: "raise" `TrainingFault` before a NaN reaches the weights, or warn and "continue".
    path: a file for the run, written from time to time. It may hold `{rank}`.
    writer: anything with TensorBoard's `add_scalar` or W&B's `log`.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module] | None = None,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        *,
        on_fault: Literal["raise", "continue"] = "raise",
        path: PathLike | None = None,
        writer: object = None,
    ) -> None:
        self._models = self._optimizers = None
        if model is not None:
            self._models = _listed(model, nn.Module, "a model, a list of models or None")
        if optimizer is not None:
            given = _listed(optimizer, Optimizer, "an optimizer, a list of them or None")
            self._optimizers = list(map(_unwrapped, given))
        if on_fault not in ("raise", "continue"):
            raise UsageError(f'on_fault is "raise" or "continue", not {on_fault!r}')
        methods = (getattr(writer, name, None) for name in ("add_scalar", "log"))
        if writer is not None and not any(map(callable, methods)):
            kind = type(writer).__name__
            raise UsageError(f"writer needs add_scalar or log, which a {kind} lacks")
        if path is not None:
            output_path(path)
        self._raises, self._path, self._writer = on_fault == "raise", path, writer

    def __enter__(self) -> Run:
        with ExitStack() as undo:
            self._take_over(undo)
            for model in self._models or ():
                if any(map(call_wrapper_of, model.modules())):
                    raise UsageError(f"{type_name(model)} is being watched already")
            run = self._run = Run(RunState("the training", own_rank()))
            errors, run.state.is_running = OwnErrors(run.state), True
            outlets = self._outlets = Outlets(run, errors, self._path, self._writer)
            self._watcher = Watcher(
                run, self._models, self._optimizers, self._raises, outlets, errors
            )
            undo.callback(self._watcher.pause)
            self._watcher.start()
            outlets.start(self._watcher.trace_latest)
            if self._path is not None:
                undo.enter_context(before_termination(outlets.terminated))
            if self._models is None:
                _unnamed.watch = self
                undo.callback(setattr, _unnamed, "watch", None)
            self._undo, self._process = undo.pop_all(), os.getpid()
        return run

    def _take_over(self, undo: ExitStack) -> None:
        """A script that is run under the command may have a watch of its own."""
        if (outer := getattr(_unnamed, "watch", None)) is not None:
            outer._run.state.notice("The steps inside another tl.watch are in that one's run.")
            outer._watcher.pause()
            _unnamed.watch = None
            undo.callback(setattr, _unnamed, "watch", outer)
            undo.callback(outer._watcher.start)

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        run, watcher, outlets, undo = self._run, self._watcher, self._outlets, self._undo
        del self._run, self._watcher, self._outlets, self._undo
        if os.getpid() != self._process:
            return
        ending = _ending_of(error)
        with undo:
            try:
                watcher.finish(error if ending or isinstance(error, TrainingFault) else None)
            finally:
                run.state.is_running, run.state.ending = False, ending
                outlets.finish()
        if error is not None:
            drop_own_frames(error)


def _ending_of(error: BaseException | None) -> Ending | None:
    if isinstance(error, TrainingFault | GeneratorExit | None):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    kind: Any = "interrupt" if isinstance(error, KeyboardInterrupt) else "exception"
    message = str(error).encode(errors="backslashreplace").decode()[:500]
    return Ending(kind, type(error).__name__, message)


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
