"""The findings that the user has asked not to hear of. They are left out when they are shown."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Protocol, Self

from torchlens_nb.analysis.keys import no_such
from torchlens_nb.errors import UsageError
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.rules.registry import codes_of


class Found(Protocol):
    """A `tl.Finding`, which is defined in a later layer."""

    record: FindingRecord


_in_force: list["silence"] = []


# As a card prints it: `linear_2_3 in head (model.py:12)`, with the label maybe as `log['...']`.
_KEY = re.compile(r"^[\w.\[\]]*\[['\"](.+?)['\"]\]")
_AT_OP = re.compile(r"(\S+)(?: in \S+)?(?: \((.+)\))?")


class silence:
    """Leave these findings, or all with these codes, out of every trace and run, from now on.

    As a context manager it lasts for the block, and otherwise until `undo()` or `silence.clear()`.
    `place` narrows a code to where a card says that it is: that whole text, its op or its line.
    `module` narrows it to an address or a pattern such as "blocks.*.mlp". Each takes the other too.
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
        where = place or module or ""
        self._targets = [_target(each, _KEY.sub(r"\1", where.strip())) for each in what]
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
        raise UsageError(f"{no_such('finding code', what, known)} A place is given as place=.")
    return what, where


def _is_at(finding: FindingRecord, where: str) -> bool:
    parts = _AT_OP.fullmatch(finding.place)
    if where in (
        "",
        finding.place,
        finding.place.partition(" (")[0],
        *(parts.groups() if parts else ()),
    ):
        return True

    def is_inside(address: str) -> bool:
        return fnmatchcase(address, where) or fnmatchcase(address, f"{where}.*")

    return is_inside(finding.module) or (
        bool(finding.params) and all(map(is_inside, finding.params))
    )


def is_silenced(finding: FindingRecord) -> bool:
    return any(each.covers(finding) for each in _in_force)


def split_silenced(
    findings: Iterable[FindingRecord],
) -> tuple[list[FindingRecord], list[FindingRecord]]:
    """The findings to show, and those that are silenced."""
    parts: tuple[list[FindingRecord], list[FindingRecord]] = ([], [])
    for finding in findings:
        parts[is_silenced(finding)].append(finding)
    return parts
