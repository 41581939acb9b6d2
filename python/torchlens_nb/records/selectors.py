"""Selectors pick ops by what is known of them during capture, so one serves before and after."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch

from torchlens_nb.records.errors import UsageError
from torchlens_nb.records.recording import Recording
from torchlens_nb.records.schema import OpRecord, Shape


@dataclass(frozen=True, slots=True)
class Site:
    """What a selector sees of an op, and what `where` passes to its function."""

    func_name: str
    module: str
    shape: Shape | None
    dtype: torch.dtype | None
    # With its pass number even when it has only one pass, which capture cannot know yet.
    label: str
    # The addresses of the modules that were running, and of those that returned this value.
    inside: frozenset[str]
    output_of: frozenset[str]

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
    # Whether it asks for, or rules out, module outputs. Those are known only when a module returns.
    wants_outputs: bool = False
    shuns_outputs: bool = False

    def __and__(self, other: "Selector") -> "Selector":
        return self._join("&", other, lambda site: self.matches(site) and other.matches(site))

    def __or__(self, other: "Selector") -> "Selector":
        return self._join("|", other, lambda site: self.matches(site) or other.matches(site))

    def __invert__(self) -> "Selector":
        return Selector(
            lambda site: not self.matches(site),
            f"~{self.text}",
            self.shuns_outputs,
            self.wants_outputs,
        )

    def __bool__(self) -> bool:
        raise UsageError("combine selectors with &, | and ~, not with and, or and not")

    def __repr__(self) -> str:
        return self.text

    def _join(self, sign: str, other: "Selector", matches: Callable[[Site], bool]) -> "Selector":
        if not isinstance(other, Selector):
            raise UsageError(f"{sign} joins two selectors, not a {type(other).__name__}")
        return Selector(
            matches,
            f"({self.text} {sign} {other.text})",
            self.wants_outputs or other.wants_outputs,
            self.shuns_outputs or other.shuns_outputs,
        )


def _named(
    kind: str, name: str, matches: Callable[[Site], bool], outputs: bool = False
) -> Selector:
    if not isinstance(name, str):
        raise UsageError(f"tl.{kind} takes a string, not a {type(name).__name__}")
    return Selector(matches, f"{kind}({name!r})", outputs)


def func(name: str) -> Selector:
    """The ops with this `func_name`."""
    return _named("func", name, lambda site: site.func_name == name)


def module(address: str) -> Selector:
    """The outputs of the module at this address."""
    return _named("module", address, lambda site: address in site.output_of, outputs=True)


def in_module(address: str) -> Selector:
    """Every op that ran inside the module at this address, or inside one below that address."""
    below = f"{address}."
    return _named(
        "in_module",
        address,
        lambda site: address in site.inside or any(name.startswith(below) for name in site.inside),
    )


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


def site_of(op: OpRecord, address: str, inside: frozenset[str], output_of: frozenset[str]) -> Site:
    full_label = op.label if ":" in op.label else f"{op.label}:1"
    dtype = getattr(torch, op.dtype, None)
    return Site(op.func, address, op.shape, dtype, full_label, inside, output_of)


def select(recording: Recording, selector: Selector) -> list[int]:
    """The ops of a finished capture that match, in execution order."""
    if not isinstance(selector, Selector):
        raise UsageError(f"expected a selector such as tl.func('relu'), not {selector!r}")
    document = recording.document
    inside: list[frozenset[str]] = []
    output_of: dict[int, frozenset[str]] = {}
    nothing: frozenset[str] = frozenset()
    for call in document.calls:
        record = document.modules[call.module]
        names = frozenset((record.address, *record.aliases))
        inside.append(names if call.parent is None else names | inside[call.parent])
        for index in call.outputs:
            output_of[index] = names | output_of.get(index, nothing)
    return [
        op.index
        for op in document.ops
        if selector.matches(
            site_of(
                op,
                recording.module_of(op).address,
                inside[op.call],
                output_of.get(op.index, nothing),
            )
        )
    ]
