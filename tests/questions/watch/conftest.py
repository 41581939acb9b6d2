import traceback

import pytest
import torch

from torchlens_nb.internals.torch_private import has_compiled_anything
from torchlens_nb.questions.watch.own_errors import OwnErrors


@pytest.fixture(autouse=True)
def nothing_compiled():
    """What an earlier test has compiled would make the checkups replays."""
    if has_compiled_anything():
        torch.compiler.reset()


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
