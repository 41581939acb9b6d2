"""Selectors pick ops by what is known of them during capture, so one serves before and after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NoReturn

import torch

from torchlens_nb.errors import UsageError
from torchlens_nb.records.module_calls import ModuleCall, ModuleName, ModuleTable, call_test
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import CallRecord, OpRecord, Shape


@dataclass(frozen=True, slots=True)
class Site:
    """What a selector sees of an op, and what `where` passes to its function."""

    func_name: str
    module: str
    shape: Shape | None
    dtype: torch.dtype | None
    # With its pass number even when it has only one pass, which capture cannot know yet.
    label: str
    # The module calls that were running, that returned this value, and that were given it first.
    inside: tuple[ModuleCall, ...]
    output_of: tuple[ModuleCall, ...]
    input_of: tuple[ModuleCall, ...]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"tl.where sees an op's func_name, module, shape and dtype, not {name!r}; "
            "for the rest, filter log.ops"
        )


@dataclass(frozen=True, repr=False)
class Selector:
    """A test on ops. Combine with `&`, `|` and `~`."""

    matches: Callable[[Site], bool]
    text: str
    # Whether it asks for, or rules out, a module's output or input. That a value is one is known
    # only after the op that made it.
    wants_outputs: bool = False
    shuns_outputs: bool = False
    wants_inputs: bool = False
    shuns_inputs: bool = False
    # Whether it looks at the op itself, and whether it can match what is no module's output or
    # input. When neither holds, module hooks are enough to apply it.
    reads_ops: bool = True
    matches_inside: bool = True

    def __and__(self, other: "Selectable") -> "Selector":
        return self._join("&", as_selector(other))

    def __or__(self, other: "Selectable") -> "Selector":
        return self._join("|", as_selector(other))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Selector":
        return Selector(
            lambda site: not self.matches(site),
            f"~{self.text}",
            self.shuns_outputs,
            self.wants_outputs,
            self.shuns_inputs,
            self.wants_inputs,
            self.reads_ops,
        )

    def __bool__(self) -> bool:
        raise UsageError("combine selectors with &, | and ~, not with and, or and not")

    def __repr__(self) -> str:
        return self.text

    def _join(self, sign: str, other: "Selector") -> "Selector":
        join = all if sign == "&" else any
        return Selector(
            lambda site: join(each.matches(site) for each in (self, other)),
            f"({self.text} {sign} {other.text})",
            self.wants_outputs or other.wants_outputs,
            self.shuns_outputs or other.shuns_outputs,
            self.wants_inputs or other.wants_inputs,
            self.shuns_inputs or other.shuns_inputs,
            self.reads_ops or other.reads_ops,
            join((self.matches_inside, other.matches_inside)),
        )


ModuleNames = ModuleName | Sequence[ModuleName]
# A list stands for the outputs of the modules that it names.
Selectable = Selector | Sequence[ModuleName]


def as_selector(given: object) -> Selector:
    if isinstance(given, Selector):
        return given
    if not isinstance(given, list | tuple):
        raise UsageError(
            f"expected a selector such as tl.module('fc'), or a list of addresses, not {given!r}"
        )
    if any(isinstance(item, Selector) for item in given):
        return reduce(or_, (item if isinstance(item, Selector) else module(item) for item in given))
    return module(given)


def _named(kind: str, name: str, matches: Callable[[Site], bool]) -> Selector:
    if not isinstance(name, str):
        raise UsageError(f"tl.{kind} takes a string, not a {type(name).__name__}")
    return Selector(matches, f"{kind}({name!r})")


def _of_modules(
    kind: str, given: ModuleNames, calls_of: Callable[[Site], tuple[ModuleCall, ...]]
) -> Selector:
    names = list(given) if isinstance(given, list | tuple) else [given]
    tests = [call_test(name, or_below=kind == "in_module") for name in names]
    text = " | ".join(f"{kind}({getattr(name, '__name__', None) or repr(name)})" for name in names)
    return Selector(
        lambda site: any(test(call) for call in calls_of(site) for test in tests),
        text if len(names) == 1 else f"({text or f'{kind}([])'})",
        wants_outputs=kind == "module",
        wants_inputs=kind == "module_input",
        reads_ops=False,
        matches_inside=kind == "in_module",
    )


def func(name: str) -> Selector:
    """The ops with this `func_name`."""
    return _named("func", name, lambda site: site.func_name == name)


def module(address: ModuleNames) -> Selector:
    """The outputs of a module: by address, as "h.*.mlp", one call as "h.6:3", by class, or a list.

    A `*` stays within one part of an address. A name that is some module's address is no pattern.
    """
    return _of_modules("module", address, lambda site: site.output_of)


def module_input(address: ModuleNames) -> Selector:
    """The first tensor that a module is given. An intervention changes it for that module alone."""
    return _of_modules("module_input", address, lambda site: site.input_of)


def in_module(address: ModuleNames) -> Selector:
    """Every op that ran inside the module at this address, or inside one below that address."""
    return _of_modules("in_module", address, lambda site: site.inside)


def label(name: str) -> Selector:
    """The op with this full or short label; every pass, unless one is named."""

    def matches(site: Site) -> bool:
        layer, _, number = site.label.partition(":")
        short = layer.rpartition("_")[0]
        return name in (site.label, layer, short, f"{short}:{number}")

    return _named("label", name, matches)


def where(predicate: Callable[[Site], object]) -> Selector:
    """The ops for which `predicate(op)` is true, given `func_name`, `module`, `shape`, `dtype`."""
    if not callable(predicate):
        raise UsageError(f"tl.where takes a function, not a {type(predicate).__name__}")
    name = getattr(predicate, "__name__", "function")
    return Selector(lambda site: bool(predicate(site)), f"where({name})")


class Sites:
    """Makes the `Site` of each op of a capture, which may still be running."""

    def __init__(self, modules: ModuleTable, calls: Sequence[CallRecord]) -> None:
        self.modules = modules
        self._calls = calls
        self._inside: list[tuple[ModuleCall, ...]] = []
        self._output_of: dict[int, tuple[ModuleCall, ...]] = {}
        self._input_of: dict[int, tuple[ModuleCall, ...]] = {}

    def inside(self, call: int) -> tuple[ModuleCall, ...]:
        """The calls around this one, and then itself."""
        for new in self._calls[len(self._inside) : call + 1]:
            around = () if new.parent is None else self._inside[new.parent]
            self._inside.append((*around, self.modules.call(new.module, new.number)))
        return self._inside[call]

    def mark_output(self, op: int, call: ModuleCall) -> None:
        self._output_of[op] = (*self._output_of.get(op, ()), call)

    def mark_input(self, op: int, call: ModuleCall) -> None:
        self._input_of[op] = (*self._input_of.get(op, ()), call)

    def of(self, op: OpRecord, input_of: tuple[ModuleCall, ...] | None = None) -> Site:
        inside = self.inside(op.call)
        return Site(
            op.func,
            inside[-1].addresses[0],
            op.shape,
            getattr(torch, op.dtype, None),
            op.label if ":" in op.label else f"{op.label}:1",
            inside,
            self._output_of.get(op.index, ()),
            self._input_of.get(op.index, ()) if input_of is None else input_of,
        )


def select(recording: Recording, selector: Selectable) -> list[int]:
    """The ops of a finished capture that match, in execution order."""
    matches = as_selector(selector).matches
    document = recording.document
    sites = Sites(ModuleTable(document.modules, recording.module_classes.get), document.calls)
    for index, call in enumerate(document.calls):
        for op in call.outputs:
            sites.mark_output(op, sites.inside(index)[-1])
        if call.inputs:
            sites.mark_input(call.inputs[0], sites.inside(index)[-1])
    return [op.index for op in document.ops if matches(sites.of(op))]
