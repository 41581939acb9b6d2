"""What the command's TARGET names: a file to load, or a function that builds a model to trace."""

import glob
import importlib
import importlib.util
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchlens_nb.api.capture import trace
from torchlens_nb.api.load import load
from torchlens_nb.options import CaptureOptions
from torchlens_nb.records.errors import UsageError
from torchlens_nb.records.recording import Recording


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


def open_target(target: str, say: Callable[[str], None], *, backward: bool = False) -> Recording:
    """The recording, also of a model that fails. `say` is told of each step that may be long."""
    where, colon, name = target.rpartition(":")
    if target.endswith(".py"):
        where, name = target, "build"
    elif Path(target).exists() or not (colon and name.isidentifier()):
        if backward:
            raise UsageError(f"--backward needs a model to run, and {target} is a file")
        say(f"Reading {target}")
        return load(target).recording
    say(f"Building the model with {where}:{name}")
    with _own_neighbours():
        build = getattr(_import(where), name, None)
        if not callable(build):
            raise UsageError(f"{where} has no function {name}")
        model, args, kwargs = _call_from(build(), f"{name}()")
        say("Tracing")
        options = CaptureOptions(on_error="return")
        log = trace(model, *args, input_kwargs=kwargs, backward=backward or None, options=options)
    return log.recording


@contextmanager
def _own_neighbours() -> Iterator[None]:
    """Forgets what a target imported from folders that it put on the path.

    Two checkouts have modules of the same names, and the second must not be given the first's.
    """
    path, known = list(sys.path), set(sys.modules)
    try:
        yield
    finally:
        added = {Path(entry).resolve() for entry in Counter(sys.path) - Counter(path)}
        fresh = sys.modules.keys() - known
        local = {name for name in fresh if "." not in name and added & _found_in(sys.modules[name])}
        for name in fresh:
            if name.partition(".")[0] in local:
                del sys.modules[name]
        sys.path[:] = path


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
