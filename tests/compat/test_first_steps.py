"""Every environment runs the tour. `test_notebook.py` has the README's example."""

import os

import pytest

from tests.project import test_manual as manual

pytestmark = pytest.mark.skipif(
    "COMPAT_ENVIRONMENT" not in os.environ, reason="`make test` runs the whole manual"
)


def test_the_tour(tmp_path, forked, monkeypatch):
    tour = manual.ROOT / "notebooks/tour.ipynb"
    manual.test_notebook_is_committed_clean_and_executes_offline(
        tour, tmp_path, forked, monkeypatch
    )
