"""Tab completion for `%torchlens`, through the hook that every IPython from 7 on has."""

from types import SimpleNamespace
from typing import Any

from IPython.core.error import TryNext

from torchlens_nb.explorer.names import variables
from torchlens_nb.results.base import Result
from torchlens_nb.results.trace import Trace

COMMANDS = ("explore", "report", "status", "treescope")
SWITCHES = ("on", "off", "status")
REPORT_FLAGS = ("--arrays", "--graph", "--output", "--share-safe")


def complete(shell: Any, event: SimpleNamespace) -> list[str]:
    typed = event.symbol
    options: list[str] = []
    match event.text_until_cursor.removesuffix(typed).split():
        case ["%torchlens"]:
            options += COMMANDS
        case ["%torchlens", "treescope"]:
            options += SWITCHES
        case ["%torchlens", "report", *_] if typed.startswith("-"):
            options += REPORT_FLAGS
        case ["%torchlens", "explore" | "report" as command]:
            kind = Trace if command == "explore" else Result
            options += [name for name, it in variables(shell.user_ns) if issubclass(type(it), kind)]
    if found := [word for word in options if word.startswith(typed)]:
        return sorted(found)
    raise TryNext
