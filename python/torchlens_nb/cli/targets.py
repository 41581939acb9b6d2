"""What the command's TARGET names: a file to load, or a function that builds a model to trace."""

import glob
import importlib
import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchlens_nb.cards.costs import costs_headline
from torchlens_nb.errors import TorchLensError, UsageError
from torchlens_nb.export.facts import verdict_text
from torchlens_nb.export.report.ranks import Ranks, order_ranks
from torchlens_nb.options import CaptureOptions
from torchlens_nb.questions.load import load
from torchlens_nb.questions.profile.call import profile
from torchlens_nb.questions.watch.result import Run
from torchlens_nb.results.base import Result
from torchlens_nb.results.trace import Trace
from torchlens_nb.results.tracing import trace


def expand_ranks(target: str) -> list[str]:
    """The files that a path with `{rank}` stands for."""
    if "{rank}" not in target:
        return [target]
    parts = str(Path(target).expanduser()).split("{rank}")
    numbered = re.compile(r"\d+".join(map(re.escape, parts)))
    found = sorted(filter(numbered.fullmatch, glob.glob("*".join(map(glob.escape, parts)))))
    if not found:
        raise UsageError(f"no file matches {target}")
    return found


def order_results(results: Sequence[Any]) -> tuple[list[Any], Ranks | None]:
    """The results of a job's ranks, beginning with that on which the fault began."""
    if all(isinstance(result, Trace) for result in results):
        ranks = order_ranks([result.recording for result in results])
        return [*map(Trace, ranks.recordings)], ranks
    if all(isinstance(result, Run) for result in results):
        return _order_runs(results), None
    raise UsageError("several targets must all be traces, or all be watched runs")


def opening_text(result: Result, ranks: Ranks | None, *, gaps: bool) -> str:
    if not isinstance(result, Trace):
        return result.as_text(gaps=gaps)
    verdict = verdict_text(result.recording, str(ranks or ""), gaps=gaps)
    return "\n".join(filter(None, (verdict, costs_headline(result.recording.document))))


def _order_runs(runs: Sequence[Run]) -> list[Run]:
    ranks = [run.state.rank for run in runs]
    if len(runs) > 1 and (None in ranks or len(set(ranks)) < len(ranks)):
        raise UsageError("several targets must be the ranks of one run, each given once")

    def when(run: Run) -> tuple[float, bool, int]:
        fault = run.state.fault
        step = float("inf") if fault is None else fault.step
        return step, not (fault and run.state.rank in fault.began_on), run.state.rank or 0

    return sorted(runs, key=when)


def open_target(
    target: str, say: Callable[[str], None], *, backward: bool = False, profiled: bool = False
) -> Trace | Any:
    """What the file holds, or the trace even of a model that fails. `say` hears of long steps."""
    where, colon, name = target.rpartition(":")
    if target.endswith(".py"):
        where, name = target, "build"
    elif Path(target).exists() or not (colon and name.isidentifier()):
        if backward or profiled:
            flag = "--backward" if backward else "--profile"
            raise UsageError(f"{flag} needs a model to run, and {target} is a file")
        say(f"Reading {target}")
        return load(target)
    say(f"Building the model with {where}:{name}")
    with _neighbours.of(Path(where).expanduser().parent if where.endswith(".py") else Path()):
        build = getattr(_import(where), name, None)
        if not callable(build):
            raise UsageError(f"{where} has no function {name}")
        model, args, kwargs = _call_from(build(), f"{name}()")
        if profiled:
            say("Profiling")
            return _profiled(model, args, kwargs, backward)
        say("Tracing")
        options = CaptureOptions(on_error="return")
        return trace(model, *args, input_kwargs=kwargs, backward=backward or None, options=options)


def _profiled(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], backward: bool) -> Trace:
    try:
        return profile(model, *args, input_kwargs=kwargs, backward=backward)
    except Exception as error:
        failed: Trace | None = vars(error).get("partial_log")
        if failed is None or isinstance(error, TorchLensError):
            raise
        return failed


class _Neighbours:
    """What targets imported from folders that they put on the path.

    Two checkouts have modules of the same names, so a target must not be given those of a target in
    another folder. Targets in one folder share them, since some modules cannot be imported twice.
    """

    def __init__(self) -> None:
        self.home: Path | None = None
        self.entries: list[str] = []
        self.packages: set[str] = set()

    @contextmanager
    def of(self, folder: Path) -> Iterator[None]:
        if folder.resolve() != self.home:
            self._forget()
        self.home, path, known = folder.resolve(), Counter(sys.path), set(sys.modules)
        try:
            yield
        finally:
            self.entries += (Counter(sys.path) - path).elements()
            folders = {Path(entry).resolve() for entry in self.entries}
            fresh = (name for name in sys.modules.keys() - known if "." not in name)
            self.packages.update(name for name in fresh if folders & _found_in(sys.modules[name]))

    def _forget(self) -> None:
        for name in [name for name in sys.modules if name.partition(".")[0] in self.packages]:
            del sys.modules[name]
        for entry in self.entries:
            if entry in sys.path:
                sys.path.remove(entry)
        self.entries, self.packages = [], set()


_neighbours = _Neighbours()


def _found_in(module: object) -> set[Path]:
    """The folders that hold a top-level module or package."""
    spec = getattr(module, "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin] * spec.has_location)
    return {Path(place).parent.resolve() for place in places or ()}


def _import(where: str) -> object:
    """Imports as `python file.py` or `python -m` would, so that neighbouring files are found."""
    if not where.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        if not all(part.isidentifier() for part in where.split(".")):
            raise UsageError(f"{where!r} is neither a module's name nor a .py file")
        try:
            return importlib.import_module(where)
        except ModuleNotFoundError as error:
            raise UsageError(f"cannot import {where}: {error}") from error
    path = Path(where).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"there is no file {where}")
    sys.path.insert(0, str(path.parent))
    # A file may share its name with a module in use.
    name = path.stem + "_" * (path.stem in sys.modules)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call_from(built: object, what: str) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    match built:
        # A tokenizer's result is a mapping of keywords.
        case (model, Mapping() as kwargs) if callable(model):
            return model, (), dict(kwargs)
        case (model, args, *rest) if callable(model) and len(rest) <= 1:
            keywords = rest[0] if rest else {}
            if isinstance(keywords, Mapping):
                # A named tuple, such as a PackedSequence, is one argument.
                positional: Any = args if type(args) in (tuple, list) else [args]
                return model, tuple(positional), dict(keywords)
    raise UsageError(
        f"{what} must return (model, args) or (model, args, kwargs), "
        f"not this {type(built).__name__}"
    )
