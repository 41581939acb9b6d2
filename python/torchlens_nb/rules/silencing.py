"""The findings that the user has asked not to hear of. They are left out when they are shown."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Self

from torchlens_nb.analysis.keys import no_such
from torchlens_nb.errors import UsageError
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.rules.registry import codes_of
from torchlens_nb.rules.rules import LEAK_CODES, RUN_CODES

_in_force: list["silence"] = []


class silence:
    """Leave findings with these codes out of every trace and run, from now on.

    As a context manager it lasts for the block. With `module`, an address or a pattern such as
    "blocks.*.mlp", only findings in those modules are left out. Cards say what was silenced.
    """

    def __init__(self, *codes: str, module: str | None = None) -> None:
        known = list(dict.fromkeys([*codes_of(), *LEAK_CODES, *RUN_CODES]))
        for code in codes:
            if code not in known:
                raise UsageError(no_such("finding code", code, known))
        if not isinstance(module, str | None):
            raise UsageError(f"module is an address or a pattern, not a {type(module).__name__}")
        self.codes, self.module = codes, module
        _in_force.append(self)

    def undo(self) -> None:
        if self in _in_force:
            _in_force.remove(self)

    def covers(self, finding: FindingRecord) -> bool:
        patterns = (self.module, f"{self.module}.*") if self.module else ("*",)
        return finding.code in self.codes and any(fnmatchcase(finding.module, p) for p in patterns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<silenced: {', '.join(self.codes)}{f' in {self.module}' if self.module else ''}>"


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
