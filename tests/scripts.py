"""Runs a script in a process of its own, without the seconds that importing torch takes.

Each is forked from one process that has imported torch, and nothing of ours.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

TIMEOUT_S = 300
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch"])


def run_script(path, cwd, fork=True, **variables):
    """What `python path` prints. It must succeed."""
    with tempfile.NamedTemporaryFile() as sink:
        if fork:
            process = FORKS.Process(target=_main, args=(str(path), cwd, variables, sink.name))
            process.start()
            process.join(TIMEOUT_S)
            process.kill()
            status = process.exitcode
        else:
            options = {"cwd": cwd, "env": os.environ | variables, "stdout": sink, "stderr": sink}
            status = subprocess.call([sys.executable, path], timeout=TIMEOUT_S, **options)
        printed = Path(sink.name).read_text(encoding="utf-8")
    assert status == 0, printed
    return printed


def _main(path, cwd, variables, output):
    with open(output, "wb") as sink:
        os.dup2(sink.fileno(), 1)
        os.dup2(sink.fileno(), 2)
    os.chdir(cwd)
    os.environ.update(variables)
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")
