"""What the commands check of their output files before they do any work, and their messages."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchlens_nb.errors import UsageError


def check_outputs(outputs: Sequence[str | None], targets: Sequence[str]) -> None:
    taken = {Path(name).resolve() for t in targets for name in (t, t.rpartition(":")[0] or t)}
    for output in filter(None, outputs):
        path = Path(output).expanduser().resolve()
        if path in taken:
            raise UsageError(f"{output} is named twice and would be overwritten")
        taken.add(path)
        folder = next(parent for parent in (*path.parents, path) if parent.exists())
        if path.is_dir():
            raise UsageError(f"cannot write {output}: it is a directory")
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"cannot write {output}: {folder} is no folder that can be written")


def say(text: str) -> None:
    # A script that has closed stderr keeps its own exit status.
    with suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)
