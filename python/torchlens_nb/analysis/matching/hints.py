"""`modules={"h.*": "layers.*"}`: which modules of `before` are which of `after`.

A pattern matches whole parts of an address, anywhere in it. Each `*` is one part, and has to be the
same part on both sides.
"""

import re
from collections.abc import Iterator, Mapping

from torchlens_nb.analysis.matching.align import Pair, equally_often
from torchlens_nb.analysis.matching.side import Side
from torchlens_nb.errors import UsageError

_EXAMPLES = 4


class Hints:
    def __init__(self, modules: Mapping[str, str], before: Side, after: Side) -> None:
        if not isinstance(modules, Mapping) or not all(
            isinstance(pattern, str) and pattern for pair in modules.items() for pattern in pair
        ):
            example = '{"h.*": "layers.*"}'
            raise UsageError(f"modules must map addresses, as in {example}, not {modules!r}")
        self.sides = before, after
        # For each hint and each side, how each module's address matched it.
        self.found: list[list[list[re.Match[str] | None]]] = []
        for old, new in modules.items():
            if old.count("*") != new.count("*"):
                raise UsageError(f"modules: {old!r} and {new!r} must have as many * as each other")
            self.found.append([_search(old, before, "before"), _search(new, after, "after")])

    def allow(self, a: int, b: int) -> bool:
        """Whether two ops may be counterparts: no hint puts them in different modules."""
        before, after = self.sides
        old, new = before.calls[before.ops[a].call].module, after.calls[after.ops[b].call].module
        pairs = ((was[old], now[new]) for was, now in self.found)
        return all(x.groups() == y.groups() for x, y in pairs if x and y)

    def calls(self) -> Iterator[Pair]:
        """The calls of `before` and `after` that a hint names."""
        for found in self.found:
            old, new = (
                {
                    index: match.groups()
                    for index, call in enumerate(side.calls)
                    if (match := matches[call.module]) and match.end() == len(match.string)
                }
                for side, matches in zip(self.sides, found, strict=True)
            )
            was, now = [*old], [*new]
            yield from ((was[i], now[j]) for i, j in equally_often(old.values(), new.values()))


def _search(pattern: str, side: Side, name: str) -> list[re.Match[str] | None]:
    parts = "([^.]+)".join(map(re.escape, pattern.split("*")))
    search = re.compile(rf"(?<![^.]){parts}(?![^.])").search
    addresses = [module.address for module in side.recording.document.modules]
    if not any(found := [*map(search, addresses)]):
        some = ", ".join(addresses[1 : _EXAMPLES + 1]) or "none"
        raise UsageError(f"modules: no module of {name} matches {pattern!r}; its first are {some}")
    return found
