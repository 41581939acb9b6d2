"""Keeps IPython's output history from holding on to traces that the user has replaced.

`Out` keeps the result of every cell, so running `log = tl.trace(...)` and `log` ten times would
keep ten sets of activations, however weakly the explorers hold them.
"""

from typing import NamedTuple

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from torchlens_nb.explorer.names import name_of
from torchlens_nb.results.base import Handle
from torchlens_nb.results.trace import Trace

# The places, apart from Out[n] and _n, where IPython keeps recent results.
RECENT = ("_", "__", "___")


class _Output(NamedTuple):
    cell: str | None
    had_name: bool


class OutputHistory:
    """The entries of `Out` that hold a trace, by number."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self.entries: dict[int, _Output] = {}

    def after_cell(self, result: ExecutionResult) -> None:
        """Forgets a trace once it has lost its name or, if it had none, its cell has run again."""
        namespace = self.shell.user_ns
        outputs = namespace.get("_oh", {})
        cell = result.info and (result.info.cell_id or result.info.raw_cell)
        for number in list(outputs):
            if (trace := _trace_of(outputs[number])) is None:
                continue
            has_name = name_of(namespace, trace) is not None
            if (shown := self.entries.get(number)) is None:
                # An entry from before the extension was loaded belongs to some other cell.
                self.entries[number] = _Output(
                    cell if outputs[number] is result.result else None, has_name
                )
            elif not has_name and (shown.had_name or shown.cell == cell):
                del self.entries[number]
                self._forget(number, outputs.pop(number))

    def _forget(self, number: int, value: object) -> None:
        for namespace in (self.shell.user_ns, self.shell.user_ns_hidden):
            if namespace.get(f"_{number}") is value:
                del namespace[f"_{number}"]
        # All three must agree, or IPython takes the name for the user's and stops updating it.
        for namespace in (
            self.shell.user_ns,
            self.shell.user_ns_hidden,
            vars(self.shell.displayhook),
        ):
            namespace.update({name: "" for name in RECENT if namespace.get(name) is value})


def _trace_of(value: object) -> Trace | None:
    if type(value) is Trace:
        return value
    return vars(value)["trace"] if issubclass(type(value), Handle) else None
