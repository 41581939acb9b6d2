"""What we learn from CPython's collector and bytecode, which each of its releases may change."""

import dis
import gc
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")


def with_subclasses(kind: type[T]) -> list[type[T]]:
    kinds = [kind]
    for each in kinds:
        kinds += type.__subclasses__(each)
    return kinds


def living(kind: type[T]) -> list[T]:
    """Every instance in the process. Nothing lists the models or optimizers that exist."""
    wanted = set(with_subclasses(kind))
    return [it for it in gc.get_objects() if type(it) in wanted]


def living_models() -> list[nn.Module]:
    """The modules in the process that are no part of another."""
    # A module whose constructor has raised may not have its children yet.
    modules = [it for it in living(nn.Module) if "_modules" in vars(it)]
    parts = {id(child) for module in modules for child in module.children()}
    return [it for it in modules if id(it) not in parts]


def forget_unreachable() -> None:
    """Until the collector runs, `living` also finds what only a cycle keeps."""
    gc.collect()


def held_by(holder: object) -> list[Any]:
    """What an object refers to, also where it is written in C and has no attributes."""
    return gc.get_referents(holder)


def position_in_source(frame: FrameType) -> tuple[int | None, ...]:
    """The first and last line, and the first and last column, of what the frame is running."""
    return _position(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(islice(code.co_positions(), offset // 2, None))


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that the code and the code inside it use, and all of their names."""
    used = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            more_used, more_names = names_in(inner)
            used |= more_used
            names |= more_names
    return frozenset(used), frozenset(names)
