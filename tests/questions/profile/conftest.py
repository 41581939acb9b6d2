import pytest


@pytest.fixture(autouse=True)
def _fewest_rounds(monkeypatch):
    monkeypatch.setattr("torchlens_nb.questions.profile.measure.PATIENCE_SECONDS", 0)
