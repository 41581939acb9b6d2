"""Runs the body of `%%torchlens` inside a recording or a watch.

`shell.run_cell` would swallow an exception before the recording had seen it, so the body is
compiled and run here.
"""

import ast
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from torchlens_nb.errors import TorchLensError
from torchlens_nb.results.base import Result
from torchlens_nb.results.trace import Trace

# What IPython turns a `%%torchlens` cell into, before the line and the body.
MAGIC_CALL = "get_ipython().run_cell_magic('torchlens', "


class RecordedCell:
    """Binds the trace or the run to `name`, also when the code fails."""

    def __init__(
        self, shell: Any, source: str, name: str, recorder: AbstractContextManager[Result]
    ) -> None:
        __tracebackhide__ = True
        self.shell, self.name, self.recorder = shell, name, recorder
        self.log: Result | None = None
        # The empty line stands for the magic's own, so that line numbers are those of the cell.
        code = "\n" + shell.transform_cell(source)
        self.awaits = bool(shell.should_run_async(source, transformed_cell=code))
        # Cached under this name, the lines appear in tracebacks and as the sources of ops.
        filename = shell.compile.cache(code, shell.displayhook.prompt_count, raw_code=source)
        tree = shell.compile.ast_parse(code, filename)
        self.silenced = bool(tree.body) and _ends_in_semicolon(code, tree.body[-1])
        tree = shell.transform_ast(tree)
        has_value = tree.body and isinstance(tree.body[-1], ast.Expr)
        last = tree.body.pop().value if has_value else ast.Constant(None, lineno=1, col_offset=0)
        flags = shell.compile.flags | (ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if self.awaits else 0)
        self.parts = [
            compile(tree, filename, "exec", flags),
            compile(ast.Expression(last), filename, "eval", flags),
        ]

    def run(self) -> Any:
        """Shows the trace, and gives what the cell itself would show."""
        __tracebackhide__ = True
        value = None
        with self._binding(), self.recorder as self.log:
            for part in self.parts:
                value = eval(part, self.shell.user_global_ns, self.shell.user_ns)
        return self._finish(value)

    async def run_awaiting(self) -> Any:
        """The same for a body with a top-level `await`."""
        __tracebackhide__ = True
        value = None
        with self._binding(), self.recorder as self.log:
            for part in self.parts:
                value = eval(part, self.shell.user_global_ns, self.shell.user_ns)
                if part.co_flags & inspect.CO_COROUTINE:
                    value = await value
        return self._finish(value)

    @contextmanager
    def _binding(self) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except TorchLensError as error:
            if self.log is not None:
                raise
            raise UsageError(str(error)) from None
        finally:
            if self.log is not None:
                self.shell.user_ns[self.name] = self.log

    def _finish(self, value: Any) -> Any:
        # A watch shows itself while it goes on.
        if isinstance(self.log, Trace):
            self.log.output = value
            display(self.log)
        return None if self.silenced else value


def await_the_magic(shell: Any, lines: list[str]) -> list[str]:
    """An input transformer, so that IPython runs a body that awaits on the kernel's own loop."""
    if len(lines) != 1 or not lines[0].startswith(MAGIC_CALL):
        return lines
    try:
        _, body = ast.literal_eval(f"({lines[0].removeprefix(MAGIC_CALL)}")
    except (SyntaxError, ValueError):
        return lines  # The user wrote this call, with something other than literals.
    awaits = shell.should_run_async(body, transformed_cell=shell.transform_cell(body))
    return [f"await {lines[0]}"] if awaits else lines


def _ends_in_semicolon(code: str, last: ast.stmt) -> bool:
    line = code.split("\n")[(last.end_lineno or 1) - 1]
    # The parser counts columns in bytes.
    return line.encode()[last.end_col_offset :].lstrip().startswith(b";")
