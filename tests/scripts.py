"""Runs a script in a process of its own, without the seconds that importing torch takes.

Each is forked from one process that has imported torch, and nothing of ours.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

TIMEOUT_S = 300
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch"])


def run_script(path, cwd, **variables):
    """What `python path` prints. It must succeed."""
    with tempfile.NamedTemporaryFile() as sink:
        process = FORKS.Process(target=_main, args=(str(path), cwd, variables, sink.name))
        process.start()
        process.join(TIMEOUT_S)
        process.kill()
        printed = Path(sink.name).read_text(encoding="utf-8")
    assert process.exitcode == 0, printed
    return printed


def _main(path, cwd, variables, output):
    with open(output, "wb") as sink:
        os.dup2(sink.fileno(), 1)
        os.dup2(sink.fileno(), 2)
    os.chdir(cwd)
    os.environ.update(variables)
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")
