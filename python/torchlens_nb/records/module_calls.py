"""Calls of modules, and the ways to name them: by address, pattern, class or number."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple

from torch import nn

from torchlens_nb.errors import UsageError
from torchlens_nb.records.schema import ModuleRecord

ModuleName = str | type[nn.Module]


class ModuleCall(NamedTuple):
    # More than one when the module is registered in several places.
    addresses: tuple[str, ...]
    # Which call of this module it is, from 1.
    number: int
    # A trace from a file has only the name of the class.
    kind: type | str
    # The addresses of all the model's modules, which say whether a name is exact or a pattern.
    all_addresses: set[str]


class ModuleTable:
    """Describes calls of the modules in a list, which may still be growing."""

    def __init__(
        self, modules: Sequence[ModuleRecord], class_of: Callable[[int], type | None]
    ) -> None:
        self._modules, self._class_of = modules, class_of
        self._addresses: set[str] = set()
        self._listed = 0

    def call(self, module: int, number: int) -> ModuleCall:
        for new in self._modules[self._listed :]:
            self._addresses.update((new.address, *new.aliases))
        self._listed = len(self._modules)
        record = self._modules[module]
        kind = self._class_of(module) or record.type
        return ModuleCall((record.address, *record.aliases), number, kind, self._addresses)


def call_test(name: object, *, or_below: bool = False) -> Callable[[ModuleCall], bool]:
    """Whether a call has that name. With `or_below`, an address also names those that extend it."""
    if isinstance(name, type) and issubclass(name, nn.Module):
        return lambda call: _is_of_class(call.kind, name)
    if not isinstance(name, str):
        raise UsageError(
            "a module is named by a string such as 'h.*.mlp', by its class, or by a list of "
            f"those, not by a {type(name).__name__}"
        )
    stem, colon, digits = name.rpartition(":")
    numbered = bool(colon) and digits.isdecimal()

    @cache
    def fits(address: str, wanted: str, exactly: bool) -> bool:
        parts, patterns = address.split("."), wanted.split(".")
        if or_below and wanted == name:
            del parts[len(patterns) :]
        if exactly or not address:
            return parts == patterns
        return len(parts) == len(patterns) and all(map(fnmatchcase, parts, patterns))

    def test(call: ModuleCall) -> bool:
        # A key of a ModuleDict may itself be "*", or end in ":2".
        wanted = stem if numbered and name not in call.all_addresses else name
        if wanted != name and call.number != int(digits):
            return False
        exactly = wanted in call.all_addresses
        return any(fits(address, wanted, exactly) for address in call.addresses)

    return test


def _is_of_class(kind: type | str, wanted: type) -> bool:
    if isinstance(kind, type):
        return issubclass(kind, wanted)
    return any(each.__name__ == kind for each in _with_subclasses(wanted))


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _with_subclasses(subclass)
