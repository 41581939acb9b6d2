"""Runs the body of `%%torchlens` inside a recording."""

import ast
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from torchlens_nb.api.capture import record
from torchlens_nb.records.errors import TorchLensError


def run_recorded(shell: InteractiveShell, source: str, name: str, recorder: record) -> Any:
    """Binds the trace to `name`, also when the code fails. Gives the last expression's value.

    `shell.run_cell` would swallow an exception before the recording had seen it.
    """
    __tracebackhide__ = True
    # The empty line stands for the magic's own, so that line numbers are those of the cell.
    code = "\n" + shell.transform_cell(source)
    # Cached under this name, the lines appear in tracebacks and as the sources of ops.
    filename = shell.compile.cache(code, shell.displayhook.prompt_count, raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(code, filename))
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    statements = compile(tree, filename, "exec", shell.compile.flags)
    expression = last and compile(ast.Expression(last), filename, "eval", shell.compile.flags)
    log = value = None
    try:
        with recorder as log:
            exec(statements, shell.user_global_ns, shell.user_ns)
            if expression is not None:
                value = eval(expression, shell.user_global_ns, shell.user_ns)
    except TorchLensError as error:
        if log is not None:
            raise
        raise UsageError(str(error)) from None
    finally:
        if log is not None:
            shell.user_ns[name] = log
    log.output = value
    return value
