"""The README and the tour, which are all of the manual that every environment runs."""

import os

import pytest

from tests.project import test_manual as manual

pytestmark = pytest.mark.skipif(
    "COMPAT_ENVIRONMENT" not in os.environ, reason="`make test` runs the whole manual"
)


def test_the_readme(tmp_path):
    manual.test_code_blocks_run_and_print_what_is_shown(manual.ROOT / "README.md", tmp_path)


def test_the_tour(tmp_path):
    tour = manual.ROOT / "notebooks/tour.ipynb"
    manual.test_notebook_is_committed_clean_and_executes_offline(tour, tmp_path)
