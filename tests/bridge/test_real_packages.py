"""Runs the tests that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run_pytest(name, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / name]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_with_torchlens_which_patches_torch():
    run_pytest("with_torchlens.py")


def test_with_the_oldest_treescope():
    folder = Path(sys.prefix, "treescope-0.1.10")
    assert folder.exists(), f"`make pytest` installs {folder}"
    run_pytest("test_treescope.py", PYTHONPATH=str(folder), EXPECTED_TREESCOPE="0.1.10")
