"""The findings that the user has asked not to hear of. They are left out when they are shown."""

import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Protocol, Self

from torchlens_nb.analysis.keys import no_such
from torchlens_nb.errors import UsageError
from torchlens_nb.internals.interpreter import forget_unreachable, living, living_models
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.run import RunState
from torchlens_nb.records.schema import Document
from torchlens_nb.rules.registry import codes_of


class Found(Protocol):
    """A `tl.Finding`, which is defined in a later layer."""

    record: FindingRecord


_in_force: list["silence"] = []
# The places of the findings shown so far. Their cards stay on screen after their traces are gone.
_shown_places: set[str] = set()


# As a card prints it: `linear_2_3 in head (model.py:12)`, with the label maybe as `log['...']`.
_KEY = re.compile(r"^[\w.\[\]]*\[['\"](.+?)['\"]\]")
_AT_OP = re.compile(r"(\S+)(?: in \S+)?(?: \((.+)\))?")
_LINE = re.compile(r"([^\s(]+):(\d+)\)?$")


class silence:
    """Leave these findings, or all with these codes, out of every trace and run, from now on.

    As a context manager it lasts for the block, and otherwise until `undo()` or `silence.clear()`.
    `place` narrows a code to where a card says that it is: that whole text, its op or its line.
    `module` narrows it to an address or a pattern such as "blocks.*.mlp". Each takes the other too.
    Once a model has been traced or watched, a module or a place that is nowhere is refused.
    """

    def __init__(
        self, *what: str | Found, module: str | None = None, place: str | None = None
    ) -> None:
        if not what:
            raise UsageError(
                "tl.silence takes findings or their codes; tl.silence.clear() ends all"
            )
        for where in (module, place):
            if where is not None and not isinstance(where, str):
                raise UsageError(f"a module or a place is text, not a {type(where).__name__}")
        if place is not None and (module is not None or not place.strip()):
            raise UsageError("place is what a card prints after `where`, and is given alone")
        where = _KEY.sub(r"\1", (place or module or "").strip())
        self._targets = [_target(each, where) for each in what]
        if where:
            _refuse_unknown("place" if place else "module", where)
        _in_force.append(self)

    def undo(self) -> None:
        if self in _in_force:
            _in_force.remove(self)

    @staticmethod
    def clear() -> None:
        """End every silence."""
        _in_force.clear()

    def covers(self, finding: FindingRecord) -> bool:
        return any(code == finding.code and _is_at(finding, at) for code, at in self._targets)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        targets = (f"{code} at {where}" if where else code for code, where in self._targets)
        return f"<silenced: {', '.join(targets)}>"


def _target(what: str | Found, where: str) -> tuple[str, str]:
    if isinstance(record := getattr(what, "record", None), FindingRecord):
        return record.code, where or record.place
    if not isinstance(what, str):
        raise UsageError(f"tl.silence takes a finding or a code, not a {type(what).__name__}")
    if what not in (known := codes_of()):
        raise UsageError(f"{no_such('finding code', what, known)}. A place is given as place=.")
    return what, where


def _spellings(place: str) -> list[str]:
    parts = _AT_OP.fullmatch(place)
    return [place, place.partition(" (")[0], *filter(None, parts.groups() if parts else ())]


def _is_inside(address: str, pattern: str) -> bool:
    return fnmatchcase(address, pattern) or fnmatchcase(address, f"{pattern}.*")


def _is_at(finding: FindingRecord, where: str) -> bool:
    if not where or where in _spellings(finding.place) or _is_inside(finding.module, where):
        return True
    return bool(finding.params) and all(_is_inside(it, where) for it in finding.params)


def _refuse_unknown(kind: str, where: str) -> None:
    """Before anything has been traced or watched, as at the top of a script, all may yet come."""
    if where in _shown_places or _is_line_of_loaded_code(where):
        return
    names = {*_recorded_names(), *_addresses_in_models()}
    if where in names or any(_is_inside(name, where) for name in names):
        return
    forget_unreachable()
    if any(_recorded_names()):
        raise UsageError(
            f"{no_such(kind, where, sorted(filter(None, names)))}. "
            "If its model is not built yet, silence it once it is."
        )


def _recorded_names() -> Iterator[str]:
    for document in living(Document):
        yield from (it.address for it in document.modules)
        yield from (it.address for it in document.params)
        yield from (op.label for op in document.ops)
        yield from {op.source.brief for op in document.ops if op.source}
    for run in living(RunState):
        yield from run.history.layers


def _addresses_in_models() -> Iterator[str]:
    for model in living_models():
        for address, _ in (*model.named_modules(), *model.named_parameters()):
            # In the trace of a function, an address starts with the class of its model.
            yield from (address, f"{type(model).__name__}.{address}")


def _is_line_of_loaded_code(where: str) -> bool:
    """Such a line may run later in the script, although no trace has it yet."""
    if not (line := _LINE.search(where)):
        return False
    files = (getattr(it, "__dict__", {}).get("__file__") for it in list(sys.modules.values()))
    return any(
        PurePath(file).name == line[1] and linecache.getline(file, int(line[2]))
        for file in files
        if isinstance(file, str)
    )


def is_silenced(finding: FindingRecord) -> bool:
    _shown_places.update(_spellings(finding.place))
    return any(each.covers(finding) for each in _in_force)


def split_silenced(
    findings: Iterable[FindingRecord],
) -> tuple[list[FindingRecord], list[FindingRecord]]:
    """The findings to show, and those that are silenced."""
    parts: tuple[list[FindingRecord], list[FindingRecord]] = ([], [])
    for finding in findings:
        parts[is_silenced(finding)].append(finding)
    return parts
