"""The findings that are worked out from the history of a run whenever it is read."""

from torchlens_nb.records.findings import FindingRecord
from torchlens_nb.records.history import History
from torchlens_nb.rules.training.dying_units import dying_units
from torchlens_nb.rules.training.growing import growing


def history_findings(history: History) -> list[FindingRecord]:
    return [*growing(history), *dying_units(history)]
