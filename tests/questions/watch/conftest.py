import traceback

import pytest

from torchlens_nb.questions.watch.own_errors import OwnErrors


@pytest.fixture(autouse=True)
def own_errors(monkeypatch):
    """A fault of the watcher becomes a notice, which would let a test pass that should not."""
    seen, note = [], OwnErrors.note

    def noted(self, error, *more):
        seen.append("".join(traceback.format_exception(error)))
        note(self, error, *more)

    monkeypatch.setattr(OwnErrors, "note", noted)
    yield seen
    assert not seen, seen[0]
