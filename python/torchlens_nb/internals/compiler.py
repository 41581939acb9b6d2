"""What Dynamo knows of the code that it has compiled, and a way to compile without leaving a trace.

Nothing here is the first to import it, so ask the reliances only once it has been loaded.
"""

import copy
import gc
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from torchlens_nb.internals.probes import compiler_has
from torchlens_nb.internals.reliances import Reliance
from torchlens_nb.internals.torch_private import COMPILER

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]
# Takes the user's backend, with their options in it, before a backend's own two arguments.
Intermediary = Callable[[Backend, GraphModule, list[Any]], Callable[..., Any]]

GUARD_FAILURES = Reliance(
    "where it notes recompilations",
    lambda: compiler_has("guard_failures.items", "config.cache_size_limit"),
)
COMPILER_CACHE = Reliance(
    "how it caches compiled code",
    lambda: compiler_has(
        "convert_frame.input_codes.seen",
        "eval_frame._debug_get_cache_entry_list",
        "eval_frame.reset_code",
        "output_graph.OutputGraph.call_user_compiler",
        "pgo._CODE_STATE",
        "guard_failures",
    ),
)


def guard_failures() -> dict[CodeType, list[str]]:
    """By function: at each recompilation, why each of its earlier versions could not be used."""
    return getattr(sys.modules.get(COMPILER), "guard_failures", {})


def recompile_limit() -> int:
    """How many versions of one function torch compiles before it runs the function eagerly."""
    return int(sys.modules[COMPILER].config.cache_size_limit)


def has_compiled_code() -> bool:
    entries = sys.modules[COMPILER].eval_frame._debug_get_cache_entry_list
    return any(map(entries, _codes_seen()))


class Met(NamedTuple):
    """The code that Dynamo has met, by its id, and the functions that have it."""

    codes: dict[int, CodeType]
    functions: list[FunctionType]


def met_so_far() -> Met:
    codes = {id(code): code for code in _codes_seen()}
    if not codes:
        return Met(codes, [])
    # After `gc.freeze()` the collector no longer finds what refers to an object.
    holders = _every_object() if gc.get_freeze_count() else gc.get_referrers(*codes.values())
    functions = (it for it in holders if type(it) is FunctionType)
    return Met(codes, [it for it in functions if id(it.__code__) in codes])


def _every_object() -> list[object]:
    seen: dict[int, object] = {}
    level = [sys.modules, *gc.get_objects()]
    while level:
        fresh = {id(it): it for it in filter(gc.is_tracked, level) if id(it) not in seen}
        seen |= fresh
        level = gc.get_referents(*fresh.values())
    return list(seen.values())


@contextmanager
def compiled_afresh(intermediary: Intermediary, met: Met) -> Iterator[None]:
    """In the block, compiled code is compiled anew, and nothing of that is left afterwards.

    Dynamo keeps its cache on code objects, and cannot drop one entry. So each function that it has
    met gets a copy of its code for the block, and the cache of every other is emptied at the end.
    """
    dynamo, thread = sys.modules[COMPILER], threading.get_ident()
    graph_class = dynamo.output_graph.OutputGraph
    call_backend = graph_class.call_user_compiler

    def call_intermediary(graph: Any, *args: Any, **kwargs: Any) -> Any:
        backend = graph.compiler_fn
        if threading.get_ident() == thread:
            graph.compiler_fn = lambda module, inputs: intermediary(backend, module, inputs)
        try:
            return call_backend(graph, *args, **kwargs)
        finally:
            graph.compiler_fn = backend

    def forget() -> None:
        for code in _codes_seen():
            if id(code) not in met.codes:
                dynamo.eval_frame.reset_code(code)
        for code in [code for code in guard_failures() if code not in failures]:
            del guard_failures()[code]
        for code, reasons in failures.items():
            guard_failures()[code] = reasons

    failures = {code: list(reasons) for code, reasons in guard_failures().items()}
    with ExitStack() as stack:
        stack.callback(forget)
        for function in met.functions:
            stack.enter_context(_replaced(function, "__code__", _copy_of(function.__code__)))
        # This is where Dynamo learns which sizes vary.
        pgo = dynamo.pgo
        stack.enter_context(_replaced(pgo, "_CODE_STATE", copy.deepcopy(pgo._CODE_STATE)))
        stack.enter_context(_replaced(graph_class, "call_user_compiler", call_intermediary))
        yield


@contextmanager
def eager_random_numbers() -> Iterator[None]:
    """Inductor draws with torch's own kernels, and so draws what the eager pass does."""
    with importlib.import_module("torch._inductor.config").patch(fallback_random=True):
        yield


def example_value(node: torch.fx.Node) -> Any:
    """A stand-in for what this node of a captured graph gives, or None."""
    return node.meta.get("example_value")


def _codes_seen() -> list[CodeType]:
    references = sys.modules[COMPILER].convert_frame.input_codes.seen
    return [code for reference in references if (code := reference()) is not None]


def _copy_of(code: CodeType) -> CodeType:
    inner = (_copy_of(it) if isinstance(it, CodeType) else it for it in code.co_consts)
    return code.replace(co_consts=tuple(inner))


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
