"""Says which child module of one call is which of another.

A name identifies a module. A position in a container does not, because it shifts when a module is
inserted, deleted or moved. It is trusted only while nothing shows such an edit.
"""

from collections.abc import Hashable
from typing import NamedTuple

from torchlens_nb.analysis.matching.align import Gap, grouped, nearest
from torchlens_nb.analysis.matching.side import Side, stem

# With fewer cells than this, two unrelated weights may well be near each other.
_MIN_CELLS = 8


class Identities(NamedTuple):
    # For each side, by name: a token that only the same module has on the other side. Modules that
    # can be told only by their order have none.
    tokens: tuple[dict[str, Hashable], dict[str, Hashable]]
    # Whether every position still holds what it held.
    steady: bool
    # For each side, the modules in containers whose weights show that the other side lacks them.
    strangers: tuple[set[str], set[str]]


def identify(sides: tuple[Side, Side], items: Gap, use_weights: bool) -> Identities:
    old, new = (
        {side.name(~item): ~item for item in reversed(row) if item < 0}
        for side, row in zip(sides, items, strict=True)
    )
    twins, strangers = _by_weights(sides, (old, new)) if use_weights else ({}, (set(), set()))
    moved = {name for pair in twins.items() if pair[0] != pair[1] for name in pair}
    positions = {name for name in (*old, *new) if stem(name) != name}
    steady = moved.isdisjoint(positions) and _in_place(sides, (old, new), positions)
    # With one seed, a new layer gets the weights that a later one had, so names outrank weights.
    # Only when the names are all the same may the modules have been exchanged.
    exchanged = moved - positions if old.keys() == new.keys() else set()
    tokens: tuple[dict[str, Hashable], dict[str, Hashable]] = {}, {}
    for s, own_twins in enumerate(({a: a for a in twins}, {b: a for a, b in twins.items()})):
        for name in (old, new)[s]:
            if name in exchanged or (name in positions and name in strangers[s]):
                tokens[s][name] = s, name
            elif name not in positions or steady:
                tokens[s][name] = name
            elif name in own_twins:
                tokens[s][name] = own_twins[name]
    return Identities(tokens, steady, (strangers[0] & positions, strangers[1] & positions))


def _in_place(
    sides: tuple[Side, Side], calls: tuple[dict[str, int], dict[str, int]], positions: set[str]
) -> bool:
    """Whether the containers hold the same classes, and no module does what another one did."""
    old, new = (
        {name.rpartition(".")[0]: side.container(own[name]) for name in positions & own.keys()}
        for side, own in zip(sides, calls, strict=True)
    )
    if old != new:
        return False
    contents = [
        [side.contents(own[name]) for side, own in zip(sides, calls, strict=True)]
        for name in positions & calls[0].keys() & calls[1].keys()
    ]
    changed = [(was, now) for was, now in contents if was != now]
    return {was for was, _ in changed}.isdisjoint(now for _, now in changed)


def _by_weights(
    sides: tuple[Side, Side], calls: tuple[dict[str, int], dict[str, int]]
) -> tuple[dict[str, str], tuple[set[str], set[str]]]:
    """The new name of each module whose weights, or nearly those, only one new module has.

    Also those modules of each side whose weights the other lacks, though it has their neighbours'.
    """

    def row(s: int, name: str) -> Hashable:
        side, call = sides[s], calls[s][name]
        shapes = [side.params[param].shape for param in side.weights_of(call)]
        family = stem(name) if stem(name) != name else ""
        return (family, side.module(call).type, *shapes) if shapes else None

    twins: dict[str, str] = {}
    strangers: tuple[set[str], set[str]] = set(), set()
    for names in grouped(([*calls[0]], [*calls[1]]), row):
        if not all(names) or names[0] == names[1] == names[0][:1]:
            continue
        old, new = ([sides[s].weight_cells(calls[s][name]) for name in names[s]] for s in (0, 1))
        places = grouped((old, new), lambda _, cells: cells or None)
        alone = {was[0] for was, now in places if len(was) == len(now) == 1}
        at = {cells: j for j, cells in enumerate(new)}
        pairs = {i: at[cells] for i, cells in enumerate(old) if cells in alone}
        if len(pairs) < min(len(old), len(new)) and len(old[0]) >= _MIN_CELLS:
            pairs |= dict(nearest(old, new))
        twins.update((names[0][i], names[1][j]) for i, j in pairs.items())
        common = {*old} & {*new}
        for s, (cells, paired) in enumerate(((old, {*pairs}), (new, {*pairs.values()}))):
            rest = (i for i in range(len(cells)) if i not in paired and cells[i] not in common)
            strangers[s].update(names[s][i] for i in rest if pairs)
    return twins, strangers
