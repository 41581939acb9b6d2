"""Every rule that can give a finding, built in or a user's.

A built-in rule is one file in any folder under `rules/`, and is found without being listed. The
file's docstring gives the reason for the rule and for its thresholds:

    RULE = define("broadcast", "trace", "A column meets a row", "give both the same shape")

    @RULE.implement
    def broadcast(look: Inspection) -> Iterator[FindingRecord]: ...
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from torchlens_nb.errors import UsageError
from torchlens_nb.records.findings import FindingRecord

# A "trace" rule is applied by `survey.py`, and a "run" rule by the watcher. An "experiment" needs
# the model to run again, so the question that runs it makes the finding.
Kind = Literal["trace", "run", "experiment"]
C = TypeVar("C", bound=Callable[..., Any])


@dataclass(eq=False)
class Rule:
    """`text` and `advice` are sentences without a full stop. A finding may be more exact."""

    code: str
    kind: Kind
    text: str
    advice: str
    # Findings are shown in this order, from 0 to 100, which puts causes before their symptoms.
    order: int = 50
    reads_values: bool = False
    built_in: bool = True
    # A function or a class. Only the code that applies this kind of rule knows how to call it.
    check: Any = None

    def implement(self, check: C) -> C:
        self.check = check
        return check

    def finding(self, what: str = "", advice: str = "", **fields: Any) -> FindingRecord:
        """A finding with this rule's code and, unless others are given, its text and advice."""
        return FindingRecord(self.code, what or self.text, advice or self.advice, **fields)


_defined: dict[tuple[str, Kind], Rule] = {}


def define(
    code: str, kind: Kind, text: str, advice: str, *, order: int = 50, reads_values: bool = False
) -> Rule:
    """Add a built-in rule. One code may have a rule of each kind."""
    if (code, kind) in _defined:
        raise ValueError(f"the {kind} rule {code} is defined twice")
    rule = _defined[code, kind] = Rule(code, kind, text, advice, order, reads_values)
    return rule


def add_users(rule: Rule) -> None:
    """Add a user's rule, in place of an earlier one of theirs with the same code."""
    if any(other.code == rule.code and other.built_in for other in rules_of()):
        raise UsageError(f"{rule.code} is the code of a built-in rule; choose another")
    _defined[rule.code, rule.kind] = rule


def remove_users(rule: Rule) -> None:
    if _defined.get((rule.code, rule.kind)) is rule:
        del _defined[rule.code, rule.kind]


def rules_of(kind: Kind | None = None) -> list[Rule]:
    """The rules of one kind, or all, in the order in which their findings are shown."""
    _discover()
    chosen = (rule for rule in list(_defined.values()) if kind in (None, rule.kind))
    return sorted(chosen, key=lambda rule: (rule.order, rule.code))


def codes_of(kind: Kind | None = None) -> list[str]:
    return list(dict.fromkeys(rule.code for rule in rules_of(kind)))


@functools.cache
def _discover() -> None:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
