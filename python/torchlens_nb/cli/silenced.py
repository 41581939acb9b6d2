"""The flag `--silence`, whose codes may be of rules that the user's code has yet to define."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torchlens_nb.analysis.keys import no_such
from torchlens_nb.errors import UsageError
from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.results.finding import Finding
from torchlens_nb.rules.registry import codes_of
from torchlens_nb.rules.silencing import silence


def silenced(codes: Sequence[str]) -> AbstractContextManager[object]:
    """A finding without a place stands for all with its code, and is taken on trust."""
    findings = [Finding(FindingRecord(code, "", "")) for code in codes]
    return silence(*findings) if codes else nullcontext()


def check_codes(codes: Sequence[str], results: Sequence[Any]) -> None:
    """For when the user's code has run. A file may hold findings of rules that are not defined."""
    for code in set(codes) - set(known := codes_of()):
        found = (result.findings for result in results if hasattr(result, "findings"))
        if not any(it.code == code for each in found for it in each.silenced):
            raise UsageError(f"--silence: {no_such('finding code', code, known)}")
