"""Settings of the whole process that observers need.

Observers on several threads end in any order, so the first to need a setting makes it and the last
one undoes it.
"""

import gc
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torchlens_nb.internals.torch_private import COMPILER, compiler_is_loaded, force_eager
from torchlens_nb.observe.interrupts import interrupts


class SharedSetting:
    def __init__(self, setting: Callable[[], AbstractContextManager[None]]) -> None:
        self._setting = setting
        self._undo = ExitStack()
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        has_joined = False
        try:
            with interrupts.deferred(), self._lock:
                if not self._users:
                    self._undo.enter_context(self._setting())
                self._users += 1
                has_joined = True
        except BaseException:
            # An interrupt that has waited is raised here, and then no `with` block calls the exit.
            if has_joined:
                self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        with interrupts.deferred(), self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@SharedSetting
@contextmanager
def no_full_collections() -> Iterator[None]:
    """A full collection would walk a growing trace again and again, and free none of it."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@SharedSetting
@contextmanager
def no_warning_of_global_hooks() -> Iterator[None]:
    """A compiled module warns of global hooks, which are ours and no concern of the user's."""
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there")
    added = warnings.filters[0]
    try:
        yield
    finally:
        _discard(warnings.filters, added)


@SharedSetting
@contextmanager
def eager_compiler() -> Iterator[None]:
    """Compiled code runs as plain Python, where its calls can be seen.

    Importing the compiler takes over a second, so it is told only if something else imports it.
    `flex_attention` and `torch.cond` do that in the middle of a run.
    """
    with ExitStack() as undo:
        if compiler_is_loaded():
            undo.enter_context(force_eager())
        else:
            finder = _AfterImport(COMPILER, lambda: undo.enter_context(force_eager()))
            sys.meta_path.insert(0, finder)
            undo.callback(_discard, sys.meta_path, finder)
        yield


class _AfterImport:
    """An import hook that calls `then` once the named module has been loaded."""

    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_tell(module: ModuleType) -> None:
                load(module)
                if self in sys.meta_path:
                    self._then()

            vars(spec.loader)["exec_module"] = load_and_tell
        return spec


def _discard(items: Any, item: object) -> None:
    with suppress(ValueError):
        items.remove(item)
