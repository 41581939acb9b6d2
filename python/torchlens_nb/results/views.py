"""Read-only collections that make each handle when it is asked for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar, overload

from torchlens_nb.analysis.keys import IndexLookupError, no_such
from torchlens_nb.errors import KeyLookupError

T = TypeVar("T")
PREVIEW = 6


class Listing(Sequence[T]):
    """Records in order. A label works as an index too."""

    def __init__(self, count: int, make: Callable[[int], T], labelled: Callable[[str], T]) -> None:
        self._positions = range(count)
        self._make = make
        self._labelled = labelled

    @overload
    def __getitem__(self, key: int | str) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: int | str | slice) -> T | list[T]:
        if isinstance(key, str):
            return self._labelled(key)
        if isinstance(key, slice):
            return [self._make(position) for position in self._positions[key]]
        if not -len(self) <= key < len(self):
            raise IndexLookupError(f"there is no record {key}: there are {len(self):,}")
        return self._make(self._positions[key])

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[T]:
        return map(self._make, self._positions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"[{_preview([repr(record) for record in self[:PREVIEW]], len(self))}]"


class ByAddress(Mapping[str, T]):
    """Records by address. A tied or shared one is listed once and found under every address."""

    def __init__(
        self, what: str, listed: list[str], positions: dict[str, int], make: Callable[[int], T]
    ) -> None:
        self._what = what
        self._listed = listed
        self._positions = positions
        self._make = make

    def __getitem__(self, address: str) -> T:
        if address not in self._positions:
            raise KeyLookupError(no_such(self._what, address, list(self._positions)))
        return self._make(self._positions[address])

    def __contains__(self, address: object) -> bool:
        return address in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._positions)

    def __repr__(self) -> str:
        shown = [f"{address!r}: {self[address]!r}" for address in self._listed[:PREVIEW]]
        return f"{{{_preview(shown, len(self))}}}"


def _preview(shown: list[str], count: int) -> str:
    rest = [f"... shown {len(shown)} of {count:,}"] if len(shown) < count else []
    return ",\n ".join(shown + rest)
