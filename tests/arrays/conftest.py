import pytest

from torchlens_nb.arrays import cells


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes small tensors span many chunks, as large ones do."""
    monkeypatch.setattr(cells, "CHUNK", 28)
