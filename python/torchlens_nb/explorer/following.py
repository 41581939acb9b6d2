"""Follows the cells that run in IPython, on behalf of one explorer.

Any cell may rebind the variable that the explorer's expressions start with, or write to a tensor
that is on screen. And when a cell runs again, Jupyter drops its old output but not the widget
behind it, which would keep its trace in the kernel and its state in the page.
"""

from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult
from traitlets import HasTraits

from torchlens_nb.explorer.names import variables

# How far into the user's lists, dicts and boxes we look for a widget that they have kept.
MAX_DEPTH = 3
MAX_ITEMS = 200


class Follower:
    """Calls `refresh` after each cell, and closes the widget once nothing shows or holds it."""

    def __init__(self, widget: Any, refresh: Callable[[], None]) -> None:
        self.widget, self.refresh = widget, refresh
        self.shell: Any = get_ipython()
        # The runs of cells that made or showed the widget. None is code outside any cell.
        self.runs: list[ExecutionInfo | None] = []
        self.latest: ExecutionInfo | None = None
        if self.shell:
            self.shell.events.register("post_run_cell", self._after_cell)
            self.note_run()

    def note_run(self) -> None:
        """Notes that the running cell has made or shown the widget."""
        running = self.shell and self.shell.displayhook.exec_result
        self.latest = running.info if running else None
        self.runs.append(self.latest)

    def belongs_to(self, run: ExecutionInfo | None) -> None:
        """For a widget that was shown just after its cell had ended."""
        self.runs, self.latest = [run], run

    def stop(self) -> None:
        if self.shell:
            self.shell.events.unregister("post_run_cell", self._after_cell)
            self.shell = None

    def _after_cell(self, result: ExecutionResult | None) -> None:
        if not (self.shell and result and result.info):
            return
        self.runs = [run for run in self.runs if not (run and self._replaces(result.info, run))]
        self.latest = result.info
        values = (value for _, value in variables(self.shell.user_ns))
        if self.runs or any(_holds(value, self.widget, MAX_DEPTH) for value in values):
            self.refresh()
        else:
            self.widget.close()

    def _replaces(self, new: ExecutionInfo, old: ExecutionInfo) -> bool:
        if new is old:
            return False
        if new.cell_id:
            # JupyterLab lists, with each request, the cells that were deleted since the last.
            metadata = getattr(self.shell, "parent_header", {}).get("metadata", {})
            return old.cell_id in (new.cell_id, *metadata.get("deletedCells", ()))
        # Without ids, two cells may have the same text. Only twice in a row is it surely one cell.
        return old is self.latest and new.raw_cell == old.raw_cell


def _holds(value: Any, widget: object, depth: int) -> bool:
    if value is widget:
        return True
    # Exact types, so that none of the user's code runs.
    if type(value) is dict:
        value = value.values()
    elif issubclass(type(value), HasTraits) and value.has_trait("children"):
        value = value.children
    elif type(value) not in (list, tuple):
        return False
    searched = depth > 0 and len(value) <= MAX_ITEMS
    return searched and any(_holds(item, widget, depth - 1) for item in value)
